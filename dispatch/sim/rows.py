"""What a simulation plays: one row for each container."""

from collections.abc import Mapping
from typing import NamedTuple

from dispatch.model.container import Container
from dispatch.model.resources import GpuRequest, Request
from dispatch.model.use import Use

MAX_SECONDS = 10**8  # three years; virtual time must stay exact to well under a second

Cells = Mapping[str, str]  # one line of a file, by the names of its columns


class Row(NamedTuple):
    submit_s: int
    runtime_s: int
    vcpus: int
    ram_bytes: int
    scratch_bytes: int = 0
    gpus: int = 0
    priority: int = 500
    kind: str = ""
    peak_ram: int | None = None  # these two are what it used, where that is known
    cpu_seconds: float | None = None

    def request(self) -> Request:
        gpu = GpuRequest("cuda", "12.0", ("7.0",), self.gpus) if self.gpus else GpuRequest()
        return Request(self.vcpus * 1000, self.ram_bytes, self.scratch_bytes, gpu=gpu)

    def container(self, uuid: str) -> Container:
        return Container(uuid, self.request(), kind=self.kind, is_named=bool(self.kind))

    def use(self) -> Use:
        """At most what it asked for, since that was enough for it to finish."""
        peak, cpu, seconds = self.peak_ram, self.cpu_seconds, self.runtime_s
        return Use(
            peak and min(peak, self.ram_bytes),
            cpu and min(cpu, self.vcpus * seconds),
            run_seconds=seconds,
        )


def unexpected(name: str, cell: str, expected: str) -> ValueError:
    return ValueError(f"{name} is {cell[:40]!r}: expected {expected}")
