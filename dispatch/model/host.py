"""The Host interface: what runs on one VM."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Protocol

from dispatch.model.cloud import Price, Vm
from dispatch.model.container import Attempt, Ending, ExecutorRun, Job
from dispatch.model.printed import Printed
from dispatch.model.resources import Claim, InstanceType, Request
from dispatch.model.use import Use


class HostError(Exception):
    """Its text is fit for a log: it holds no secret."""


class HostUnreachable(HostError):
    """No whole answer came from a host that we trust. The command may still take effect."""


class HostRefused(HostError):
    """The host answered with a failure. The command has finished, and can have no later effect."""


class Phase(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    EXITED = "exited"  # seen to be gone, so its room is free


class Health(StrEnum):
    STARTING = "starting"  # its check has not passed yet, or it has none
    READY = "ready"
    FAILED = "failed"  # for good


@dataclass(frozen=True, slots=True)
class Transfer:
    """How an attempt's inputs and outputs stand."""

    step: str = ""  # such as "fetching inputs"; blank if nothing is being moved
    detail: str = ""  # why that takes long
    awaited: tuple[int, ...] = ()  # the inputs that the service is to send, by their numbers
    parcel_size: int = 0  # of the outputs that the service is to take, once it has exited
    down: str = ""  # the one of its container's `services` whose outage ended it


@dataclass(frozen=True, slots=True)
class Process:
    """One attempt on a VM. crunch-run reports only the UUID."""

    attempt: Attempt
    phase: Phase = Phase.RUNNING
    claim: Claim | None = None  # None if the VM does not know it
    started: bool = False  # its command began
    seconds: float = 0.0  # for which it has held its room, by the VM's monotonic clock
    output_size: int = 0  # final once it has exited
    ending: Ending | None = None  # set once it has exited
    stuck: bool = False  # it has outlived SIGKILL
    health: Health = Health.STARTING
    health_detail: str = ""  # why it is not ready
    image_digest: str = ""  # such as sha256:..., once the image is on the VM
    executors: tuple[ExecutorRun, ...] = ()
    transfer: Transfer = Transfer()
    use: Use = Use()  # noqa: RUF009 (it is a tuple)


@dataclass(frozen=True, slots=True)
class Launch:
    attempt: Attempt
    request: Request  # the limits to enforce; the claim also has the overheads
    claim: Claim
    price: float  # its share of the instance's, in dollars an hour
    job: Job | None = None  # None for crunch-run, which asks the controller itself
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Daemon:
    name: str
    command: tuple[str, ...]
    image: str = ""
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    mounts: tuple[tuple[str, str], ...] = ()  # (path on the host, path in the container)
    claim: Claim = field(default_factory=Claim)
    ready_command: tuple[str, ...] = ()
    instance_types: frozenset[str] = frozenset()  # empty: all

    def runs_on(self, instance_type: InstanceType) -> bool:
        return not self.instance_types or instance_type.name in self.instance_types

    @cached_property
    def version(self) -> str:
        """Changes when what runs changes. VMs store it, so it must not vary between releases."""
        variables = sorted({**self.environment, **self.secrets}.items())
        room = (self.claim.millicores, self.claim.ram, sorted(map(str, self.claim.ports)))
        definition = (self.command, self.image, variables, self.mounts, room, self.ready_command)
        return hashlib.sha256(ascii(definition).encode()).hexdigest()[:12]


@dataclass(frozen=True, slots=True)
class DaemonStatus:
    """A daemon that the VM keeps running, or has not finished stopping."""

    name: str
    version: str  # the one that runs now, or is being brought up
    claim: Claim
    ready: bool
    stopping: bool = False  # for good, after stop_daemon
    rejected_version: str = ""  # an update that did not become ready, and was undone
    detail: str = ""  # why it is not ready, or why the update was undone


@dataclass(frozen=True, slots=True)
class Report:
    processes: Sequence[Process] = ()  # every attempt that lives or awaits collection
    daemons: Sequence[DaemonStatus] = ()
    broken: str = ""  # why the VM should take no more work: a full disk, missing GPUs
    boot_id: str = ""  # changes when the VM reboots; blank if the host cannot tell
    rival: str = ""  # another dispatcher, which keeps taking the VM from us
    reclaimed: bool = False  # the cloud has given notice, and its containers are being stopped


class Host(Protocol):
    """One VM. Calls may overlap. All but `news` end in bounded time, and raise only HostError."""

    async def boot(self) -> None:
        """Runs BootProbeCommand, and raises if it fails."""

    async def probe(self, prices: Sequence[Price] = ()) -> Report:
        """What is there now. Deploys the runner first, if need be."""

    async def news(self) -> None:
        """Returns once a probe would show something that the last one did not, or would fail.

        A host that cannot tell never returns.
        """

    async def start(self, launch: Launch) -> None:
        """Returns once probes will show the attempt. Sending it again starts no second process."""

    async def stop(self, attempt: Attempt) -> None:
        """Asks it to end, without waiting. Our runner then never starts it, if it has not yet."""

    async def output(self, attempt: Attempt, offset: int) -> Printed:
        """The next piece of its output; empty if there is no more yet."""

    async def send_input(self, attempt: Attempt, number: int, offset: int, piece: bytes) -> None:
        """Part of an awaited input's parcel. Offset 0 begins it anew; an empty piece ends it."""

    async def parcel(self, attempt: Attempt, offset: int) -> bytes:
        """The next piece of the parcel of its outputs."""

    async def collect(self, attempt: Attempt) -> None:
        """Deletes what is kept of an attempt that has exited."""

    async def run_daemon(self, daemon: Daemon) -> None:
        """Has the VM keep it running, in place of any other version, without waiting for that.

        If it replaces a version that has been ready, and does not become ready itself, the VM
        goes back to that version.
        """

    async def stop_daemon(self, name: str) -> None:
        """Sends TERM, and later KILL, without waiting. Probes show it until it has gone."""

    def close(self) -> None:
        """Drops the connection. What runs on the VM lives on."""


# Makes the Host of a VM that has an address, given its type and its instance secret.
Connect = Callable[[Vm, InstanceType, str], Host]
