"""Stand-ins for other libraries' arrays, and for their work on a stream."""

import ctypes

import anyio

N = 64


class Gate:
    """Holds somebody else's stream with a kernel that aiogpu knows nothing of."""

    def __init__(self, cupy, function, flags):
        self._cupy, self._function, self._flags = cupy, function, flags

    def fill(self, handle, address, value, count=N):
        """Fill the ints at `address`, on the stream `handle`, once the gate opens."""
        values = [
            ctypes.c_void_p(self._flags.ctypes.data),
            ctypes.c_void_p(address),
            ctypes.c_int(value),
            ctypes.c_int(count),
        ]
        pointers = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
        self._cupy.cuda.Device().use()
        self._cupy.cuda.driver.launchKernel(
            self._function, 1, 1, 1, 1, 1, 1, 0, handle, ctypes.addressof(pointers), 0
        )

    def open(self):
        self._flags[0] = 1

    async def holds_back(self, future):
        """Give `future` time to end too early, open the gate, and return its result."""
        await anyio.sleep(0.02)
        assert not future.done()
        self.open()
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
