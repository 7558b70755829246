"""Choosing an engine, and ending a workload under any of them."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from pathlib import Path

from .container_engine import Container
from .event_loop import EventLoop, after
from .process_engine import PlainProcess
from .vm import Vm
from .workload import Workload

STUCK_AFTER = 60.0


def make_workload(vm: Vm, engine: str, directory: Path, loop: EventLoop) -> Workload:
    kind = PlainProcess if engine == "process" else Container
    return kind(vm._replace(engine=engine), directory, loop)


def await_stop(workload: Workload, deadline: float) -> None:
    """Gives it until the deadline to obey TERM, unless the VM is going down."""
    loop = workload.loop
    loop.pause(deadline - time.monotonic(), lambda: loop.terminated or workload.gone())


def kill(workload: Workload, on_stuck: Callable[[], None]) -> None:
    """Returns only when it has gone. KILL is repeated, for what was forked meanwhile."""
    overdue, told = after(STUCK_AFTER), False
    while not workload.gone():
        workload.signal(signal.SIGKILL)
        workload.loop.pause(5 if told else 0.2, workload.gone)
        if overdue() and not told:
            on_stuck()
            told = True
