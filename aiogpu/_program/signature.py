"""What a kernel takes, as its compiler sees it."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "bool", "int", "uint", "float", "bfloat16", "complex", "struct", "void", "opaque", "token"
]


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

    @property
    def size(self) -> int:
        """Bytes the parameter itself takes."""
        return 8 if self.pointer_depth else self.element_size

    @property
    def alignment(self) -> int:
        return 8 if self.pointer_depth else self.element_alignment

    def __str__(self) -> str:
        return f"{self.type_name} {self.name}" if self.name else self.type_name


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    """Every parameter, including a cancel token, which callers do not pass."""

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"
