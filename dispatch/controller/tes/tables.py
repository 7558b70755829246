"""Storing tasks, and finding them."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, Self

import sqlalchemy as sa
from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, case, func, select

from dispatch.controller import submissions
from dispatch.controller.admission import Submission
from dispatch.controller.database import Transaction
from dispatch.controller.errors import NotFound
from dispatch.controller.filters import MAX_TERMS, in_scope
from dispatch.controller.schema import containers, task_tags, tasks
from dispatch.controller.spec import Spec, Text
from dispatch.controller.sql import Condition, Query, Statement, Upsert
from dispatch.controller.tes.task import Task
from dispatch.model.container import Cause, State

DEFAULT_PAGE = 256
MAX_PAGE = 2047

TaskState = Literal[
    "UNKNOWN",
    "QUEUED",
    "INITIALIZING",
    "RUNNING",
    "PAUSED",
    "COMPLETE",
    "EXECUTOR_ERROR",
    "SYSTEM_ERROR",
    "CANCELED",
    "CANCELING",
    "PREEMPTED",
]
ANY_CASE = BeforeValidator(str.upper)

_c, _t = containers.c, tasks.c
_WAS_CANCELLED = (_c.priority == 0) | _c.ending.startswith(f'{{"cause":"{Cause.CANCELLED}"')
# Never CANCELING or PREEMPTED, on which the clients in use fail or wait for ever.
_STATE = case(
    (_c.state == State.QUEUED.value, "QUEUED"),
    (_c.state == State.LOCKED.value, "INITIALIZING"),
    (_c.state == State.RUNNING.value, "RUNNING"),
    (_c.exit_code == 0, "COMPLETE"),
    (_WAS_CANCELLED, "CANCELED"),
    (_c.state == State.COMPLETE.value, "EXECUTOR_ERROR"),
    else_="SYSTEM_ERROR",
)
_FOUND = select(_t.container, _c.uuid, _STATE).join_from(tasks, containers)
_ONE = Statement(_FOUND.where(_c.uuid == bindparam("uuid")))
_INSERT = Statement(tasks.insert().inline())
_INSERT_TAGS = Upsert(task_tags, ["container", "key", "value"])


class Found(NamedTuple):
    key: int  # the container's id
    uuid: str
    state: TaskState


class Search(BaseModel):
    """The parameters of ListTasks."""

    name_prefix: Text = ""
    state: Annotated[TaskState, ANY_CASE] | None = None
    tag_key: list[Text] = Field([], max_length=MAX_TERMS)
    tag_value: list[Text] = []
    page_size: int = Field(DEFAULT_PAGE, ge=0, le=MAX_PAGE)
    page_token: Annotated[int, Field(ge=0, lt=2**63)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.tag_value) > len(self.tag_key):
            raise ValueError("tag_value: expected a tag_key for each")
        self.page_size = self.page_size or DEFAULT_PAGE
        return self

    def conditions(self) -> Iterator[Condition]:
        if self.page_token is not None:
            yield _t.container < self.page_token
        if self.name_prefix:  # not LIKE, which ignores case in SQLite
            yield func.substr(_c.name, 1, len(self.name_prefix)) == self.name_prefix
        if self.state:
            yield sa.literal(self.state) == _STATE
        values = [*self.tag_value, *[""] * len(self.tag_key)]
        for key, value in zip(self.tag_key, values, strict=False):
            tag = sa.exists().where(task_tags.c.container == _t.container, task_tags.c.key == key)
            yield tag.where(task_tags.c.value == value) if value else tag


def store(tx: Transaction, task: Task, spec: Spec, team: str, warnings: Sequence[str]) -> str:
    """Returns its UUID."""
    submission = Submission(team)
    submission.chunks.append(to_json([submission.add(1, spec)]))
    uuids = submissions.store(tx, submission, secrets.token_hex())
    key = uuids.ids.start
    _INSERT(
        tx.sql,
        container=key,
        document=task.model_dump_json(
            exclude_unset=True, exclude={"inputs": {"__all__": {"content"}}}
        ),
        contents=to_json([it.content if it.is_inline else None for it in task.inputs]).decode(),
        warnings=to_json(warnings).decode(),
    )
    _INSERT_TAGS(tx.sql, [(key, *tag) for tag in task.tags.items()])
    return uuids.pattern % key


def one(sql: Connection, uuid: str) -> Found:
    if rows := _ONE(sql, uuid=uuid):
        return Found._make(rows[0])
    raise NotFound(uuid)


def find(sql: Connection, search: Search, scope: str | None) -> list[Found]:
    """Newest first, and one more than a page if there are more."""
    matching = _FOUND.where(in_scope(scope), *search.conditions())
    rows = Query(matching.order_by(_t.container.desc()).limit(search.page_size + 1))(sql)
    return [Found._make(row) for row in rows]
