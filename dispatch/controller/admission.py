"""Checking what users submit. A submission with any fault is refused whole."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json, to_json

from dispatch.config.settings import Settings
from dispatch.controller.auth import Caller
from dispatch.controller.errors import MAX_FAULTS, BadRequest, faults_of
from dispatch.controller.file_checks import file_faults
from dispatch.controller.grants import not_granted
from dispatch.controller.spec import OPTIONS, Spec
from dispatch.model.files import HOST
from dispatch.model.resources import Request
from dispatch.model.units import format_size
from dispatch.placement.chooser import Chooser

MAX_CONTAINERS = 500_000
MAX_BYTES = 128 * 2**20
MAX_LINE = 2**20
MAX_CHECKED = 500  # different requests of one submission, against the instance types
MAX_POSTGRES_KEY = 2000  # bytes

_SPEC = TypeAdapter(with_config(ConfigDict(extra="forbid", allow_inf_nan=False))(Spec))
_NEEDS = attrgetter("vcpus", "ram", "scratch", "gpus", "vram", "gpu_stack", "ports", "preemptible")
FIELDS = ["command", *(option.written for option in OPTIONS)]
# Objects as tuples of pairs, and fractions as text: the version 1.10 must not become 1.1.
_AS_WRITTEN = json.JSONDecoder(object_pairs_hook=tuple, parse_float=str)


class Entry(NamedTuple):
    """One record of a submission."""

    priority: int
    retries: int
    name: str
    batch: str
    spec: str
    size: int  # in containers
    first_index: int | None  # None unless it is an array


class Dependent(NamedTuple):
    """A record that has `after`."""

    line: int
    position: int  # of its first container, among those of the submission
    indexes: range | None
    batch: str
    after: tuple[str, ...]
    producers: frozenset[str]  # those of `after` whose outputs it reads


@dataclass
class Submission:
    team: str
    chunks: list[bytes] = field(default_factory=list)  # JSON lists of entries, to save memory
    dependents: list[Dependent] = field(default_factory=list)
    uploads: dict[str, int] = field(default_factory=dict)  # the first line to use each digest
    requests: dict[object, tuple[int, Request]] = field(default_factory=dict)  # with a first line
    count: int = 0  # of containers
    digest: str = ""

    def add(self, line: int, spec: Spec) -> Entry:
        """Counts its containers. The caller puts the entry in a chunk."""
        indexes = spec.indexes
        size, first_index = (1, None) if indexes is None else (len(indexes), indexes.start)
        if spec.after:
            after = tuple(dict.fromkeys(spec.after))
            producers = frozenset(it.producer for it in spec.inputs)
            self.dependents.append(
                Dependent(line, self.count, indexes, spec.batch, after, producers)
            )
        for each in spec.sources:
            if each.upload:
                self.uploads.setdefault(each.upload, line)
        if (needs := _NEEDS(spec)) not in self.requests and len(self.requests) < MAX_CHECKED:
            self.requests[needs] = line, spec.request(self.team)
        self.count += size
        stored = dump_spec(spec)
        return Entry(spec.priority, spec.retries, spec.name, spec.batch, stored, size, first_index)

    def warnings(self, settings: Settings) -> list[str]:
        """About those that cannot run as the service is configured."""
        chooser = Chooser(settings)
        reasons = ((line, chooser.why_never(request)) for line, request in self.requests.values())
        return [f"line {line}: {reason}" for line, reason in reasons if reason][:MAX_FAULTS]

    def entries(self) -> Iterator[Entry]:
        return (entry for chunk in self.chunks for entry in from_json(chunk))


def dump_spec(spec: Spec) -> str:
    """For `Spec.load`."""
    return _SPEC.dump_json(spec, exclude_defaults=True).decode()


def parse_spec(
    record: object,
    settings: Settings,
    caller: Caller,
    batch: str | None = None,
    *,
    local_paths: bool = False,
) -> Spec:
    """Raises BadRequest, naming the field of each fault. `batch` overrides the record's.

    With `local_paths`, the caller has checked the outputs that go to the service's host.
    """
    if not isinstance(record, dict):
        raise BadRequest('expected a record, such as {"command": ["echo", "hello"]}')
    given = {name: value for name, value in record.items() if value is not None}
    try:
        spec = _SPEC.validate_python(given)
    except ValidationError as error:
        raise BadRequest(*faults_of(error, FIELDS)) from None
    spec.batch = spec.batch if batch is None else batch
    if producers := [it.producer for it in spec.inputs if it.producer]:
        spec.after = tuple(dict.fromkeys([*spec.after, *producers]))
    if not local_paths and any(it.url.startswith(HOST) for it in spec.outputs):
        raise BadRequest("output: expected s3://, gs:// or az:// after the =")
    # What is not granted comes first, so that a user learns nothing of other teams' secrets.
    refused = list(not_granted(spec, caller, settings))
    if faults := refused or [*_conflicts(spec, settings), *file_faults(spec, settings)]:
        raise BadRequest(*faults)
    return spec


def engine_fault(spec: Spec, engine: str) -> str:
    if engine != "process":
        return "" if spec.image else f"image: needed, since RuntimeEngine is {engine}"
    if spec.use_entrypoint:
        return "use_entrypoint: RuntimeEngine is process, which runs no image"
    return ""


def _conflicts(spec: Spec, settings: Settings) -> Iterator[str]:
    """Faults that show only beside another field, or beside the configuration."""
    if fault := engine_fault(spec, settings.containers.runtime_engine):
        yield fault
    if not spec.use_entrypoint:
        if not spec.command:
            yield "command: is required"
        elif not spec.command[0]:
            yield "command: the program's name is empty"
    for name in ("vram", "gpu_stack"):
        if getattr(spec, name) and not spec.gpus:
            yield f"{name}: needs gpus of 1 or more"
    if spec.max_ram and spec.max_ram < spec.ram:
        yield f"max_ram: expected at least its ram, {format_size(spec.ram)}"
    if len(spec.indexes or ()) > MAX_CONTAINERS:
        yield f"array: expected at most {MAX_CONTAINERS:,} members"
    if "" in spec.after:
        yield "after: expected a UUID or a name"
    if settings.dispatch.database and len(spec.batch.encode()) > MAX_POSTGRES_KEY:
        yield f"batch: expected at most {MAX_POSTGRES_KEY} bytes"
    if unknown := [name for name in spec.secrets if name not in settings.secrets]:
        yield f"secret: Dispatch.Secrets has no {unknown[0][:100]!r}"


async def read_submission(
    chunks: AsyncIterator[bytes], settings: Settings, caller: Caller, batch: str | None
) -> Submission:
    """Checks JSON Lines a chunk at a time, so that the loop serves others in between."""
    submission = Submission(caller.team)
    faults, digest, number = [], hashlib.sha256(to_json(batch)), 0
    async for lines in _split_lines(chunks):
        entries = []
        for line in lines:
            number += 1
            digest.update(line + b"\n")
            if not line.strip():
                continue
            try:
                spec = parse_spec(decode(line), settings, caller, batch)
            except BadRequest as error:
                faults += [f"line {number}: {fault}" for fault in error.args]
            else:
                entries.append(submission.add(number, spec))
            if len(faults) >= MAX_FAULTS:
                raise BadRequest(*faults[:MAX_FAULTS])
        submission.chunks.append(to_json(entries))
        if submission.count > MAX_CONTAINERS:
            raise BadRequest(f"more than {MAX_CONTAINERS:,} containers: submit them in parts")
        await asyncio.sleep(0)
    if faults or not submission.count:
        raise BadRequest(*faults or ["there is no container in it"])
    submission.digest = digest.hexdigest()
    return submission


def decode(line: bytes) -> object:
    try:
        from_json(line)  # unlike the standard parser, it limits depth and refuses lone surrogates
    except ValueError as error:
        raise BadRequest(f"not valid JSON: {error}".replace("line 1 column", "column")) from None
    return _with_dicts(_AS_WRITTEN.decode(line.decode()))


def _with_dicts(value: object, place: str = "") -> object:
    """Refuses a repeated key, of which a JSON parser would silently keep the last value."""
    if isinstance(value, list) and tuple in map(type, value):
        return [_with_dicts(inner, f"{place}{number}.") for number, inner in enumerate(value)]
    if not isinstance(value, tuple):
        return value
    mapping = {}
    for key, inner in value:
        if key in mapping:
            raise BadRequest(f"{place}{key[:100]}: written twice")
        mapping[key] = _with_dicts(inner, f"{place}{key[:100]}.")
    return mapping


async def _split_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    rest, size, number = b"", 0, 1
    async for chunk in chunks:
        size += len(chunk)
        if size > MAX_BYTES:
            raise BadRequest(f"more than {MAX_BYTES // 2**20}MiB: submit it in parts")
        *lines, rest = (rest + chunk).split(b"\n")
        if len(lines[0] if lines else rest) > MAX_LINE:
            raise BadRequest(f"line {number}: longer than {MAX_LINE // 2**20}MiB")
        number += len(lines)
        yield lines
    yield [rest]
