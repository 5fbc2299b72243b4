"""Finds the names of kernels, parameters and globals in CUDA C++ without compiling it.

The scan does not run the preprocessor, so it is only a guide: types come from the compiler,
which also has the last word on which kernels exist.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

_COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?(?:\*/|\Z)
      | R"(?P<fence>[^\s()\\"]{0,16})\(.*?(?:\)(?P=fence)"|\Z)
      | "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.){1,8}' | \b\d\w*+(?:'\w++)++""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(r"[ \t]*#[ \t]*(\w*)(.*)")
_DEFINITION = re.compile(r"\s*(\w+)(\(?)(.*)", re.DOTALL)
_TOKEN = re.compile(r"\w+|::|\.\.\.|\S")
_ATTRIBUTES = {
    "__launch_bounds__", "__maxnreg__", "__cluster_dims__", "__block_size__", "__attribute__",
    "__align__", "__declspec", "alignas",
}  # fmt: skip
_QUALIFIERS = {
    "const", "volatile", "struct", "class", "enum", "union", "typename", "register", "restrict",
    "__restrict", "__restrict__", "__grid_constant__",
}  # fmt: skip
_TYPE_WORDS = {
    "void", "bool", "char", "short", "int", "long", "float", "double", "signed", "unsigned",
}  # fmt: skip
_SPACES = frozenset(("__device__", "__constant__", "__managed__"))


@dataclass(frozen=True, slots=True)
class Declaration:
    template: bool
    parameter_names: tuple[str | None, ...]


@dataclass(slots=True)
class Outline:
    kernels: dict[str, Declaration] = field(default_factory=dict)
    """By qualified name, in source order. Some may be switched off by an `#if`."""
    variables: list[str] = field(default_factory=list)
    """The qualified names of `__device__` and `__constant__` globals that can change."""
    kernels_keep_state: bool = False
    """Whether one of `variables` is not `__constant__`, so that kernels can write it."""
    complete: bool = True
    """False if a macro may make kernels that are not listed."""
    has_aliases: bool = False
    """Whether a `using` or an inline namespace may give a listed kernel another prefix."""

    def parameter_names(self, kernel: str, count: int) -> tuple[str | None, ...]:
        """The names of a kernel's `count` parameters, or Nones if the scan saw another count."""
        declaration = self.kernels.get(kernel.partition("<")[0].strip())
        if declaration is None or len(declaration.parameter_names) != count:
            return (None,) * count
        return declaration.parameter_names


def strip_comments(text: str) -> str:
    """Join continued lines and remove comments, keeping string literals."""
    return _COMMENT_OR_LITERAL.sub(
        lambda match: " " if match[0][0] == "/" else match[0], text.replace("\\\n", "")
    )


def blank_comments_and_literals(text: str) -> str:
    """Leave the code alone, each part on the line where it was."""
    return _COMMENT_OR_LITERAL.sub(lambda match: " " + "\n" * match[0].count("\n"), text)


def split_list(tokens: Sequence[str]) -> list[list[str]]:
    """Split at the commas that are outside all brackets."""
    pieces: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token in "([{<") - (token in ")]}>")
        if token == "," and depth <= 0:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces if tokens else []


def tokenize(text: str) -> list[str]:
    return _TOKEN.findall(text)


def scan(texts: Iterable[str], options: Sequence[str] = ()) -> Outline:
    """Outline the files of one translation unit, compiled with `options`."""
    scanner = _Scanner()
    for option in options:
        if match := re.match(r"(?:-D|--define-macro[= ])\s*(\w+)=?(.*)", option):
            scanner.define(f"{match[1]} {match[2]}")
    for code in [scanner.without_directives(text) for text in texts]:
        scanner.read(code)
    return scanner.outline


