"""Gets the driver ready for kernels that call `printf`."""

import functools

from aiogpu._devices.cuda import driver

# No thread has the index that would print.
_MAY_PRINT = b"""
.version 7.0
.target sm_50
.address_size 64
.extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);
.entry aiogpu_may_print() {
  .reg .pred first;
  .reg .u32 thread;
  .param .b64 format;
  .param .b64 values;
  .param .b32 count;
  mov.u32 thread, %tid.x;
  setp.eq.u32 first, thread, 0;
  @first ret;
  st.param.b64 [format], 0;
  st.param.b64 [values], 0;
  call (count), vprintf, (format, values);
  ret;
}\0"""


@functools.cache
def prepare_printing(context: int) -> None:
    """A context's first launch of a kernel that may print waits for running kernels.

    That would hold up all other launches, so a load, which waits anyway, makes the first one.
    """
    with driver.current(context):
        module = driver.call("cuModuleLoadData", _MAY_PRINT)
        function = driver.call("cuModuleGetFunction", module, b"aiogpu_may_print")
        flags = driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = driver.call("cuStreamCreate", int(flags))
        driver.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)
        driver.call("cuStreamDestroy", stream)
