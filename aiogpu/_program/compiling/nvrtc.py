"""Compiles CUDA C++ with CuPy's NVRTC binding, which releases the GIL and needs no GPU."""

import functools
import importlib
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiogpu._devices.cuda.discovery import import_nvrtc
from aiogpu._errors import CompileError
from aiogpu._program.binary import saved
from aiogpu._program.compiling import cache, probe
from aiogpu._program.compiling.ahead_of_time import arch_number, split_arch_option
from aiogpu._program.source import Entry, Image, Source
from aiogpu._program.text.headers import split_forced_includes

_NEEDS_LINKING = re.compile(
    r"-dc|--device-c|-dlto|--dlink-time-opt|(-rdc|--relocatable-device-code)=true"
)


def compile_images(source: Source, names: Sequence[str], arch: str) -> tuple[Image, ...]:
    """The PTX and then the cubin for an architecture such as "sm_90", through the disk cache."""
    import_nvrtc()
    known = supported_archs()
    if arch_number(arch) not in known:
        raise CompileError(
            f"NVRTC {'.'.join(map(str, version()))} cannot compile for {arch}. Choose one of "
            f"{', '.join(f'sm_{number}' for number in known)}, or install another CUDA version."
        )
    options = _options(source, arch)

    def build() -> bytes:
        return saved.encode(Source("", text="", images=_compile(source, names, arch, options)))

    key = ("nvrtc", saved.VERSION, _toolchain(), probe.prelude(), source.digest, names, options)
    content = build() if source.computed_includes else cache.cached(key, build)
    return saved.decode(source.name, content).images


def version() -> tuple[int, int]:
    major, minor = import_nvrtc().getVersion()
    return major, minor


def supported_archs() -> tuple[int, ...]:
    return tuple(import_nvrtc().getSupportedArchs())


@functools.cache
def toolkit_headers() -> str | None:
    """The directory of cuda_fp16.h and its like, found as CuPy finds it."""
    directory: str | None = _pathfinder().find_nvidia_header_directory("cudart")
    return directory


def _pathfinder() -> Any:
    return importlib.import_module("cuda.pathfinder")  # comes with CuPy, so it may be absent


@functools.cache
def _system_include_dirs() -> tuple[str, ...]:
    import cupy

    bundled = Path(cupy.__file__).parent / "_core" / "include"
    cccl = [bundled / "cupy" / "_cccl" / part for part in ("cub", "thrust", "libcudacxx")]
    return tuple(str(path) for path in (*cccl, bundled, toolkit_headers()) if path is not None)


@functools.cache
def _toolchain() -> tuple[object, ...]:
    """Changes with the compiler or its headers. A patch release keeps NVRTC's version number."""
    import cupy

    paths = [_pathfinder().load_nvidia_dynamic_lib("nvrtc").abs_path, *_system_include_dirs()]
    stamps = [(path, os.stat(path).st_mtime_ns) for path in paths if path and os.path.exists(path)]
    return version(), cupy.__version__, *stamps


def _options(source: Source, arch: str) -> list[str]:
    options = split_arch_option(source.options)[1]
    linking = [option for option in options if _NEEDS_LINKING.fullmatch(option)]
    if linking and source.foreign is None:
        raise CompileError(
            f"Cannot compile {source.name} with {linking[0]}, whose output needs linking. "
            "Drop the option, or pass a cupy.RawModule or a linked cubin."
        )
    if not any(option.startswith(("-std", "--std")) for option in options):
        options.append("--std=c++17")
    if not {"-default-device", "--device-as-default-execution-space"} & set(options):
        options.append("-default-device")  # as under CuPy, so that the same sources compile
    return [f"-arch={arch}", *(option for option in options if option not in linking)]


def _compile(
    source: Source, names: Sequence[str], arch: str, options: list[str]
) -> tuple[Image, ...]:
    nvrtc = import_nvrtc()
    with tempfile.TemporaryDirectory(prefix="aiogpu-") as scratch:
        own, search = source.write_headers(Path(scratch))
        include_dirs = [*search, *_system_include_dirs()]
        # NVRTC searches beside the program, where it must find nothing that the cache key lacks.
        label = str(own / "aiogpu-module.cu")
        directives = ""
        if source.directory is not None:  # NVRTC's own --pre-include does not search there
            directives, options = split_forced_includes(options)
        text = probe.translation_unit(source, names, directives)
        try:
            program = nvrtc.createProgram(text, label, (), ())
        except UnicodeError:
            raise CompileError(
                f"Cannot compile {source.name!a}: NVRTC takes only UTF-8 paths. Rename its folder."
            ) from None
        try:
            for index, name in enumerate(names):
                nvrtc.addNameExpression(program, name)
                nvrtc.addNameExpression(program, probe.report_expression(index))
            nvrtc.compileProgram(program, [*options, *(f"-I{path}" for path in include_dirs)])
            return _images(nvrtc, program, source, names, arch)
        except (nvrtc.NVRTCError, UnicodeError) as error:
            log = _log(nvrtc, program).replace(label, source.name) or str(error)
            log = log.replace(os.path.join(scratch, "headers"), "")
            raise CompileError(f"Cannot compile {source.name}.{_advice(log)}", log) from None
        finally:
            nvrtc.destroyProgram(program)


def _images(
    nvrtc: Any, program: int, source: Source, names: Sequence[str], arch: str
) -> tuple[Image, ...]:
    entries = {}
    for index, name in enumerate(names):
        report = nvrtc.getLoweredName(program, probe.report_expression(index))
        entries[name] = Entry(
            nvrtc.getLoweredName(program, name), probe.decode(source, name, report)
        )
    # getCUBIN takes the last byte for a terminator. It is the top byte of a small ELF field.
    cubin = nvrtc.getCUBIN(program) + b"\0"
    return Image("ptx", nvrtc.getPTX(program), arch, entries), Image("cubin", cubin, arch, entries)


def _log(nvrtc: Any, program: int) -> str:
    try:
        return str(nvrtc.getProgramLog(program)).strip()
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace").strip()


def _advice(log: str) -> str:
    if not re.search(r"(cannot|could not) open source file", log):
        return ""
    if toolkit_headers() is None:
        package = f"cuda-toolkit[cudart]=={version()[0]}.*"
        return f' For CUDA\'s own headers, pip install "{package}". For yours, pass include_dirs=.'
    return " Pass your headers' directory in include_dirs=. NVRTC has no host headers."
