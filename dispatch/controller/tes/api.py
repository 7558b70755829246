"""The five calls of TES."""

from functools import partial
from importlib.metadata import version
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel
from sqlalchemy import Connection

from dispatch.controller import containers, rules
from dispatch.controller.auth import Access
from dispatch.controller.database import Database
from dispatch.controller.file_api import as_refusals
from dispatch.controller.files import FileStore
from dispatch.controller.http import Call, Handler, Route, reply
from dispatch.controller.records import Record
from dispatch.controller.tes import tables
from dispatch.controller.tes.files import TaskFiles
from dispatch.controller.tes.tables import ANY_CASE, Search
from dispatch.controller.tes.task import Task
from dispatch.controller.tes.translation import BACKEND_PARAMETERS, drop_unsupported, spec_of
from dispatch.controller.tes.views import Detail, View
from dispatch.model.files import HOST

BASES = ("/ga4gh/tes/v1", "/v1")
DESCRIPTION = "Runs queued containers on cloud VMs"


class ViewParameter(BaseModel):
    view: Annotated[Detail, ANY_CASE] = "MINIMAL"


class TesApi:
    def __init__(self, database: Database, files: FileStore) -> None:
        self._database = database
        self._files = files

    def routes(self) -> list[Route]:
        calls: list[tuple[str, str, Handler, Access]] = [
            ("GET", "/service-info", self.service_info, Access.READ),
            ("GET", "/tasks", self.list_tasks, Access.READ),
            ("POST", "/tasks", self.create, Access.WRITE),
            ("GET", "/tasks/{uuid}", self.get, Access.READ),
            ("POST", "/tasks/{uuid}:cancel", self.cancel, Access.CANCEL),
        ]
        return [
            Route("GET", "/v1/tasks/service-info", self.old_service_info, Access.READ, basic=True),
            *(
                Route(method, base + path, handler, access, basic=True)
                for base in BASES
                for method, path, handler, access in calls
            ),
        ]

    async def service_info(self, call: Call) -> web.Response:
        cluster_id = self._database.cluster_id
        return reply(
            {
                "id": f"dispatch.{cluster_id}",
                "name": "dispatch",
                "description": DESCRIPTION,
                "type": {"group": "org.ga4gh", "artifact": "tes", "version": "1.1.0"},
                "organization": {"name": cluster_id, "url": str(call.request.url.origin())},
                "version": version("dispatch-cloud"),
                "storage": _storage(call),
                "tesResources_backend_parameters": BACKEND_PARAMETERS,
            }
        )

    async def old_service_info(self, call: Call) -> web.Response:
        """As it was before TES 1.0. py-tes 0.4 asks here, and refuses any other field."""
        return reply({"name": "dispatch", "doc": DESCRIPTION, "storage": _storage(call)})

    async def create(self, call: Call) -> web.Response:
        task = Task.parse(await call.request.read())
        warnings = drop_unsupported(task)
        with as_refusals():
            files = await TaskFiles(self._files, call.settings, call.caller).fields(task)
        spec = spec_of(task, files, call.settings, call.caller)
        uuid = await self._database.write(
            partial(tables.store, task=task, spec=spec, team=call.caller.team, warnings=warnings)
        )
        call.note(Containers=1, First=uuid, Batch=spec.batch)
        return reply({"id": uuid})

    async def get(self, call: Call) -> web.Response:
        view = _view(call)
        task = await self._database.read(lambda sql: view.task(sql, tables.one(sql, call.uuid)))
        return reply(task)

    async def list_tasks(self, call: Call) -> web.Response:
        tags = {name: call.request.query.getall(name, []) for name in ("tag_key", "tag_value")}
        view, search = _view(call), Search.model_validate(_given(call) | tags)

        def read(sql: Connection) -> Record:
            found = tables.find(sql, search, call.caller.scope)
            page = view.page(sql, found[: search.page_size])
            if len(page) == len(found):
                return {"tasks": page}
            return {"tasks": page, "next_page_token": str(found[len(page) - 1].key)}

        return reply(await self._database.read(read))

    async def cancel(self, call: Call) -> web.Response:
        await self._database.read(partial(tables.one, uuid=call.uuid))
        await self._database.write(partial(containers.apply, uuid=call.uuid, rule=rules.cancel))
        return reply({})


def _given(call: Call) -> dict[str, str]:
    """Generated clients send a blank for a parameter that was left out."""
    return {name: value for name, value in call.params.items() if value}


def _view(call: Call) -> View:
    return View(ViewParameter.model_validate(_given(call)).view, call.caller.may(Access.WRITE))


def _storage(call: Call) -> list[str]:
    grants = call.caller.grants
    buckets = [it for it in call.settings.buckets if not grants or it.name in grants.buckets]
    paths = grants.local_paths if grants else call.settings.dispatch.tes.local_paths
    return sorted([*(it.entry.url for it in buckets), *(HOST + it for it in paths)])
