"""What we use of Triton beyond its documented API. Importing this does not import Triton.

PyTorch decides which Triton is installed, so `take_apart` checks the version.
"""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from aiogpu._errors import ArgumentError

OLDEST, NEWEST = (3, 6), (3, 9)

SCRATCH_NAMES = ("global_scratch", "profile_scratch")
"""Triton adds these pointers after a kernel's own parameters."""

_dtype_name = functools.lru_cache(maxsize=256)(str)  # NumPy takes microseconds over it


class Declared(NamedTuple):
    """What a kernel's definition says about one parameter."""

    name: str
    annotation: str
    """The type that it has whatever is passed, such as "i64" or "*fp16", or else ""."""
    is_constexpr: bool
    is_const: bool
    specializes: bool
    on_alignment: bool


class Binary(NamedTuple):
    symbol: str
    cubin: bytes
    ir: str | None
    """TRITON_STORE_BINARY_ONLY keeps none."""
    threads: int
    shared: int
    needs_scratch: bool


class Jit:
    """A `@triton.jit` function."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self.name: str = function.__name__
        self.defaults = {each.name: each.default for each in function.params if each.has_default}
        self.parameters = [
            Declared(
                each.name,
                each.annotation_type.replace("*k", "*"),
                each.is_constexpr,
                each.is_const,
                specializes=not each.do_not_specialize,
                on_alignment=not (each.do_not_specialize or each.do_not_specialize_on_alignment),
            )
            for each in function.params
        ]

    def check(self) -> None:
        """For each launch, since these can change after the first."""
        if self._function.pre_run_hooks:
            raise unsupported(self.name, "has a pre-run hook")
        for (name, _), (compiled, namespace) in self._function.used_global_vals.items():
            if (value := namespace.get(name)) is not compiled and value != compiled:
                raise ArgumentError(
                    f"{self.name} was compiled with the global {name} = {compiled}, which is now "
                    f"{value}. Pass it as a tl.constexpr argument instead."
                )

    def compile(
        self,
        types: dict[str, Any],
        constants: dict[tuple[int, ...], Any],
        divisors: Mapping[tuple[int, ...], int],
        options: dict[str, Any],
        chip: int,
    ) -> Binary:
        """Blocks, and needs no GPU. A tuple of indexes leads to a parameter or an item of one."""
        import triton
        from triton.backends.compiler import GPUTarget

        attributes = {path: [["tt.divisibility", each]] for path, each in divisors.items()}
        source = triton.compiler.ASTSource(self._function, types, constants, attributes)
        debug = options.get("debug", self._function.debug) or triton.knobs.runtime.debug
        kernel = triton.compile(source, GPUTarget("cuda", chip, 32), options | {"debug": debug})
        metadata = kernel.metadata
        return Binary(
            metadata.name,
            kernel.asm["cubin"],
            kernel.asm.get("ttir"),
            threads=metadata.num_warps * metadata.warp_size,
            shared=metadata.shared,
            needs_scratch=any(getattr(metadata, f"{name}_size") for name in SCRATCH_NAMES),
        )


class Tuner:
    """`@triton.autotune`. The choices are kept in Triton's own cache, so both of us use them."""

    def __init__(self, tuner: Any, name: str) -> None:
        self._tuner, self._name = tuner, name
        self.key_names = frozenset(tuner.keys)
        self._latest: tuple[Any, dict[str, Any]] = None, {}

    def key(self, named: dict[str, Any]) -> Hashable:
        key = [named[name] for name in self._tuner.keys if name in named]
        for value in named.values():
            if type(value) is not int and (dtype := getattr(value, "dtype", None)) is not None:
                key.append(_dtype_name(dtype))
        return tuple(key)

    def chosen(self, key: Hashable) -> Any:
        """The `triton.Config`, or None if there has been no tuning for this key."""
        tuner = self._tuner
        try:
            config = tuner.configs[0] if len(tuner.configs) == 1 else tuner.cache.get(key)
        except TypeError as error:
            raise ArgumentError(
                f"{self._name}: cannot autotune on {tuner.keys} ({error})."
            ) from None
        if config is not None:
            tuner.best_config = config
        return config

    def choose(self, key: Hashable, config: Any) -> None:
        self._tuner.cache[key] = self._tuner.best_config = config

    def configured(self, named: dict[str, Any], config: Any) -> dict[str, Any]:
        latest, settings = self._latest
        if config is not latest:
            if config.pre_hook is not None:
                raise unsupported(self._name, "has a Config with a pre_hook")
            self._latest = config, (settings := config.all_kwargs())
        merged = named | settings
        if len(merged) < len(named) + len(settings):
            repeated = ", ".join(each for each in settings if each in named)
            raise ArgumentError(f"{self._name}: the autotuner sets {repeated}. Leave that out.")
        return merged

    def candidates(self, named: dict[str, Any], grid: Any) -> list[Any]:
        # Triton reads the arguments from the tuner, which another thread may be using.
        tuner, keywords = copy.copy(self._tuner), named | {"grid": grid, "warmup": False}
        if tuner.early_config_prune:
            # It may look for an argument among those passed by position, or among the keywords.
            tuner.configs = tuner.early_config_prune(tuner.configs, named, **keywords)
        tuner.early_config_prune, tuner.nargs = None, {}
        if not (configs := list(tuner.prune_configs(keywords))):
            raise ArgumentError(f"{self._name}: prune_configs_by leaves no config. Keep one.")
        return configs


Heuristics = Mapping[str, Callable[[dict[str, Any]], Any]]


def is_kernel_type(kind: type) -> bool:
    return "triton" in sys.modules and issubclass(kind, sys.modules["triton"].KernelInterface)


def is_constant_type(kind: type) -> bool:
    """Whether its values are compiled in, whatever parameter they are passed to."""
    import triton

    return issubclass(kind, (triton.language.constexpr, triton.JITFunction))


def option_names() -> list[str]:
    from triton.backends.nvidia.compiler import CUDAOptions

    return [each.name for each in dataclasses.fields(CUDAOptions)]


def take_apart(kernel: Any) -> tuple[list[Tuner | Heuristics], Any]:
    """The decorators, outermost first, and the function for `Jit`."""
    import triton
    from triton import runtime

    if not OLDEST <= tuple(map(int, triton.__version__.split(".")[:2])) <= NEWEST:
        known = " to ".join("{}.{}".format(*each) for each in (OLDEST, NEWEST))
        raise ArgumentError(
            f"launch knows the kernels of Triton {known}, but this is {triton.__version__}. "
            "Call the kernel inside capture or run."
        )
    # By `run`, because we would bypass a subclass's own way of launching.
    wrappers = []
    while type(kernel).run in (runtime.Autotuner.run, runtime.Heuristics.run):
        wrappers.append(kernel)
        kernel = kernel.fn
    name = getattr(kernel, "__name__", type(kernel).__name__)
    if type(kernel).run is not runtime.JITFunction.run or kernel.is_gluon():
        raise unsupported(name, f"has type {type(kernel).__name__}")
    layers = [Tuner(w, name) if isinstance(w, runtime.Autotuner) else w.values for w in wrappers]
    if sum(isinstance(each, Tuner) for each in layers) > 1:
        raise unsupported(name, "is autotuned twice")
    return layers, kernel


def unsupported(name: str, what: str) -> ArgumentError:
    return ArgumentError(
        f"The Triton kernel {name} {what}, which launch does not support. "
        "Call it inside capture or run."
    )
