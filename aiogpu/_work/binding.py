"""Checks launches against their kernels' signatures and turns them into work.

This is the whole of the rules. `Plan::bind` in the pump is a short cut for the commonest values.
"""

import contextlib
import inspect
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiogpu._errors import ArgumentError
from aiogpu._program.arguments import Arg, Pointer
from aiogpu._program.binary import declared
from aiogpu._program.module import Arguments, BoundKernel
from aiogpu._program.signature import Parameter
from aiogpu._pump import Mode, Plan, Work
from aiogpu._work.arrays import Array, External, Space, gaps, loaded
from aiogpu._work.carray import CArray, as_carray
from aiogpu._work.elements import check_array
from aiogpu._work.geometry import Triple, resolve_geometry
from aiogpu._work.plan import Target, alignment_of, mode_of, passed_parameters, state_address
from aiogpu._work.sizes import Operand, size_problem
from aiogpu._work.staging import Staged, stage, with_layout
from aiogpu._work.values import Mismatch, pack_value

_MODES = {"read": Mode.READ, "write": Mode.STORE, "atomic": Mode.ATOMIC, "none": None}
_MAX_PARAMETER_BYTES = 32764
_DECLARE = "aiogpu.Arg(value, reads=[...], writes=[...])"

_Access = tuple[int, int, Mode] | tuple[int, int, Mode, object]
"""The arguments of `Work.access`."""


@dataclass(slots=True)
class Uses:
    """What some arguments reach: memory to order, objects to keep, streams to wait for."""

    space: Space
    keep: list[object] = field(default_factory=list)
    external: External = ()
    accesses: list[_Access] = field(default_factory=list)
    snapshots: Mapping[int, object] | None = None
    """From `take_snapshots`, for launches that are bound after their call."""
    on_host: list[tuple[Array, bool]] | None = None
    """For a placeholder: its host arrays, and whether each may be written."""
    by_value: tuple[Array, ...] = ()

    def copy(self) -> "Uses":
        return Uses(self.space, [self.keep], self.external, list(self.accesses))

    def add(self, array: Array, mode: Mode | None) -> None:
        if self.on_host is not None and not array.on_device:
            self.on_host.append((array, mode is not Mode.READ and not array.read_only))
        self.keep.append(array.owner)
        for entry in array.external:
            # By handle: an owner may be an array, whose `==` is work for the device.
            if all(entry[0] != known[0] for known in self.external):
                self.external += (entry,)
        if mode is not None:
            self.accesses.append((*array.extent, mode, array.tensor))

    def add_pointer(self, pointer: Pointer, mode: Mode | None) -> None:
        self.keep.append(pointer.owner)
        if mode is not None:
            self.accesses.append((pointer.address, pointer.nbytes, mode))

    def add_texture(self, value: Any, mode: Mode | None) -> bool:
        """Record the memory behind a CuPy texture or surface object. False for anything else."""
        if isinstance(value, loaded("cupy.cuda.texture", "TextureObject")):
            mode = None if mode is None else Mode.READ
        elif not isinstance(value, loaded("cupy.cuda.texture", "SurfaceObject")):
            return False
        self.keep.append(value)
        resource = value.ResDesc
        if (array := self.space.describe(resource.arr)) is not None:
            self.add(array, mode)
        elif mode is not None:  # a CUDAarray has no address, so the object stands for it
            self.accesses.append((id(resource.cuArr), 1, mode))
        return True

    def unwrap(self, value: Any, mode: Mode | None) -> tuple[Any, Mode | None]:
        """The value inside an `Arg`, and the access that then applies."""
        if not isinstance(value, Arg):
            return value, mode
        for arrays, indirect in ((value.reads, Mode.READ), (value.writes, Mode.UPDATE)):
            for each in arrays:
                if isinstance(each, Pointer):
                    self.add_pointer(each, indirect)
                    continue
                if self.add_texture(each, indirect):
                    continue
                array = self.space.describe(each)
                if array is None or not array.on_device:
                    raise Mismatch(
                        f"has a {type(each).__name__} in reads= or writes=. "
                        "Those take device arrays; upload it first."
                    )
                self.add(array, indirect)
        return value.value, mode if value.access is None else _MODES[value.access]

    def add_any(self, value: Any, mode: Mode | None) -> None:
        """Record a value that may or may not be an array."""
        value, chosen = self.unwrap(value, mode)
        if isinstance(value, Pointer):
            self.add_pointer(value, chosen)
        elif (array := self.space.describe(value)) is not None:
            self.add(array, Mode.READ if array.read_only and chosen is not None else chosen)
        else:
            self.add_texture(value, chosen)

    def flush(self, work: Work) -> None:
        for access in self.accesses:
            work.access(*access)
        self.accesses.clear()
        for array, writes in self.on_host or ():
            array.record_use(work, writes=writes)


