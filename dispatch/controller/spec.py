"""The spec of a container: everything that its owner may ask for.

A field of Spec is at once an option of `dispatch run`, a field of a submitted record, a field of
the container's record and a line of `dispatch show`. If Job has a field of the same name, it also
reaches the runner.

`dispatch --help` imports this module, so pydantic is imported only by the code that validates.
"""
# ruff: noqa: RUF009 (option() returns a dataclass field)

import json
import re
import string
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

from dispatch.model.container import Attempt, Container, Executor, HealthCheck, Job, kind_of
from dispatch.model.files import Input, Output
from dispatch.model.replicas import service_key
from dispatch.model.resources import GpuRequest, Port, Request
from dispatch.model.units import parse_duration, parse_size
from dispatch.runner.file_names import service_of, shown

MAX_WORDS = 100_000
MAX_NAME = 1000
MAX_LABELS = 64
MAX_FILES = 10_000  # inputs, or outputs
MAX_SECONDS = 10**9

T = TypeVar("T")


@dataclass(frozen=True)
class Parsed:
    """The same as pydantic's BeforeValidator."""

    parse: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: Callable[[Any], Any]) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.parse, handler(source))


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if type(value) not in (str, int):
        raise ValueError("expected text: put it in quotes")
    if "\0" in str(value):
        raise ValueError("must not hold a NUL character")
    return str(value)


def _name(value: Any) -> str:
    if len(name := _text(value)) > MAX_NAME:
        raise ValueError(f"expected at most {MAX_NAME} characters")
    return name


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _memory(value: Any) -> int:
    if (size := parse_size(str(value))) < 10**6:
        raise ValueError("expected at least 1MB: a number with no unit means bytes")
    return size


def _duration(value: Any) -> float:
    # Arvados's syntax has no days.
    days = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)d(.*)", str(value).strip())
    seconds = parse_duration((days[2] or "0") if days else str(value))
    seconds += float(days[1]) * 86400 if days else 0
    if seconds > MAX_SECONDS:
        raise ValueError("expected less than 30 years")
    return seconds


def _words(value: Any) -> Any:
    if not isinstance(value, list):
        raise ValueError('expected a list of words, such as ["sh", "-c", "echo hello"]')
    return value


