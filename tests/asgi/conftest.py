import asyncio

import pytest
import pytest_asyncio


class Clock:
    """Moves the loop's clock forward, so that a test need not wait for a timer."""

    def __init__(self, loop, patch):
        self._skipped, real_time = 0.0, loop.time
        patch.setattr(loop, "time", lambda: real_time() + self._skipped)

    async def advance(self, seconds):
        await self.settle()
        self._skipped += seconds
        await self.settle()

    async def settle(self):
        """Run what is ready, and all that it sets off. Turns, unlike seconds, suit any host."""
        for _ in range(50):
            await asyncio.sleep(0)


@pytest_asyncio.fixture
async def clock():
    """For asyncio's own loop: uvloop's timers do not ask `loop.time`."""
    with pytest.MonkeyPatch.context() as patch:
        yield Clock(asyncio.get_running_loop(), patch)
