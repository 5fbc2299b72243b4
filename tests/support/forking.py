"""Runs a function in a forked child."""

import os
import signal
import sys
import warnings

from support.polling import DEADLINE


def in_child(function):
    """The child's status: the small int that `function` returns, 255 if it raises, or -signal."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of threads
        child = os.fork()
    if child == 0:
        try:
            # Not a timer or a handler, since a child that hangs may hold the GIL.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(DEADLINE)
            os._exit(function() or 0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(255)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
