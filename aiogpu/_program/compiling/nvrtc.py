"""Compiles CUDA C++ with NVRTC, which needs no GPU. `cuda.bindings` releases the GIL meanwhile."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from aiogpu._errors import CompileError
from aiogpu._program.binary import saved
from aiogpu._program.compiling import cache, diagnosis, probe, toolkit
from aiogpu._program.compiling.arch import arch_number, split_arch_option
from aiogpu._program.compiling.scratch import temporary_directory
from aiogpu._program.source import Entry, Image, Source
from aiogpu._program.text.headers import split_forced_includes

_NEEDS_LINKING = re.compile(
    r"-dc|--device-c|-dlto|--dlink-time-opt|(-rdc|--relocatable-device-code)=true"
)
_CUDA_HEADER = re.compile(r"crt/.+|mma\.h|cuda\w*\.h|cooperative_groups.*|math_constants\.h")
_HOST_ONLY_CCCL = re.compile(r"/_cccl/(?:thrust|cub/cub/device)/.*: (?:catastrophic )?error")


class _Refused(Exception):
    """NVRTC returned an error."""


def compile_images(source: Source, names: Sequence[str], arch: str) -> tuple[Image, ...]:
    """The PTX and then the cubin for an architecture such as "sm_90", through the disk cache."""
    (major, minor), known = version(), supported_archs()
    if arch_number(arch) not in known:
        raise CompileError(
            f"NVRTC {major}.{minor} cannot compile for {arch}. Choose one of "
            f"{', '.join(f'sm_{number}' for number in known)}, or install another CUDA version."
        )
    options = _options(source, arch)

    def build() -> bytes:
        return saved.encode_images(_compile(source, names, arch, options))

    compiler = ("nvrtc", major, minor, toolkit.fingerprint(), saved.VERSION, probe.prelude())
    key = (*compiler, source.digest, names, options)
    content = build() if source.computed_includes else cache.cached(key, build)
    return saved.decode(source.name, content).images


def needs_linking(option: str) -> bool:
    return _NEEDS_LINKING.fullmatch(option) is not None


def version() -> tuple[int, int]:
    """Raises `MissingPackage` unless everything that a compile needs is installed."""
    toolkit.cupy_directory()  # for its headers
    major, minor = _call("nvrtcVersion")
    return major, minor


def supported_archs() -> tuple[int, ...]:
    return tuple(_call("nvrtcGetSupportedArchs"))


@functools.cache
def _api() -> Any:
    api = toolkit.import_binding("nvrtc")
    try:
        api.nvrtcVersion()
    except RuntimeError as error:
        advice = toolkit.install_advice(toolkit.import_binding("driver").CUDA_VERSION // 1000)
        raise toolkit.MissingPackage(f"NVRTC was not found. To get it, {advice}") from error
    return api


def _call(function: str, *arguments: object) -> Any:
    status, *outputs = getattr(_api(), function)(*arguments)
    if status != 0:
        raise _Refused(status.name)
    return outputs[0] if len(outputs) == 1 else outputs


def _options(source: Source, arch: str) -> list[str]:
    options = split_arch_option(source.options)[1]
    if linking := list(filter(needs_linking, options)):
        raise CompileError(
            f"Cannot compile {source.name} with {linking[0]}, whose output needs linking. "
            "Drop the option, or pass a cupy.RawModule or a linked cubin."
        )
    if not any(option.startswith(("-std", "--std")) for option in options):
        options.append("--std=c++17")
    if not {"-default-device", "--device-as-default-execution-space"} & set(options):
        options.append("-default-device")  # as under CuPy, so that the same sources compile
    return [f"-arch={arch}", *options]


def _compile(
    source: Source, names: Sequence[str], arch: str, options: list[str]
) -> tuple[Image, ...]:
    with temporary_directory() as scratch:
        own, search = source.write_headers(scratch)
        # NVRTC searches beside the program, where it must find nothing that the cache key lacks.
        label = str(own / "aiogpu-module.cu")
        directives = ""
        if source.directory is not None:  # NVRTC's own --pre-include does not search there
            directives, options = split_forced_includes(options)
        text = probe.translation_unit(source, names, directives)
        arguments = [option.encode(errors="replace") for option in options]
        arguments += [b"-I" + os.fsencode(path) for path in (*search, *toolkit.include_dirs())]
        program = _call(
            "nvrtcCreateProgram", text.encode(errors="replace"), os.fsencode(label), 0, [], []
        )
        try:
            for index, name in enumerate(names):
                _call("nvrtcAddNameExpression", program, name.encode())
                _call("nvrtcAddNameExpression", program, probe.report_expression(index).encode())
            _call("nvrtcCompileProgram", program, len(arguments), arguments)
            return _images(program, source, names, arch)
        except _Refused as error:
            log = _output(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            log = log.replace(label, source.name).replace(str(scratch / "headers"), "")
            diagnosis.refuse_host_code(source, log)
            raise CompileError(
                f"Cannot compile {source.name}.{_advice(log)}", log or str(error)
            ) from None
        finally:
            _call("nvrtcDestroyProgram", program)


def _images(program: object, source: Source, names: Sequence[str], arch: str) -> tuple[Image, ...]:
    def symbol(expression: str) -> str:
        return str(_call("nvrtcGetLoweredName", program, expression.encode()).decode())

    entries = {
        name: Entry(symbol(name), probe.decode(source, name, symbol(probe.report_expression(i))))
        for i, name in enumerate(names)
    }
    ptx, cubin = _output(program, "PTX").rstrip(b"\0"), _output(program, "CUBIN")
    return Image("ptx", ptx, arch, entries), Image("cubin", cubin, arch, entries)


def _output(program: object, kind: str) -> bytes:
    content = bytearray(_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, content)
    return bytes(content)


def _advice(log: str) -> str:
    header, major = diagnosis.missing_header(log), version()[0]
    if _HOST_ONLY_CCCL.search(log) and (header or "in JIT mode" in log):
        return (
            " NVRTC cannot compile Thrust's algorithms and containers, such as <thrust/sort.h>, or "
            "<cub/device/...>. Use cub::Block... and cub::Warp... from <cub/cub.cuh>."
        )
    if header and _CUDA_HEADER.fullmatch(header):
        package = f"cuda-toolkit[{toolkit.extras(major)}]=={major}.*"
        return f' For CUDA\'s own headers, pip install "{package}". For yours, pass include_dirs=.'
    return f" {diagnosis.header_advice(header)}" if header else ""
