"""dispatch submit"""

import json
import posixpath
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import click

from dispatch.cli.client import controller_client, team_option
from dispatch.cli.display import note, plain
from dispatch.cli.options import Dollars, with_settings
from dispatch.cli.progress import progress_lines
from dispatch.client import routes
from dispatch.client.connection import Refused
from dispatch.client.files import Uploader
from dispatch.runner import file_names

if TYPE_CHECKING:
    from dispatch.config.settings import Settings

MAX_BYTES = 128 * 2**20  # the controller's limit

_INDENTED_OR_ARRAY = re.compile(rb"\s*(\[|\{(.*[^}\s])?[ \t]*\n)")  # its first line has no end
_KEY = re.compile(r'[\s,]*"([^"]*)"\s*:\s*')
_VALUE = re.compile(r"[^\s,]")


class BadFile(click.ClickException):
    exit_code = 2

    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(["nothing was submitted", *map(plain, faults)]))


class Lines(NamedTuple):
    """A file as JSON Lines."""

    content: bytes
    source_line: Callable[[int, str], int]  # where a field of one of those lines was written


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--batch", metavar="NAME", help="Put them all in this batch.")
@click.option(
    "--budget", type=Dollars(), help="Start no more of the --batch once it has cost this."
)
@team_option
@with_settings
def submit(settings: "Settings", file: BinaryIO, batch: str | None, budget: float | None) -> None:
    """Queue many containers, and print their UUIDs.

    FILE holds JSON Lines, JSON or a YAML list; - is standard input. The fields are the options of
    `dispatch run`, with _ for -. All are accepted, or none.

    \b
    {"command": ["sh", "-c", "echo $K"], "vcpus": 2, "ram": "4GiB", "env": {"K": "V"}}
    """
    if budget and not batch:
        raise click.UsageError("--budget needs a --batch")
    client = controller_client(settings, patient=True)
    name = getattr(file, "name", "<stdin>")
    lines = _read(file, name)
    content = _with_uploads(Uploader(client, posixpath.dirname(name)), name, lines)
    try:
        with progress_lines() as show:
            client.on_progress = lambda part: show(f"{part:.0%} sent")
            uuids = routes.submit(
                client,
                content,
                routes.new_key(),
                batch,
                budget,
                warn=lambda text: note(f"warning: {_with_location(text, name, lines)}"),
            )
    except Refused as error:
        if error.status != 400:
            raise
        raise BadFile(*(_with_location(fault, name, lines) for fault in error.errors)) from None
    sys.stdout.write("".join(f"{uuid}\n" for uuid in uuids))


def _with_uploads(uploader: Uploader, name: str, lines: Lines) -> bytes:
    """Only `input` is rewritten, so that the service sees the rest as it was written."""
    if b'"input"' not in lines.content:
        return lines.content
    records = lines.content.decode().split("\n")
    for number, text in enumerate(records):
        if found := '"input"' in text and _find_input(text):
            record, start, end = found
            try:
                inputs = uploader.with_uploads(record["input"], record.get("array"))
            except file_names.BadFile as error:
                fault = f"line {number + 1}: input: {error}"
                raise BadFile(_with_location(fault, name, lines)) from None
            records[number] = text[:start] + json.dumps(inputs) + text[end:]
    return "\n".join(records).encode()


def _find_input(text: str) -> tuple[dict[str, Any], int, int] | None:
    """A line's record, and where the value of its `input` begins and ends."""
    decoder, position = json.JSONDecoder(), text.find("{") + 1
    with suppress(ValueError, RecursionError):  # the service says what is wrong with the line
        if isinstance(record := json.loads(text), dict) and "input" in record:
            while key := _KEY.match(text, position):
                _, position = decoder.raw_decode(text, key.end())
                if key[1] == "input":
                    return record, key.end(), position
    return None


def _read(file: BinaryIO, name: str) -> Lines:
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise BadFile(f"{name}: larger than {MAX_BYTES // 2**20}MiB: submit it in parts")
    try:
        content = content.decode("utf-8-sig").encode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadFile(f"{name}: line {line}: not UTF-8 text: save it as UTF-8") from None
    uncommented = re.sub(rb"(?m)^[ \t]*(#|//).*", b"", re.sub(rb"\r\n?", b"\n", content))
    if _INDENTED_OR_ARRAY.match(uncommented):
        try:
            return _from_json(uncommented.decode())
        except json.JSONDecodeError as error:
            if not uncommented.lstrip().startswith(b"["):  # which may still be YAML
                raise BadFile(f"{name}: line {error.lineno}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise BadFile(f"{name}: nested too deeply") from None
    elif re.match(rb"\s*(\{|\Z)", uncommented):
        return Lines(uncommented, lambda line, field: line)
    return _from_yaml(content, name)


def _from_json(text: str) -> Lines:
    """An array of records, or records of several lines each. Each is sent as it was written."""
    decoder, spans = json.JSONDecoder(parse_int=str), []
    position, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text[position] == "[":
        # To check it. With the hook, a long array is not built in memory.
        json.loads(text, object_pairs_hook=lambda pairs: None, parse_int=str)
        position, end = position + 1, end - 1
    while (start := _VALUE.search(text, position, end)) is not None:
        _, position = decoder.raw_decode(text, start.start())
        spans.append((start.start(), position))

    def source_line(line: int, field: str) -> int:
        start, end = spans[line - 1]
        return text.count("\n", 0, max(start, text.find(f'"{field}"', start, end))) + 1

    lines = (text[start:end].replace("\n", " ") for start, end in spans)
    return Lines("\n".join(lines).encode(), source_line)


def _from_yaml(content: bytes, name: str) -> Lines:
    from dispatch.config import document
    from dispatch.config.errors import ConfigError

    try:
        parsed = document.Document(content, name)
    except ConfigError as error:
        advice = ["JSON Lines may be far larger"] if "limit" in str(error) else []
        raise BadFile(*map(str, error.faults), *advice) from None
    if parsed.repeats:
        raise BadFile(*map(str, parsed.repeats))
    if not isinstance(parsed.root, list):
        raise BadFile(f"{name}: expected JSON Lines, or a YAML list of containers")

    def source_line(line: int, field: str) -> int:
        return (parsed.locations.get((line - 1, field)) or parsed.locations[line - 1,]).line

    return Lines("\n".join(map(json.dumps, parsed.root)).encode(), source_line)


def _with_location(fault: str, name: str, lines: Lines) -> str:
    if match := re.fullmatch(r"line (\d+): (([^.:]*).*)", fault, re.DOTALL):
        fault = f"line {lines.source_line(int(match[1]), match[3])}: {match[2]}"
    return f"{name}: {fault}"
