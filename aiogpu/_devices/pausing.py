"""Makes way for a driver call that waits for every running kernel, as freeing memory does.

While such a call waits, every launch in the process waits too. So its caller first waits outside
the driver, where high priority can pass.
"""

import contextlib
import time
from collections.abc import Iterator

from aiogpu._pump import Frontend

_POLL_SECONDS = 0.0005

open_frontends: dict[Frontend, str] = {}
"""With the keys of their devices."""


@contextlib.contextmanager
def paused(device: str) -> Iterator[None]:
    """Blocks until the device's ordinary work has ended. Only high priority starts meanwhile."""
    frontends = [each for each, key in open_frontends.copy().items() if key == device]
    with contextlib.ExitStack() as stack:
        for each in frontends:
            each.pause()
            stack.callback(each.unpause)
        while not all(each.has_paused() for each in frontends):
            time.sleep(_POLL_SECONDS)
        yield
