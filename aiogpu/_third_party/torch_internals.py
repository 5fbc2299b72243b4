"""What we use of PyTorch beyond its documented API. Importing this does not import PyTorch."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiogpu._errors import AiogpuError

OLDEST, NEWEST = (2, 11), (2, 13)
SUPPORTED = "PyTorch from {}.{} to {}.{}".format(*OLDEST, *NEWEST)
# The only key that has no meaning to PyTorch, and that `torch.tensor` does not turn off.
_HOOK_KEY = "TESTING_ONLY_GenericMode"


def is_supported(torch: Any) -> bool:
    return bool(torch.__version__ >= OLDEST)


def _private(torch: Any, name: str) -> Any:
    try:
        return getattr(torch._C, name)
    except AttributeError as error:
        raise AiogpuError(
            f"aiogpu needs torch._C.{name}, which PyTorch {torch.__version__} lacks. Install a "
            f"{SUPPORTED}."
        ) from error


def raw_stream_getter(torch: Any) -> Callable[[int], int]:
    """Gives the handle of a GPU's current stream. `current_stream()` takes longer than a launch."""
    getter: Callable[[int], int] = _private(torch, "_cuda_getCurrentRawStream")
    return getter


def version_incrementer() -> Callable[[Iterable[Any]], None]:
    """For the pump, which has no time for the public `increment_version` around it."""
    torch = sys.modules["torch"]
    incrementer: Callable[[Iterable[Any]], None] = _private(torch, "_increment_version")
    return incrementer


class PrivatePool:
    """Memory that PyTorch hands out only within `receiving`, and never frees until `release`.

    Dropping the public `MemPool` aborts the process if any thread is capturing at that moment.
    """

    def __init__(self, ordinal: int) -> None:
        self._torch, self._ordinal = sys.modules["torch"], ordinal
        self._begin = _private(self._torch, "_cuda_beginAllocateCurrentThreadToPool")
        self._end = _private(self._torch, "_cuda_endAllocateToPool")
        self._release = _private(self._torch, "_cuda_releasePool")
        self._id = self._torch.cuda.graph_pool_handle()
        self._uses = 0

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """Takes the calling thread's allocations."""
        self._begin(self._ordinal, self._id)
        self._uses += 1
        try:
            yield
        finally:
            self._end(self._ordinal, self._id)

    def segments(self) -> list[tuple[int, int]]:
        """The address and the size of each."""
        # PyTorch drops a reference to each of these that it does not own (pytorch/pytorch#196366).
        # Asking for every pool's segments instead would hold the GIL for as long as that takes.
        for borrowed in (*self._id, False):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(borrowed))
        found = self._torch.cuda.memory_snapshot(self._id, include_traces=False)
        return [(each["address"], each["total_size"]) for each in found]

    def release(self) -> None:
        while self._uses:
            self._uses -= 1
            self._release(self._ordinal, self._id)


@contextlib.contextmanager
def announcing_capture(torch: Any, idle_stream: Any) -> Iterator[None]:
    """Tells the allocator that a capture is under way, so that it leaves events and memory alone.

    From 2.13 a private pool no longer does that. Only PyTorch's own graph class can, so this has
    one record something on another stream meanwhile.
    """
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    scratch = torch.empty(1, device=idle_stream.device)
    with torch.cuda.stream(idle_stream):
        graph.capture_begin(capture_error_mode="relaxed")
        scratch.zero_()  # an empty graph is a warning
    try:
        yield
    finally:
        with torch.cuda.stream(idle_stream):
            graph.capture_end()


def wrap_device_synchronize(torch: Any, wrapper: Callable[..., None]) -> None:
    """For good, and only once. `wrapper` gets the original before the arguments."""
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if not isinstance(original := _private(torch, name), functools.partial):
            setattr(torch._C, name, functools.partial(wrapper, original))


@dataclass(slots=True)
class Operator:
    """Goes on with an intercepted call. The operators that it calls are intercepted too."""

    _overload: Any
    _keys: Any
    _key: Any

    @property
    def name(self) -> str:
        return str(self._overload.__name__).partition(".")[0].strip("_")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        core = sys.modules["torch"]._C
        core._dispatch_tls_set_dispatch_key_included(self._key, True)
        try:
            return self._overload.redispatch(self._keys, *args, **kwargs)
        finally:
            core._dispatch_tls_set_dispatch_key_included(self._key, False)


class OperatorHooks:
    """Python kernels for some of ATen's operators, which run only within `enabled`.

    A handler gets what `context` gives, the `Operator` and the arguments. Its own operations are
    not intercepted. It is left out if the context is None, or if the tensors are being traced.
    """

    def __init__(self, context: Callable[[], object]) -> None:
        self._torch, self._context = sys.modules["torch"], context
        self._key = _private(self._torch, "_parse_dispatch_key")(_HOOK_KEY)
        library = self._torch.library
        self._operators, self._others = (library.Library(each, "IMPL") for each in ("aten", "_"))
        self._others.fallback(library.fallthrough_kernel, _HOOK_KEY)

    def enabled(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = self._torch._C._IncludeDispatchKeyGuard(self._key)
        return guard

    def register(self, name: str, handler: Callable[..., Any]) -> None:
        """For one overload, such as "nonzero.default", or for all that take tensors."""
        packet, _, only = name.partition(".")
        overloads = getattr(self._torch.ops.aten, packet)
        for each in [only] if only else overloads.overloads():
            overload = getattr(overloads, each)
            if "dimname" not in each.lower() and self._torch._C._dispatch_has_kernel(
                overload.name()
            ):
                kernel = self._kernel(overload, handler)
                self._operators.impl(overload, kernel, _HOOK_KEY, with_keyset=True)

    def _kernel(self, overload: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
        core, key = self._torch._C, self._key
        modes, transforms = core._len_torch_dispatch_stack, core._functorch.peek_interpreter_stack
        at = {"aten::copy_": 1, "aten::_local_scalar_dense": 0}.get(overload.name())

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            operator, context = Operator(overload, keys.remove(key), key), self._context()
            # A tensor that stands for a number arrives as that number, which cannot be passed on.
            if at is not None and not isinstance(args[at], self._torch.Tensor):
                args = (*args[:at], self._torch.from_numpy(np.array(args[at])), *args[at + 1 :])
            core._dispatch_tls_set_dispatch_key_included(key, False)
            try:
                if context is None or modes() or transforms():
                    return operator(*args, **kwargs)
                return handler(context, operator, *args, **kwargs)
            finally:
                core._dispatch_tls_set_dispatch_key_included(key, True)

        # Or Dynamo would compile it, when the eager part of a compiled function calls the operator.
        frames = core._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
        return kernel
