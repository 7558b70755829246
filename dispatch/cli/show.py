"""dispatch show"""

import shlex
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from dispatch.cli.client import controller_client
from dispatch.cli.display import counted, dollars, print_json, print_table
from dispatch.cli.options import with_settings
from dispatch.cli.records import is_wait, scheduling, why_it_ended
from dispatch.client import routes
from dispatch.client.connection import Connection
from dispatch.client.routes import FINAL, Record
from dispatch.controller.spec import OPTIONS, RENAMED, Option
from dispatch.model.units import format_duration, format_size

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

SHOWN_APART = {*RENAMED, "name", "batch", "ports", "environment", "secrets", "inputs", "outputs"}


@click.command()
@click.argument("uuid")
@click.option("--json", "as_json", is_flag=True, help="Print the whole record as JSON.")
@with_settings
def show(settings: "Settings", uuid: str, as_json: bool) -> None:
    """Show why a container waits, where it runs or why it ended."""
    client = controller_client(settings)
    record = routes.record(client, uuid)
    if record["state"] not in FINAL:
        record |= scheduling(settings, record)
        if record["replica"]:
            record |= _as_replica(client, uuid)
    if as_json:
        print_json(record)
        return
    print_table(None, [(label, value) for label, value in _facts(record).items() if value])
    if record["attempts"]:
        click.echo()
        heading = [
            "ATTEMPT",
            "INSTANCE",
            "TYPE",
            "TIME",
            "COST",
            "VCPUS",
            "RAM",
            "PEAK",
            "CPU",
            "ENDING",
        ]
        print_table(heading, _attempt_rows(record["attempts"]))


def _as_replica(client: Connection, uuid: str) -> Record:
    for service in client.get("/dispatch/v1/services")["items"]:
        for replica in service["replicas"] + service["stopping"]:
            if replica["uuid"] == uuid:
                return {"address": replica["address"], "ready": replica["ready"]}
    return {}


def _facts(record: Record) -> dict[str, object]:
    ending = record["ending"] and why_it_ended(record["ending"])
    return {
        "UUID": record["uuid"],
        "Name": record["name"],
        "Batch": record["batch"],
        "Service": record["replica"] and "{service}, version {version}".format(**record["replica"]),
        "Address": record.get("address"),
        "Ready": {True: "yes", False: "no"}.get(record.get("ready", "")),
        "Index": "" if record["array_index"] is None else str(record["array_index"]),
        "State": record["state"],
        "Phase": record.get("phase"),
        "Status": record.get("scheduling_status"),
        "Ending" if record["state"] in FINAL else "Last attempt": ending,
        **_commands(record),
        "Image digest": record["attempts"] and record["attempts"][-1]["image_digest"],
        "Needs": ", ".join(_needs(record)),
        "Given": _given(record["attempts"][-1]) if record["attempts"] else "",
        "Used": ", ".join(_used(record["attempts"][-1])) if record["attempts"] else "",
        "Variables": " ".join([*record["environment"], *record["secrets"]]),
        "Mounts": " ".join(_mounts(record)),
        "Inputs": " ".join(f"{it['path']}={it['source']}" for it in record["inputs"]),
        "Outputs": " ".join(map(_output, record["outputs"])),
        "Priority": record["submitted_priority"],
        **_other_options(record),
        "Submitted": _date(record["created_at"]),
        "Started": _date(record["started_at"]),
        "Finished": _date(record["finished_at"]),
        "Cost": dollars(record["cost"]),
    }


def _commands(record: Record) -> dict[str, str]:
    if len(record["executors"]) < 2:
        return {"Command": shlex.join(record["command"]), "Image": record["container_image"]}
    return {
        f"Executor {number}": f"{each['image']}: {shlex.join(each['command'])}"
        for number, each in enumerate(record["executors"], 1)
    }


def _needs(record: Record) -> Iterator[str]:
    constraints = record["runtime_constraints"]
    yield counted(constraints["vcpus"], "vCPU")
    yield f"{format_size(constraints['ram'])} RAM"
    for mount in record["mounts"].values():
        yield f"{format_size(mount['capacity'])} scratch"
    if gpu := constraints.get("gpu"):
        vram = f" of {format_size(gpu['vram'])}" if gpu["vram"] else ""
        yield counted(gpu["device_count"], f"{gpu['stack']} GPU") + vram
    yield from (f"port {port}" for port in record["ports"])
    if record["scheduling_parameters"].get("preemptible"):
        yield "a spot VM"


def _given(attempt: Record) -> str:
    size = f"{counted(attempt['vcpus'], 'vCPU')}, {format_size(attempt['ram'])} RAM"
    return f"{size}: {attempt['size_reason']}" if attempt["size_reason"] else ""


def _used(attempt: Record) -> Iterator[str]:
    for name, noun in ("cpu_seconds", "vCPU"), ("gpu_seconds", "GPU"):
        if attempt[name] is not None and attempt["run_seconds"]:
            yield f"{counted(round(attempt[name] / attempt['run_seconds'], 2), noun)} on average"
    for name, noun in ("peak_ram", "RAM"), ("peak_scratch", "scratch"), ("peak_vram", "VRAM"):
        if attempt[name]:
            yield f"up to {format_size(attempt[name])} {noun}"


def _mounts(record: Record) -> Iterator[str]:
    yield from (f"{host}:{path}" for host, path in record["host_mounts"])
    yield from (f"{host}:{path}:ro" for host, path in record["read_only_mounts"])


def _output(output: Record) -> str:
    return "=".join(filter(None, [output["path"], output["url"]]))


def _other_options(record: Record) -> dict[str, str]:
    """Those that differ from their defaults."""
    return {
        option.name.replace("_", " ").capitalize(): _in_words(option, record[option.name])
        for option in OPTIONS
        if option.name not in SHOWN_APART and record[option.name] not in (option.default, [])
    }


def _in_words(option: Option, value: Any) -> str:
    match value:
        case True:
            return "yes"
        case list():
            return " ".join(value)
        case dict():
            return " ".join(map("=".join, value.items()))
    return str({"SIZE": format_size, "D": format_duration}.get(option.metavar, str)(value))


def _date(text: str | None) -> str | None:
    return text and f"{text[:10]} {text[11:19]} UTC"


def _attempt_rows(attempts: list[Record]) -> Iterator[list[object]]:
    for are_waits, run in groupby(attempts, is_wait):
        if are_waits:
            yield _attempt_row(list(run))
        else:
            yield from (_attempt_row([attempt]) for attempt in run)


def _attempt_row(attempts: list[Record]) -> list[object]:
    first, last = attempts[0], attempts[-1]
    return [
        last["number"] if first is last else f"{first['number']}-{last['number']}",
        last["instance"] or "",
        last["instance_type"] or "",
        format_duration(sum(attempt["seconds"] for attempt in attempts)),
        dollars(sum(attempt["cost"] or 0 for attempt in attempts)),
        f"{last['vcpus']:g}",
        format_size(last["ram"]),
        "" if last["peak_ram"] is None else format_size(last["peak_ram"]),
        "" if last["cpu_seconds"] is None else format_duration(last["cpu_seconds"]),
        why_it_ended(last["ending"]) if last["ending"] else "",
    ]
