"""Everything that aiogpu does when the process forks or exits.

The extension module also counts forks, so that a child never touches its parent's pump.
"""

import atexit
import os
import weakref

from aiogpu._devices import library, unloader
from aiogpu._devices.cpu import device as cpu_device
from aiogpu._devices.cpu import loader as cpu_loader
from aiogpu._devices.cuda import device as cuda_device
from aiogpu._loops import threads
from aiogpu._runtime import registry

# A child has one thread. It replaces the locks that others held, and forgets the parent's devices.
_AFTER_FORK = (
    cpu_device.reset_after_fork,
    cpu_loader.reset_after_fork,
    cuda_device.reset_after_fork,
    library.reset_after_fork,
    registry.reset_after_fork,
    threads.reset_after_fork,
    unloader.reset_after_fork,
)


def install_hooks() -> None:
    for reset in _AFTER_FORK:
        os.register_at_fork(after_in_child=reset)
    # Exit handlers run newest first. This registers weakref's before ours, which must run first so
    # that no finalizer takes anything from under a thread.
    weakref.finalize(install_hooks, int)
    atexit.register(registry.stop_at_exit)
