"""Finds kernels, parameters, structs and globals in CUDA C++ without compiling it.

The scan does not run the preprocessor, so it is only a guide: types come from the compiler,
which also has the last word on which kernels exist.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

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
_ACCESS = {"public", "protected", "private"}
_NOT_DATA = {"static", "using", "typedef", "friend", "template", "operator"}


@dataclass(frozen=True, slots=True)
class Declaration:
    template: bool
    parameter_names: tuple[str | None, ...]
    body: tuple[str, ...] = ()
    """Its tokens. Empty unless the kernel has exactly one definition."""


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    type: str
    """The last word of its type."""
    is_pointer: bool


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
    definitions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The tokens that define each of `variables`, with its initializer."""
    structs: dict[str, tuple[Member, ...]] = field(default_factory=dict)
    """By unqualified name. Empty for a name that has several definitions."""
    macro_words: set[str] = field(default_factory=set)
    """The tokens that a macro may bring into the code, apart from its arguments."""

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
            own = tokenize(body.partition(")")[0]) if takes_arguments else ()
            self.outline.macro_words |= words.difference(own)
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
        unnamed = None  # the body of a `typedef struct`, whose name is the next statement
        for prefix, head, body in _statements(tokens):
            if unnamed is not None and head:
                self._add_struct(head[0], unnamed)
            unnamed = None
            if not self._kernel_markers.isdisjoint(head):
                seen += 1
                self._add_kernel(prefix, head, body)
            elif not _SPACES.isdisjoint(head):
                self._add_variables(prefix, head, body)
            elif body and {"struct", "class"} & set(head) and not {"(", "=", "enum"} & set(head):
                self._add_struct(_before(head, ":")[-1], body)
                unnamed = body if "typedef" in head else None
            elif "namespace" in head or (head[:1] == ["using"] and "=" not in head):
                self.outline.has_aliases = True
        # Braces that only balance after preprocessing can hide a kernel.
        if seen != sum(token in self._kernel_markers for token in tokens):
            self.outline.complete = False

    def _add_kernel(self, prefix: str, head: list[str], body: list[str] | None) -> None:
        opening = _last_group(head)
        start = opening - 1
        while start >= 2 and head[start - 1] == "::":
            start -= 2
        name = "".join(head[max(start, 0) : max(opening, 0)])
        if name.endswith(">") or (head[0] == "template" and head[1:2] != ["<"]):
            # A specialization or instantiation of a template that is declared elsewhere.
            for other, declared in self.outline.kernels.items():
                if body is not None and other.rpartition("::")[2] in head:
                    self.outline.kernels[other] = replace(declared, body=())
            return
        if not name.replace("::", "_").isidentifier() or name in self._macros:
            self.outline.complete = False
            return
        name = prefix + name
        pieces = split_list(head[opening + 1 : -1])
        names = () if pieces == [["void"]] else tuple(map(self._parameter_name, pieces))
        if name in self._defined:
            if body is None:
                return
            body = []
            if names != self.outline.kernels[name].parameter_names:
                names = ()  # two branches of an #if disagree
        if body is not None:
            self._defined.add(name)
        self.outline.kernels[name] = Declaration("template" in head, names, tuple(body or ()))

    def _add_struct(self, name: str, body: list[str]) -> None:
        members = []
        for _, head, _ in _statements(body):
            while head[:1] and head[0] in _ACCESS:
                head = head[2:]
            if _NOT_DATA.intersection(head) or "(" in _before(head, "=["):
                continue
            pieces = [_before(each, "=[:") for each in split_list(head)]
            if pieces and self._parameter_name(pieces[0]):
                kind = [word for word in _before(pieces[0][:-1], "<") if word not in _QUALIFIERS]
                members += [
                    Member(each[-1], "".join(kind[-1:]), "*" in each) for each in pieces if each
                ]
        known = self.outline.structs.setdefault(name, tuple(members))
        if known != tuple(members):
            self.outline.structs[name] = ()

    def _add_variables(self, prefix: str, head: list[str], body: list[str] | None) -> None:
        if "operator" in head or "constexpr" in head:
            return
        for piece in split_list(head):
            declarator = _before(piece, "=[")
            if "(" in declarator and declarator[declarator.index("(") :][1:2] != ["*"]:
                return
            if "const" in declarator and "*" not in declarator and "=" in piece:
                return
            if name := self._parameter_name(["int", *declarator]):
                self.outline.variables.append(prefix + name)
                self.outline.definitions[prefix + name] = (*head, *(body or ()))
                self.outline.kernels_keep_state |= "__constant__" not in head

    def _parameter_name(self, tokens: list[str]) -> str | None:
        if "..." in tokens:
            return None
        tokens = _before(tokens, "=[")
        if "(" in tokens and tokens[tokens.index("(") :][1:2] == ["*"] and ")" in tokens:
            tokens = tokens[: tokens.index(")")]
        words = [token for token in tokens if token not in _QUALIFIERS]
        if len(words) < 2 or words[-2] == "::" or not words[-1].isidentifier():
            return None
        return None if words[-1] in _TYPE_WORDS or words[-1] in self._macros else words[-1]


def _before(tokens: list[str], stops: str) -> list[str]:
    """The tokens up to the first that is one of the characters `stops`."""
    return list(itertools.takewhile(lambda token: token not in stops, tokens))


def _statements(tokens: list[str]) -> Iterator[tuple[str, list[str], list[str] | None]]:
    """Yield each namespace-level statement's prefix, its tokens up to a body, and that body."""
    scopes: list[str] = []
    head: list[str] = []
    stream = iter(tokens)
    for token in stream:
        if token == "(" and head and head[-1] in _ATTRIBUTES:
            head.pop()
            _take_group(stream, "(", ")")
        elif token == "[" and head[-1:] == ["["]:
            head.pop()
            _take_group(stream, "[", "]")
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
                    yield "", head, []
            elif token == "{" and head[-3:] == ["extern", '"', '"']:
                scopes.append("")
            else:
                body = _take_group(stream, "{", "}") if token == "{" else None
                yield "".join(scopes), head, body
            head = []


def _take_group(stream: Iterator[str], opening: str, closing: str) -> list[str]:
    depth, inside = 1, []
    for token in stream:
        depth += (token == opening) - (token == closing)
        if not depth:
            break
        inside.append(token)
    return inside


def _last_group(tokens: list[str]) -> int:
    """Where the parentheses that end `tokens` open, or -1."""
    depth = 0
    for index in reversed(range(len(tokens))):
        depth += (tokens[index] == ")") - (tokens[index] == "(")
        if depth <= 0:
            return index if tokens[index] == "(" else -1
    return -1
