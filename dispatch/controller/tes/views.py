"""A task as GetTask and ListTasks show it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal, get_args

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, bindparam, select

from dispatch.controller import attempts, records, schema
from dispatch.controller.files import stored_outputs
from dispatch.controller.records import PAGE_BYTES, Record
from dispatch.controller.sql import Statement
from dispatch.controller.tes.tables import Found
from dispatch.model.container import ExecutorRun
from dispatch.model.printed import Stream
from dispatch.runner.file_names import shown

TAIL_BYTES = 2**16  # of each executor's output

Detail = Literal["MINIMAL", "BASIC", "FULL"]

_t, _a = schema.tasks.c, schema.attempts.c
_TASK = Statement(select(_t.document, _t.warnings).where(_t.container == bindparam("key")))
_CONTENTS = Statement(select(_t.contents).where(_t.container == bindparam("key")))
_RUNS = Statement(
    select(_a.executors).where(_a.container == bindparam("key"), _a.number == bindparam("attempt"))
)
_CONTAINER = records.View("", ["uuid", "created_at", "finished_at", "ending", "cost", "attempts"])


@dataclass(frozen=True, slots=True)
class View:
    detail: Detail
    private: bool  # whether it shows variables, inline content, and the queries of URLs

    def page(self, sql: Connection, found: Sequence[Found]) -> list[Record]:
        """The first of them, and at least one."""
        page, size = [], 0
        for each in found:
            page.append(self.task(sql, each))
            if (size := size + len(to_json(page[-1]))) >= PAGE_BYTES:
                break
        return page

    def task(self, sql: Connection, found: Found) -> Record:
        minimal = {"id": found.uuid, "state": found.state}
        if self.detail == "MINIMAL":
            return minimal
        [(document, warnings)] = _TASK(sql, key=found.key)
        [container] = _CONTAINER.records(sql, [records.one(sql, found.uuid)])
        task: Record = {**minimal, **from_json(document), "creation_time": container["created_at"]}
        if not self.private:
            _hide_private(task)
        elif self.detail == "FULL":
            _add_contents(task, from_json(_CONTENTS(sql, key=found.key)[0][0]))
        log = self._log(sql, found, container)
        if self.detail == "FULL":
            log["system_logs"] = [*from_json(warnings), *_endings(container)]
        return task | {"logs": [log]}

    def _log(self, sql: Connection, found: Found, container: Record) -> Record:
        """Only of the latest attempt: some clients take the result from the first log they get."""
        outputs = [
            {"url": it.url, "path": it.path, "size_bytes": str(it.size)}
            for it in stored_outputs(sql, found.uuid)
            if not it.path.endswith("/")
        ]
        log: Record = {"logs": [], "outputs": outputs, "end_time": container["finished_at"]}
        if container["attempts"]:
            attempt = container["attempts"][-1]
            log["start_time"] = attempt["started_at"]
            log["logs"] = list(self._executor_logs(sql, found, attempt))
            log["metadata"] = {
                "attempt": str(attempt["number"]),
                "instance": attempt["instance"] or "",
                "instance_type": attempt["instance_type"] or "",
                "cost": f"{container['cost']:.6f}",
            }
        return {name: value for name, value in log.items() if value is not None}

    def _executor_logs(self, sql: Connection, found: Found, attempt: Record) -> Iterator[Record]:
        [(stored,)] = _RUNS(sql, key=found.key, attempt=attempt["number"])
        for run in (ExecutorRun(**each) for each in from_json(stored or "[]")):
            log: Record = {
                "start_time": _date(run.started_at),
                "end_time": _date(run.finished_at),
                "exit_code": run.exit_code,
            }
            if self.detail == "FULL":
                log |= _streams(sql, found.uuid, attempt["number"], run)
            yield log


def _streams(sql: Connection, uuid: str, attempt: int, run: ExecutorRun) -> dict[str, str]:
    start = max(run.offset, run.end_offset - TAIL_BYTES)
    read = partial(attempts.read_output, sql, uuid, attempt, start, until=run.end_offset)
    return {stream: read(stream).data.decode(errors="replace") for stream in get_args(Stream)}


def _hide_private(task: Record) -> None:
    for executor in task["executors"]:
        executor.pop("env", None)
    for file in task.get("inputs", ()):
        if "url" in file:
            file["url"] = shown(file["url"])


def _add_contents(task: Record, contents: Sequence[str | None]) -> None:
    for file, content in zip(task.get("inputs", ()), contents, strict=True):
        if content is not None:
            file["content"] = content


def _endings(container: Record) -> Iterator[str]:
    endings = [(f"attempt {it['number']}: ", it["ending"]) for it in container["attempts"]]
    if not endings or endings[-1][1] != container["ending"]:
        endings.append(("", container["ending"]))
    for place, ending in endings:
        if ending and (ending["cause"] != "exit" or ending["exit_code"] or ending["detail"]):
            detail = ending["detail"] or f"exit code {ending['exit_code']}"
            yield f"{place}{ending['cause']}: {detail}"


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
