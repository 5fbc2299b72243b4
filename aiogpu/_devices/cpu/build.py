"""Builds CUDA C++ into a shared library whose kernels are `aiogpu_cpu_entry` functions."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiogpu._devices.cpu.assembly import Assembly
from aiogpu._devices.cpu.options import translate
from aiogpu._devices.cpu.rewrite import rewrite
from aiogpu._devices.cpu.toolchain import Compiler
from aiogpu._errors import CompileError
from aiogpu._program.compiling import diagnosis, probe
from aiogpu._program.compiling.cache import cached
from aiogpu._program.compiling.scratch import temporary_directory
from aiogpu._program.compiling.toolkit import C_HEADERS
from aiogpu._program.source import Source, line_marker

_HERE = Path(__file__).parent
_INCLUDE = _HERE / "include"
_KERNEL_FLAGS = [
    "-O1",  # half the compile time of -O2, on a device that is not for speed
    "-fPIC",
    "-fno-semantic-interposition",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-math-errno",
    "-fno-strict-aliasing",  # kernels pun types freely
    "-fwrapv",
    "-ffp-contract=off",  # the same results on every host
    "-fdata-sections",  # how Assembly tells thread-locals
    "-fno-verbose-asm",  # comments would name symbols that the code does not use
    "-fno-lto",
    "-Werror=vla",  # NVRTC refuses these two
    "-Werror=register",
]
# -Bsymbolic keeps a kernel called `read`, or a global called `index`, from meaning libc's.
_LINK_FLAGS = ["-shared", "-Wl,-Bsymbolic,-z,defs,--as-needed"]


@dataclass(frozen=True, slots=True)
class Kernel:
    entry: str
    mangled_signature: str
    static_shared: int
    thread_bound: int | None
    cooperative: bool
    variables: list[str]
    """The symbols of the writable globals that it uses."""


@dataclass(frozen=True, slots=True)
class Build:
    library: bytes
    kernels: list[Kernel]
    """In the order of the names that were asked for."""
    variables: dict[str, int]
    """Sizes, by the linker's name."""


def build_module(compiler: Compiler, source: Source, names: Sequence[str]) -> Build:
    epilogue = probe.epilogue(names) + _entry_points(names)
    key = ("cpu module", compiler, _own_digest(), probe.prelude(), source.digest, epilogue)
    build = functools.partial(_compile, compiler, source, names)
    try:
        content = build() if source.computed_includes else cached(key, build)
    except CompileError as error:
        diagnosis.refuse_host_code(source, error.log)
        raise
    header, _, library = content.partition(b"\n")
    kernels, variables = json.loads(header)
    return Build(library, [Kernel(*kernel) for kernel in kernels], variables)


def build_executor(compiler: Compiler) -> bytes:
    def compile_executor() -> bytes:
        with scratch_directory() as directory:
            flags = ["-std=c++17", "-O2", "-fPIC", "-fno-exceptions", "-fno-lto", f"-I{_INCLUDE}"]
            if platform.machine() == "x86_64":
                flags.append("-fcf-protection=none")  # a shadow stack would not follow a switch
            files = [str(_HERE / "executor" / "executor.cpp"), "-o", "executor.so"]
            compiler.run([*flags, *_LINK_FLAGS, *files], "", directory, "aiogpu's executor")
            return (directory / "executor.so").read_bytes()

    return cached(("cpu executor", compiler, _own_digest()), compile_executor)


@contextlib.contextmanager
def scratch_directory() -> Iterator[Path]:
    try:
        with temporary_directory() as directory:
            yield directory
    except OSError as error:
        raise CompileError(
            f"The CPU device cannot write or load a module: {error}. Set TMPDIR to a directory "
            "that has room and is not mounted noexec."
        ) from error


def _compile(compiler: Compiler, source: Source, names: Sequence[str]) -> bytes:
    options = translate(source.options)
    flags = [f"-std={options.standard}", *_KERNEL_FLAGS]
    if "clang" in compiler.version:
        # Its suggestions would point at a good kernel's probe, and so get that kernel blamed.
        flags.append("-fno-spell-checking")
    directives = f"{options.directives}#include <aiogpu_cpu/configured.h>\n"
    text = probe.translation_unit(source, names, directives) + _entry_points(names)
    with scratch_directory() as scratch:
        directory = scratch / "work"
        directory.mkdir()
        # Our <cuda_fp16.h> must win over a toolkit's, but not over a "file.h" of the user's.
        own, search = source.write_headers(scratch)
        paths = [word for path in search for word in ("-iquote", path)]
        paths += [f"-I{path}" for path in (_INCLUDE, *search, C_HEADERS)]
        paths += ["-nostdinc", "-include", str(_INCLUDE / "aiogpu_cpu_prelude.h")]
        expanded = compiler.run([*flags, *paths, "-E", "-xc++", "-"], text, own, source.name)

        rewritten = rewrite(expanded, expanded.index(f'# 1 "{probe.OPTIONS_FILE}"'))
        # With this file at hand, the compiler quotes the lines that it complains of.
        (directory / "<source>").write_text(source.text or "", encoding="utf-8", errors="replace")
        arguments = [*flags, "-S", "-o", "-", "-xc++-cpp-output", "-"]
        code = compiler.run(arguments, rewritten.text, directory, source.name)

        # The loader would share a "unique" object, such as a template's static, between modules.
        code = code.replace("gnu_unique_object", "object")
        arguments = [*_LINK_FLAGS, "-o", "module.so", "-xassembler", "-"]
        compiler.run(arguments, code, directory, source.name)
        library = (directory / "module.so").read_bytes()

    assembly = Assembly(code)
    kernels = [
        Kernel(
            entry=(entry := f"__aiogpu_entry_{index}"),
            mangled_signature=assembly.target(f"__aiogpu_signature_{index}"),
            static_shared=assembly.shared_bytes(entry, rewritten.dynamic_arrays),
            thread_bound=assembly.thread_bound(entry),
            cooperative=assembly.synchronizes_grid(entry),
            variables=assembly.writable_variables(entry),
        )
        for index in range(len(names))
    ]
    header = json.dumps([list(map(dataclasses.astuple, kernels)), assembly.variables()])
    return header.encode() + b"\n" + library


def _entry_points(names: Sequence[str]) -> str:
    return "".join(
        f"{line_marker(f'<kernel {index}>')}"
        f'extern "C" int __aiogpu_entry_{index}(aiogpu_cpu_launch* __launch) {{ '
        f"return __aiogpu::__run<decltype(__aiogpu::__kernel(&{name})), &{name}>(__launch); }} "
        f"void* __aiogpu_signature_{index} = {probe.report_expression(index)};\n"
        for index, name in enumerate(names)
    )


@functools.cache
def _own_digest() -> str:
    """Covers this package's headers, flags and rewriting, for cache keys."""
    digest = hashlib.sha256()
    for path in sorted([*_HERE.rglob("*"), *C_HEADERS.iterdir()]):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()
