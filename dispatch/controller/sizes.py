"""What each kind of container has used: learning it, and reporting what less would save."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, bindparam, func, select, true

from dispatch.controller import records
from dispatch.controller.costs import DOLLAR, scaled
from dispatch.controller.database import Transaction
from dispatch.controller.filters import in_scope
from dispatch.controller.schema import attempts, containers, instances, profiles
from dispatch.controller.sql import Query, Statement, Upsert, among, total
from dispatch.model.container import Container
from dispatch.model.resources import Request
from dispatch.model.sizing import MAX_SAMPLES, Profile, Sample, Size, suggest
from dispatch.placement.chooser import Chooser

_a, _c, _p = attempts.c, containers.c, profiles.c
_SAMPLES = Statement(select(_p.samples).where(_p.key == bindparam("key")))
_SAVE = Upsert(profiles, ["key", *Profile._fields, "samples", "heard_uptime"])
_ALL = Query(select(*_p[*Profile._fields, "samples"]))
_NAMED = Query(select(_p.key, _p.samples).where(among(_p.key, "keys")))


def key_of(profile: Profile) -> str:
    """A kind may be too long for an index."""
    return hashlib.sha256(to_json(profile)).hexdigest()[:20]


def learn(tx: Transaction, profile: Profile, sample: Sample) -> Size:
    """Returns the size that its kind now needs."""
    key = key_of(profile)
    earlier = [it for (stored,) in _SAMPLES(tx.sql, key=key) for it in _samples(stored)]
    samples = [*earlier, sample][-MAX_SAMPLES:]
    _SAVE(tx.sql, [(key, *profile, to_json(samples).decode(), tx.uptime)])
    return suggest(profile, samples)


def learned(sql: Connection) -> dict[Profile, Size]:
    found = ((Profile(*columns), stored) for *columns, stored in _ALL(sql))
    return {profile: suggest(profile, _samples(stored)) for profile, stored in found}


def _samples(stored: str) -> list[Sample]:
    return [Sample(*it) for it in from_json(stored)]


class _Runs(NamedTuple):
    """The successful attempts of one profile that were given one size."""

    key: str
    millicores: int | None  # None: as they asked
    ram: int | None
    example: str  # the UUID of one
    containers: int
    cost: int
    peak_ram: int
    cpu_seconds: float
    seconds: float


def report(
    sql: Connection, chooser: Chooser, batch: str | None, scope: str | None
) -> list[dict[str, Any]]:
    """One item for each kind and request, with the largest saving first."""
    group = _a.profile, _a.millicores, _a.ram
    query = (
        select(*group, func.min(_c.uuid), func.count(), total(scaled(_a.charge)))
        .add_columns(func.max(_a.peak_ram), func.sum(_a.cpu_seconds), func.sum(_a.run_seconds))
        .join_from(containers, attempts)
        .outerjoin(instances, _a.instance == instances.c.id)
        .where(_a.profile.is_not(None), in_scope(scope))
        .where(true() if batch is None else _c.batch == batch)
        .group_by(*group)
    )
    by_key: defaultdict[str, list[_Runs]] = defaultdict(list)
    for runs in map(_Runs._make, sql.execute(query)):
        by_key[runs.key].append(runs)
    stored = {row[0]: row[1] for row in _NAMED(sql, keys=list(by_key))}
    items = [
        _item(records.one(sql, each[0].example).container(), each, stored.get(key, "[]"), chooser)
        for key, each in by_key.items()
    ]
    return sorted(items, key=lambda it: (-it["saving"], it["team"], it["kind"]))


def _item(
    container: Container, runs: Sequence[_Runs], samples: str, chooser: Chooser
) -> dict[str, Any]:
    asked = container.request
    size = suggest(container.profile, _samples(samples))

    def worth(millicores: int | None, ram: int | None) -> float:
        request = replace(asked, millicores=millicores or asked.millicores, ram=ram or asked.ram)
        return chooser.choose(request).worth

    suggested, saving = worth(size.millicores, size.ram), 0.0
    for each in runs:
        if (given := worth(each.millicores, each.ram)) > suggested:
            saving += each.cost * (1 - suggested / given)
    busy = sum(it.cpu_seconds for it in runs) / (sum(it.seconds for it in runs) or 1)
    return {
        "team": container.team,
        "kind": container.kind,
        "containers": sum(it.containers for it in runs),
        "asked": _amounts(asked),
        "used": {"vcpus": round(busy, 3), "ram": max(it.peak_ram for it in runs)},
        "suggested": _amounts(size),
        "reason": size.reason,
        "cost": sum(it.cost for it in runs) / DOLLAR,
        "saving": round(saving) / DOLLAR,
    }


def _amounts(size: Size | Request) -> dict[str, float]:
    return {"vcpus": size.millicores / 1000, "ram": size.ram}
