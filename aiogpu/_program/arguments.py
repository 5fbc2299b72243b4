"""Wrappers that say what a kernel's signature cannot say about an argument."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from aiogpu._errors import ArgumentError
from aiogpu._pump import register_arg

Access = Literal["read", "write", "atomic", "none"]

# `run` unwraps an `Arg`, so a type checker must take one for whatever its function expects.
if TYPE_CHECKING:
    _Anything = Any
else:
    _Anything = object


@dataclass(frozen=True, slots=True, eq=False)
class Arg(_Anything):  # type: ignore[misc]
    """An argument of `launch` or `run`, with how it is used.

    `access` replaces what the signature implies. Work with "atomic" access to a buffer runs side
    by side, yet stays in order with reads and writes; "none" is not ordered at all. `strided`
    says that the kernel follows the array's strides, so it gets the first element's address and
    the layout is kept. `reads` and `writes` name the device arrays that are reached through
    pointers inside `value`.
    """

    value: Any
    _: KW_ONLY
    access: Access | None = None
    strided: bool = False
    reads: Sequence[Any] = ()
    writes: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.access is not None and self.access not in get_args(Access):
            raise ArgumentError(f"Arg: access is {self.access!r}. Use one of {get_args(Access)}.")
        for name in ("reads", "writes"):
            arrays = getattr(self, name)
            if not isinstance(arrays, list | tuple):
                raise ArgumentError(f"Arg: {name} must be a list of arrays, as in {name}=[x].")
            object.__setattr__(self, name, tuple(arrays))


register_arg(Arg)  # native code then makes and reads the usual forms


@dataclass(frozen=True, slots=True, eq=False)
class Pointer:
    """A raw device address, passed unchecked.

    The `nbytes` from it on take part in ordering, and `owner` is kept alive while they are in use.
    """

    address: int
    nbytes: int = 0
    owner: object = None

    def __post_init__(self) -> None:
        for name in ("address", "nbytes"):
            value = getattr(self, name)
            if type(value) is not int or not 0 <= value < 2**62:
                raise ArgumentError(f"Pointer: {name} is {value!r}. Pass an int from 0 to 2**62.")
