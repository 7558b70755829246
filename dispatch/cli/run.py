"""dispatch run"""

import json
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any, NoReturn

import click

from dispatch.cli.client import controller_client, team_option
from dispatch.cli.display import note, plain
from dispatch.cli.logs import print_output
from dispatch.cli.options import with_settings
from dispatch.cli.records import DEPENDENCY_FIELDS, scheduling, why_it_ended
from dispatch.client import routes
from dispatch.client.connection import Connection, Refused, ServiceError
from dispatch.client.files import Uploader
from dispatch.controller.spec import OPTIONS
from dispatch.model.printed import Stream
from dispatch.runner.file_names import BadFile

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

SECONDS_BETWEEN_REASONS = 20


def _spec_options(command: Callable[..., None]) -> Callable[..., None]:
    """The service checks their values, as it does those of a submitted file."""
    for option in reversed(OPTIONS):
        command = click.option(
            f"--{option.written.replace('_', '-')}",
            is_flag=isinstance(option.default, bool),
            multiple=isinstance(option.default, tuple | dict),
            metavar=option.metavar,
            help=option.help,
        )(command)
    return command


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1)
@_spec_options
@click.option("--detach", is_flag=True, help="Print its UUID, and do not wait.")
@team_option
@click.option("--stdin", is_flag=True, help="Read standard input to its end, and pass it in.")
@click.option("--separate-stderr", is_flag=True, help="Print its standard error on ours.")
@with_settings
def run(
    settings: "Settings", detach: bool, stdin: bool, separate_stderr: bool, **spec: Any
) -> None:
    """Run one container, show its output and exit with its status.

    Ctrl-C cancels it. With --array, each member's output comes in turn.

    \b
    dispatch run --vcpus 2 --ram 4GiB -- sh -c 'echo hello'
    """
    if not (spec["command"] or spec["use_entrypoint"]):
        raise click.UsageError("COMMAND is needed, unless --use-entrypoint is given")
    client = controller_client(settings, patient=True)
    line, key = _encoded(_with_uploads(client, spec, stdin)), routes.new_key()
    uuids: list[str] = []
    try:
        uuids = _submit(client, line, key)
        if detach:
            click.echo("\n".join(uuids))
            return
        statuses = [_follow(settings, client, uuid, separate_stderr) for uuid in uuids]
    except KeyboardInterrupt:
        if not client.has_connected:
            raise
        _cancel(controller_client(settings), uuids, line, key)
    except BrokenPipeError:
        note(f"{_named(uuids)} goes on, though its output is no longer read: see `dispatch cancel`")
        raise
    raise SystemExit(next(filter(None, statuses), 0))


def _with_uploads(client: Connection, spec: dict[str, Any], stdin: bool) -> dict[str, Any]:
    uploader, option = Uploader(client), "--input"
    try:
        spec = spec | {"input": uploader.with_uploads(spec["input"], spec["array"])}
        if stdin:
            option = "--stdin"
            with NamedTemporaryFile() as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
                copy.flush()
                spec["stdin"] = uploader.upload_file("stdin", Path(copy.name))
    except (BadFile, OSError) as error:
        raise click.UsageError(plain(f"{option}: {error}")) from None
    return spec


def _follow(settings: "Settings", client: Connection, uuid: str, separate_stderr: bool) -> int:
    """Returns the exit status."""
    streams: list[Stream | None] = ["stdout", "stderr"] if separate_stderr else [None]
    print_output(
        client, uuid, follow=True, streams=streams, on_idle=WaitReasons(settings, client, uuid).show
    )
    record = routes.record(client, uuid, ["exit_code", "ending", "outputs"])
    if record["exit_code"] == 0 and not all(it["url"] for it in record["outputs"]):
        note(f"for its outputs: dispatch get {uuid}")
    if record["ending"]["cause"] != "exit" or record["ending"]["detail"]:
        note(f"{uuid}: {why_it_ended(record['ending'])}")
    return 1 if record["exit_code"] is None else int(record["exit_code"])


def _named(uuids: list[str]) -> str:
    return uuids[0] if len(uuids) == 1 else f"the array from {uuids[0]}"


def _encoded(spec: dict[str, Any]) -> bytes:
    try:
        return json.dumps(spec, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise click.UsageError("an argument is not UTF-8 text") from None


def _submit(client: Connection, line: bytes, key: str) -> list[str]:
    try:
        return routes.submit(
            client, line, key, warn=lambda text: note(f"warning: {text.removeprefix('line 1: ')}")
        )
    except Refused as error:
        if error.status != 400:
            raise
        raise click.UsageError("\n".join(map(_as_option_error, error.errors))) from None


def _as_option_error(fault: str) -> str:
    match = re.fullmatch(r"line 1: ([a-z_]+)\S*: (.*)", fault)
    if not match:
        return plain(fault.removeprefix("line 1: "))
    option = "COMMAND" if match[1] == "command" else f"--{match[1].replace('_', '-')}"
    return plain(f"{option}: {match[2]}")


def _cancel(client: Connection, uuids: list[str], line: bytes, key: str) -> NoReturn:
    try:
        # If the submission was under way, sending it again is the way to learn its UUID.
        uuids = uuids or _submit(client, line, key)
        changed = routes.change(client, "cancel", uuids)
    except ServiceError as error:
        raise ServiceError(
            f"could not cancel {_named(uuids) if uuids else 'it'}: {error}"
        ) from None
    name = _named(uuids)
    note(f"cancelled {name}" if changed else f"{name} had already ended, or been cancelled")
    raise SystemExit(128 + signal.SIGINT)


class WaitReasons:
    """Says why a container is not running yet, and never gives the same reason twice."""

    def __init__(self, settings: "Settings", client: Connection, uuid: str) -> None:
        self._client = client
        self._settings = settings
        self._uuid = uuid
        self._shown: set[str] = set()
        self._quiet_until = 0.0

    def show(self) -> None:
        if time.monotonic() < self._quiet_until:
            return
        self._quiet_until = time.monotonic() + SECONDS_BETWEEN_REASONS
        record = routes.record(self._client, self._uuid, DEPENDENCY_FIELDS)
        entry = scheduling(self._settings, record)
        reason = entry.get("scheduling_status")
        if reason and reason not in self._shown and entry.get("phase") != "running":
            self._shown.add(reason)
            note(f"{self._uuid}: {reason}")
