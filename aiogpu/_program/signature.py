"""What a kernel takes, as its compiler sees it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Kind = Literal[
    "bool", "int", "uint", "float", "bfloat16", "complex", "struct", "void", "opaque", "token"
]
Members = tuple[tuple[str, "Members"], ...]
"""The names of a struct's members, each with those of its own members."""


class Field(NamedTuple):
    """Numbers of one type that lie side by side in a struct. A pointer has the kind "void"."""

    offset: int
    kind: Kind
    """It is "struct" for members whose own contents are not known."""
    size: int
    length: int


@dataclass(frozen=True, slots=True)
class Parameter:
    """One kernel parameter. For a pointer, the element is what it finally points to."""

    name: str | None
    type_name: str
    kind: Kind
    """The element's kind. "opaque" is a PTX or cubin parameter of which only the size is known."""
    element_size: int
    """Bytes in a whole element: 16 for `float4`, 0 for `void`."""
    element_alignment: int
    lanes: int = 1
    """Components of a vector type, each of `kind`."""
    pointer_depth: int = 0
    const: bool = False
    """Whether the kernel can only read through this pointer."""
    fields: tuple[Field, ...] = ()
    """A struct's contents, if the compiler could tell them."""
    # The rest is worked out at each load, and is not saved.
    members: Members = ()
    holds_pointers: bool = False
    """Whether the kernel may reach other arrays through it."""
    only_stored: bool = False
    """Whether the kernel plainly writes through this pointer and never reads."""

    @property
    def size(self) -> int:
        """Bytes the parameter itself takes."""
        return 8 if self.pointer_depth else self.element_size

    @property
    def alignment(self) -> int:
        return 8 if self.pointer_depth else self.element_alignment

    def __str__(self) -> str:
        return f"{self.type_name} {self.name}" if self.name else self.type_name


def _restore(parameter: Parameter, state: list[Any]) -> None:
    Parameter.__init__(parameter, *state)  # which gives an older pickle's missing fields defaults


# Set here, because `dataclass` replaces the method in Python before 3.11.4.
Parameter.__setstate__ = _restore  # type: ignore[attr-defined]


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    """Every parameter, including a cancel token, which callers do not pass."""

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"
