"""Containers: as the controller knows them, and how they end."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple

from dispatch.model.files import Input, Output
from dispatch.model.resources import Request
from dispatch.model.sizing import Profile

MAX_EXECUTORS = 100


class State(StrEnum):
    QUEUED = "Queued"
    LOCKED = "Locked"
    RUNNING = "Running"
    COMPLETE = "Complete"
    CANCELLED = "Cancelled"

    @property
    def held(self) -> bool:
        return self in (State.LOCKED, State.RUNNING)

    @property
    def final(self) -> bool:
        return self in (State.COMPLETE, State.CANCELLED)


class Status(NamedTuple):
    """The part of a container's record that changes."""

    uuid: str
    state: State
    priority: int  # higher runs first; 0 means stop it, or do not start it
    locked_by: str | None = None
    lock_count: int | None = None  # None where the reply does not say, as Arvados's to a lock
    revision: int = 0  # the built-in controller numbers every change; Arvados's are all 0
    not_before: float = 0.0  # the end of its retry delay, in seconds since 1970
    next_ram: int = 0  # once it has failed for its size: the RAM that it gets from then on
    losses: int = 0  # how often its VM has been lost


@dataclass(frozen=True, slots=True)
class Container:
    """The part of a container's record that never changes."""

    uuid: str
    request: Request = field(default_factory=Request)
    created_at: datetime | None = None
    name: str = ""
    batch: str = ""
    kind: str = ""  # containers of one kind are expected to run about as long
    fault: str = ""  # why the record cannot be read, if it cannot
    number: int = 0  # its place in the order of submission, where the controller tells
    team: str = ""  # blank: it belongs to no team
    services: tuple[str, ...] = ()  # the buckets and servers that its files need
    is_named: bool = False  # its owner gave its kind, so it is like the others of that kind
    max_ram: int = 0

    @property
    def profile(self) -> Profile:
        return Profile(self.team, self.kind, self.request.millicores, self.request.ram)


def kind_of(name: str, image: str, command: Sequence[str]) -> str:
    return re.sub(r"\d+", "", name) or " ".join([image, *command[:1]]).strip()


class Attempt(NamedTuple):
    uuid: str
    number: int  # the container's lock_count; always 0 with crunch-run, which does not know it


@dataclass(frozen=True, slots=True)
class Executor:
    """One of the commands that a TES task runs in order."""

    image: str
    command: Sequence[str]
    workdir: str = ""
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    stdin: str = ""  # these three are paths in the container
    stdout: str = ""
    stderr: str = ""
    ignore_error: bool = False  # whatever its exit code, it counts as a success


@dataclass(frozen=True, slots=True)
class ExecutorRun:
    """An executor that has ended."""

    started_at: float  # seconds since 1970, by the VM's clock
    finished_at: float
    exit_code: int
    offset: int  # at which its part of the attempt's output begins
    end_offset: int


@dataclass(frozen=True, slots=True)
class HealthCheck:
    """With neither `command` nor `http`, a container is ready once it has run for a moment."""

    command: tuple[str, ...] = ()
    http: str = ""  # a path to GET
    port: int = 0
    interval: float = 5.0
    timeout: float = 10.0


@dataclass(frozen=True, slots=True)
class Job:
    """What our runner needs to run a container of the built-in controller."""

    attempt: Attempt
    command: tuple[str, ...]
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = ()  # names in Dispatch.Secrets
    mounts: tuple[tuple[str, str], ...] = ()  # (path on the host, path in the container)
    time_limit: float | None = None
    stop_timeout: float | None = None  # None: Dispatch.StopTimeout
    read_only_mounts: tuple[tuple[str, str], ...] = ()  # in the same form as `mounts`
    workdir: str = ""  # an absolute path; blank: the engine's default
    user: str = ""  # UID or UID:GID; blank: the engine's default
    labels: Mapping[str, str] = field(default_factory=dict)
    use_entrypoint: bool = False  # `command`, which may be empty, goes to the image's entrypoint
    shm: int | None = None  # the size of /dev/shm in bytes; None: as large as its RAM
    pull: Literal["missing", "always"] = "missing"
    executors: tuple[Executor, ...] = ()  # if there are any, they run in place of `command`
    health_check: HealthCheck | None = None
    volumes: tuple[str, ...] = ()  # directories, empty at first, that its executors share
    inputs: tuple[Input, ...] = ()
    outputs: tuple[Output, ...] = ()
    # These tell which of the inputs that a VM has cached it may use, and which logins it needs.
    team: str = ""
    submitted_at: str = ""
    producers: Mapping[str, str] = field(default_factory=dict)  # what each from:NAME stands for
    producer_urls: tuple[str, ...] = ()  # where their outputs went


class Cause(StrEnum):
    EXIT = "exit"
    SIGNAL = "signal"
    OUT_OF_MEMORY = "out_of_memory"
    TIME_LIMIT = "time_limit"
    BAD_IMAGE = "bad_image"
    START_FAILED = "start_failed"  # the command never ran, and may run on another instance
    # A service that it needs in order to start, such as a registry, is down. It waits for that.
    SERVICE_UNAVAILABLE = "service_unavailable"
    VM_LOST = "vm_lost"
    CANCELLED = "cancelled"
    DEPENDENCY_FAILED = "dependency_failed"  # one that it waited for did not succeed
    INPUT_FAILED = "input_failed"  # an input is missing or may not be read, so it never ran
    OUTPUT_FAILED = "output_failed"  # it exited with 0, but an output is missing or was refused
    UNSATISFIABLE = "unsatisfiable"  # it asks for what this configuration does not have


@dataclass(frozen=True, slots=True)
class Ending:
    cause: Cause
    exit_code: int | None = None  # 128 + N after signal N
    detail: str = ""  # in words, for the container's owner