@dataclass(slots=True)
class _Checked:
    plan: Plan
    grid: Triple
    block: Triple
    shared: int
    values: list[int | bytes | Staged]
    accesses: list[_Access]


def bind_launches(
    work: Work,
    uses: Uses,
    target: Target,
    launches: Iterable[tuple[str, BoundKernel, Plan]],
    *,
    host_arrays: bool = True,
) -> None:
    """Add launches, each with a prefix for its errors. Nothing is added unless all are right."""
    checked = [
        _check(uses, target, prefix, launch, plan, host_arrays) for prefix, launch, plan in launches
    ]
    running = [each for each in checked if 0 not in each.grid]
    stage(work, [value for each in running for value in each.values if isinstance(value, Staged)])
    for array in uses.by_value if host_arrays else ():
        work.read_by_value(*array.extent)
    for each in running:
        values = [v.address + v.start if isinstance(v, Staged) else v for v in each.values]
        work.launch(each.plan, each.grid, each.block, each.shared, values)
        uses.keep.append(each.plan)
        for access in each.accesses:
            work.access(*access)


def take_snapshots(launches: Iterable[BoundKernel]) -> dict[int, object]:
    """Copies, by `id`, of the host arrays that may turn out to be passed by value."""
    snapshots: dict[int, object] = {}
    for launch in launches:
        for given in _values(launch):
            value = given.value if isinstance(given, Arg) else given
            if isinstance(value, np.ndarray) and value.nbytes <= _MAX_PARAMETER_BYTES:
                snapshots[id(value)] = value.copy()
            elif isinstance(value, bytearray | memoryview) and len(value) <= _MAX_PARAMETER_BYTES:
                snapshots[id(value)] = bytearray(value)
    return snapshots


def _values(launch: BoundKernel) -> Iterable[Any]:
    return launch.args.values() if isinstance(launch.args, Mapping) else launch.args


def guess_uses(uses: Uses, launch: BoundKernel, plan: Plan | None) -> None:
    """Record a launch that cannot be bound, taking what is not known to be const as written."""
    uses.accesses.append((id(launch.kernel.module), 1, Mode.READ))
    if plan is None or plan.function.uses_state:
        # Not an update, which would inherit the failure of any other kernel of the module.
        uses.accesses.append((state_address(launch.kernel), 1, Mode.OVERWRITE))
    meant = {} if plan is None else _meant_for(passed_parameters(plan.function), launch.args)
    for index, value in enumerate(_values(launch)):
        mode = Mode.READ if index in meant and meant[index].const else Mode.UPDATE
        with contextlib.suppress(Mismatch):  # binding reports it, with the parameter's name
            uses.add_any(value, mode)


def _meant_for(parameters: list[Parameter], args: Any) -> dict[int, Parameter]:
    """The parameter of each argument, by its place, as far as wrong arguments still tell."""
    if isinstance(args, Mapping):
        named = {each.name: each for each in parameters}
        return {index: named[name] for index, name in enumerate(args) if name in named}
    if len(args) == len(parameters):
        return dict(enumerate(parameters))
    pointers = [each for each in parameters if each.pointer_depth]
    places = [index for index, value in enumerate(args) if not isinstance(value, numbers.Number)]
    return dict(zip(places, pointers, strict=True)) if len(places) == len(pointers) else {}


