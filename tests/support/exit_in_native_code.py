"""Python ends a daemon thread by unwinding it, which crashes a wheel that has its own unwinder."""

import asyncio
import sys
import threading
import time

import aiogpu


class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)


async def wait_in_native_code():
    gpu = await aiogpu.Runtime("cpu").__aenter__()
    waiting.set()
    while True:
        gpu._engine.frontend.join(100_000_000)


waiting = threading.Event()
threading.Thread(target=asyncio.run, args=(wait_in_native_code(),), daemon=True).start()
assert waiting.wait(30)
sys.last_value = SlowShutdown()
