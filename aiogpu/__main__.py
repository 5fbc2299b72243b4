"""The command line: `aiogpu info`, `aiogpu compile` and `aiogpu inspect`."""

import argparse
import json
import os
import platform
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from aiogpu._devices.cpu.loader import CpuLoader
from aiogpu._devices.cuda import discovery, driver
from aiogpu._devices.library import Library
from aiogpu._errors import AiogpuError, ArgumentError
from aiogpu._program.binary import declared
from aiogpu._program.compiling import nvrtc, toolkit
from aiogpu._program.compiling.cache import cache_directory
from aiogpu._program.module import Module
from aiogpu._program.signature import Signature
from aiogpu._third_party import torch_internals, triton_internals

Report = dict[str, Any]


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default")
            warnings.showwarning = lambda message, *_: print(f"aiogpu: {message}", file=sys.stderr)
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        return 1
    except (AiogpuError, OSError) as error:
        print(f"aiogpu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aiogpu", description="Build and examine GPU modules.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="show devices, versions and what is missing")
    build = commands.add_parser("compile", help="compile a file into a saved module, with no GPU")
    inspect = commands.add_parser("inspect", help="list a file's kernels and their signatures")
    info.set_defaults(run=_info)
    build.set_defaults(run=_compile)
    inspect.set_defaults(run=_inspect)
    build.add_argument("-o", "--output", required=True, help="OUT.aiogpu, or OUT.ptx for PTX alone")
    for command in (build, inspect):
        command.add_argument("file", help="CUDA C++, PTX, a cubin, a fatbin or a saved module")
        for flags, metavar, text in (
            (("--arch",), "ARCH", "an architecture such as sm_90"),
            (("-k", "--kernel"), "NAME", "a template instance to include, such as 'scale<float>'"),
            (("-I", "--include-dir"), "DIR", "a directory of headers"),
            (("-D", "--define"), "NAME=VALUE", "a macro"),
            (("--option",), "OPTION", "an NVRTC option, as in --option=--use_fast_math"),
            (("--signature",), "NAME=LIST", "a compiled kernel's parameters: 'f=float* x, int n'"),
        ):
            command.add_argument(
                *flags, action="append", default=[], metavar=metavar, help=f"{text}; repeatable"
            )
    for command in (info, inspect):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _info(options: argparse.Namespace) -> None:
    report: Report = {
        "aiogpu": toolkit.installed_version("aiogpu"),
        "python": platform.python_version(),
        "numpy": toolkit.installed_version("numpy"),
        "cupy": None,
        "nvrtc": None,
        "driver": None,
        "torch": toolkit.installed_version("torch"),
        "triton": toolkit.installed_version("triton"),
        "cache": str(cache_directory()),
        "devices": [],
        "problems": [],
    }
    for survey in (_survey_compiler, _survey_gpus, _survey_versions, _survey_cpu):
        try:
            survey(report)
        except AiogpuError as error:
            if str(error) not in report["problems"]:
                report["problems"].append(str(error))
    if options.json:
        print(json.dumps(report, indent=2))
        return
    for key in ("aiogpu", "python", "numpy", "cupy", "nvrtc", "driver", "torch", "triton", "cache"):
        print(f"{key:8}{report[key] or 'not found'}")
    for device in report["devices"]:
        facts = [device["name"], f"{device['total_memory'] / 2**30:.1f} GiB"]
        if device["device"] != "cpu":
            facts.append("sm_{}{}".format(*device["compute_capability"]))
            facts.append(f"{device['multiprocessors']} multiprocessors")
        print(f"{device['device']:8}{', '.join(facts)}")
    for problem in report["problems"]:
        print(f"\n{problem}")


def _survey_compiler(report: Report) -> None:
    report["cupy"] = discovery.require_cupy()
    major, minor = nvrtc.version()
    report["nvrtc"] = f"{major}.{minor}"
    if set(cupys := toolkit.installed_cupys()) - {f"cupy-cuda{major}x"}:
        raise AiogpuError(
            f"The packages are for different versions of CUDA: {', '.join(cupys)} and NVRTC "
            f"{major}.{minor}. To make them agree, {toolkit.install_advice()}"
        )
    if toolkit.cuda_headers() is None:
        raise AiogpuError(f"CUDA's headers were not found: {toolkit.install_advice(major)}")
    if missing := toolkit.missing_libraries():
        raise AiogpuError(
            f"Your kernels can run, but CuPy cannot load {', '.join(missing)}. "
            f"{toolkit.libraries_advice()}"
        )


def _survey_gpus(report: Report) -> None:
    if not discovery.auto_means_gpu():
        raise AiogpuError("No NVIDIA GPU is visible, so kernels run on the CPU device.")
    count = discovery.start_driver()
    report["driver"] = "CUDA {}.{}".format(*driver.version())
    for ordinal in range(count):
        properties = asdict(discovery.read_properties(ordinal))
        report["devices"].append({"device": f"cuda:{ordinal}", **properties})
    for ordinal in range(count):
        discovery.require_cuda(ordinal)


def _survey_versions(report: Report) -> None:
    refused = "launch refuses its kernels"
    for package, known, if_older, if_newer in (
        ("torch", torch_internals, "capture cannot make graphs with it", "it is untested"),
        ("triton", triton_internals, refused, refused),
    ):
        release = tuple(map(int, re.findall(r"\d+", report[package] or "")[:2]))
        if release and not known.OLDEST <= release <= known.NEWEST:
            effect = if_older if release < known.OLDEST else if_newer
            supported = "{}.{} to {}.{}".format(*known.OLDEST, *known.NEWEST)
            report["problems"].append(
                f"{package} {report[package]} is not supported: {effect}. Install a version from "
                f'{supported}, as `pip install ".[{package}]"` does in a clone of aiogpu.'
            )


def _survey_cpu(report: Report) -> None:
    loader = CpuLoader()
    Library(loader).load(Module("__global__ void nothing() {}"))  # needs the host's compiler
    report["devices"].append({"device": "cpu", **asdict(loader.properties)})


def _compile(options: argparse.Namespace) -> None:
    module = _open(options)
    if os.path.exists(options.output) and os.path.samefile(options.file, options.output):
        raise ArgumentError(f"{options.output} is the input file. Choose another output.")
    if module._source.text is not None:
        nvrtc.version()  # without it, `save` would settle for the source alone
        _require_kernels(module, options)
    module.save(options.output, arch=_archs(options))


def _require_kernels(module: Module, options: argparse.Namespace) -> None:
    images = module._compiled(_archs(options)).images if options.kernel else ()
    for name in options.kernel:
        if not any(module[name].name in image.entries for image in images):
            raise ArgumentError(
                f"As compiled, {options.file} has no kernel {name!r}. If an #if leaves it out, "
                "pass the -D or the --arch that it needs."
            )


def _inspect(options: argparse.Namespace) -> None:
    module = _open(options)
    source = module._source
    signatures: dict[str, Signature | None] = {}
    try:
        entries = module._compiled(_archs(options)).images[0].entries
    except toolkit.MissingPackage:
        library = Library(CpuLoader())  # the host's compiler gives the same signatures
        signatures = {k.name: library.function(k).signature for k in library.load(module)}
    else:
        signatures = {name: entry.signature for name, entry in entries.items()}
    for name, text in source.declared.items():
        stated, real = declared.parse(name, text), signatures.get(name)
        signatures[name] = stated if real is None else declared.fit(stated, real)
    templates = [name for name, kernel in source.outline.kernels.items() if kernel.template]
    report = {
        "file": source.name,
        "source": source.text is not None,
        "options": source.options,
        "images": [{"kind": i.kind, "arch": i.arch, "size": len(i.data)} for i in source.images],
        "kernels": [_describe(name, signature) for name, signature in signatures.items()],
        "templates": templates,
        "globals": source.outline.variables,
    }
    print(json.dumps(report, indent=2) if options.json else _format_inspection(report))


def _describe(name: str, signature: Signature | None) -> Report:
    if signature is None:
        return {"name": name, "signature": None, "parameters": None}
    parameters = [{**asdict(each), "size": each.size} for each in signature.parameters]
    return {"name": name, "signature": str(signature), "parameters": parameters}


def _format_inspection(report: Report) -> str:
    contents = ["source"] if report["source"] else []
    contents += [f"{image['kind']} {image['arch'] or ''}".strip() for image in report["images"]]
    rows = [("holds", ", ".join(contents))]
    rows += [("option", option) for option in report["options"]]
    rows += [("kernel", kernel["signature"] or kernel["name"]) for kernel in report["kernels"]]
    rows += [("template", name) for name in report["templates"]]
    rows += [("global", name) for name in report["globals"]]
    if contents == ["fatbin"]:
        rows.append(("note", "only a GPU's driver can list a fatbin's kernels"))
    return "\n".join(f"{label:10}{text}" for label, text in rows)


def _open(options: argparse.Namespace) -> Module:
    for signature in options.signature:
        if "=" not in signature:
            raise ArgumentError(f"--signature is {signature!r}. Write it as 'f=float* x, int n'.")
    module = Module.from_file(
        options.file,
        options=[*(f"-D{macro}" for macro in options.define), *options.option],
        include_dirs=options.include_dir,
        signatures=dict(signature.split("=", 1) for signature in options.signature),
    )
    for name in options.kernel:
        module[name]
    return module


def _archs(options: argparse.Namespace) -> list[str]:
    return [arch.strip() for listed in options.arch for arch in listed.split(",")]


if __name__ == "__main__":
    sys.exit(main())
