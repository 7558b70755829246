"""Showing how far a group of containers has got."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import click

from dispatch.cli.display import plain
from dispatch.client import routes
from dispatch.client.connection import Connection

SECONDS_BETWEEN_LINES = 5
MAX_STEPS = 20


class Counts(NamedTuple):
    waiting: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0

    @classmethod
    def of(cls, by_state: Mapping[str, int]) -> "Counts":
        """From the controller's counts, in which `failed` includes the cancelled."""
        return cls(
            waiting=by_state["queued"],
            running=by_state["locked"] + by_state["running"],
            succeeded=by_state["complete"] + by_state["cancelled"] - by_state["failed"],
            failed=by_state["failed"] - by_state["cancelled"],
            cancelled=by_state["cancelled"],
        )

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed + self.cancelled

    def __str__(self) -> str:
        parts = [f"{count:,} {name}" for name, count in self._asdict().items() if count]
        return f"{self.ended:,}/{sum(self):,} ended: {', '.join(parts)}"


class Steps:
    """A line for each step of a batch. Counting them reads the whole batch, so it is rationed."""

    def __init__(self, client: Connection, batch: str | None) -> None:
        self._client = client
        self._batch = batch
        self._lines: list[str] = []
        self._due = 0.0

    def lines(self, *, fresh: bool = False) -> list[str]:
        if self._batch is not None and (fresh or time.monotonic() >= self._due):
            began = time.monotonic()
            steps = routes.steps(self._client, self._batch)
            self._due = began + max(1, 20 * (time.monotonic() - began))
            if not 1 < len(steps) <= MAX_STEPS:
                steps, self._batch = [], None
            self._lines = [f"  {plain(it['step']) or '-'}: {Counts.of(it)}" for it in steps]
        return self._lines


@contextmanager
def progress_bar(steps: Steps) -> Iterator[Callable[[Counts], None]]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress import BarColumn, Progress, TimeElapsedColumn
    from rich.text import Text

    bar = Progress(BarColumn(bar_width=24), "{task.description}", TimeElapsedColumn())
    task = bar.add_task("")

    def show(counts: Counts) -> None:
        bar.update(task, description=str(counts), completed=counts.ended, total=sum(counts))
        live.update(Group(bar, *map(Text, steps.lines())))

    with Live(bar, console=Console(stderr=True), transient=True) as live:
        yield show


@contextmanager
def progress_lines(steps: Steps | None = None) -> Iterator[Callable[[object], None]]:
    shown, quiet_until = None, 0.0

    def show(progress: object) -> None:
        nonlocal shown, quiet_until
        if progress != shown and time.monotonic() >= quiet_until:
            click.echo("\n".join([str(progress), *(steps.lines() if steps else ())]), err=True)
            shown, quiet_until = progress, time.monotonic() + SECONDS_BETWEEN_LINES

    yield show
