"""What the operations inside a function need while it is recorded. Imported after CUDA starts."""

import functools
import hashlib
import sys
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from aiogpu._libraries.cupy import cupy_stream
from aiogpu._libraries.interception import cupy_routines
from aiogpu._libraries.interception.invocation import Host
from aiogpu._third_party.torch_internals import raw_stream_getter

_BLOCK = 256
_KERNELS = {
    size: f"clamp_integers<{name}>"
    for size, name in ((1, "unsigned char"), (4, "int"), (8, "long long"))
}


class GraphSupport:
    """A `Graph` for all the graphs of one replica, whose constants it keeps."""

    def __init__(self, ordinal: int, faults: int) -> None:
        self._ordinal, self._faults = ordinal, faults
        self._constants: dict[object, Any] = {}
        self._allocate, self._stream = cupy.cuda.get_allocator(), cupy.cuda.get_current_stream()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._constants.values())

    def prepare(self) -> None:
        """Does what cannot be done in a recording, before each, on its stream."""
        cupy_routines.prepare_products()
        if "torch" in sys.modules:
            _kernels(self._ordinal)

    def clamp(self, tensor: Any, low: int, high: int) -> Any:
        torch, count = sys.modules["torch"], tensor.numel()
        safe = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        arguments = (tensor.data_ptr(), safe.data_ptr(), count, low, high, self._faults)
        _kernels(self._ordinal)[tensor.element_size()](
            (-(-count // _BLOCK),),
            (_BLOCK,),
            tuple(map(np.int64, arguments)),
            stream=cupy_stream(raw_stream_getter(torch)(self._ordinal)),
        )
        return safe

    def constant(self, host: Host) -> Any:
        key = host.dtype, host.shape, hashlib.blake2b(host.tobytes()).digest()
        if key not in self._constants:
            with self._stream, cupy.cuda.using_allocator(self._allocate):
                (array := cupy.empty(host.shape, host.dtype)).set(host)
            self._stream.synchronize()
            self._constants[key] = array
        return self._constants[key]


@functools.cache
def _kernels(ordinal: int) -> dict[int, Any]:
    source = Path(__file__).with_name("clamp.cu").read_text()
    module = cupy.RawModule(code=source, name_expressions=list(_KERNELS.values()))
    return {size: module.get_function(name) for size, name in _KERNELS.items()}
