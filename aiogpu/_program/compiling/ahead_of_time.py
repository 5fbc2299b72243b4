"""Compiles a source for chosen architectures, with no device, for saving."""

import re
from collections.abc import Callable, Iterable, Sequence

from aiogpu._errors import AiogpuError, ArgumentError, CompileError
from aiogpu._program.names import build_with_valid_names
from aiogpu._program.source import Image, Source

Compiler = Callable[[Source, Sequence[str], str], Sequence[Image]]
"""Gives the PTX and the cubin of a source's named kernels for an architecture such as "sm_90"."""

Arch = str | int | Iterable[str | int] | None

# PTX runs on later chips too, so the default is the first of these that the source compiles for.
# Both CUDA 12 and CUDA 13 know them all.
_DEFAULT_ARCHS = ("sm_75", "sm_80", "sm_90")
_ARCH_OPTION = re.compile(r"(?:-arch|--gpu-architecture)[= ]\s*(.*)")


class NoCompiler(AiogpuError):
    """NVRTC is not installed."""


_compiler: Compiler


def use_compiler(compiler: Compiler) -> None:
    global _compiler
    _compiler = compiler


def arch_name(arch: object) -> str:
    """`sm_90` for 90, "9.0", "sm_90" or "compute_90"."""
    match = re.fullmatch(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d[af]?)", str(arch), re.ASCII)
    if match is None:
        raise ArgumentError(f"{arch!r} is not a GPU architecture. Name one such as 'sm_90'.")
    return f"sm_{match[1]}{match[2]}"


def arch_number(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def split_arch_option(options: Iterable[str]) -> tuple[str | None, list[str]]:
    """The architecture that `options` ask for, and the other options."""
    arch, others = None, []
    for option in options:
        if match := _ARCH_OPTION.fullmatch(option):
            arch = arch_name(match[1])
        else:
            others.append(option)
    return arch, others


def runs_on(image: Image, chip: int) -> bool:
    """Whether the image can run on a chip, such as 90."""
    if image.arch is None:
        return True
    built = arch_number(image.arch)
    if image.arch.endswith("a"):
        return built == chip
    if image.kind == "ptx" and not image.arch.endswith("f"):
        return built <= chip
    return built <= chip and built // 10 == chip // 10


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
    images = build_with_valid_names(names, lambda valid: _compiler(source, valid, arch))
    for name in names:
        if name not in images[0].entries and name not in source.kernel_names:
            _compiler(source, [name], arch)  # the user named it, so raise the compiler's reason
    return tuple(images)
