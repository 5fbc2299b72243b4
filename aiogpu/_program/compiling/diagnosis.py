"""Says what to do about the usual reasons for a failed compile, on either device."""

import re
from collections.abc import Iterator

from aiogpu._errors import CompileError
from aiogpu._program.scan import blank_comments_and_literals
from aiogpu._program.source import Source

_HOST_CODE = re.compile(
    r"""\b(?:int|void|auto)\s+(?P<main>main)\s*\( | (?<!operator)(?P<launch><<<)
      | \b(?P<call>cuda(?:Malloc|Free|Memcpy|Memset|(?:Device|Stream)Synchronize)\w*)\s*\(""",
    re.VERBOSE,
)
_CONDITIONAL = re.compile(r"\s*#\s*(if|endif)")
_INCLUDE_GUARD = re.compile(r"\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b")
# As NVRTC, GCC and Clang put it.
_MISSING_HEADER = re.compile(
    r"""(?:cannot|could\ not)\ open\ source\ file\ "(.+?)"
      | fatal\ error:\ (?:(.+):\ No\ such\ file | '(.+)'\ file\ not\ found)""",
    re.VERBOSE,
)
_IN_LIBCUDACXX = {
    "array", "atomic", "bit", "bitset", "chrono", "complex", "concepts", "functional", "iterator",
    "limits", "numeric", "optional", "ratio", "span", "tuple", "type_traits", "utility", "variant",
}  # fmt: skip
_HOST_HEADER = re.compile(
    r"[a-z_]+|sys/\w+\.h|(?:std\w+|ctype|errno|inttypes|memory|omp|pthread|time|unistd)\.h"
)


def refuse_host_code(source: Source, log: str) -> None:
    """For a failed compile. Host code fills a log with errors that do not name their cause."""
    found: dict[str, int] = {}
    for number, line in _unconditional_lines(source.text or ""):
        for match in _HOST_CODE.finditer(line):
            what = "a <<<...>>> launch" if match["launch"] else f"{match[match.lastgroup or 0]}()"
            found.setdefault(what, number)
    if found:
        listed = ", ".join(f"{what} at line {number}" for what, number in [*found.items()][:3])
        raise CompileError(
            f"Cannot compile {source.name}: it has host code or launches kernels ({listed}). "
            "Remove the launches and the host functions, or put them under "
            "`#ifndef __CUDACC_RTC__`.",
            log,
            show_log=False,
        ) from None


def missing_header(log: str) -> str | None:
    match = _MISSING_HEADER.search(log)
    return match and match[match.lastindex or 0]


def header_advice(header: str) -> str:
    """For a header that is neither found nor one of CUDA's."""
    if header in _IN_LIBCUDACXX:
        return f"Kernels have no <{header}>. Use <cuda/std/{header}>, whose names are in cuda::std."
    if _HOST_HEADER.fullmatch(header):
        return f"<{header}> is for host code. Remove it, with the code that uses it."
    return f"Pass the directory of {header} in include_dirs=."


def _unconditional_lines(text: str) -> Iterator[tuple[int, str]]:
    """The numbered lines outside every #if, which the compiler is sure to have seen."""
    code = blank_comments_and_literals(text)
    depth, continued = -1 if _INCLUDE_GUARD.match(code) else 0, False
    for number, line in enumerate(code.split("\n"), start=1):
        if directive := _CONDITIONAL.match(line):
            depth += 1 if directive[1] == "if" else -1
        if continued or line.lstrip().startswith("#"):
            continued = line.endswith("\\")
        elif depth <= 0:
            yield number, line
