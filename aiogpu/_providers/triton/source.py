"""One specialization of a Triton kernel, which Triton compiles when a device first needs it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from aiogpu._devices.cuda.loader import CudaLoader, CudaProgram
from aiogpu._errors import CompileError
from aiogpu._program.binary import images
from aiogpu._program.signature import Kind, Parameter, Signature
from aiogpu._program.source import Entry, Image, ProvidedSource
from aiogpu._providers.triton.arguments import DIVISIBLE, DIVISOR, Key, TupleKey
from aiogpu._providers.triton.writes import Writes, find_writes
from aiogpu._third_party.triton_internals import SCRATCH_NAMES, Binary, Jit

_KINDS: dict[str, tuple[Kind, str]] = {
    "i": ("int", "int"),
    "u": ("uint", "uint"),
    "fp": ("float", "float"),
    "bf": ("bfloat16", "bfloat"),
}
_FLOAT8_NAMES = {"fp8e4nv": "__nv_fp8_e4m3", "fp8e5": "__nv_fp8_e5m2"}


@dataclass(slots=True)
class Specialization:
    """A launch's keys, in the form that Triton's compiler takes."""

    types: dict[str, Any] = field(default_factory=dict)
    constants: dict[tuple[int, ...], Any] = field(default_factory=dict)
    divisors: dict[tuple[int, ...], int] = field(default_factory=dict)
    parameters: list[Parameter] = field(default_factory=list)
    """Those of the compiled kernel, without the scratch pointers."""
    options: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, key: Key, value: Any, *, const: bool) -> None:
        """Add the function's next parameter. `const` is whether it is annotated tl.const."""
        self.types[name] = self._type(name, (len(self.types),), key, value, const)

    def _type(self, name: str, path: tuple[int, ...], key: Key, value: Any, const: bool) -> Any:
        if isinstance(key, TupleKey):
            items = [
                self._type(f"{name}[{index}]", (*path, index), each, value[index], const)
                for index, each in enumerate(key.items)
            ]
            return getattr(key.kind, "_make", tuple)(items)
        if not isinstance(key, str):
            self.constants[path] = 1 if type(key) is int and key == 1 else value
            return "constexpr"
        type_name, divisible = key.removesuffix(DIVISIBLE), key.endswith(DIVISIBLE)
        if divisible:
            self.divisors[path] = DIVISOR
        parameter = _parameter(name, type_name, divisible)
        self.parameters.append(_as_const(parameter) if const else parameter)
        return type_name.replace("*", "*k") if const else type_name


@dataclass(frozen=True, slots=True)
class Compiled:
    image: Image
    signature: Signature
    threads: int
    shared: int
    writes_computed_addresses: bool
    casts_addresses: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class TritonSource(ProvidedSource):
    jit: Jit
    specialization: Specialization
    compiled: dict[int, Compiled] = field(default_factory=dict)
    """By compute capability, such as 90."""

    def compile(self, chip: int) -> Compiled:
        """Blocks. It needs no GPU."""
        if chip not in self.compiled:
            self.compiled[chip] = self._describe(self._run_compiler(chip), chip)
        return self.compiled[chip]

    def load(self, loader: CudaLoader, names: Sequence[str]) -> CudaProgram:
        compiled = self.compile(loader.chip)
        program = loader.load_image(self, compiled.image, names)
        function, options = program.functions[self.name], self.specialization.options
        for resource, needed, limit in (
            ("bytes of shared memory", compiled.shared, function.max_dynamic_shared),
            ("threads in a block", compiled.threads, function.max_threads),
        ):
            if needed > limit:
                raise CompileError(
                    f"The Triton kernel {self.name} needs {needed} {resource}, but can have "
                    f"{limit}. Use smaller blocks, or lower num_stages or num_warps."
                )
        blocks = options.get("num_ctas", 1)
        function = replace(
            function,
            compiled_shape=(compiled.threads, compiled.shared),
            cooperative=bool(options.get("launch_cooperative_grid")),
            cluster=(blocks, 1, 1) if blocks > 1 else None,
            uses_state=False,  # its only globals are the texts of prints and assertions
            casts_addresses=compiled.casts_addresses,
        )
        return replace(program, functions={self.name: function})

    def _run_compiler(self, chip: int) -> Binary:
        wanted = self.specialization
        try:
            return self.jit.compile(
                wanted.types, wanted.constants, wanted.divisors, wanted.options, chip
            )
        except Exception as error:  # Triton raises many kinds, AssertionError among them
            raise CompileError(f"Triton cannot compile {self.name}.", _log(error)) from error

    def _describe(self, binary: Binary, chip: int) -> Compiled:
        parameters = self.specialization.parameters
        if binary.needs_scratch:
            raise CompileError(
                f"The Triton kernel {self.name} needs memory from Triton's allocator, as "
                "tl.make_tensor_descriptor does. Call it inside capture or run."
            )
        everything = Writes(frozenset(range(len(parameters))), computed_addresses=True)
        writes = everything if binary.ir is None else find_writes(binary.ir)
        own = [
            replace(each, only_stored=i in writes.only_stored)
            if i in writes.parameters
            else _as_const(each)
            for i, each in enumerate(parameters)
        ]
        scratch = [_parameter(name, "u64", divisible=False) for name in SCRATCH_NAMES]
        signature = Signature(self.name, (*own, *scratch))
        (built,) = images.read_cubin(self.name, binary.cubin).entries.values()
        if built.signature is None or _sizes(built.signature) != _sizes(signature):
            raise CompileError(
                f"This version of Triton compiled {signature} as {built.signature}. "
                "Call the kernel inside capture or run."
            )
        entries = {self.name: Entry(binary.symbol, signature)}
        return Compiled(
            Image("cubin", binary.cubin, f"sm_{chip}", entries),
            signature,
            binary.threads,
            binary.shared,
            writes.computed_addresses,
            writes.casts_addresses,
        )


def _sizes(signature: Signature) -> list[int]:
    return [each.size for each in signature.parameters]


def _parameter(name: str, type_name: str, divisible: bool) -> Parameter:
    element, depth = type_name.lstrip("*"), type_name.count("*")
    match = re.match(r"(i|u|fp|bf)(\d+)", element)
    assert match is not None, type_name
    (kind, stem), size = _KINDS[match[1]], max(int(match[2]) // 8, 1)
    spelled = f"{stem}{match[2]}"
    if element == "u1":
        kind, spelled = "bool", "bool"
    elif element.startswith("fp8"):
        kind, spelled = "struct", _FLOAT8_NAMES.get(element, element)
    # The binder then holds every address to the alignment that the code was compiled for.
    alignment = DIVISOR if depth and divisible else size
    return Parameter(name, spelled + "*" * depth, kind, size, alignment, pointer_depth=depth)


def _as_const(parameter: Parameter) -> Parameter:
    if parameter.const or not parameter.pointer_depth:
        return parameter
    return replace(parameter, type_name=f"const {parameter.type_name}", const=True)


def _log(error: BaseException | None) -> str:
    """Triton chains one error for each function between the kernel and the fault."""
    parts = []
    while error is not None:
        parts.append(str(error).strip() or repr(error))
        error = error.__cause__
    return "\n\n".join(parts)
