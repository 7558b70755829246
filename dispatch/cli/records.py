"""Reading containers' records from the service, and putting them in words."""

import signal
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from dispatch.cli.client import Client, ServiceError, encode, management_client
from dispatch.config.errors import ConfigError

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

Record = dict[str, Any]
Filter = tuple[str, str, object]

PAGE = 1000
FINAL = ("Complete", "Cancelled")
_SIGNALS = {128 + number: number.name for number in signal.Signals}
_CAUSES = {
    "out_of_memory": "out of memory",
    "time_limit": "time limit reached",
    "bad_image": "bad image",
    "start_failed": "could not start",
    "service_unavailable": "a service was unavailable",
    "vm_lost": "VM lost",
}


def path_of(uuid: str, base: str = "/arvados/v1") -> str:
    return f"{base}/containers/{quote(uuid or ' ', safe='', errors='replace')}"


def page(
    client: Client,
    filters: Sequence[Filter],
    select: Sequence[str] | None,
    order: str = "uuid",
    limit: int = PAGE,
) -> list[Record]:
    form = encode({"filters": filters, "select": select, "order": order, "limit": limit})
    headers = {"Content-Type": "application/x-www-form-urlencoded", "X-Http-Method-Override": "GET"}
    reply = client.send("POST", "/arvados/v1/containers", body=form.encode(), headers=headers)
    return list(reply.json()["items"])


def every(
    client: Client, filters: Sequence[Filter], select: Sequence[str] | None
) -> Iterator[Record]:
    """In order of submission."""
    after = ""
    while records := page(client, [*filters, ("uuid", ">", after)], select):
        yield from records
        after = records[-1]["uuid"]


def batch_counts(client: Client, batch: str) -> dict[str, int]:
    for counts in client.get("/dispatch/v1/batches", batch=batch)["items"]:
        return dict(counts)
    raise ServiceError(f"there is no container in a batch named {batch!r}")


def scheduling(settings: "Settings", uuid: str) -> Record:
    """`phase` and `scheduling_status`, if the scheduler knows the container just now."""
    try:
        entry = management_client(settings).get(
            "/arvados/v1/dispatch/container", container_uuid=uuid
        )
    except (ServiceError, ConfigError):  # whoever submits may lack the management token
        return {}
    return {name: entry[name] for name in ("phase", "scheduling_status") if name in entry}


def is_wait(attempt: Record) -> bool:
    """Whether it only found a service unavailable. An outage may leave hundreds of these."""
    return bool(attempt["ending"] and attempt["ending"]["cause"] == "service_unavailable")


def why_it_ended(ending: Record) -> str:
    cause, code, detail = ending["cause"], ending["exit_code"], ending["detail"]
    if cause == "exit":
        words = f"exit code {code}"
    elif cause == "signal":
        words = f"killed by {_SIGNALS.get(code, 'a signal')}"
    else:
        words = _CAUSES.get(cause) or cause
    if detail.lower().startswith(words.lower()):
        return str(detail)
    return f"{words}: {detail}" if detail else words
