"""dispatch instances, hold, drain and resume"""

from typing import TYPE_CHECKING

import click

from dispatch.cli.client import management_client
from dispatch.cli.display import counted, dollars, note, plain, print_json, print_table
from dispatch.cli.options import with_settings
from dispatch.client.connection import Refused, ServiceError
from dispatch.client.routes import Record
from dispatch.model.units import format_size

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

PATH = "/arvados/v1/dispatch/instances"
HEADING = (
    *("INSTANCE", "TYPE", "STATE", "PRICE", "CONTAINERS"),
    *("FREE_VCPUS", "FREE_RAM", "FREE_GPUS", "HELD_PORTS", "DAEMONS_READY", "NOTES"),
)
OUTCOMES = {
    "hold": "is held: it takes no more work, and stays until it is resumed or destroyed",
    "drain": "is draining: it takes no more work, and goes once it is empty",
    "run": "takes work again",
    "kill": "is being destroyed",
}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@with_settings
def instances(settings: "Settings", as_json: bool) -> None:
    """List the instances, and what is free on each."""
    listing = management_client(settings).get(PATH)
    if as_json:
        print_json(listing)
        return
    entries = listing["items"]
    print_table(HEADING, map(_row, entries))
    price = sum(entry["price"] for entry in entries)
    note(f"{counted(len(entries), 'instance')}, {dollars(price)} an hour")


@click.command()
@click.argument("instance")
@with_settings
def hold(settings: "Settings", instance: str) -> None:
    """Give an instance no more work, and keep it."""
    act_on_instance(settings, "hold", instance)


@click.command()
@click.argument("instance")
@with_settings
def drain(settings: "Settings", instance: str) -> None:
    """Give an instance no more work, and destroy it once empty."""
    act_on_instance(settings, "drain", instance)


@click.command()
@click.argument("instance")
@with_settings
def resume(settings: "Settings", instance: str) -> None:
    """Undo hold or drain."""
    act_on_instance(settings, "run", instance)


def act_on_instance(settings: "Settings", action: str, instance_id: str) -> None:
    params = {"instance_id": instance_id, "reason": "command line"}
    try:
        management_client(settings).send("POST", f"{PATH}/{action}", params)
    except Refused as refusal:
        if refusal.status not in (400, 404):
            raise
        problem = f"there is no instance {instance_id!r}: see `dispatch instances`"
        raise ServiceError(problem) from None
    click.echo(f"{plain(instance_id)} {OUTCOMES[action]}.")


def _row(entry: Record) -> list[object]:
    free, capacity, behavior = entry["free"], entry["capacity"], entry["idle_behavior"]
    ready = [daemon["ready"] for daemon in entry["daemons"]]
    return [
        entry["instance"],
        entry["arvados_instance_type"],
        entry["worker_state"] + ("" if behavior == "run" else f",{behavior}"),
        dollars(entry["price"]),
        len(entry["running_container_uuids"]),
        f"{free['vcpus']:g}/{capacity['vcpus']:g}",
        f"{format_size(free['ram'])}/{format_size(capacity['ram'])}",
        f"{len(free['gpus'])}/{len(capacity['gpus'])}" if capacity["gpus"] else "",
        ",".join(port for claim in entry["claims"] for port in claim["ports"]),
        f"{sum(ready)}/{len(ready)}" if ready else "",
        "; ".join(filter(None, _notes(entry))),
    ]


def _notes(entry: Record) -> list[str]:
    stopping = sum(claim["phase"] == "stopping" for claim in entry["claims"])
    return [
        f"{stopping} stopping" if stopping else "",
        *(f"daemon {it['name']} is not ready" for it in entry["daemons"] if not it["ready"]),
        entry["shutdown_reason"] or entry["drain_reason"],
        entry["probe_error"],
    ]
