"""The Dispatch section, which Arvados does not have."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from dispatch.config.buckets import BucketEntry, BucketUrl
from dispatch.config.fields import (
    Count,
    Duration,
    Names,
    Number,
    PortNumber,
    Section,
    Size,
    matching,
)
from dispatch.config.teams import MAX_TEAMS, AbsolutePaths, Team
from dispatch.model.host import Daemon
from dispatch.model.resources import Claim, Port

MAX_DAEMONS = 100

Identifier = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}",
        "a name of up to 63 letters, digits, '_', '.' and '-' that begins with a letter or digit",
    ),
]
VariableName = Annotated[
    str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable")
]
MountPath = Annotated[str, matching(r"/[^:,\n]*", "an absolute path with no ':' or ','")]


def _not_zero(seconds: float) -> float:
    if not seconds:  # it would strike at once, where people mean never
        raise ValueError("expected a duration above 0; for never, write 1000000h")
    return seconds


Span = Annotated[Duration, AfterValidator(_not_zero)]


def _registry_hosts(names: tuple[str, ...]) -> tuple[str, ...]:
    hosts = tuple(name.lower().removeprefix("https://").rstrip("/") for name in names)
    if not all(re.fullmatch(r"[a-z0-9-]+(\.[a-z0-9-]+)+(:[0-9]+)?", host) for host in hosts):
        raise ValueError("expected host names, such as us-docker.pkg.dev, with no path")
    return hosts


def _from_home(path: Path) -> Path:
    if path == Path():
        raise ValueError("expected a directory")
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib's raises on ~typo)


def _state_directory() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.partition(":")[0])  # systemd may name several
    return _from_home(Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "dispatch"))


class Ports(Section):
    tcp: tuple[PortNumber, ...] = Field((), alias="TCP")
    udp: tuple[PortNumber, ...] = Field((), alias="UDP")

    @cached_property
    def all(self) -> frozenset[Port]:
        return frozenset([*(Port(n, "tcp") for n in self.tcp), *(Port(n, "udp") for n in self.udp)])


class ReservedPorts(Ports):
    tcp: tuple[PortNumber, ...] = Field((22,), alias="TCP")


class DaemonEntry(Section):
    image: str = ""
    command: tuple[str, ...] = ()
    environment: dict[VariableName, SecretStr] = Field({})
    secrets: tuple[str, ...] = ()
    mounts: dict[MountPath, MountPath] = Field({})
    cpu: Number = Field(0.0, alias="CPU")
    ram: Size = Field(0, alias="RAM")
    ports: Ports = Ports()
    ready_command: tuple[str, ...] = ()
    instance_types: tuple[str, ...] = ()

    def named(self, name: str, secrets: Mapping[str, str], types: frozenset[str]) -> Daemon:
        return Daemon(
            name=name,
            command=self.command,
            image=self.image,
            environment={key: value.get_secret_value() for key, value in self.environment.items()},
            secrets=secrets,
            mounts=tuple(sorted(self.mounts.items())),
            claim=Claim(millicores=round(self.cpu * 1000), ram=self.ram, ports=self.ports.all),
            ready_command=self.ready_command,
            instance_types=types,
        )


class Tes(Section):
    local_paths: AbsolutePaths = ()


class Dispatch(Section):
    controller: Literal["builtin", "arvados"] = "arvados"
    state_directory: Annotated[Path, AfterValidator(_from_home)] = Field(
        default_factory=_state_directory
    )
    database: SecretStr = SecretStr("")
    policy: Literal["pack", "arvados"] = "arvados"
    patience: Duration = 0.0
    right_size: bool = False
    warm_instances: dict[str, Count] = Field({})
    max_price_per_hour: Number = 0.0
    reserved_ports: ReservedPorts = ReservedPorts()
    stop_timeout: Duration = 30.0
    start_timeout: Span = 600.0
    avoid_stopping: bool = False
    orphan_timeout: Span = 12 * 3600.0
    retention: Span = 720 * 3600.0
    prepare_image: bool = False
    registry_auth_file: str = ""
    role_registries: Annotated[Names, AfterValidator(_registry_hosts)] = ()
    storage: BucketUrl = ""
    buckets: dict[Identifier, BucketEntry] = Field({})
    secrets: dict[VariableName, SecretStr] = Field({})
    teams: dict[Identifier, Team] = Field({}, max_length=MAX_TEAMS)
    tes: Tes = Field(Tes(), alias="TES")
    daemons: dict[Identifier, DaemonEntry] = Field({}, max_length=MAX_DAEMONS)
