"""The containers that wait, by reason. Counting them takes no longer for a long queue."""

from collections.abc import Iterator
from typing import NamedTuple

from dispatch.placement.snapshot import Obstacle
from dispatch.scheduler.scheduler import Scheduler


class Stretch(NamedTuple):
    """Containers of one team that wait for one reason."""

    obstacle: Obstacle
    reason: str
    team: str
    size: int
    uuids: Iterator[str]  # valid only until the scheduler's next turn


def stretches(scheduler: Scheduler) -> Iterator[Stretch]:
    for group in scheduler.pending.groups.values():
        if wait := scheduler.plan.waits.get(group):
            line = group.members
            expected = min(wait.expected, len(line))
            for obstacle, start, end in (
                (Obstacle.BOOTING, 0, expected),
                (wait.obstacle, expected, len(line)),
            ):
                if start < end and (reason := wait.explain(start)):
                    uuids = (it.uuid for it in line.islice(start, end))
                    yield Stretch(obstacle, reason, group.team, end - start, uuids)
    for why, members in scheduler.parked.groups.items():
        if not why.started:
            yield Stretch(Obstacle.SET_ASIDE, why.reason, why.team, len(members), iter(members))


def waiting_counts(scheduler: Scheduler) -> dict[Obstacle, int]:
    counts = dict.fromkeys(Obstacle, 0)
    for stretch in stretches(scheduler):
        counts[stretch.obstacle] += stretch.size
    return counts
