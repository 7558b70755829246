"""Container records in Arvados's JSON form, read into the model.

As in Arvados, a field that is missing or null has its zero value.
"""

import re
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, TypeVar

from dispatch.model.container import Container, State, Status, kind_of
from dispatch.model.resources import GpuRequest, Port, Request

Record = Mapping[str, Any]
T = TypeVar("T", str, bool, dict[str, Any], list[Any])

_UUID = re.compile(r"\w[\w-]{0,63}", re.ASCII)
_PORT = re.compile(r"([1-9]\d{0,4})/(tcp|udp)", re.ASCII)
_STATES = {state.value: state for state in State}
_JSON_NAMES = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}
_NO_GPU = GpuRequest()


class MalformedRecord(ValueError):
    """Names the field, and never quotes its value."""


def uuid_of(record: object) -> str:
    """The record's UUID, which is safe to put in a path."""
    uuid = record.get("uuid") if isinstance(record, dict) else None
    if not isinstance(uuid, str) or not _UUID.fullmatch(uuid):
        raise MalformedRecord("uuid is not a UUID")
    return uuid


def status_of(record: Record) -> Status:
    """Raises MalformedRecord, since a guess at a state or a priority could stop a container."""
    uuid = uuid_of(record)
    state = _STATES.get(_field(record, "state", str))
    if state is None:
        raise MalformedRecord(f"state is not one of {', '.join(State)}")
    if record.get("priority") is None:
        raise MalformedRecord("priority is missing")
    return Status(
        uuid,
        state,
        _whole(record, "priority"),
        _field(record, "locked_by_uuid", str) or None,
        None if record.get("lock_count") is None else _whole(record, "lock_count"),
        _whole(record, "revision"),
    )


def container_of(record: object) -> Container:
    """A record that cannot be read gives a Container with a `fault`."""
    if not isinstance(record, dict):
        return Container("", fault="the record is not an object")
    uuid = ""
    try:
        uuid = _field(record, "uuid", str)
        request = _shared(_request(record))
        name = _field(record, "name", str)
        kind = sys.intern(kind_of(name, request.image, _texts(record, "command")))
        batch = sys.intern(_field(record, "batch", str))
        return Container(uuid, request, _created_at(record), name, batch, kind)
    except MalformedRecord as error:
        return Container(uuid, fault=str(error))


@lru_cache(maxsize=4096)
def _shared(request: Request) -> Request:
    """Equal requests share one object: a long queue has few distinct ones."""
    return request


def _request(record: Record) -> Request:
    constraints = _field(record, "runtime_constraints", dict)
    scheduling = _field(record, "scheduling_parameters", dict)
    return Request(
        millicores=_millicores(constraints),
        ram=_whole(constraints, "ram"),
        scratch=_scratch(_field(record, "mounts", dict)),
        keep_cache_ram=_whole(constraints, "keep_cache_ram"),
        keep_cache_disk=_whole(constraints, "keep_cache_disk"),
        image=_field(record, "container_image", str),
        gpu=_gpu(constraints),
        ports=frozenset(map(_port, _texts(record, "ports"))),
        preemptible=_field(scheduling, "preemptible", bool),
        supervisor=_field(scheduling, "supervisor", bool),
        avoid_stopping=_field(record, "avoid_stopping", bool),
    )


def _millicores(constraints: Record) -> int:
    vcpus = constraints.get("vcpus")
    if isinstance(vcpus, float) and 0 < vcpus < 2**53:
        return max(1, round(vcpus * 1000))
    return _whole(constraints, "vcpus") * 1000


def _scratch(mounts: Record) -> int:
    total = 0
    for mount in mounts.values():
        if isinstance(mount, dict):
            if mount.get("kind") == "tmp":
                total += _whole(mount, "capacity", "the capacity of a tmp entry in mounts")
        elif mount is not None:
            raise MalformedRecord("an entry in mounts is not an object")
    if total >= 2**63:
        raise MalformedRecord("the tmp entries in mounts add up to 8EiB or more")
    return total


def _gpu(constraints: Record) -> GpuRequest:
    gpu = _field(constraints, "gpu", dict)
    cuda = _field(constraints, "cuda", dict)
    if not gpu and not cuda:
        return _NO_GPU
    count = _whole(gpu, "device_count")
    if not count and (older_count := _whole(cuda, "device_count")):
        targets = (_field(cuda, "hardware_capability", str),)
        return GpuRequest("cuda", _field(cuda, "driver_version", str), targets, older_count)
    stack, vram = _field(gpu, "stack", str), _whole(gpu, "vram")
    if not (stack or count or vram):
        return _NO_GPU
    if _field(gpu, "any_device", bool):
        return GpuRequest(stack, None, None, count, vram)
    driver_version = _field(gpu, "driver_version", str)
    return GpuRequest(stack, driver_version, tuple(_texts(gpu, "hardware_target")), count, vram)


def _port(text: str) -> Port:
    match = _PORT.fullmatch(text)
    if not match or int(match[1]) > 65535:
        raise MalformedRecord("an entry in ports is not like 8080/tcp")
    return Port(int(match[1]), "udp" if match[2] == "udp" else "tcp")


def _created_at(record: Record) -> datetime | None:
    text = _field(record, "created_at", str)
    if not text:
        return None
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise MalformedRecord("created_at is not an RFC 3339 time") from None


def _field(record: Record, key: str, json_type: type[T]) -> T:
    value = record.get(key)
    if value is None:
        return json_type()
    if isinstance(value, json_type):
        return value
    raise MalformedRecord(f"{key} is not {_JSON_NAMES[json_type]}")


def _texts(record: Record, key: str) -> list[str]:
    values: list[str] = _field(record, key, list)
    if values and not all(isinstance(value, str) for value in values):
        raise MalformedRecord(f"{key} is not a list of strings")
    return values


def _whole(record: Record, key: str, name: str = "") -> int:
    """Arvados stores and runs records with negative sizes, so those count as 0."""
    value = record.get(key)
    if value is None:
        return 0
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and value < 2**63:
        return max(value, 0)
    raise MalformedRecord(f"{name or key} is not a whole number below 2^63")
