"""The containers that wait, by reason. Counting them takes no longer for a long queue."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dispatch.placement.snapshot import Obstacle
from dispatch.scheduler.scheduler import Scheduler

EXAMPLES = 8


@dataclass(slots=True)
class Group:
    obstacle: Obstacle
    reason: str
    count: int = 0
    first: list[str] = field(default_factory=list)  # a few UUIDs


def waiting_groups(scheduler: Scheduler) -> list[Group]:
    """The largest first."""
    groups: dict[tuple[Obstacle, str], Group] = {}
    for obstacle, reason, count, first in _stretches(scheduler):
        group = groups.setdefault((obstacle, reason), Group(obstacle, reason))
        group.count += count
        group.first += first[: EXAMPLES - len(group.first)]
    return sorted(groups.values(), key=lambda group: -group.count)


def waiting_counts(scheduler: Scheduler) -> dict[Obstacle, int]:
    counts = dict.fromkeys(Obstacle, 0)
    for obstacle, _, count, _ in _stretches(scheduler):
        counts[obstacle] += count
    return counts


def _stretches(scheduler: Scheduler) -> Iterator[tuple[Obstacle, str, int, list[str]]]:
    for group in scheduler.pending.groups.values():
        if wait := scheduler.plan.waits.get(group):
            line = group.members
            expected = min(wait.expected, len(line))
            for obstacle, start, end in (
                (Obstacle.BOOTING, 0, expected),
                (wait.obstacle, expected, len(line)),
            ):
                if start < end and (reason := wait.explain(start)):
                    first = [it.uuid for it in line[start : min(end, start + EXAMPLES)]]
                    yield obstacle, reason, end - start, first
    for uuid, reason in scheduler.parked.items():
        yield Obstacle.SET_ASIDE, reason, 1, [uuid]
