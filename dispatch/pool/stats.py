"""What the pool counts and times, for the metrics."""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice
from statistics import median

from dispatch.model.use import Use
from dispatch.pool.instance import Instance, ShutdownCause

LATEST = 9  # how many recent durations `lately` takes the median of


@dataclass(slots=True)
class Durations:
    count: int = 0
    total: float = 0.0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=500))

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        self.recent.append(seconds)

    def lately(self) -> float:
        return median(islice(reversed(self.recent), LATEST))


@dataclass(slots=True)
class Stats:
    boot_outcomes: Counter[str] = field(default_factory=Counter)
    disappeared: Counter[str] = field(default_factory=Counter)  # by state
    operations: Counter[tuple[str, bool]] = field(default_factory=Counter)  # (name, failed)
    cloud_errors: Counter[type[Exception]] = field(default_factory=Counter)
    time_to_ssh: Durations = field(default_factory=Durations)
    time_to_ready: Durations = field(default_factory=Durations)
    time_to_disappear: Durations = field(default_factory=Durations)
    good_probes: Durations = field(default_factory=Durations)
    failed_probes: Durations = field(default_factory=Durations)
    spent_on_departed: float = 0.0  # dollars, since this process started
    spot_notices: int = 0
    ended_use: Counter[str] = field(default_factory=Counter)  # summed, by the field of Use

    def boot_seconds(self) -> float | None:
        """From an order to readiness, as it has lately been."""
        if not self.time_to_ready.count:
            return None
        return self.time_to_ssh.lately() + self.time_to_ready.lately()

    def count_use(self, use: Use) -> None:
        self.ended_use.update({name: amount for name, amount in use._asdict().items() if amount})

    def count_departure(self, instance: Instance, taken_away: bool, now: float) -> None:
        shutdown = instance.shutdown
        last_state = shutdown.interrupted if shutdown and taken_away else instance.worker_state
        self.disappeared[last_state.value] += 1
        self.spent_on_departed += instance.spent(now)
        if shutdown:
            self.time_to_disappear.add(now - shutdown.since)
        if instance.ready_at is None:
            failed = shutdown and shutdown.cause is ShutdownCause.BOOT_FAILED
            ours = "failure" if failed else "aborted"
            self.boot_outcomes["disappeared" if taken_away else ours] += 1
