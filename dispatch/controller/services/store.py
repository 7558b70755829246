"""Services in the database. Each is one document, saved together with its containers' changes."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from pydantic import TypeAdapter
from pydantic_core import to_json
from sqlalchemy import Connection, select

from dispatch.controller import bundles, containers, rules, schema, submissions
from dispatch.controller.admission import Submission
from dispatch.controller.costs import DOLLAR, scaled
from dispatch.controller.database import Database, Transaction
from dispatch.controller.spec import Spec
from dispatch.controller.sql import Query, Upsert, among, total
from dispatch.controller.store import answer
from dispatch.model.controller import ControllerRefused
from dispatch.model.replicas import Outcome, Replica, Service, Stage

_SERVICE = TypeAdapter(Service)
_s, _c, _a = schema.services.c, schema.containers.c, schema.attempts.c
_SAVE = Upsert(schema.services, ["team", "name", "revision", "document"])
_COSTS = Query(
    select(_c.uuid, total(scaled(_a.charge)))
    .join_from(schema.containers, schema.attempts)
    .outerjoin(schema.instances, _a.instance == schema.instances.c.id)
    .where(among(_c.uuid, "uuids"))
    .group_by(_c.uuid)
)


class StoredServices:
    """A ServiceStore."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def load(self) -> Sequence[Service]:
        query = select(_s.document).order_by(_s.team, _s.name)
        documents = await answer(self._database.read(lambda sql: sql.scalars(query).all()))
        return [_SERVICE.validate_json(it) for it in documents]

    async def save(self, service: Service) -> Service:
        return await answer(self._database.write(partial(_save, service=service)))

    async def outcomes(self, uuids: Sequence[str]) -> dict[str, Outcome]:
        return await answer(self._database.read(partial(_outcomes, uuids=uuids)))


def costs(sql: Connection, uuids: Sequence[str]) -> dict[str, float]:
    """In dollars, of those that have had an attempt."""
    return {uuid: cost / DOLLAR for uuid, cost in _COSTS(sql, uuids=uuids)}


def _outcomes(sql: Connection, uuids: Sequence[str]) -> dict[str, Outcome]:
    outcomes, spent = dict.fromkeys(uuids, Outcome()), costs(sql, uuids)
    for stored in containers.load_by_uuid(sql, uuids):
        if stored.lifecycle.state.final:
            outcomes[stored.uuid] = Outcome(stored.lifecycle.ending, spent.get(stored.uuid, 0.0))
        else:
            del outcomes[stored.uuid]
    return outcomes


def _save(tx: Transaction, service: Service) -> Service:
    this = _s.team == service.team, _s.name == service.name
    if (tx.sql.scalar(select(_s.revision).where(*this)) or 0) != service.revision:
        raise ControllerRefused(f"the service {service.name} has changed meanwhile")
    stopping = [it.uuid for it in service.replicas if it.stage is Stage.STOPPING]
    containers.apply_to_each(tx, stopping, rules.cancel)
    uploads = _renew_uploads(tx, service)
    known = [it for it in service.replicas if it.uuid]
    new = _submit(tx, service, [it for it in service.replicas if not it.uuid], uploads)
    service = replace(service, replicas=(*known, *new), revision=tx.take_revisions())
    if service.is_gone:
        tx.sql.execute(schema.services.delete().where(*this))
    else:
        document = _SERVICE.dump_json(service).decode()
        _SAVE(tx.sql, [(service.team, service.name, service.revision, document)])
    return service


def _renew_uploads(tx: Transaction, service: Service) -> set[str]:
    """A version may have no container for a while, and yet be needed again. Returns the digests."""
    specs = (Spec.load(it.template) for it in (service.stable, service.target) if it)
    digests = {it.upload for spec in specs for it in spec.sources if it.upload}
    return {it for it in digests if bundles.renew_upload(tx, service.team, it)}


def _submit(
    tx: Transaction, service: Service, replicas: list[Replica], uploads: set[str]
) -> list[Replica]:
    if not (replicas and (version := service.current)):
        return []
    spec, submission = Spec.load(version.template), Submission(service.team)
    spec.replica = {
        "service": service.name,
        "version": version.number,
        "health": asdict(version.health),
        "compact": replicas[0].compact,
    }
    submission.chunks.append(to_json([submission.add(0, spec) for _ in replicas]))
    # If an upload is missing, its replicas fail and say so. A refusal would stop the whole service.
    submission.uploads = dict.fromkeys(uploads & submission.uploads.keys(), 0)
    pattern, ids = submissions.store(tx, submission, secrets.token_hex())
    return [replace(it, uuid=pattern % key) for it, key in zip(replicas, ids, strict=True)]
