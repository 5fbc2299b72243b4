"""Learns the signatures of CuPy's kernels by compiling their source once more, with our probe."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from aiogpu._devices.cuda import symbols
from aiogpu._devices.cuda.loader import CudaLoader
from aiogpu._errors import CompileError
from aiogpu._program.binary.traits import Traits, read_traits
from aiogpu._program.compiling import nvrtc, probe
from aiogpu._program.names import build_with_valid_names
from aiogpu._program.signature import Signature
from aiogpu._program.source import Source

_REPORT_KERNEL = "aiogpu_report_kernel"
_REPORT_INDEX = re.compile(rf"_Z\d+{_REPORT_KERNEL}ILi(\d+)E")


@dataclass(frozen=True, slots=True)
class Probed:
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    traits: Traits = field(default_factory=Traits)


def probe_signatures(
    source: Source, names: Sequence[str], loader: CudaLoader, build_in_cupy: Callable[[str], int]
) -> Probed:
    """`build_in_cupy` builds other code with the same settings, and returns its `CUmodule`."""
    if source.text is None:
        return Probed()
    try:
        return build_with_valid_names(names, lambda valid: _with_nvrtc(source, valid, loader))
    except CompileError:
        pass
    # What needs nvcc, Jitify, linking or translate_cucomplex. This way costs a second load.
    try:
        return build_with_valid_names(names, lambda valid: _with_cupy(source, valid, build_in_cupy))
    except CompileError:
        return Probed()


def _with_nvrtc(source: Source, names: Sequence[str], loader: CudaLoader) -> Probed:
    options = tuple(each for each in source.options if not nvrtc.needs_linking(each))
    ptx, _ = loader.compile(replace(source, options=options), names)
    signatures = {name: entry.signature for name, entry in ptx.entries.items() if entry.signature}
    return Probed(signatures, read_traits(ptx.data))


def _with_cupy(source: Source, names: Sequence[str], build: Callable[[str], int]) -> Probed:
    """Only NVRTC tells mangled names, so each signature is put into the name of an empty kernel."""
    reports = [f"template <int, class> __global__ void {_REPORT_KERNEL}() {{}}"]
    reports += [
        f"template __global__ void {_REPORT_KERNEL}<{index}, {probe.signature_type(index)}>();"
        for index in range(len(names))
    ]
    module = build(probe.translation_unit(source, names) + "\n".join(reports) + "\n")
    signatures = {}
    for symbol in symbols.kernel_symbols(module) or ():
        if match := _REPORT_INDEX.match(symbol):
            name = names[int(match[1])]
            signatures[name] = probe.decode(source, name, symbol)
    return Probed(signatures)
