"""What the benchmarks of a live `dispatch serve` share."""

import json
import re
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from tests.support.service import DISPATCH, MANAGEMENT_TOKEN, ROOT_TOKEN, Service

PATIENCE = 200.0


@contextmanager
def configured(**sections) -> Iterator[Service]:
    """A service that has yet to be started, with the default timers instead of the tests'."""
    with (
        TemporaryDirectory(prefix="dispatch-benchmark-") as directory,
        closing(Service(Path(directory))) as service,
    ):
        service.program = DISPATCH
        del service.sections["Containers"]
        service.configure(**sections)
        yield service


def start(service: Service, **popen) -> None:
    """Returns as soon as it answers, however long its log is."""

    def answers() -> bool:
        if service.process.poll() is not None:
            raise SystemExit(f"serve exited:\n{service.log_file.read_text()[-3000:]}")
        try:
            return bool(service.request("/_health/ping"))
        except OSError:
            return False

    service.start(wait=False, **popen)
    wait_for(answers, "serve to listen")


def wait_for(condition: Callable[[], object], what: str, pause: float = 0.005) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(pause)


def follow(count: Callable[[], float], goal: float, what: str) -> None:
    """Waits for as long as the count keeps rising."""
    while (so_far := count()) < goal:
        wait_for(lambda: time.sleep(2) or count() > so_far, f"{what} to pass {so_far:g}")


def yardstick() -> float:
    """In CPU time, so that a busy machine cannot flatter a ratio to it."""
    timer = timeit.Timer("sum(i*i for i in range(10**7))", timer=time.process_time)
    return min(timer.repeat(repeat=3, number=1))


def call(url: str, body: bytes | None = None, token: str = MANAGEMENT_TOKEN) -> bytes | None:
    """A GET, or with a body a POST. None if there is no such thing."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=PATIENCE)) as connection:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        headers["Content-Length"] = str(len(body or b""))
        # As a file, a large body is sent in pieces, each of which has the whole timeout.
        sent = BytesIO(body) if body and len(body) > 2**20 else body
        connection.request("POST" if body else "GET", f"{parts.path}?{parts.query}", sent, headers)
        reply = connection.getresponse()
        content = reply.read()
    if reply.status not in (200, 404):
        raise SystemExit(f"{url}: HTTP {reply.status}: {content[:500].decode()}")
    return content if reply.status == 200 else None


def json_lines(records: Iterable[dict]) -> bytes:
    return "\n".join(map(json.dumps, records)).encode()


def submit(service: Service, lines: bytes) -> list[str]:
    return json.loads(call(f"{service.url}/dispatch/v1/submit", lines, ROOT_TOKEN))["uuids"]


def await_entry(service: Service, uuid: str) -> None:
    """Until the dispatcher has read that container from the queue."""
    url = f"{service.url}/arvados/v1/dispatch/container?container_uuid={uuid}"
    wait_for(lambda: call(url), "the queue to be read", pause=0.02)


def peak_megabytes(service: Service) -> float:
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def verdict(what: str, value: float, *, least: float = 0.0, most: float = 0.0) -> bool:
    met = value >= least if least else value <= most
    target = f"at least {least:.3g}" if least else f"at most {most:.3g}"
    print(f"{what}: {value:.3g} (target: {target}) {'met' if met else 'MISSED'}")
    return met
