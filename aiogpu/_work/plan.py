"""Lays out a kernel's parameters once, so that native code can bind its usual arguments."""

from dataclasses import dataclass, replace

import numpy as np

from aiogpu._program.function import Function
from aiogpu._program.module import Kernel
from aiogpu._program.signature import Parameter
from aiogpu._program.source import Source
from aiogpu._program.usage import with_usage
from aiogpu._pump import Mode, ParameterKind, Plan
from aiogpu._work.elements import usual_format
from aiogpu._work.values import DLPACK_FORMATS

_SCALARS = {
    "bool": (ParameterKind.BOOL, "b"),
    "int": (ParameterKind.SIGNED, "i"),
    "uint": (ParameterKind.UNSIGNED, "u"),
    "float": (ParameterKind.FLOAT, "f"),
}
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_DLPACK_CODES |= {name: code for code, name in DLPACK_FORMATS.items()}

_Element = tuple[object, int, int]
"""As `ElementType` in the pump. No value has Ellipsis for its type or its dtype."""


@dataclass(frozen=True, slots=True)
class Target:
    """What a plan needs to know of a device."""

    array_type: type
    ordinal: int
    """The GPU's number, or -1 where device arrays are NumPy's."""
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]


def passed_parameters(function: Function) -> list[Parameter]:
    return [each for each in function.signature.parameters if not is_token(each)]


def is_token(parameter: Parameter) -> bool:
    return parameter.kind == "token" and not parameter.pointer_depth


def mode_of(parameter: Parameter) -> Mode:
    return Mode.READ if parameter.const else Mode.STORE if parameter.only_stored else Mode.UPDATE


def state_address(kernel: Kernel) -> int:
    """Stands for the globals that kernels change. The byte before it stands for all globals."""
    return id(kernel.module._source.state_owner(kernel.module)) + 1


def make_plan(kernel: Kernel, source: Source, function: Function, target: Target) -> Plan:
    function = replace(function, signature=with_usage(function.signature, source.outline))
    layouts, offsets, token_offsets = [], [], []
    end = 0
    for parameter in function.signature.parameters:
        alignment = max(parameter.alignment, 1)
        offset = -(-end // alignment) * alignment
        end = offset + parameter.size
        offsets.append(offset)
        if is_token(parameter):
            token_offsets.append(offset)
            continue
        kind, element = _usual_value(parameter)
        whole_size = 8 if parameter.pointer_depth > 1 else max(parameter.element_size, 1)
        elements = element, whole_size, alignment_of(parameter)
        access = mode_of(parameter), parameter.holds_pointers
        layouts.append((kind, offset, parameter.size, *elements, *access))
    return Plan(
        name=kernel.name,
        handle=function.handle,
        layouts=layouts,
        offsets=offsets,
        token_offsets=token_offsets,
        parameter_bytes=end,
        limits=(
            function.max_threads,
            function.best_block,
            function.max_dynamic_shared,
            target.max_block,
            target.max_grid,
        ),
        function=function,
        device_array_type=target.array_type,
        host_array_type=np.ndarray,
        ordinal=target.ordinal,
        module_address=id(kernel.module),
        state_address=state_address(kernel),
    )


def alignment_of(parameter: Parameter) -> int:
    """What the address passed to a pointer must be a multiple of."""
    if parameter.pointer_depth > 1:
        return 8
    return max(parameter.element_alignment, 1) if parameter.pointer_depth else 1


def _usual_value(parameter: Parameter) -> tuple[ParameterKind, _Element]:
    if parameter.pointer_depth:
        return ParameterKind.ARRAY, _usual_element(parameter)
    if parameter.kind in _SCALARS and parameter.lanes == 1 and parameter.size <= 8:
        kind, code = _SCALARS[parameter.kind]
        return kind, (np.dtype(f"{code}{parameter.size}").type, 0, 0)
    return ParameterKind.OTHER, (..., 0, 0)


def _usual_element(pointer: Parameter) -> _Element:
    if pointer.pointer_depth == 1 and pointer.kind == "void":
        return ..., 0, 0
    if (usual := usual_format(pointer)) is None:
        return ..., 0, 1
    return element_type(*usual)


def element_type(name: str, size: int) -> _Element:
    """How native code knows an array of the named dtype."""
    code = _DLPACK_CODES.get(name if name in _DLPACK_CODES else name.rstrip("0123456789"), 255)
    # NumPy has bfloat16 and the 8-bit floats only once ml_dtypes is imported.
    return np.dtype(name) if name in np.sctypeDict else ..., 256 * code + 8 * size, size
