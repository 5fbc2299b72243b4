"""Stand-ins for other libraries' arrays, and for their work on a stream."""

import ctypes

import anyio

from support.kernels import ONE_THREAD, fill_late, nothing
from support.polling import until

N = 64


class ExternalWork:
    """Puts kernels that aiogpu knows nothing of on somebody else's stream, held by a latch."""

    def __init__(self, cupy, gpu, latch):
        self._cupy, self._gpu, self.latch = cupy, gpu, latch
        self._function = fill_late._plans[gpu.device].function.handle
        self._idle_stream = cupy.cuda.Stream(non_blocking=True)
        self._filled = False

    def fill(self, handle, address, value, count=N):
        """Fill the ints at `address`, on the stream `handle`, once the latch is released."""
        values = [
            ctypes.c_void_p(self.latch.argument().value.address),
            ctypes.c_void_p(address),
            ctypes.c_int(value),
            ctypes.c_int(count),
        ]
        pointers = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
        self._cupy.cuda.Device().use()
        self._cupy.cuda.driver.launchKernel(
            self._function, 1, 1, 1, 1, 1, 1, 0, handle, ctypes.addressof(pointers), 0
        )
        self._filled = True

    async def let_later_work_pass(self):
        """Work that wrongly ignored the held stream has ended by now, however slow the host is."""
        await until(lambda: self._filled)
        await self.latch.entered()
        # Later work is rightly held up too if the held stream is PyTorch's current one, or shares
        # a hardware queue with it.
        with anyio.move_on_after(1):
            for _ in range(10):
                with self._idle_stream:
                    later = self._gpu.launch(nothing, **ONE_THREAD, priority="high")
                await later

    async def holds_back(self, future):
        """Check that `future` waits for the held work, release that, and return the result."""
        await self.let_later_work_pass()
        assert not future.done()
        self.latch.release()
        return await future


class InterfaceOnly:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes

    def __eq__(self, other):
        raise AssertionError("comparing arrays is work for the device")


class DlpackOnly:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDlpackOnly(DlpackOnly):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)
