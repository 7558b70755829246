"""Checking a service file: one record as for `submit`, and the fields that only a service has."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dispatch.config.settings import Settings
from dispatch.controller.admission import FIELDS, dump_spec, parse_spec
from dispatch.controller.auth import Caller
from dispatch.controller.errors import BadRequest, faults_of
from dispatch.controller.spec import Duration, Name, Spec, Whole, Words
from dispatch.model.container import HealthCheck
from dispatch.model.replicas import Version

MAX_REPLICAS = 1000
MIN_INTERVAL = 0.1
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
FOR_BATCH_WORK = {
    "array": "use replicas",
    "after": "a replica waits for no other container, nor reads its outputs",
    "retries": "a replica that ends is always replaced",
    "retry_delay": "the pause before a replacement grows by itself",
    "max_ram": "every replica has the same ram",
}

Count = Annotated[Whole, Field(ge=0, le=MAX_REPLICAS)]


class _Health(BaseModel):
    model_config = ConfigDict(extra="forbid")

    command: Words = ()
    http: Name = ""
    interval: Duration = HealthCheck().interval
    timeout: Duration = HealthCheck().timeout


class _ServiceFields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    replicas: Count = 1
    health: _Health = _Health()
    max_surge: Count = 1
    max_unavailable: Count = 0
    ready_timeout: Duration = Version("").ready_timeout
    deregistration_delay: Duration = Version("").deregistration_delay


_OWN = list(_ServiceFields.model_fields)
_SUGGESTED = [*FIELDS, *_OWN, *(f"health.{name}" for name in _Health.model_fields)]


def parse_service(record: object, settings: Settings, caller: Caller) -> tuple[str, Version]:
    """Its name and its version. Raises BadRequest, naming the field of each fault."""
    if not isinstance(record, dict):
        raise BadRequest("expected one record, with a name and a command")
    given = {name: value for name, value in record.items() if value is not None}
    for_spec = {name: given.pop(name) for name in FIELDS if name in given}
    faults: list[str] = []
    try:
        own = _ServiceFields.model_validate(given)
    except ValidationError as error:
        faults += faults_of(error, _SUGGESTED)
    try:
        spec = parse_spec(for_spec, settings, caller)
    except BadRequest as error:
        faults += error.args
    if faults := faults or list(_conflicts(own, spec)):
        raise BadRequest(*faults)
    spec.batch = spec.batch or f"service:{spec.name}"
    port = int(spec.ports[0].partition("/")[0]) if spec.ports else 0
    health = HealthCheck(port=port, **dict(own.health))
    return spec.name, Version(dump_spec(spec), health, **own.model_dump(exclude={"health"}))


def _conflicts(own: _ServiceFields, spec: Spec) -> Iterator[str]:
    if not NAME.fullmatch(spec.name):
        yield "name: expected 1 to 63 letters, digits and ._-, beginning with a letter or digit"
    for name, instead in FOR_BATCH_WORK.items():
        if getattr(spec, name):
            yield f"{name}: not for a service: {instead}"
    if not (own.max_surge or own.max_unavailable):
        yield "max_surge: it or max_unavailable must be above 0, or no replica could be replaced"
    if own.ready_timeout <= 0:
        yield "ready_timeout: expected more than 0s"
    health = own.health
    if "health" in own.model_fields_set and bool(health.command) == bool(health.http):
        yield "health: expected either command or http"
    if health.http and not re.fullmatch(r"/[!-~]*", health.http):
        yield "health.http: expected a path such as /healthz, in ASCII and without spaces"
    if health.http and not (spec.ports and spec.ports[0].endswith("/tcp")):
        yield "health.http: needs a port, and the first must be TCP"
    for name in ("interval", "timeout"):
        if getattr(health, name) < MIN_INTERVAL:
            yield f"health.{name}: expected at least {MIN_INTERVAL}s"
