"""Resolving `after` at submit. containers.py keeps the dependencies up to date from then on."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from dispatch.controller import bundles, containers
from dispatch.controller.admission import Dependent
from dispatch.controller.containers import DependencyChange
from dispatch.controller.database import Transaction
from dispatch.controller.errors import MAX_FAULTS, BadRequest
from dispatch.controller.schema import arrays, dependencies
from dispatch.controller.schema import containers as table
from dispatch.controller.sql import (
    Condition,
    Int,
    Query,
    among,
    encode,
    json_table,
)

MAX_DEPENDENCIES = 1_000_000  # in one submission; one on a whole array counts once
MAX_LINES_SHOWN = 10

_MEMBER = re.compile(r"(.+)\[(\{index\}|[0-9]{1,10})\]", re.DOTALL)
_INSERT = dependencies.insert().from_select(
    list(dependencies.c), select(*json_table(bindparam("rows"), Int, Int, Int, Int))
)


class Target(NamedTuple):
    """What a name or a UUID stands for."""

    id: int
    size: int | None = None  # these are None unless it is an array
    first_index: int | None = None
    succeeded: int | None = None
    failed: int | None = None


class Edge(NamedTuple):
    target: Target
    name: str
    first_id: int
    last_id: int


def add(tx: Transaction, ids: range, dependents: Sequence[Dependent], team: str) -> None:
    """`ids` are those of the submission, which is already stored. Raises BadRequest."""
    if not dependents:
        return
    index = _Index(tx.sql, ids, dependents, team)
    graph: defaultdict[int, set[int]] = defaultdict(set)
    edges, producers, faults = [], [], []
    for dependent in dependents:
        first_id = ids[dependent.position]
        for reference in dependent.after:
            try:
                target, member = index.find(reference, dependent.batch)
                edges += _edges(dependent, first_id, reference, target, member)
            except BadRequest as error:
                field = "input" if reference in dependent.producers else "after"
                faults.append(f"line {dependent.line}: {field}: {error}")
            else:
                graph[first_id].add(target.id)
                if reference in dependent.producers:
                    producer = bundles.Producer(*target[:3], member)
                    producers.append((first_id, reference, edges[-1].last_id, producer))
            if len(faults) == MAX_FAULTS:
                raise BadRequest(*faults)
            if len(edges) > MAX_DEPENDENCIES:
                raise BadRequest(f"more than {MAX_DEPENDENCIES:,} dependencies: submit it in parts")
    if faults:
        raise BadRequest(*faults)
    _refuse_cycles(graph, {ids[it.position]: it.line for it in dependents})
    _store(tx, edges)
    bundles.add_producers(tx, producers)


class _Index:
    """All that a submission's references may mean, found in a few statements."""

    def __init__(
        self, sql: Connection, ids: range, dependents: Sequence[Dependent], team: str
    ) -> None:
        references = {reference for it in dependents for reference in it.after}
        names = references | {match[1] for match in map(_MEMBER.fullmatch, references) if match}
        own = table.c.team == team
        found = Query(
            select(table.c.uuid, table.c.id).where(among(table.c.uuid, list(references)), own)
        )(sql)
        self._by_uuid = {uuid: Target(key) for uuid, key in found}
        self._in_file: defaultdict[str, list[Target]] = defaultdict(list)
        self._in_batch: defaultdict[tuple[str, str], list[Target]] = defaultdict(list)
        for _, name, target in _named(sql, names, table.c.id.between(ids.start, ids[-1])):
            self._in_file[name].append(target)
        batches = {it.batch for it in dependents} - {""}
        if batches and (others := names - self._in_file.keys() - self._by_uuid.keys()):
            in_batches = among(table.c.batch, list(batches)) & own
            for batch, name, target in _named(sql, others, in_batches):
                self._in_batch[batch, name].append(target)

    def find(self, reference: str, batch: str) -> tuple[Target, str | None]:
        """Also returns what stood in the brackets of NAME[INDEX]."""
        if reference in self._by_uuid:
            return self._by_uuid[reference], None
        match = _MEMBER.fullmatch(reference)
        for name, member in [(reference, None), *([(match[1], match[2])] if match else [])]:
            targets = self._in_file.get(name) or self._in_batch.get((batch, name), [])
            if len(targets) > 1:
                where = "this submission" if name in self._in_file else f"batch {batch!r}"
                raise BadRequest(f"{len(targets)} containers in {where} are named {name!r}")
            if targets:
                return targets[0], member
        where = f"this submission or batch {batch!r}" if batch else "this submission"
        raise BadRequest(f"{name!r} is no container's UUID, and no name in {where}")


def _named(
    sql: Connection, names: Collection[str], scope: Condition
) -> Iterator[tuple[str, str, Target]]:
    query = (
        select(table.c.batch, table.c.name, func.coalesce(table.c.array_id, table.c.id))
        .add_columns(*arrays.c[*Target._fields[1:]])
        .outerjoin_from(table, arrays, arrays.c.id == table.c.array_id)
        .where(scope, among(table.c.name, list(names)))
        .distinct()
    )
    return ((batch, name, Target(*target)) for batch, name, *target in Query(query)(sql))


def _edges(
    dependent: Dependent, first_id: int, reference: str, target: Target, member: str | None
) -> list[Edge]:
    last_id = first_id + len(dependent.indexes or [0]) - 1
    if member is None:
        return [Edge(target, reference, first_id, last_id)]
    name = reference[: -len(member) - 2]
    if target.size is None or target.first_index is None:
        raise BadRequest(f"{name!r} is not an array")
    available = range(target.first_index, target.first_index + target.size)
    wanted = dependent.indexes if member == "{index}" else range(int(member), int(member) + 1)
    if wanted is None:
        raise BadRequest("only an array has an {index}")
    for index in (wanted[0], wanted[-1]):
        if index not in available:
            raise BadRequest(f"{name!r} has no index {index}, only {available[0]}-{available[-1]}")
    members = [(Target(target.id + it - available[0]), f"{name}[{it}]") for it in wanted]
    if member != "{index}":
        return [Edge(*members[0], first_id, last_id)]
    return [Edge(*it, key, key) for key, it in enumerate(members, first_id)]


def _refuse_cycles(graph: dict[int, set[int]], lines: dict[int, int]) -> None:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = [f"line {lines[key]}" for key in reversed(error.args[1])]
        shown = cycle if len(cycle) <= MAX_LINES_SHOWN else [*cycle[:MAX_LINES_SHOWN], "..."]
        raise BadRequest(f"{cycle[0]}: after: a cycle: {' waits for '.join(shown)}") from None


def _store(tx: Transaction, edges: Sequence[Edge]) -> None:
    single = sorted({edge.target.id for edge in edges if edge.target.size is None})
    lifecycles = {it.id: it.lifecycle for it in containers.load_by_id(tx.sql, single)}
    rows, changes = [], []
    for target, name, first_id, last_id in edges:
        key: tuple[int | None, int | None]
        if target.size is not None:
            key = None, target.id
            succeeded, failed = target.succeeded == target.size, bool(target.failed)
        elif lifecycle := lifecycles.get(target.id):
            key, succeeded, failed = (target.id, None), lifecycle.succeeded, lifecycle.failed
        else:
            raise BadRequest(f"after: {name} ended more than Dispatch.Retention ago")
        if not succeeded:
            rows.append((*key, first_id, last_id))
            changes.append(DependencyChange(first_id, last_id, 1, int(failed), name))
    for start in range(0, len(rows), containers.CHUNK):
        tx.sql.execute(_INSERT, {"rows": encode(rows[start : start + containers.CHUNK])})
    containers.update_dependents(tx, changes)
