"""What happened in a simulation, and the figures that follow from it."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from math import fsum
from typing import NamedTuple

from dispatch.model.resources import InstanceType
from dispatch.sim.workload import Row

MIN_BILLED_SECONDS = 60


class Rental(NamedTuple):
    instance: str
    type: InstanceType
    ordered: int
    destroyed: int

    @property
    def billed_seconds(self) -> int:
        return max(self.destroyed - self.ordered, MIN_BILLED_SECONDS)

    @property
    def cost(self) -> float:
        return self.type.price * self.billed_seconds / 3600


class Placement(NamedTuple):
    """One attempt."""

    row: int
    instance: str
    start: int
    gpus: tuple[int, ...]
    vcpus: float
    ram: int
    seconds: int


class Waits(NamedTuple):
    mean: float = 0.0
    p50: int = 0
    p95: int = 0
    max: int = 0


@dataclass(slots=True)
class Schedule:
    policy: str
    rows: Sequence[Row]
    unsatisfiable: dict[int, str] = field(default_factory=dict)  # by row: why it cannot run
    rentals: list[Rental] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)

    @property
    def bill(self) -> float:
        return fsum(rental.cost for rental in self.rentals)

    @property
    def first_attempts(self) -> Collection[Placement]:
        return {it.row: it for it in reversed(self.placements)}.values()

    @property
    def run_seconds(self) -> int:
        """Of all attempts together."""
        return sum(it.seconds for it in self.placements)

    @property
    def waits(self) -> Waits:
        waits = sorted(it.start - self.rows[it.row].submit_s for it in self.first_attempts)
        if not waits:
            return Waits()
        nearest_ranks = (-(-len(waits) * percent // 100) for percent in (50, 95, 100))
        return Waits(sum(waits) / len(waits), *(waits[rank - 1] for rank in nearest_ranks))

    @property
    def makespan(self) -> int:
        if not self.placements:
            return 0
        last_end = max(it.start + it.seconds for it in self.placements)
        return last_end - min(row.submit_s for row in self.rows)

    def figures(self) -> dict[str, object]:
        return {
            "policy": self.policy,
            "containers": len(self.rows),
            "unsatisfiable": len(self.unsatisfiable),
            "instances": len(self.rentals),
            "bill": self.bill,
            "wait": self.waits._asdict(),
            "makespan": self.makespan,
            "attempts": len(self.placements),
            "run_seconds": self.run_seconds,
        }

    def json_lines(self) -> Iterator[str]:
        is_measured = any((it.peak_ram, it.cpu_seconds) != (None, None) for it in self.rows)
        fields = Placement._fields if is_measured else ("row", "instance", "start", "gpus")
        for rental in self.rentals:
            yield json.dumps(rental._asdict() | {"type": rental.type.name}) + "\n"
        for placement in self.placements:
            yield json.dumps(dict(zip(fields, placement, strict=False))) + "\n"