def _check(
    uses: Uses, target: Target, prefix: str, launch: BoundKernel, plan: Plan, host_arrays: bool
) -> _Checked:
    function = plan.function
    kernel = _Name(prefix, function.signature)
    parameters = passed_parameters(function)
    if any(each.kind == "opaque" for each in parameters):
        raise ArgumentError(f"{prefix}{declared.advice(function.signature)}")
    values: list[int | bytes | Staged] = []
    operands: list[Operand] = []
    given = _in_order(kernel, parameters, launch.args)
    for index, (parameter, value) in enumerate(zip(parameters, given, strict=True)):
        try:
            bound = _bind_value(uses, parameter, value, operands)
            if _declares(value):
                operands.append(Operand(None))
            elif parameter.holds_pointers and _may_lead_to_arrays(parameter, value, bound):
                raise Mismatch(
                    "holds pointers, and the launch must be ordered on the arrays behind them. "
                    f'Name those with {_DECLARE}, or pass access="none" if there are none.'
                )
            if isinstance(bound, Staged):
                if not host_arrays:
                    raise Mismatch("is a host array. Upload it, and pass new values as inputs.")
                bound.where = f"{prefix}{function.signature.name}: argument {index + 1}"
        except Mismatch as mismatch:
            name = f" {parameter.name!r}" if parameter.name else ""
            raise ArgumentError(f"{kernel}: argument {index + 1}{name} {mismatch}") from None
        values.append(bound)
    try:
        grid, block, shared, threads = resolve_geometry(
            plan, target, launch.size, launch.grid, launch.block, launch.shared_mem
        )
    except ArgumentError as error:
        raise ArgumentError(f"{prefix}{error}") from None
    if function.casts_addresses and not any(map(_declares, given)):
        raise ArgumentError(
            f"{kernel} makes pointers of integers, and the launch must be ordered on the arrays "
            f"behind them. Wrap the argument that holds the addresses in {_DECLARE}."
        )
    if threads and (problem := size_problem(launch.size, math.prod(block), operands)):
        raise ArgumentError(
            f"{kernel}: {problem} If the size is meant, pass grid={grid}, block={block} instead."
        )
    accesses, uses.accesses = uses.accesses, []
    return _Checked(plan, grid, block, shared, values, accesses)


def _declares(value: object) -> bool:
    return isinstance(value, Arg) and bool(value.reads or value.writes or value.access == "none")


def _may_lead_to_arrays(parameter: Parameter, given: Any, bound: int | bytes | Staged) -> bool:
    value = given.value if isinstance(given, Arg) else given
    if value is None or isinstance(value, Pointer):
        return False
    if parameter.pointer_depth or not isinstance(bound, bytes):
        return True
    if as_carray(parameter) is not None and not isinstance(value, np.void | bytes):
        return False  # its one pointer is to the array that was passed
    suspects = [each for each in parameter.fields if each.kind in ("void", "struct")]
    parts = [bound[at : at + size * length] for at, _, size, length in suspects] or [bound]
    return any(map(any, parts))


@dataclass(slots=True)
class _Name:
    """Formats the signature only if there is an error to report."""

    prefix: str
    signature: object

    def __str__(self) -> str:
        return f"{self.prefix}{self.signature}"


def _in_order(kernel: object, parameters: list[Parameter], args: Arguments) -> Sequence[Any]:
    if not isinstance(args, Mapping):
        if len(args) != len(parameters):
            missing = ", ".join(map(str, parameters[len(args) :]))
            raise ArgumentError(
                f"{kernel} takes {len(parameters)} arguments, but got {len(args)}. "
                + (f"Add {missing}." if missing else "Leave out the rest.")
            )
        return args
    names = [each.name for each in parameters if each.name is not None]
    if len(names) < len(parameters):
        raise ArgumentError(f"{kernel}: its parameters' names are not known. Pass a tuple.")
    problems = [f"there is no parameter {name!r}" for name in args if name not in names]
    problems += [f"{name!r} is missing" for name in names if name not in args]
    if problems:
        raise ArgumentError(f"{kernel}: {', and '.join(problems)}. Pass each parameter once.")
    return [args[name] for name in names]


