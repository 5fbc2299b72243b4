"""PyTorch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from aiogpu._fair_lock import FairLock
from aiogpu._libraries.host import describe_numpy, viewing_as_numpy
from aiogpu._libraries.library import CPU, ArrayLibrary, Unrecordable, check_gpu, imported
from aiogpu._libraries.streams import stream_entry
from aiogpu._pump import CALL_STREAM
from aiogpu._third_party.torch_internals import (
    SUPPORTED,
    PrivatePool,
    announcing_capture,
    is_supported,
    raw_stream_getter,
    wrap_device_synchronize,
)
from aiogpu._work.arrays import Array, External, loaded
from aiogpu._work.values import Mismatch

# PyTorch may have given a tensor memory that a running call has freed, but is still using.
_FOLLOWS_CALLS: External = ((CALL_STREAM, False, None),)
_NO_SYNCHRONIZATION = -1
_HOST_READS = {
    "__bool__", "__complex__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero",
    "numpy", "tolist",
}  # fmt: skip


class _Torch(ArrayLibrary):
    def owns(self, kind: type) -> bool:
        return issubclass(kind, loaded("torch", "Tensor"))

    def describe(self, value: Any, ordinal: int) -> Array:
        dtype, dtype_name = _element_type(value.dtype)
        array = _on_gpu(value, dtype, ordinal) if value.is_cuda else _on_host(value, dtype)
        array.dtype_name, array.tensor = dtype_name, value
        return array

    def is_on_device(self, value: Any) -> bool:
        return bool(value.is_cuda)

    def wrap(self, array: Any, dtype_name: str) -> Any:
        torch = sys.modules["torch"]
        if isinstance(array, loaded("cupy", "ndarray")):
            tensor = torch.from_dlpack(array.__dlpack__(stream=_NO_SYNCHRONIZATION))
        else:
            tensor = torch.from_numpy(np.asarray(array._values))
        return tensor.view(getattr(torch, dtype_name))

    def memory_of(self, value: Any) -> object | None:
        with contextlib.suppress(RuntimeError):  # a sparse tensor has no single storage
            storage: object = value.untyped_storage()
            return storage
        return None

    def owns_memory(self, value: Any) -> bool:
        storage: Any = self.memory_of(value)
        return storage is not None and bool(storage.resizable())

    def mark_written(self, value: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(value)

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """PyTorch's own pickling copies a tensor's whole storage into the pickle."""
        if type(value) is sys.modules["torch"].Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no view of this one
                return _tensor_of, (value.numpy(),)
        return None

    def external(self, value: Any, ordinal: int) -> External | None:
        if isinstance(value, loaded("torch.cuda", "Event")):
            # PyTorch makes the event when it is first recorded. Until then nothing is pending.
            return ((value.cuda_event, True, value),) if value.cuda_event else ()
        if isinstance(value, loaded("torch.cuda", "Stream")):
            check_gpu(value.device.index, ordinal)
            return (stream_entry(value.cuda_stream, value),)
        return None

    @contextlib.contextmanager
    def using_stream(
        self, stream: int, ordinal: int, *, may_block: bool, restore: bool
    ) -> Iterator[None]:
        before = None
        if (torch := _started(ordinal, may_start=may_block)) is not None:
            before = torch.cuda.current_stream(ordinal) if restore else None
            wanted = _torch_stream(stream, ordinal)
            if raw_stream_getter(torch)(ordinal) != stream:
                torch.cuda.set_stream(wanted)
        try:
            yield
        finally:
            if before is not None:
                torch.cuda.set_stream(before)

    def reporting_host_reads(self, report: Callable[[str], None]) -> AbstractContextManager[object]:
        return _watching(lambda name: report(name) if name in _HOST_READS else None)

    def packed(self, value: Any) -> Any:
        return value.detach().resolve_conj().resolve_neg().contiguous()

    def random_state(self, ordinal: int) -> bytes | None:
        if _started(ordinal) is None:
            return None
        return bytes(_generator(ordinal).get_state().numpy())

    def set_random_state(self, state: bytes, ordinal: int) -> None:
        _generator(ordinal).set_state(_tensor_of(np.frombuffer(bytearray(state), np.uint8)))

    def new_pool(self, ordinal: int) -> PrivatePool | None:
        return PrivatePool(ordinal) if ordinal != CPU and _can_record(ordinal) else None

    def make_workspaces(self, ordinal: int) -> None:
        if _can_record(ordinal):
            torch = sys.modules["torch"]
            square = torch.empty(16, 16, dtype=torch.float16, device=ordinal)
            torch.addmm(square[0], square, square) @ square

    @contextlib.contextmanager
    def recording(self, ordinal: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if _can_record(ordinal):
                wrap_device_synchronize(sys.modules["torch"], _synchronize_in_turn)
                stack.enter_context(_in_turn())
            if (torch := _started(ordinal)) is not None and not _can_record(ordinal):
                stack.enter_context(_watching(_refuse_to_record))
            elif torch is not None and torch.__version__ >= (2, 13):
                idle = sys.modules["cupy"].cuda.Stream(non_blocking=True)
                in_torch = torch.cuda.ExternalStream(idle.ptr, ordinal)
                stack.enter_context(announcing_capture(torch, in_torch))
            yield

    def empty_cache(self, ordinal: int) -> None:
        if (torch := _started(ordinal)) is not None:
            torch.cuda.empty_cache()


TORCH = _Torch()
# The driver refuses to synchronize a device while any thread records a graph. The wait is bounded,
# in case the two wait for each other.
_in_turn = functools.partial(FairLock().held, timeout=10)


def _synchronize_in_turn(synchronize: Callable[..., None], *args: Any) -> None:
    with _in_turn():
        synchronize(*args)


def _started(ordinal: int, *, may_start: bool = False) -> Any:
    """PyTorch, if it has started on that kind of device. With `may_start`, also if it could."""
    torch = imported("torch")
    if torch is None or ordinal == CPU or torch.cuda.is_initialized():
        return torch
    return torch if may_start and torch.cuda.is_available() else None


def _can_record(ordinal: int) -> bool:
    torch = _started(ordinal)
    return bool(torch and is_supported(torch) and torch.cuda.get_allocator_backend() == "native")


def _refuse_to_record(_: str) -> None:
    torch = sys.modules["torch"]
    raise Unrecordable(
        f"graphs need {SUPPORTED} with its native allocator, and this is {torch.__version__} with "
        f"backend:{torch.cuda.get_allocator_backend()}. Change that"
    )


def _watching(report: Callable[[str], None]) -> AbstractContextManager[object]:
    """Reports the name of each PyTorch function that this thread calls."""

    class Mode(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            report(getattr(func, "__name__", ""))
            return func(*args, **kwargs or {})

    return Mode()


def _generator(ordinal: int) -> Any:
    torch = sys.modules["torch"]
    return torch.default_generator if ordinal == CPU else torch.cuda.default_generators[ordinal]


@functools.cache  # our streams last as long as the process, and there are few
def _torch_stream(handle: int, ordinal: int) -> Any:
    cuda = sys.modules["torch"].cuda
    cuda.init()
    return cuda.ExternalStream(handle, ordinal) if handle else cuda.default_stream(ordinal)


def _tensor_of(array: np.ndarray[Any, Any]) -> Any:
    return __import__("torch").from_numpy(array)  # as unpickling any tensor would import it


@functools.cache
def _element_type(dtype: Any) -> tuple[np.dtype[Any], str]:
    """An `Array`'s `dtype` and `dtype_name`."""
    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(name), ""
    except TypeError:
        return np.dtype(f"V{dtype.itemsize}"), name


def _on_host(tensor: Any, dtype: np.dtype[Any]) -> Array:
    with viewing_as_numpy():
        tensor = tensor.detach()
        # Through integers, since PyTorch gives NumPy neither bfloat16 nor the 8-bit floats.
        if dtype.isbuiltin != 1:
            tensor = tensor.view(loaded("torch", f"int{8 * dtype.itemsize}"))
        host = tensor.numpy().view(dtype)
    return describe_numpy(host)


def _on_gpu(tensor: Any, dtype: np.dtype[Any], ordinal: int) -> Array:
    check_gpu(tensor.get_device(), ordinal)
    is_dense = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    if not is_dense or tensor.is_conj() or tensor.is_neg():
        raise Mismatch(
            "is a sparse or nested tensor, or one that is lazily conjugated or negated. "
            "Pass x.to_dense().resolve_conj().resolve_neg()."
        )
    strides = None if tensor.is_contiguous() else tuple(s * dtype.itemsize for s in tensor.stride())
    # Holding the storage keeps the memory if the tensor is pointed elsewhere meanwhile.
    owner, shape = tensor.untyped_storage(), tuple(tensor.shape)
    return Array(owner, tensor.data_ptr(), shape, strides, dtype, True, external=_FOLLOWS_CALLS)
