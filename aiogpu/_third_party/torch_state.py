"""Where PyTorch keeps the state that a captured function depends on. None of it is documented."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")
"""The dicts whose entries a module shows as attributes."""
MODULE_BOOKKEEPING = frozenset([
    "_forward_hooks_always_called", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs",
    "_load_state_dict_post_hooks", "_load_state_dict_pre_hooks", "_non_persistent_buffers_set",
    "_state_dict_hooks", "_state_dict_pre_hooks",
])  # fmt: skip
"""Every module has these. They matter to no call, or change only together with its hooks."""
COMPILER_PACKAGES = (
    "torch._dynamo",
    "torch._functorch",
    "torch._guards",
    "torch._inductor",
    "torch.fx",
)
TRACER = "torch._dynamo.symbolic_convert"
"""A module that runs only while a function is compiled."""
OPERATORS = "torch._ops"
"""The module of the classes in `torch.ops`, whose objects fill themselves in on first use."""

_WORD = ctypes.sizeof(ctypes.c_void_p)
_SWITCHES = (
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cudnn_deterministic",
    "cudnn_enabled",
    "cudnn_sdp_enabled",
    "deterministic_algorithms",
    "flash_sdp_enabled",
    "math_sdp_enabled",
    "mem_efficient_sdp_enabled",
)


def switch_getters(torch: Any) -> dict[str, Callable[[], object]]:
    """The public getters take ten times as long, and some raise after the newer setters."""
    precision = torch._C._get_fp32_precision_getter
    return {
        **{name: getattr(torch._C, f"_get_{name}") for name in _SWITCHES},
        **{
            f"{each}.fp32_precision": functools.partial(precision, "cuda", each)
            for each in ("matmul", "conv", "rnn")
        },
    }


def version_of(tensor: Any) -> int:
    """Counts the writes in place. A tensor made in inference mode has no count."""
    return 0 if tensor.is_inference() else int(tensor._version)


def parts_of(tensor: Any) -> list[Any]:
    """The plain tensors within a sparse tensor, or within a subclass that wraps them."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.is_sparse_csr:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return []


def compiled_original(function: Callable[..., Any]) -> object:
    """What `torch.compile` made this function from, or None."""
    return vars(function).get("_torchdynamo_orig_callable")


@functools.cache
def tensor_layout() -> tuple[int, ...] | None:
    """The offsets for the native `TensorLayout`, or None if a sample tensor does not show them."""
    torch = sys.modules["torch"]
    sizes, strides, offset, version = (5, 7), (131, 3), 77, 9
    with torch.inference_mode(False):
        sample = torch.zeros(1000, dtype=torch.float32, device="cpu")
        sample = sample.as_strided(sizes, strides, offset).detach()
        for _ in range(version):
            sample.zero_()
        storage = sample.untyped_storage()
        words = _words(sample._cdata, 22)
        try:
            impl = _words(id(sample), torch._C.TensorBase.__basicsize__ // _WORD).index(
                sample._cdata
            )
            data = _words(storage._cdata, 6).index(storage.data_ptr())
            at, begin, end = words.index(storage._cdata), words.index(sizes[0]), words.index(offset)
        except ValueError:
            return None
        # Only a pointer that a new version counter replaces is safe to follow.
        sharing, separate = sample.detach(), sample.data
        others = zip(_words(sharing._cdata, begin), _words(separate._cdata, begin), strict=True)
        counters = [i for i, (same, other) in enumerate(others) if words[i] == same != other]
        if len(counters) != 1 or strides[0] not in words[begin:end]:
            return None
        count = ctypes.c_uint32.from_address(words[counters[0]] + 2 * _WORD)
        sample.data = sample.data.view(torch.int32)
        shows_dtype = _words(sample._cdata, end + 3)[begin:] != words[begin : end + 3]
        if count.value != version or not shows_dtype:
            return None
    return tuple(_WORD * each for each in (impl, at, counters[0], begin, end + 3, data, 2))


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def wrap_module_moves(wrapper: Callable[[object, Callable[[], Any]], Any]) -> None:
    """For good, and only once. `wrapper` gets the module and a function that moves it."""
    module_type = getattr(sys.modules.get("torch.nn"), "Module", None)
    if module_type is None or hasattr(original := module_type._apply, "aiogpu"):
        return

    @functools.wraps(original)
    def apply(module: object, *args: Any, **kwargs: Any) -> Any:
        return wrapper(module, functools.partial(original, module, *args, **kwargs))

    vars(apply)["aiogpu"] = True
    module_type._apply = apply