def _one_or_more(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _pairs(value: Any) -> Any:
    """A mapping may also be written as on the command line."""
    if isinstance(value, dict):
        return value
    pairs = _one_or_more(value)
    if not all(isinstance(pair, str) and "=" in pair for pair in pairs):
        raise ValueError("expected NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def _port(value: Any) -> str:
    match = re.fullmatch(r"([0-9]{1,5})(?:/(tcp|udp))?", str(value).strip().lower())
    if not match or not 0 < int(match[1]) < 2**16:
        raise ValueError("expected a port from 1 to 65535, such as 8080 or 53/udp")
    return f"{int(match[1])}/{match[2] or 'tcp'}"


def _indexes(value: Any) -> str:
    match = re.fullmatch(r"([0-9]{1,9}) *- *([0-9]{1,9})", str(value).strip())
    if not match or int(match[1]) > int(match[2]):
        raise ValueError("expected FIRST-LAST, such as 0-99")
    return f"{int(match[1])}-{int(match[2])}"


def _not_for_users(value: Any) -> Any:
    raise ValueError("unknown field")


def _matching(pattern: str, fault: str) -> Parsed:
    matches = re.compile(pattern, re.DOTALL).fullmatch

    def parse(value: Any) -> str:
        if not matches(text := _text(value)):
            raise ValueError(fault)
        return text

    return Parsed(parse)


Text = Annotated[str, Parsed(_text)]
Words = Annotated[tuple[Text, ...], Parsed(_words)]
Name = Annotated[str, Parsed(_name)]
Whole = Annotated[int, Parsed(_number)]
Real = Annotated[float, Parsed(_number)]
Size = Annotated[int, Parsed(lambda value: parse_size(str(value)))]
Memory = Annotated[int, Parsed(_memory)]
Duration = Annotated[float, Parsed(_duration)]
Image = Annotated[Name, _matching(r"(?!-).*", "must not begin with -")]
Directory = Annotated[Name, _matching(r"(/.*)?", "expected an absolute path")]
User = Annotated[
    str, _matching(r"([0-9]{1,10}(:[0-9]{1,10})?)?", "expected numbers, as UID or UID:GID")
]
Mount = Annotated[
    str,
    _matching(
        r"/[^:]*:/[^:]*(:r[ow])?", "expected two absolute paths, as HOST:PATH or HOST:PATH:ro"
    ),
]
Variable = Annotated[str, _matching(r"[^=]+", "expected a variable's name, without =")]
Label = Annotated[Name, _matching(r"[^=]+", "expected a label's name, without =")]
Labels = Annotated[Mapping[Label, Name], Parsed(_pairs)]
Several = Annotated[tuple[T, ...], Parsed(_one_or_more)]


def option(default: T, metavar: str, help: str, **checks: Any) -> T:
    """`checks` are arguments of pydantic's Field. Its `alias` is the name that users write."""
    metadata = {"metavar": metavar, "help": help, **checks}
    if default == {}:
        return cast(T, field(default_factory=dict, metadata=metadata))
    return field(default=default, metadata=metadata)


@dataclass(slots=True)
class Spec:
    command: Words = field(default=(), metadata={"max_length": MAX_WORDS})
    image: Image = option("", "IMAGE", "Needed with docker and podman.")
    name: Name = option("", "NAME", "What to call it in tables.")
    kind: Name = option("", "NAME", "Its kind of work.  [default: its name without digits]")
    batch: Name = option("", "NAME", "A group to wait for, cancel, retry and cost.")
    labels: Labels = option({}, "K=V", "A label.", alias="label", max_length=MAX_LABELS)
    after: Several[Name] = option((), "UUID|NAME", "Run it once this one has succeeded.")
    array: Annotated[str, Parsed(_indexes)] | None = option(
        None, "FIRST-LAST", "Run one for each DISPATCH_ARRAY_INDEX."
    )
    inputs: Several[Annotated[Input, Parsed(Input.parse)]] = option(
        (),
        "PATH=SOURCE",
        "A file or directory/ to put there first: your own, a URL, or from:NAME/PATH.",
        alias="input",
        max_length=MAX_FILES,
    )
    outputs: Several[Annotated[Output, Parsed(Output.parse)]] = option(
        (),
        "PATH[=URL]",
        "A file, directory/ or glob to store afterwards. With no URL, see `dispatch get`.",
        alias="output",
        max_length=MAX_FILES,
    )
    vcpus: Real = option(1, "N", "May be a fraction.  [default: 1]", ge=0.001, le=100_000)
    ram: Memory = option(256 * 2**20, "SIZE", "Such as 4GiB.  [default: 256MiB]")
    max_ram: Memory | None = option(None, "SIZE", "Out of memory, double its RAM, up to this.")
    shm: Memory | None = option(None, "SIZE", "The size of /dev/shm.  [default: its RAM]")
    scratch: Size = option(0, "SIZE", "Disk space.")
    gpus: Whole = option(0, "N", "Whole devices: any CUDA ones, unless narrowed.", ge=0, le=10_000)
    vram: Size = option(0, "SIZE", "The least that each GPU must have.")
    gpu_stack: Literal["cuda", "rocm"] | None = option(None, "cuda|rocm", "[default: cuda]")
    ports: Several[Annotated[str, Parsed(_port)]] = option(
        (), "P[/udp]", "A port of the host to hold.", alias="port"
    )
    environment: Annotated[Mapping[Variable, Text], Parsed(_pairs)] = option(
        {}, "K=V", "A variable.", alias="env"
    )
    secrets: Several[Text] = option((), "NAME", "A variable from Dispatch.Secrets.", alias="secret")
    mounts: Several[Mount] = option(
        (), "HOST:PATH[:ro]", "A path of the VM to mount.", alias="mount"
    )
    workdir: Directory = option("", "PATH", "The directory in which it starts.")
    user: User = option("", "UID[:GID]", "Who runs it.")
    use_entrypoint: bool = option(False, "", "Pass the command to the image's entrypoint.")
    pull: Literal["missing", "always"] = option(
        "missing", "missing|always", "When to pull the image.  [default: missing]"
    )
    priority: Whole = option(500, "N", "Higher runs first.  [default: 500]", ge=1, lt=2**63)
    preemptible: bool = option(False, "", "Run on a spot VM.")
    spot_fallback: bool = option(False, "", "Prefer a spot VM, but fall back to on demand.")
    retries: Whole = option(
        0, "N", "Run it again this often if it exits non-zero.", ge=0, le=10_000
    )
    retry_delay: Duration | None = option(
        None, "D", "Wait this long to retry, twice that next time."
    )
    time_limit: Duration | None = option(None, "D", "Stop it after this long, such as 1h30m.")
    stop_timeout: Duration | None = option(None, "D", "The time between TERM and KILL.")
    avoid_stopping: bool = option(False, "", "Start beside no container that is stopping.")
    # For a service's replica: `service`, `version`, `health` and `compact`.
    replica: Annotated[Mapping[str, Any] | None, Parsed(_not_for_users)] = None
    # Only a TES task has these two. Its `command` and `image` are those of its first executor.
    executors: Annotated[tuple[Executor, ...], Parsed(_not_for_users)] = ()
    volumes: Annotated[tuple[str, ...], Parsed(_not_for_users)] = ()

    stdin: Annotated[str, _matching(r"(upload:[0-9a-f]{64}/[^/]+)?", "expected an upload")] = ""

    @classmethod
    def load(cls, stored: str) -> "Spec":
        """From JSON that has the fields that differ from their defaults, already validated."""
        values: dict[str, Any] = {
            name: tuple(value) if type(value) is list else value
            for name, value in json.loads(stored).items()
        }
        for name, kind in ("inputs", Input), ("outputs", Output), ("executors", Executor):
            if name in values:
                values[name] = tuple(kind(**each) for each in values[name])
        return cls(**values)

    @property
    def sources(self) -> tuple[Input, ...]:
        """Its inputs, and then its standard input if it has any."""
        return (*self.inputs, Input("", self.stdin)) if self.stdin else self.inputs

    @property
    def addresses(self) -> list[str]:
        """Where its inputs come from and its outputs go. That of a kept output is blank."""
        return [*(it.source for it in self.sources), *(it.url for it in self.outputs)]

    @property
    def indexes(self) -> range | None:
        """Those of its members, if it is an array."""
        if self.array is None:
            return None
        first, last = map(int, self.array.split("-"))
        return range(first, last + 1)

    def request(self, team: str) -> Request:
        return Request(
            millicores=round(self.vcpus * 1000),
            ram=self.ram,
            scratch=self.scratch,
            image=self.image,
            gpu=self._gpu(),
            ports=frozenset(Port(int(port[:-4]), cast(Any, port[-3:])) for port in self.ports),
            preemptible=self.preemptible or self.spot_fallback,
            spot_fallback=self.spot_fallback,
            avoid_stopping=self.avoid_stopping,
            service=service_key(team, self.replica["service"]) if self.replica else "",
            compact=bool(self.replica and self.replica["compact"]),
        )

    def container(
        self, uuid: str, created_at: datetime, number: int = 0, team: str = ""
    ) -> Container:
        """What the scheduler needs."""
        request = self.request(team)
        batch, kind = sys.intern(self.batch), sys.intern(self._kind())
        services = tuple({sys.intern(service_of(it)): None for it in self.addresses})
        return Container(
            uuid,
            _shared(request),
            created_at,
            self.name,
            batch,
            kind,
            number=number,
            team=sys.intern(team),
            services=services,
            is_named=bool(self.kind or self.name.strip(string.digits)),
            max_ram=self.max_ram or 0,
        )

    def job(self, attempt: Attempt, array_index: int | None = None) -> Job:
        """What the runner needs."""
        derived: dict[str, Any] = {
            "mounts": self._mounts(read_only=False),
            "read_only_mounts": self._mounts(read_only=True),
            "time_limit": self.time_limit or None,
            "inputs": self.sources,
        }
        if self.replica:
            derived["health_check"] = HealthCheck(**self.replica["health"])
        if array_index is not None:
            derived["environment"] = {**self.environment, "DISPATCH_ARRAY_INDEX": str(array_index)}
            derived["inputs"] = tuple(it.of_member(array_index) for it in self.sources)
            derived["outputs"] = tuple(it.of_member(array_index) for it in self.outputs)
        return Job(attempt, **{name: getattr(self, name) for name in _IN_JOB} | derived)

    def record(self) -> dict[str, Any]:
        """What the API shows. What Arvados also has is in Arvados's form."""
        vcpus = round(self.vcpus, 3)
        constraints: dict[str, Any] = {"vcpus": vcpus if vcpus % 1 else int(vcpus), "ram": self.ram}
        if self.gpus:
            constraints["gpu"] = {
                "stack": self._gpu().stack,
                "driver_version": "",
                "hardware_target": [],
                "device_count": self.gpus,
                "vram": self.vram,
                "any_device": True,
            }
        return {name: getattr(self, name) for name in _IN_RECORD} | {
            "container_image": self.image,
            "runtime_constraints": constraints,
            "mounts": {"/tmp": {"kind": "tmp", "capacity": self.scratch}} if self.scratch else {},
            "scheduling_parameters": {"preemptible": True} if self.preemptible else {},
            "kind": self._kind(),
            "executors": [{"image": it.image, "command": it.command} for it in self.executors],
            "ports": sorted(set(self.ports)),
            "inputs": [{"path": it.path, "source": shown(it.source)} for it in self.inputs],
            "outputs": [asdict(it) for it in self.outputs],
            "secrets": sorted(set(self.secrets)),
            "host_mounts": self._mounts(read_only=False),
            "read_only_mounts": self._mounts(read_only=True),
            "submitted_priority": self.priority,
            "replica": self.replica and {it: self.replica[it] for it in ("service", "version")},
            "time_limit": self.time_limit or None,
        }

    def _kind(self) -> str:
        return self.kind or kind_of(self.name, self.image, self.command)

    def _gpu(self) -> GpuRequest:
        if not self.gpus:
            return _NO_GPU
        return GpuRequest(self.gpu_stack or "cuda", None, None, self.gpus, self.vram)

    def _mounts(self, read_only: bool) -> tuple[tuple[str, str], ...]:
        split = (mount.split(":") for mount in self.mounts if mount.endswith(":ro") == read_only)
        return tuple((host, path) for host, path, *_ in split)


class Option(NamedTuple):
    name: str  # in Spec
    written: str  # in a submitted record, and with - for _ on the command line
    default: Any
    metavar: str
    help: str


OPTIONS = [
    Option(
        each.name,
        each.metadata.get("alias", each.name),
        getattr(Spec(), each.name),
        each.metadata["metavar"],
        each.metadata["help"],
    )
    for each in fields(Spec)
    if "help" in each.metadata
]
# The fields that a record has under another name.
RENAMED = {
    *("image", "vcpus", "ram", "scratch", "gpus", "vram", "gpu_stack", "mounts", "preemptible"),
    "priority",
}
_IN_RECORD = [each.name for each in fields(Spec) if each.name not in RENAMED]
_IN_JOB = [each.name for each in fields(Job) if hasattr(Spec, each.name)]
_NO_GPU = GpuRequest()


@lru_cache(maxsize=4096)
def _shared(request: Request) -> Request:
    """One object for equal requests, of which a long queue has few."""
    return request
