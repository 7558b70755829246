"""Whether a container asks for more than Dispatch.Teams grants to its team."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sqlalchemy import Connection, func, select

from dispatch.config.settings import Settings
from dispatch.controller import schema
from dispatch.controller.auth import Caller
from dispatch.controller.errors import BadRequest
from dispatch.controller.file_checks import buckets_not_granted
from dispatch.controller.spec import Spec
from dispatch.controller.sql import Query, among
from dispatch.model.files import HOST

_c = schema.containers.c
_SPECS = Query(select(func.min(_c.uuid), _c.spec).where(among(_c.uuid, "uuids")).group_by(_c.spec))


def not_granted(spec: Spec, caller: Caller, settings: Settings) -> Iterator[str]:
    if not (grants := caller.grants):
        return
    section = f"Dispatch.Teams.{caller.team}"
    for name in spec.secrets:
        if name not in grants.secrets:
            yield f"secret: {section}.Secrets does not allow {name[:100]!r}"
    for mount in spec.mounts:
        path, teams = mount.partition(":")[0], settings.dispatch.teams.values()
        if not grants.may_mount(path, teams, read_only=mount.endswith(":ro")):
            listed = ", ".join(grants.mounts) or "nothing"
            yield f"mount: {section}.Mounts does not allow {mount[:200]!r}; it lists {listed}"
    for field_name, url in buckets_not_granted(spec, settings, grants):
        yield f"{field_name}: {section}.Buckets does not allow {url[:200]!r}"


def check_still_granted(
    sql: Connection, uuids: Sequence[str], caller: Caller, settings: Settings
) -> None:
    """Raises BadRequest. A grant may have been withdrawn since they were submitted."""
    if not caller.grants:
        return
    directories = [os.path.realpath(it) for it in caller.grants.local_paths]
    key = f"Dispatch.Teams.{caller.team}.LocalPaths"
    for uuid, stored in _SPECS(sql, uuids=uuids):
        spec = Spec.load(stored)
        faults = list(not_granted(spec, caller, settings))
        # Only a TES task has such outputs, and their links were followed when it was created.
        for url in (it.url for it in spec.outputs if it.url.startswith(HOST)):
            if not any(map(Path(url.removeprefix(HOST)).is_relative_to, directories)):
                faults.append(f"output: {key} does not allow {url[:200]!r}")
        if faults:
            raise BadRequest(*(f"{uuid}: {fault}" for fault in faults))
