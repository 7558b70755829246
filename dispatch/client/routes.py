"""The built-in controller's routes, as both the Python client and the commands call them."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

from dispatch.client.connection import Connection, Reply, ServiceError, encode
from dispatch.model.printed import Stream

Record = dict[str, Any]
Filter = tuple[str, str, object]
Action = Literal["cancel", "retry"]

PAGE = 1000
POLL_SECONDS = 5
CHANGES_PER_REQUEST = 20_000
FINAL = ("Complete", "Cancelled")
END_OF_OUTPUT = 2**62  # an offset that no output reaches


def new_key() -> str:
    return secrets.token_hex(16)


def submit(
    service: Connection,
    lines: bytes,
    key: str,
    batch: str | None = None,
    budget: float | None = None,
    warn: Callable[[str], None] = lambda warning: None,
) -> list[str]:
    """With the same key, the controller takes them once however often they are sent."""
    headers = {"Content-Type": "application/jsonl", "Idempotency-Key": key}
    reply = service.send(
        "POST", "/dispatch/v1/submit", {"batch": batch, "budget": budget}, lines, headers
    )
    answer = reply.json()
    for warning in answer.get("warnings", ()):
        warn(warning)
    return list(answer["uuids"])


def find_upload(service: Connection, digest: str) -> Record:
    return dict(service.get(f"/dispatch/v1/uploads/{digest}"))


def upload(service: Connection, parcel: Iterable[bytes]) -> str:
    """Returns its digest."""
    return str(service.send("POST", "/dispatch/v1/uploads", body=parcel).json()["digest"])


def download(service: Connection, uuid: str, path: str, size: int) -> Iterator[bytes]:
    return service.stream(f"/dispatch/v1/containers/{_quoted(uuid)}/download", {"path": path}, size)


def record(service: Connection, uuid: str, select: Sequence[str] | None = None) -> Record:
    return dict(service.get(f"/arvados/v1/containers/{_quoted(uuid)}", select=select))


def page(
    service: Connection,
    filters: Sequence[Filter],
    select: Sequence[str] | None,
    order: str = "uuid",
    limit: int = PAGE,
) -> list[Record]:
    form = encode({"filters": filters, "select": select, "order": order, "limit": limit})
    headers = {"Content-Type": "application/x-www-form-urlencoded", "X-Http-Method-Override": "GET"}
    reply = service.send("POST", "/arvados/v1/containers", body=form.encode(), headers=headers)
    return list(reply.json()["items"])


def every(
    service: Connection, filters: Sequence[Filter], select: Sequence[str] | None
) -> Iterator[Record]:
    """In order of submission."""
    after = ""
    while records := page(service, [*filters, ("uuid", ">", after)], select):
        yield from records
        after = records[-1]["uuid"]


def batch_counts(service: Connection, batch: str) -> dict[str, int]:
    for counts in service.get("/dispatch/v1/batches", batch=batch)["items"]:
        return dict(counts)
    raise ServiceError(f"there is no container in a batch named {batch!r}")


def unfinished(service: Connection) -> int:
    batches = service.get("/dispatch/v1/batches")["items"]
    return sum(it["queued"] + it["locked"] + it["running"] for it in batches)


def steps(service: Connection, batch: str) -> list[Record]:
    return list(service.get("/dispatch/v1/steps", batch=batch)["items"])


def change(service: Connection, action: Action, uuids: Sequence[str]) -> int:
    """Returns how many changed."""
    return int(service.post(f"/dispatch/v1/{action}", {"uuids": uuids})["changed"])


def change_batch(service: Connection, action: Action, batch: str) -> Iterator[int]:
    """Yields how many have changed so far. Each request is short, however large the batch."""
    changed, request = 0, {"batch": batch, "limit": CHANGES_PER_REQUEST, "cursor": ""}
    while request["cursor"] is not None:
        reply = service.post(f"/dispatch/v1/{action}", request)
        changed, request["cursor"] = changed + reply["changed"], reply.get("cursor")
        yield changed


def has_ended(service: Connection, uuid: str, seconds: float) -> bool:
    """Waits for that, but for no longer than `seconds` or one poll."""
    reply = _output(service, uuid, offset=END_OF_OUTPUT, wait=min(max(seconds, 0), POLL_SECONDS))
    return reply.headers["X-Dispatch-Then"] == "none"


def output(
    service: Connection,
    uuid: str,
    *,
    follow: bool,
    next_attempt: Callable[[int], int] = lambda ended: ended + 1,
    streams: Sequence[Stream | None] = (None,),
) -> Iterator[tuple[Stream | None, bytes]]:
    """That of each attempt in turn. With `follow`, an empty chunk means that a poll had none."""
    attempt, offset, wait = 1, 0, POLL_SECONDS if follow else 0
    while True:
        read = partial(_output, service, uuid, attempt=attempt, offset=offset)
        reply = read(stream=streams[0], wait=wait)
        then, end = reply.headers["X-Dispatch-Then"], int(reply.headers["X-Dispatch-Offset"])
        if reply.body or (follow and then == "more" and end == offset):
            yield streams[0], reply.body
        if len(reply.body) < end - offset:
            yield from ((it, read(stream=it, until=end).body) for it in streams[1:])
        has_moved, offset = end > offset, end
        if then == "next":
            attempt, offset = next_attempt(attempt), 0
        elif then != "more" or not (follow or has_moved):
            return


def deploy(connection: Connection, record: bytes, restart: bool = False) -> Record:
    return dict(
        connection.send("POST", "/dispatch/v1/services", {"restart": restart}, record).json()
    )


def one_service(connection: Connection, name: str) -> Record:
    return dict(connection.get(f"/dispatch/v1/services/{_quoted(name)}"))


def undeploy(connection: Connection, name: str) -> Record:
    return dict(connection.send("DELETE", f"/dispatch/v1/services/{_quoted(name)}").json())


def _output(service: Connection, uuid: str, **params: object) -> Reply:
    return service.send("GET", f"/dispatch/v1/containers/{_quoted(uuid)}/output", params)


def _quoted(uuid: str) -> str:
    return quote(uuid or " ", safe="", errors="replace")
