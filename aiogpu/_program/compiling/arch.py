"""GPU architectures: their names, and which chips run code that was built for one."""

import re
from collections.abc import Iterable

from aiogpu._errors import ArgumentError
from aiogpu._program.source import Image

_ARCH_OPTION = re.compile(r"(?:-arch|--gpu-architecture)[= ]\s*(.*)")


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
