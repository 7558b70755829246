"""dispatch deploy, services and undeploy"""

import json
import posixpath
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NoReturn

import click

from dispatch.cli.client import controller_client, team_option
from dispatch.cli.display import dollars, note, plain, print_json, print_table
from dispatch.cli.options import with_settings
from dispatch.client import routes
from dispatch.client.connection import Connection, Refused
from dispatch.client.files import Uploader
from dispatch.client.routes import Record
from dispatch.model.units import format_duration
from dispatch.runner.file_names import BadFile

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

POLL_SECONDS = 0.25
SHOWN_OUTPUT = 8192  # bytes, from the end


class BadServiceFile(click.ClickException):
    exit_code = 2

    def __init__(self, *faults: object) -> None:
        super().__init__("\n".join(["nothing was deployed", *map(plain, faults)]))


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--wait", is_flag=True, help="Wait until every replica is ready, and fail if not.")
@click.option("--restart", is_flag=True, help="Replace the replicas even if the file is the same.")
@team_option
@with_settings
def deploy(settings: "Settings", file: BinaryIO, wait: bool, restart: bool) -> None:
    """Keep replicas of a container running, or roll them to a new version.

    FILE holds one record as for `dispatch submit`, in YAML or JSON; - is standard input.

    \b
    name: web
    command: [python3, -m, http.server, "8080"]
    port: 8080
    replicas: 3
    health: {http: /}
    """
    client = controller_client(settings, patient=True)
    service = _send(client, file, restart)
    click.echo(f"{service['name']}: version {service['version']}")
    if wait:
        _wait(client, service)


def _send(client: Connection, file: BinaryIO, restart: bool) -> Record:
    from dispatch.config.document import MAX_BYTES, Document
    from dispatch.config.errors import ConfigError

    name = getattr(file, "name", "<stdin>")
    try:
        document = Document(_as_yaml(file.read(MAX_BYTES + 1)), name)
    except ConfigError as error:
        raise BadServiceFile(*error.faults) from None
    if document.repeats:
        raise BadServiceFile(*document.repeats)
    record, top = document.root, tuple[int, ...]()
    if isinstance(record, list) and len(record) == 1:  # as a submit file would have it
        record, top = record[0], (0,)

    def located(fault: str) -> str:
        key = (*top, *re.split(r"[.:]", fault.partition(": ")[0]))
        places = (document.locations.get(key[:end]) for end in range(len(key), len(top), -1))
        place = next(filter(None, places), None)
        return f"{name}: line {place.line}: {fault}" if place else f"{name}: {fault}"

    try:
        if isinstance(record, dict) and record.get("input"):
            uploader = Uploader(client, posixpath.dirname(name))
            record["input"] = uploader.with_uploads(record["input"], None)
        return routes.deploy(client, json.dumps(record).encode(), restart)
    except BadFile as error:
        raise BadServiceFile(located(f"input: {error}")) from None
    except Refused as error:
        if error.status != 400:
            raise
        raise BadServiceFile(*map(located, error.errors)) from None


def _as_yaml(content: bytes) -> bytes:
    """JSON is YAML already, but for the pair of escapes that it writes for an emoji."""
    with suppress(ValueError, RecursionError):
        json.loads(content)
        escape = rb"(?i)\\\\|\\ud[89ab]..\\ud[c-f].."
        return re.sub(
            escape,
            lambda it: json.dumps(json.loads(b'"%s"' % it[0]), ensure_ascii=False)[1:-1].encode(),
            content,
        )
    return content


def _wait(client: Connection, service: Record) -> None:
    version, shown, most_ready, progress_at = service["version"], "", -1, 0.0
    while True:
        if (undone := service["undone"]) and undone["version"] == version:
            _fail(client, f"version {version} was undone: {undone['reason']}", undone)
        if service["version"] != version or service["state"] == "stopping":
            _fail(client, f"version {version} was superseded, or the service was undeployed", None)
        ready = sum(it["ready"] and it["version"] == version for it in service["replicas"])
        progress = f"{ready} of {service['wanted']} ready: {service['status']}".removesuffix(": ")
        if (gist := progress.partition("; next try")[0]) != shown:
            shown = gist
            note(progress)
        if service["state"] == "running" and len(service["replicas"]) == ready == service["wanted"]:
            return
        # The service ends the deploy of a new version, but never gives up on more of an old one.
        if ready > most_ready or service["state"] == "deploying":
            most_ready, progress_at = ready, time.monotonic()
        elif time.monotonic() - progress_at > service["ready_timeout"]:
            timeout = format_duration(service["ready_timeout"])
            _fail(client, f"no progress in {timeout}, with {progress}", service["last_failure"])
        time.sleep(POLL_SECONDS)
        service = routes.one_service(client, service["name"])


def _fail(client: Connection, message: str, failure: Record | None) -> NoReturn:
    output = b""
    with suppress(Refused):  # its container may have been pruned
        for _, chunk in routes.output(client, failure["uuid"], follow=False) if failure else ():
            output = (output + chunk)[-SHOWN_OUTPUT:]
    if failure and output:
        note(f"the output of {failure['uuid']} ends with:")
        for line in output.decode(errors="replace").splitlines():
            click.echo(plain(line), err=True)
    raise click.ClickException(plain(message))


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@team_option
@with_settings
def services(settings: "Settings", as_json: bool) -> None:
    """List the services, and their replicas' addresses."""
    listing = controller_client(settings).get("/dispatch/v1/services")
    if as_json:
        print_json(listing)
        return
    items = listing["items"]
    print_table(
        ["SERVICE", "STATE", "VERSION", "READY", "COST", "PER HOUR", "STATUS"], map(_row, items)
    )
    if rows := [_replica_row(it, each) for it in items for each in it["replicas"] + it["stopping"]]:
        click.echo()
        print_table(["SERVICE", "REPLICA", "VERSION", "PHASE", "ADDRESS", "INSTANCE"], rows)


def _name(service: Record) -> str:
    return f"{service['team']}/{service['name']}".lstrip("/")


def _row(service: Record) -> list[object]:
    return [
        _name(service),
        service["state"],
        service["version"] or "",
        f"{service['ready']}/{service['wanted']}",
        dollars(service["cost"]),
        dollars(service["cost_per_hour"]),
        service["status"],
    ]


def _replica_row(service: Record, replica: Record) -> list[object]:
    return [_name(service), *map(replica.get, ("uuid", "version", "phase", "address", "instance"))]


@click.command()
@click.argument("name")
@team_option
@with_settings
def undeploy(settings: "Settings", name: str) -> None:
    """Stop a service's replicas, and forget it."""
    service = routes.undeploy(controller_client(settings), name)
    click.echo(f"{service['name']}: stopping")
