"""Wakes the long polls that wait for a container, or for any container, to change."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
ANY_CHANGE = ""  # the topic of every new revision; most other topics are containers' UUIDs


class ChangeNotifier:
    def __init__(self) -> None:
        self._listeners: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._closed = False

    def notify(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for listener in self._listeners.get(topic, ()):
                listener.set()

    def close(self) -> None:
        """Ends every long poll, now and from now on."""
        self._closed = True
        self.notify(self._listeners)

    async def poll(
        self,
        topic: str,
        seconds: float,
        read: Callable[[], Awaitable[T]],
        enough: Callable[[T], bool],
    ) -> T:
        """Reads again at each change of `topic`, until the answer is enough or the time is up."""
        deadline = asyncio.get_running_loop().time() + seconds
        listener = asyncio.Event()
        self._listeners[topic].add(listener)
        try:
            while not enough(answer := await read()) and not self._closed:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await listener.wait()
                if self._closed or not listener.is_set():
                    break
                listener.clear()
            return answer
        finally:
            self._listeners[topic].discard(listener)
            if not self._listeners[topic]:
                del self._listeners[topic]
