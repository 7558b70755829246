"""The built-in controller's API, as a BuiltinController."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from dispatch.backends.arvados.client import ArvadosClient, well_formed
from dispatch.backends.arvados.records import container_of, status_of
from dispatch.backends.native.bundler import Bundler
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.container import Container, Job, Status
from dispatch.model.controller import (
    Changes,
    ControllerRefused,
    ControllerUnavailable,
    Progress,
    Receipt,
    Usage,
)
from dispatch.model.turns import in_turns

OURS = "/dispatch/v1"
LONGEST_POLL = 20.0
AT_ONCE = 200  # records or usages in one turn of the loop, here or in the controller
_JOB = TypeAdapter(Job)


class BuiltinClient(ArvadosClient):
    """A BuiltinController, and an async context manager."""

    status_fields = (*ArvadosClient.status_fields, "revision")
    container_fields = (*ArvadosClient.container_fields, "name", "batch", "ports", "avoid_stopping")

    def __init__(self, url: str, token: str, settings: Settings, clock: Clock) -> None:
        super().__init__(url, token, settings, clock)
        # An empty page tells the mirror that its view is fresh, as often as polling would.
        self._wait = min(settings.containers.cloud_vms.poll_interval, LONGEST_POLL)
        self._locks = Bundler(partial(self._send_bundle, "lock"))
        self._reports = Bundler(partial(self._send_bundle, "report"))
        self._jobs: dict[str, object] = {}  # that came with a lock, until it is used or over

    async def __aexit__(self, *_: object) -> None:
        await self._locks.close()
        await self._reports.close()
        await super().__aexit__()

    async def changes(self, cursor: str) -> Changes:
        params = {"cursor": cursor, "wait": self._wait}
        match await self.request("GET", f"{OURS}/changes", params, long_poll=True):
            case {"items": list(items), "cursor": str(following)}:
                return Changes(await _records(items), following)
        raise ControllerUnavailable("the reply is not a page of changes")

    async def lock(self, uuid: str) -> Status:
        answer = await self._locks.call(uuid)
        status = _status(uuid, answer)
        self._jobs[uuid] = answer.get("job")
        return status

    async def unlock(self, uuid: str) -> Status:
        self._jobs.pop(uuid, None)
        return await super().unlock(uuid)

    async def cancel(self, uuid: str) -> Status:
        self._jobs.pop(uuid, None)
        return await super().cancel(uuid)

    async def job(self, uuid: str) -> Job:
        job = self._jobs.pop(uuid, None)
        try:
            return _JOB.validate_python(
                job or await self.request("GET", f"{OURS}/containers/{uuid}/job")
            )
        except ValidationError:
            raise ControllerUnavailable("the reply is not a job") from None

    async def report(self, progress: Progress) -> Receipt:
        self._jobs.pop(progress.attempt.uuid, None)
        if ending := progress.ending:
            # A VM's words may hold a file name that is not UTF-8, and the ending must get through.
            detail = ending.detail.encode(errors="replace").decode()
            progress = replace(progress, ending=replace(ending, detail=detail))
        question = to_jsonable_python(progress, bytes_mode="base64")
        answer = await self._reports.call(question, len(progress.output))
        status, size = _status(progress.attempt.uuid, answer), answer.get("output_size")
        if not isinstance(size, int) or size < 0:
            raise ControllerUnavailable("the reply is not a receipt")
        return Receipt(status, size)

    async def record_usage(self, usage: Sequence[Usage]) -> None:
        for start in range(0, len(usage), AT_ONCE):
            body = to_jsonable_python(list(usage[start : start + AT_ONCE]))
            await self.request("POST", f"{OURS}/usage", body=body)

    async def _send_bundle(self, action: str, questions: list[Any]) -> list[Any]:
        match await self.request("POST", f"{OURS}/{action}", body=questions):
            case {"items": list(answers)} if len(answers) == len(questions):
                return answers
        raise ControllerUnavailable(f"the reply has no answer for each {action}")


async def _records(items: list[Any]) -> list[tuple[Status, Container]]:
    records = []
    async for piece in in_turns(items, AT_ONCE):
        with well_formed():
            records += [(status_of(each), container_of(each)) for each in piece]
    return records


def _status(uuid: str, answer: Any) -> Status:
    match answer:
        case {"refused": str(reason)}:
            raise ControllerRefused(f"{uuid}: {reason[:500]}")
        case {"uuid": str(about)} if about == uuid:
            with well_formed():
                return status_of(answer)
    raise ControllerUnavailable(f"the answer is not about {uuid}")
