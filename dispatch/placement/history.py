"""What pack learns: how long each kind runs, and how fast demand has lately risen."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from dispatch.placement.capacity import Shape, TypeSet

USUAL_BOOT = 60.0  # until one has been timed
MAX_KINDS = 10_000  # the one that finished least recently is forgotten
RUNS_REMEMBERED = 30
WINDOWS_REMEMBERED = 30


@dataclass(slots=True)
class Window:
    """One boot's length of time. Demand is in dollars an hour, for each set of types."""

    start: float
    level: dict[TypeSet, float] = field(default_factory=dict)  # arrivals less ends, at least 0
    rise: dict[TypeSet, float] = field(default_factory=dict)  # the highest that the level has been


class _Arrival(NamedTuple):
    types: TypeSet
    demand: float
    kind: str


_shared_arrival = lru_cache(maxsize=1024)(_Arrival)  # a long queue has few that differ


class History:
    def __init__(self) -> None:
        self.boot = USUAL_BOOT  # the length of a window
        self.windows: deque[Window] = deque(maxlen=WINDOWS_REMEMBERED)
        self._present: dict[str, _Arrival] = {}  # those that wait or run
        self._all: deque[float] = deque(maxlen=RUNS_REMEMBERED)
        self._by_kind: OrderedDict[str | None, deque[float]] = OrderedDict()

    def arrived(self, uuid: str, shape: Shape, kind: str, now: float) -> None:
        """It waits or runs. Saying so again changes nothing."""
        if uuid not in self._present:
            # Containers that are shorter than a boot can take turns, and so need less room.
            runs = self._by_kind.get(kind) or self._all or [self.boot]
            demand = shape.worth * min(fmean(runs) / self.boot, 1)
            self._present[uuid] = _shared_arrival(shape.types, demand, kind)
            self._record_demand(shape.types, demand, now)

    def left(self, uuid: str, now: float, run_time: float | None) -> None:
        if uuid in self._present:
            types, demand, kind = self._present.pop(uuid)
            self._record_demand(types, -demand, now)
            if run_time is not None:
                self.record_run(kind, run_time)

    def record_run(self, kind: str, seconds: float) -> None:
        self._all.append(seconds)
        self._by_kind.setdefault(kind, deque(maxlen=RUNS_REMEMBERED)).append(seconds)
        self._by_kind.move_to_end(kind)
        if len(self._by_kind) > MAX_KINDS:
            self._by_kind.popitem(last=False)

    def knows(self, kind: str | None) -> bool:
        return kind in self._by_kind

    def run_times(self, kind: str | None) -> list[float]:
        """The kind's latest, sorted. Until one has finished, those of all kinds stand in."""
        return sorted(self._by_kind.get(kind, self._all))

    def _record_demand(self, types: TypeSet, change: float, now: float) -> None:
        if not self.windows or now >= self.windows[-1].start + self.boot:
            self.windows.append(Window(now))
        window = self.windows[-1]
        window.level[types] = max(window.level.get(types, 0) + change, 0)
        window.rise[types] = max(window.rise.get(types, 0), window.level[types])
