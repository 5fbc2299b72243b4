"""Ends the processes that a worker has started, however the worker itself ends.

A forked child would otherwise keep all of the worker's GPU memory. A worker that is killed cannot
act, and its pool may be dead or on another machine, so a small process beside it does this.
"""

import fcntl
import os
import subprocess
import sys

# SIGTERM comes first, so that multiprocessing's tracker can remove the others' shared memory.
_PROGRAM = """
import fcntl, os, signal, time  # ends the children of an aiogpu worker
signal.signal(signal.SIGTERM, signal.SIG_IGN)
fcntl.lockf(0, fcntl.LOCK_EX)
os.killpg(0, signal.SIGTERM)
time.sleep(0.2)
os.killpg(0, signal.SIGKILL)
"""


def end_children_with_this_process() -> None:
    """Make a process group of this process and its children, and kill it after this one's end."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    # The lock lasts as long as this process. A pipe would not do, since forks inherit it.
    lock = os.memfd_create("aiogpu-worker")
    fcntl.lockf(lock, fcntl.LOCK_EX)
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM]
    watcher = subprocess.Popen(
        command, stdin=lock, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    watcher.returncode = 0  # or Python warns that nothing waits for it
