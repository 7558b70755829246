"""Change notifications, merged so that a busy reader handles each key once."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from itertools import islice
from math import inf


class Inbox:
    """Wakes one task, and tells it which keys have changed since it last looked."""

    def __init__(self) -> None:
        # A set's order would vary from run to run, and a dict is slow to empty from the front.
        self._keys: OrderedDict[str, None] = OrderedDict()
        self._woken = asyncio.Event()

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: str) -> None:
        self._keys[key] = None
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def take(self, limit: int | None = None) -> list[str]:
        keys = list(islice(self._keys, limit))
        for key in keys:
            del self._keys[key]
        return keys

    async def wait(self, until: float = inf) -> bool:
        """Returns True once woken since the last wait, or False at `until` by Clock.now."""
        if until == inf or self._woken.is_set():  # the common cases need no timer
            await self._woken.wait()
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    await self._woken.wait()
        was_woken = self._woken.is_set()
        self._woken.clear()
        return was_woken
