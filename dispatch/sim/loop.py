"""An event loop whose time jumps to the next timer instead of waiting for it."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from dispatch.model.clock import Clock

T = TypeVar("T")

RESOLUTION = 1e-7  # coarse enough to survive rounding after a year


class VirtualLoop(asyncio.SelectorEventLoop):
    """Starts at time 0, and never looks at a socket."""

    def __init__(self) -> None:
        self._now = 0.0
        self._awaiting_quiet: list[asyncio.Future[None]] = []
        super().__init__(_Selector(self._pass_time))
        self._clock_resolution = RESOLUTION

    def time(self) -> float:
        return self._now

    async def quiet(self) -> None:
        """Returns once all else that happens at this instant has happened."""
        self._awaiting_quiet.append(self.create_future())
        await self._awaiting_quiet[-1]

    def _pass_time(self, seconds: float | None) -> None:
        if seconds == 0:
            # asyncio fires a timer early if it is this near, and its callback must find it due.
            timers = self._scheduled  # type: ignore[attr-defined]
            if timers and timers[0].when() < self._now + RESOLUTION:
                self._now = max(self._now, timers[0].when())
            return
        if self._awaiting_quiet:
            if not (waiter := self._awaiting_quiet.pop(0)).done():
                waiter.set_result(None)
        elif seconds is None:
            raise RuntimeError("every task waits, and no timer is set")
        else:
            # Not now + delay, which rounding may leave just short of the timer.
            self._now = self._scheduled[0].when()  # type: ignore[attr-defined]


class _Selector(selectors.SelectSelector):
    def __init__(self, pass_time: Callable[[float | None], None]) -> None:
        super().__init__()
        self._pass_time = pass_time

    def select(self, timeout: float | None = None) -> list[Any]:
        self._pass_time(timeout)
        return []


class VirtualClock(Clock):
    def __init__(self) -> None:
        self.epoch = datetime(2030, 1, 1, tzinfo=UTC)  # moving it makes the wall clock jump

    def wall(self) -> datetime:
        return self.epoch + timedelta(seconds=self.now())


def run_virtually(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)
