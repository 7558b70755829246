"""Fair share: when a limit binds, the team that has had the least for its Share goes next."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import exp
from sys import maxsize
from typing import Any

from dispatch.placement.capacity import Shape
from dispatch.placement.policy import Cursor, Policy

MEMORY = 3600.0  # past cost fades over about this many seconds
MIN_RATE = 1e-6  # so that teams take turns on instances that cost nothing, too


def rate_of(shape: Shape) -> float:
    """In dollars an hour."""
    return max(shape.worth, MIN_RATE)


@dataclass(slots=True)
class _Meter:
    """What one team's containers cost, in dollars an hour."""

    as_of: float
    current: float = 0.0
    average: float = 0.0

    def advance(self, now: float) -> "_Meter":
        self.average = self.current + (self.average - self.current) * exp(
            (self.as_of - now) / MEMORY
        )
        self.as_of = now
        return self


class TeamLoads:
    """A team's load is what its containers cost now, plus their recent average."""

    def __init__(self) -> None:
        self._meters: dict[str, _Meter] = {}
        self._running: dict[str, tuple[str, float]] = {}  # by UUID: the team and the rate

    def started(self, uuid: str, team: str, shape: Shape, now: float) -> None:
        if uuid not in self._running:
            self._running[uuid] = team, rate_of(shape)
            self._meter(team, now).current += rate_of(shape)

    def ended(self, uuid: str, now: float) -> None:
        if uuid in self._running:
            team, rate = self._running.pop(uuid)
            self._meter(team, now).current -= rate

    def recall(self, dollars: Mapping[str, float], now: float) -> None:
        """Takes what each team spent in the MEMORY seconds before this process started."""
        for team, amount in dollars.items():
            self._meter(team, now).average = amount * 3600 / MEMORY

    def at(self, now: float) -> dict[str, float]:
        return {team: it.advance(now).average + it.current for team, it in self._meters.items()}

    def _meter(self, team: str, now: float) -> _Meter:
        return self._meters.setdefault(team, _Meter(now)).advance(now)


class Turns:
    """The groups of one cycle: by their team's load for its Share, then in the policy's order."""

    def __init__(self, cursors: Iterable[Cursor], policy: Policy) -> None:
        self._order = policy.order
        self._teams = policy.teams
        self._loads = defaultdict(float, policy.snapshot.team_loads)
        self._served: Counter[str] = Counter()
        self._groups: defaultdict[str, list[tuple[Any, Cursor]]] = defaultdict(list)
        self._waiting: list[tuple[float, int, str]] = []  # the teams, but for the one in turn
        for cursor in cursors:
            heapq.heappush(self._groups[cursor.group.team], (self._order(cursor), cursor))
        for team in self._groups:
            self._enqueue(team)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take(self) -> tuple[Cursor, int]:
        """The next group, and for how many containers at most it may be served in this turn."""
        team = heapq.heappop(self._waiting)[-1]
        _, cursor = heapq.heappop(self._groups[team])
        # Turns double in length, so that their number stays small however long the queue is.
        return cursor, max(self._served[team], 1) if self._waiting else maxsize

    def finish(self, cursor: Cursor, served: int, *, again: bool) -> None:
        team = cursor.group.team
        self._served[team] += served
        self._loads[team] += served * rate_of(cursor.group.shape)
        if again:
            heapq.heappush(self._groups[team], (self._order(cursor), cursor))
        self._enqueue(team)

    def _enqueue(self, team: str) -> None:
        if groups := self._groups[team]:
            share = self._teams[team].share if team in self._teams else 1.0
            heapq.heappush(
                self._waiting, (self._loads[team] / share, groups[0][1].head.serial, team)
            )
