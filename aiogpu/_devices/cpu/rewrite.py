"""Translates the CUDA constructs that a macro cannot.

This works on the preprocessor's output, so it sees what macros and headers expand to and not what
an `#if` has switched off. It keeps every line where it is.
"""

import re
from dataclasses import dataclass

from aiogpu._errors import CompileError

BOUND_SYMBOL = ".Laiogpu_max_threads"
"""A kernel with `__launch_bounds__` sets this assembler symbol in its body."""

_NOT_CODE = re.compile(
    r"""^\#[^\n]* | R"(?P<fence>[^\s()\\"]{0,16})\(.*?\)(?P=fence)"
      | "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.){1,8}' | \b\d\w*+(?:'\w++)++""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_LANDMARK = re.compile(r"[{}]|<<<|\b(?:__shared__|__launch_bounds__|asm|__asm|__asm__)\b")
_LINE_MARKER = re.compile(r'^# (\d+) "(.*)"[ \d]*\n', re.MULTILINE)
_EXTERN = re.compile(r"\bextern\b")
_DYNAMIC_NAME = re.compile(r"(\w+)\s*(?:\[\s*\]|\Z)")
_ALIGNAS = re.compile(r"\s*alignas\s*(?=\()")
_EMPTY_ASM = re.compile(r'[\w\s]*\(\s*""\s*[:)]')


@dataclass(frozen=True, slots=True)
class Rewritten:
    text: str
    dynamic_arrays: frozenset[str]
    """The names declared `extern __shared__`."""


def rewrite(text: str, start: int) -> Rewritten:
    """Translate preprocessed `text` from offset `start`, where a line begins."""
    rewriter = _Rewriter(text[start:])
    return Rewritten(text[:start] + rewriter.run(), frozenset(rewriter.dynamic_arrays))


class _Rewriter:
    def __init__(self, text: str) -> None:
        self.dynamic_arrays: set[str] = set()
        self._text = text
        # The same offsets, with literals and directives blanked out.
        self._code = _NOT_CODE.sub(lambda match: " " * len(match[0]), text)
        self._edits: list[tuple[int, int, str]] = []
        self._scopes: list[set[str]] = [set()]  # the dynamic arrays of each open brace

    def run(self) -> str:
        for match in _LANDMARK.finditer(self._code):
            if match[0] == "{":
                self._scopes.append(set())
            elif match[0] == "}":
                del self._scopes[max(len(self._scopes) - 1, 1) :]
            elif match[0] == "__shared__":
                self._shared(*match.span())
            elif match[0] == "__launch_bounds__":
                self._launch_bounds(*match.span())
            elif match[0] == "<<<":
                if not self._code[: match.start()].rstrip().endswith("operator"):
                    raise self._unsupported(match.start(), "a launch from a kernel")
            elif not _EMPTY_ASM.match(self._text, match.end()):
                raise self._unsupported(match.start(), "inline PTX")
        pieces, position = [], 0
        for start, end, replacement in sorted(self._edits):
            if start >= position:
                pieces += [self._text[position:start], replacement]
                position = end
        return "".join(pieces) + self._text[position:]

    def _shared(self, start: int, end: int) -> None:
        # A host thread runs one block at a time, so what is the block's can be the thread's.
        first = max(self._code.rfind(mark, 0, start) for mark in ";{}") + 1
        last = self._find(";", end)
        extern = _EXTERN.search(self._code, first, last)
        arrays = list(_DYNAMIC_NAME.finditer(self._code, end, last)) if extern else []
        names = {array[1] for array in arrays}
        if names and names <= self._scopes[-1]:
            self._replace(first, last, "")  # `extern` may be repeated, but a definition may not
            return
        self._replace(start, end, "thread_local")
        if alignas := _ALIGNAS.match(self._code, end):
            # Unlike NVRTC, the host compiler takes this only at the front of a declaration.
            closing = self._find(")", alignas.end() + 1) + 1
            front = last - len(self._code[first:last].lstrip())
            self._edits.append((front, front, " ".join(self._code[end:closing].split()) + " "))
            self._replace(end, closing, "")
        if extern and arrays:
            self._replace(*extern.span(), "static")
            self._scopes[-1] |= names
            self.dynamic_arrays |= names
            for array in arrays:
                self._replace(*array.span(1), f"(&{array[1]})")
                after = self._find(",;", array.end())
                self._replace(
                    after, after, f" = ::__aiogpu::__dynamic_shared<decltype({array[1]})>()"
                )

    def _launch_bounds(self, start: int, end: int) -> None:
        closing = self._find(")", self._find("(", end) + 1) + 1
        self._replace(start, closing, "")
        body = self._find("{;", closing)
        if self._code[body : body + 1] == "{":
            bound = "::__aiogpu::__thread_bound" + " ".join(self._code[end:closing].split())
            constant = f"::__aiogpu::__Constant<{bound}>::__value"
            note = f'__asm__ volatile(".set {BOUND_SYMBOL}, %c0" : : "i"({constant}));'
            self._replace(body + 1, body + 1, note)

    def _find(self, marks: str, position: int) -> int:
        """The offset of the first of `marks` that is outside brackets, or the end of the text."""
        depth = 0
        for index in range(position, len(self._code)):
            character = self._code[index]
            if depth <= 0 and character in marks:
                return index
            depth += (character in "([{") - (character in ")]}")
        return len(self._code)

    def _replace(self, start: int, end: int, replacement: str) -> None:
        kept = re.findall(r"\n(?:#[^\n]*)?", self._text[start:end])
        self._edits.append((start, end, replacement + "".join(kept)))

    def _unsupported(self, position: int, what: str) -> CompileError:
        *_, marker = _LINE_MARKER.finditer(self._text, 0, position)
        line = int(marker[1]) + self._text.count("\n", marker.end(), position)
        return CompileError(
            f"The CPU device cannot run {what}. Use a GPU, or put it under "
            "`#ifdef __CUDA_ARCH__` with plain C++ in the `#else`.",
            f"{marker[2]}:{line}: error: {what} needs a GPU",
        )
