"""Compiles a source for chosen architectures, with no device, for saving."""

from collections.abc import Iterable, Sequence

from aiogpu._errors import CompileError
from aiogpu._program.compiling import nvrtc
from aiogpu._program.compiling.arch import arch_name, split_arch_option
from aiogpu._program.names import build_with_valid_names
from aiogpu._program.source import Image, Source

Arch = str | int | Iterable[str | int] | None

# PTX runs on later chips too, so the default is the first of these that the source compiles for.
# Both CUDA 12 and CUDA 13 know them all.
_DEFAULT_ARCHS = ("sm_75", "sm_80", "sm_90")


def build_images(source: Source, names: Sequence[str], arch: Arch) -> tuple[Image, ...]:
    """PTX and a cubin for each architecture, with those of `names` that the source has."""
    given = list(arch) if isinstance(arch, Iterable) and not isinstance(arch, str) else [arch]
    chosen = [name for name in given if name is not None]
    if not chosen and (from_options := split_arch_option(source.options)[0]):
        chosen = [from_options]
    if chosen:
        archs = dict.fromkeys(map(arch_name, chosen))
        return tuple(image for name in archs for image in _build(source, names, name))
    for name in _DEFAULT_ARCHS[:-1]:
        try:
            return _build(source, names, name)
        except CompileError:
            continue
    return _build(source, names, _DEFAULT_ARCHS[-1])


def _build(source: Source, names: Sequence[str], arch: str) -> tuple[Image, ...]:
    images = build_with_valid_names(names, lambda valid: nvrtc.compile_images(source, valid, arch))
    for name in names:
        if name not in images[0].entries and name not in source.kernel_names:
            nvrtc.compile_images(source, [name], arch)  # the user named it, so raise the reason
    return images
