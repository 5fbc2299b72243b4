"""What only CUDA can tell of an array: whether it is pinned, and which GPU a bare address is on."""

import functools

from aiogpu._devices.cuda import driver
from aiogpu._libraries import library_of
from aiogpu._libraries.exported import EXPORTED, is_on_gpu
from aiogpu._libraries.host import buffer_owner
from aiogpu._libraries.library import check_gpu
from aiogpu._work.arrays import Array, loaded
from aiogpu._work.values import Mismatch


def describe(value: object, ordinal: int) -> Array | None:
    library = library_of(value)
    if (array := library.describe(value, ordinal)) is None:
        return None
    if not array.on_device:
        pinned_memory = loaded("cupy.cuda.pinned_memory", "PinnedMemoryPointer")
        array.pinned = isinstance(buffer_owner(array.owner), pinned_memory)
    # The CUDA array interface names no GPU, and DLPack may not have said either.
    elif library is EXPORTED and array.address and not is_on_gpu(value) and _several_gpus():
        which = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            found = driver.call("cuPointerGetAttribute", which, array.address)
        except driver.DriverError as error:
            raise Mismatch(f"does not point to device memory ({error}).") from None
        check_gpu(found, ordinal)
    return array


@functools.cache
def _several_gpus() -> bool:
    return int(driver.call("cuDeviceGetCount")) > 1