def _bind_value(
    uses: Uses, parameter: Parameter, given: Any, operands: list[Operand]
) -> int | bytes | Staged:
    """The parameter's value. The memory that it leads to is added to `operands`."""
    carray = as_carray(parameter) if parameter.kind == "struct" else None
    pointer = parameter if carray is None else carray.pointer
    value, mode = uses.unwrap(given, mode_of(pointer))
    may_point = parameter.pointer_depth > 0
    if may_point and value is None:
        return 0
    if may_point and isinstance(value, Pointer):
        uses.add_pointer(value, mode)
        operands.append(Operand(None))
        return value.address
    is_plain_value = not parameter.pointer_depth and isinstance(value, int | float | bytes)
    array = None if is_plain_value else uses.space.describe(value)
    if array is not None and (may_point or (carray is not None and array.on_device)):
        operands.append(Operand(array, pointer.kind == "void", mode is Mode.ATOMIC))
        if array.typed:
            check_array(pointer, array)
        strided = carray is not None or (isinstance(given, Arg) and given.strided)
        bound = _bind_array(uses, pointer, array, mode, strided)
        return bound if carray is None else carray.pack(array)
    if parameter.pointer_depth:
        raise Mismatch(
            f"has type {type(value).__name__}, but the kernel takes a pointer. {_remedy(value)}."
        )
    if array is not None:
        _check_by_value(parameter, array, carray)
        uses.by_value += (array,)
    elif not is_plain_value and uses.add_texture(value, mode):
        if parameter.size != 8 or parameter.kind != "uint":
            raise Mismatch(
                f"is a {type(value).__name__}, but the kernel takes {parameter.type_name}. "
                f"Declare the parameter cuda{type(value).__name__}_t."
            )
        operands.append(Operand(None))
        return int(value.ptr)
    return pack_value(parameter, uses.snapshots.get(id(value), value) if uses.snapshots else value)


def _bind_array(
    uses: Uses, pointer: Parameter, array: Array, mode: Mode | None, strided: bool
) -> int | Staged:
    writes = not pointer.const if mode is None else mode is not Mode.READ
    alignment = alignment_of(pointer)
    if writes and array.read_only:
        raise Mismatch(
            f"{array.read_only_text}, but the kernel may write to it. Pass an array that can be "
            "written. If the kernel only reads it, declare the parameter const, or pass "
            'aiogpu.Arg(x, access="read").'
        )
    if not array.on_device:
        # Each launch has its own copy of a host array, so no two can update one side by side.
        uses.add(array, Mode.UPDATE if writes else mode)
        if strided:
            return with_layout(array, writes, alignment)
        return Staged(array, writes, alignment)
    if array.strides is not None and not strided:
        is_fortran = gaps(array.shape[::-1], array.strides[::-1], array.dtype.itemsize) is None
        raise Mismatch(
            f"is {'in Fortran order' if is_fortran else 'a strided view'}, but the kernel gets "
            "only an address. Pass aiogpu.Arg(x, strided=True) if the kernel expects this layout, "
            "or else a C-contiguous copy."
        )
    if array.nbytes and array.address % alignment:
        raise Mismatch(
            f"starts at an address that is not a multiple of {alignment} bytes, "
            f"which {pointer.type_name} needs. Slice it elsewhere, or pass a copy."
        )
    uses.add(array, mode)
    if writes and mode is None:  # it is not ordered, but autograd must still hear of it
        uses.accesses.append((0, 0, Mode.UPDATE, array.tensor))
    return array.address


def _check_by_value(parameter: Parameter, array: Array, carray: CArray | None) -> None:
    if array.on_device:
        raise Mismatch(
            f"is a device array, but the kernel takes {parameter.type_name} by value. "
            "Download it, or make the parameter a pointer."
        )
    if carray is not None and not array.dtype.names:
        raise Mismatch("is a host array, but a CArray takes a device array. Upload it first.")


def _remedy(value: object) -> str:
    if type(value) is int:
        return "Wrap an address in aiogpu.Pointer" if value else "Pass None for a null pointer"
    return "Await it first" if inspect.isawaitable(value) else "Pass an array"