class _Scanner:
    def __init__(self) -> None:
        self.outline = Outline()
        self._macros: set[str] = set()
        self._kernel_markers = {"__global__"}
        self._defined: set[str] = set()

    def define(self, definition: str) -> None:
        if match := _DEFINITION.match(definition):
            name, takes_arguments, body = match.groups()
            self._macros.add(name)
            words = set(tokenize(body))
            if words & self._kernel_markers or "namespace" in words:
                self.outline.complete = False
            if words & self._kernel_markers and not takes_arguments and "{" not in words:
                self._kernel_markers.add(name)

    def without_directives(self, text: str) -> str:
        code = _COMMENT_OR_LITERAL.sub(
            lambda match: " " if match[0][0] == "/" else '""', text.replace("\\\n", "")
        )
        kept = []
        disabled = 0  # how deep inside an `#if 0`
        for line in code.split("\n"):
            directive = _DIRECTIVE.match(line)
            if directive is None:
                if not disabled:
                    kept.append(line)
            elif disabled:
                if directive[1].startswith("if"):
                    disabled += 1
                elif directive[1] == "endif" or (disabled == 1 and directive[1].startswith("el")):
                    disabled -= 1
            elif directive[1] == "if" and directive[2].strip() == "0":
                disabled = 1
            elif directive[1] == "define":
                self.define(directive[2])
        return "\n".join(kept)

    def read(self, code: str) -> None:
        seen = 0
        tokens = tokenize(code)
        for prefix, head, has_body in _statements(tokens):
            if not self._kernel_markers.isdisjoint(head):
                seen += 1
                self._add_kernel(prefix, head, has_body)
            elif not _SPACES.isdisjoint(head):
                self._add_variables(prefix, head)
            elif "namespace" in head or (head[:1] == ["using"] and "=" not in head):
                self.outline.has_aliases = True
        # Braces that only balance after preprocessing can hide a kernel.
        if seen != sum(token in self._kernel_markers for token in tokens):
            self.outline.complete = False

    def _add_kernel(self, prefix: str, head: list[str], has_body: bool) -> None:
        opening = _last_group(head)
        start = opening - 1
        while start >= 2 and head[start - 1] == "::":
            start -= 2
        name = "".join(head[max(start, 0) : max(opening, 0)])
        if name.endswith(">") or (head[0] == "template" and head[1:2] != ["<"]):
            return  # a specialization or instantiation of a template that is declared elsewhere
        if not name.replace("::", "_").isidentifier() or name in self._macros:
            self.outline.complete = False
            return
        name = prefix + name
        pieces = split_list(head[opening + 1 : -1])
        names = () if pieces == [["void"]] else tuple(map(self._parameter_name, pieces))
        if name in self._defined:
            if not has_body:
                return
            if names != self.outline.kernels[name].parameter_names:
                names = ()  # two branches of an #if disagree
        if has_body:
            self._defined.add(name)
        self.outline.kernels[name] = Declaration("template" in head, names)

    def _add_variables(self, prefix: str, head: list[str]) -> None:
        if "operator" in head or "constexpr" in head:
            return
        for piece in split_list(head):
            declarator = piece[: piece.index("=")] if "=" in piece else piece
            bounds = declarator.index("[") if "[" in declarator else len(declarator)
            declarator = declarator[:bounds]
            if "(" in declarator and declarator[declarator.index("(") :][1:2] != ["*"]:
                return
            if "const" in declarator and "*" not in declarator and "=" in piece:
                return
            if name := self._parameter_name(["int", *declarator]):
                self.outline.variables.append(prefix + name)
                self.outline.kernels_keep_state |= "__constant__" not in head

    def _parameter_name(self, tokens: list[str]) -> str | None:
        if "..." in tokens:
            return None
        for stop in "=[":
            if stop in tokens:
                tokens = tokens[: tokens.index(stop)]
        if "(" in tokens and tokens[tokens.index("(") :][1:2] == ["*"] and ")" in tokens:
            tokens = tokens[: tokens.index(")")]
        words = [token for token in tokens if token not in _QUALIFIERS]
        if len(words) < 2 or words[-2] == "::" or not words[-1].isidentifier():
            return None
        return None if words[-1] in _TYPE_WORDS or words[-1] in self._macros else words[-1]


def _statements(tokens: list[str]) -> Iterator[tuple[str, list[str], bool]]:
    """Yield each namespace-level statement's prefix, its tokens up to a body, and if it has one."""
    scopes: list[str] = []
    head: list[str] = []
    stream = iter(tokens)
    for token in stream:
        if token == "(" and head and head[-1] in _ATTRIBUTES:
            head.pop()
            _skip_group(stream, "(", ")")
        elif token == "[" and head[-1:] == ["["]:
            head.pop()
            _skip_group(stream, "[", "]")
            next(stream, None)
        elif token not in ("{", "}", ";"):
            head.append(token)
        else:
            if token == "}":
                del scopes[-1:]
            elif token == "{" and "namespace" in head:
                name = "".join(head[head.index("namespace") + 1 :])
                scopes.append(f"{name}::" if name and "inline" not in head else "")
                if "inline" in head:
                    yield "", head, True
            elif token == "{" and head[-3:] == ["extern", '"', '"']:
                scopes.append("")
            else:
                if token == "{":
                    _skip_group(stream, "{", "}")
                yield "".join(scopes), head, token == "{"
            head = []


def _skip_group(stream: Iterator[str], opening: str, closing: str) -> None:
    depth = 1
    for token in stream:
        depth += (token == opening) - (token == closing)
        if not depth:
            return


def _last_group(tokens: list[str]) -> int:
    """Where the parentheses that end `tokens` open, or -1."""
    depth = 0
    for index in reversed(range(len(tokens))):
        depth += (tokens[index] == ")") - (tokens[index] == "(")
        if depth <= 0:
            return index if tokens[index] == "(" else -1
    return -1
