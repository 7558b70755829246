"""A replica's health check, which its supervisor runs whether or not a dispatcher is connected."""

from __future__ import annotations

import math
import re
import socket
import time
from collections.abc import Callable

from .event_loop import after
from .wire import Json
from .workload import Workload

FAILURES_IN_A_ROW = 3
MAX_INTERVAL_AT_FIRST = 1.0  # until it has been ready, since a deploy is waiting for that
# With nothing to check, it is ready once it has run this long: a bad config soon makes it exit.
SETTLE = 2.0
MAX_PROBLEMS_NOTED = 20  # the record only grows, and each problem may be worded differently
SHOWN_OUTPUT = 400
MAX_REPLY = 2**20


class HealthCheck:
    """Goes from `starting` to `ready` to `failed`, and never back. `check` is None for no check."""

    def __init__(self, workload: Workload, check: Json | None, health: str, spec: Json) -> None:
        self.due = math.inf
        self._workload = workload
        self._check = check or {}
        self._health = health
        self._failures = 0
        self._problems: set[str] = set()
        self._spec = spec
        if check and health != "failed":
            self.due = time.monotonic() + (0 if check["command"] or check["http"] else SETTLE)

    def run_if_due(self, over: Callable[[], bool]) -> Json:
        """Returns what is new for the record. It gives up once `over()`."""
        if time.monotonic() < self.due:
            return {}
        late = after(self._check["timeout"])
        problem = self._problem(lambda: late() or over())
        if over():
            return {}
        news = self._judge(problem)
        if self._health == "starting":
            self.due = time.monotonic() + min(self._check["interval"], MAX_INTERVAL_AT_FIRST)
        else:
            goes_on = self._health == "ready"
            self.due = time.monotonic() + self._check["interval"] if goes_on else math.inf
        return news

    def fail(self, reason: str) -> Json:
        """Returns what is new for the record."""
        is_news, self._health, self.due = self._health != "failed", "failed", math.inf
        return {"health": "failed", "health_detail": reason} if is_news else {}

    def _judge(self, problem: str) -> Json:
        self._failures = self._failures + 1 if problem and self._health == "ready" else 0
        if self._failures == FAILURES_IN_A_ROW:
            self._health = "failed"
            self._workload.loop.mark(f"it failed {FAILURES_IN_A_ROW} checks in a row: {problem}")
        elif self._health != "starting":
            return {}
        elif not problem:
            self._health = "ready"
        elif problem in self._problems or len(self._problems) == MAX_PROBLEMS_NOTED:
            return {}
        self._problems.add(problem)
        return {"health": self._health, "health_detail": problem}

    def _problem(self, give_up: Callable[[], bool]) -> str:
        """Empty if the check passes."""
        if self._check["http"]:
            return self._get(self._check["http"], self._check["port"], give_up)
        if not self._check["command"]:
            return ""
        status, said = self._workload.check(self._check["command"], give_up)
        if status == 0:
            return ""
        outcome = "did not end in time" if status is None else f"exited with status {status}"
        shown = excerpt(said, self._spec) if self._spec else ""  # without it, secrets are unknown
        return f"its health check {outcome}: {shown}".removesuffix(": ")

    def _get(self, path: str, port: int, give_up: Callable[[], bool]) -> str:
        """It waits through the loop, or the container would block on its output meanwhile."""
        host, reply = self._workload.vm.address or "127.0.0.1", b""
        try:
            with socket.create_connection((host, port), self._check["timeout"]) as connection:
                request = f"GET {path} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n"
                connection.sendall(request.encode())
                # The body is read too, since servers log an error when a client hangs up early.
                while len(reply) < MAX_REPLY and not give_up():
                    if self._workload.loop.wait_for(connection.fileno(), 0.2):
                        if not (piece := connection.recv(2**16)):
                            break
                        reply += piece
                    elif b"\n" in reply:
                        break
        except OSError as error:
            return f"GET {path} failed: {error.strerror or error}"
        if not (status := re.match(rb"HTTP/\S+ (\d{3})", reply)):
            return f"GET {path} had no HTTP answer"
        return "" if 200 <= int(status[1]) < 400 else f"GET {path} answered {int(status[1])}"


def excerpt(said: str, spec: Json) -> str:
    """The end of a check's output, for the service's log. A traced script prints its secrets."""
    secrets = [spec["environment"][name] for name in spec.get("secret_names", ())]
    for secret in sorted(filter(None, map(str.strip, secrets)), key=len, reverse=True):
        said = said.replace(secret, "[secret]")
    return " ".join(said[-SHOWN_OUTPUT:].split())
