"""From a spec to what either engine is asked for.

Both are told to run the command under their init: as pid 1 it would ignore a TERM for which it has
no handler. Neither keeps a log, which would be a second copy of the output, with no cap.
"""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .files import read
from .vm import Vm
from .wire import Json
from .workload import NOT_TEXT, TOO_LONG, NotStarted

SCRATCH = "/scratch"
MIN_RAM = 6 * 2**20  # docker refuses less
MIN_MILLICORES = 10
MIN_SHARES, MAX_SHARES = 2, 2**18
MAX_OPEN_FILES = 2**20  # Linux's default ceiling
MAX_ARGUMENT = 128 * 2**10
MAX_ID = 2**31 - 1  # of a user or a group
_CAP_SYS_RESOURCE = 1 << 24


class Mount(NamedTuple):
    source: Path
    path: str
    read_only: bool


class Options(NamedTuple):
    image: str
    command: Sequence[str]
    use_entrypoint: bool
    environment: Mapping[str, str]
    workdir: str
    user: str
    labels: Mapping[str, str]
    millicores: int  # 0, here and below: the engine's default
    cpu_shares: int  # its weight when the VM's vCPUs are all busy
    ram: int
    shm: int
    ulimits: Mapping[str, int]
    ports: Sequence[tuple[int, str]]
    mounts: Sequence[Mount]
    gpus: Sequence[int]
    has_stdin: bool


def options_of(vm: Vm, spec: Json, scratch: Path, environment: Mapping[str, str]) -> Options:
    """Raises NotStarted for what no VM could run: a failed start would drain healthy VMs.

    A daemon's spec lacks the fields that only containers have.
    """
    _check_text([*spec["command"], *(f"{name}={value}" for name, value in environment.items())])
    user = spec.get("user", "")
    if user and any(int(number) > MAX_ID for number in user.split(":")):
        raise NotStarted("unsatisfiable", f"{vm.engine} takes no user or group above {MAX_ID}")
    millicores = min(max(spec["millicores"], MIN_MILLICORES), 1000 * (os.cpu_count() or 1))
    ram = spec["ram"] and max(spec["ram"], MIN_RAM)
    claimed = spec["claim"].get("millicores", 0)
    return Options(
        image=spec["image"],
        command=spec["command"],
        use_entrypoint=spec.get("use_entrypoint", False),
        environment=environment,
        workdir=spec.get("workdir", ""),
        user=user,
        labels=spec.get("labels", {}),
        millicores=spec["millicores"] and millicores,
        cpu_shares=claimed and min(max(claimed * 1024 // 1000, MIN_SHARES), MAX_SHARES),
        ram=ram,
        shm=spec.get("shm") or ram,
        ulimits=_ulimits(ram),
        ports=spec["claim"]["ports"],
        mounts=[Mount(scratch, SCRATCH, False), *_mounts(vm, spec)],
        gpus=() if vm.loopback else spec["claim"]["gpus"],
        has_stdin=bool(spec.get("stdin")),
    )


def _check_text(texts: Sequence[str]) -> None:
    try:
        encoded = [text.encode() for text in texts]
    except UnicodeError:
        raise NotStarted.of(NOT_TEXT) from None
    if any(b"\0" in text for text in encoded):
        raise NotStarted.of(NOT_TEXT)
    if any(len(text) >= MAX_ARGUMENT for text in encoded):
        raise NotStarted.of(TOO_LONG)


def _ulimits(ram: int) -> dict[str, int]:
    """Docker may default to 1,024 open files, and both engines to 8 MiB of locked memory."""
    limits = {
        "nofile": _allowed(resource.RLIMIT_NOFILE, MAX_OPEN_FILES),
        "nproc": _allowed(resource.RLIMIT_NPROC, int(Path("/proc/sys/kernel/pid_max").read_text())),
    }
    if ram:
        limits["memlock"] = _allowed(resource.RLIMIT_MEMLOCK, ram)
    return limits


def _allowed(kind: int, wanted: int) -> int:
    """Asking for more than we could give ourselves would make the start fail."""
    _, hard = resource.getrlimit(kind)
    capabilities = re.search(rb"CapEff:\s*(\w+)", read(Path("/proc/self/status")))
    may_raise = capabilities and int(capabilities[1], 16) & _CAP_SYS_RESOURCE
    return wanted if may_raise or hard == resource.RLIM_INFINITY else min(wanted, hard)


def _mounts(vm: Vm, spec: Json) -> Iterator[Mount]:
    taken = {"/", SCRATCH}
    for key, read_only in (("mounts", False), ("read_only_mounts", True)):
        for relative, given in spec.get(key, ()):
            source, path = vm.state / relative, os.path.normpath(given).replace("//", "/")
            if ":" in f"{source}{path}" or not path.startswith("/") or path in taken:
                raise NotStarted("unsatisfiable", f"{source} cannot be mounted at {path}")
            if not source.exists():
                raise NotStarted("unsatisfiable", f"the VM has no {source} to mount")
            taken.add(path)
            yield Mount(source, path, read_only)
