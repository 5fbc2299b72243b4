"""Translates NVRTC's options for the host compiler."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from aiogpu._errors import CompileError
from aiogpu._program.text.headers import split_forced_includes

_OPTION = re.compile(r"\s*(?:-([DU])\s*|--?([\w-]+)(?:=|\s+|\Z))(.*)", re.DOTALL)
_MACRO = re.compile(r"([A-Za-z_]\w*(?:\([\w\s,.]*\))?)(?:=([^\r\n]*))?")
# aiogpu's own headers need C++14.
_STANDARDS = {"c++03": "c++14", "c++11": "c++14"} | {s: s for s in ("c++14", "c++17", "c++20")}
# These tune code generation or diagnostics for a GPU. Anything else is refused, as NVRTC would.
_IGNORED = {
    "arch", "gpu-architecture", "dc", "device-c", "dw", "device-w", "rdc",
    "relocatable-device-code", "ewp", "extensible-whole-program", "G", "device-debug", "lineinfo",
    "generate-line-info", "dopt", "Ofc", "Ofast-compile", "Xptxas", "ptxas-options",
    "maxrregcount", "ftz", "prec-sqrt", "prec-div", "fmad", "use_fast_math",
    "extra-device-vectorization", "modify-stack-limit", "dlto", "dlink-time-opt", "gen-opt-lto",
    "optix-ir", "jump-table-density", "no-cache", "frandom-seed", "device-stack-protector",
    "no-source-include", "builtin-move-forward", "builtin-initializer-list", "pch", "create-pch",
    "use-pch", "pch-dir", "pch-verbose", "pch-messages", "instantiate-templates-in-pch", "w",
    "disable-warnings", "Wreorder", "Werror", "warning-as-error", "restrict", "default-device",
    "device-as-default-execution-space", "device-int128", "device-float128", "opt-info",
    "optimization-info", "err-no", "display-error-number", "no-err-no", "no-display-error-number",
    "diag-error", "diag-suppress", "diag-warn", "brief-diag", "brief-diagnostics", "time",
    "split-compile", "fdevice-syntax-only", "minimal", "fdevice-time-trace", "version-ident", "dQ",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class HostOptions:
    standard: str
    directives: str
    """Text to put just before the source. On the command line, -DT=1 would reach our headers."""


def translate(options: Sequence[str]) -> HostOptions:
    standard = "c++17"
    lines = []
    includes, others = split_forced_includes(options)
    for option in others:
        match = _OPTION.fullmatch(option)
        name, value = (match[1] or match[2], match[3]) if match else ("", "")
        macro = _MACRO.fullmatch(value)
        if name in ("D", "define-macro") and macro and _stays_on_its_line(value):
            lines.append(f"#define {macro[1]} {'1' if macro[2] is None else macro[2]}")
        elif name in ("U", "undefine-macro") and value.isidentifier():
            lines.append(f"#undef {value}")
        elif name == "std" and value in _STANDARDS:
            standard = _STANDARDS[value]
        elif name not in _IGNORED:
            raise CompileError(
                f"Cannot compile with the option {option!r}: it is unknown or malformed. Give each "
                "NVRTC option as one string, such as '-DN=4', '--std=c++17' or '--use_fast_math'."
            )
    return HostOptions(standard, "".join(f"{line}\n" for line in lines) + includes)


def _stays_on_its_line(definition: str) -> bool:
    code = re.sub(r'"(?:[^"\\]|\\.)*"|/\*.*?\*/', "", definition)
    return "/*" not in code and not code.rstrip().endswith("\\")
