"""Putting containers' records in words."""

import signal
from typing import TYPE_CHECKING

from dispatch.cli.client import management_client
from dispatch.client.connection import ServiceError
from dispatch.client.routes import Record
from dispatch.config.errors import ConfigError

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

MAX_NAMES_SHOWN = 5
DEPENDENCY_FIELDS = ("after", "array_index", "unmet_dependencies")
_SIGNALS = {128 + number: number.name for number in signal.Signals}
_CAUSES = {
    "out_of_memory": "out of memory",
    "time_limit": "time limit reached",
    "bad_image": "bad image",
    "start_failed": "could not start",
    "service_unavailable": "a service was unavailable",
    "dependency_failed": "dependency failed",
    "input_failed": "an input failed",
    "output_failed": "an output failed",
    "vm_lost": "VM lost",
}


def dependency_status(record: Record) -> Record:
    """`phase` and `scheduling_status` of one that waits for others."""
    names = [name.replace("{index}", str(record["array_index"])) for name in record["after"]]
    listed = ", ".join(names[:MAX_NAMES_SHOWN]) + (", ..." if names[MAX_NAMES_SHOWN:] else "")
    if (unmet := record["unmet_dependencies"]) < len(names):
        listed = f"{unmet} of {listed}"
    return {"phase": "waiting", "scheduling_status": f"waiting for {listed} to succeed"}


def scheduling(settings: "Settings", record: Record) -> Record:
    """`phase` and `scheduling_status`, if they are known just now."""
    if record["unmet_dependencies"]:
        return dependency_status(record)
    try:
        entry = management_client(settings).get(
            "/arvados/v1/dispatch/container", container_uuid=record["uuid"]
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
