"""Waiting on conditions. The deadlines only turn a hang into a failure."""

import asyncio
import inspect
import time

PAUSE = 0.05
LONGEST_PAUSE = 0.3


def until(condition, what="", timeout=90):
    """Returns the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"gave up waiting for {what or source(condition)}"
        # A long wait asks less often, since asking takes CPU from what it waits for.
        time.sleep(min(PAUSE + waited / 10, LONGEST_PAUSE))
    return value


async def eventually(condition, what="", timeout=90):
    """The same on an event loop, real or virtual. `condition` may be async."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert loop.time() < deadline, f"gave up waiting for {what or source(condition)}"
        await asyncio.sleep(PAUSE)


def source(condition):
    return inspect.getsource(condition).strip()
