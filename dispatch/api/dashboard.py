"""The dashboard's files, and the routes that only it uses. No reply grows with the queue."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from dispatch.api.entries import Json, instance_entry
from dispatch.api.http import Refusal, reply
from dispatch.api.management import read_errors
from dispatch.api.own_metrics import daemon_is_down, utilisation
from dispatch.api.pulse import Pulse
from dispatch.api.waiting import waiting_groups
from dispatch.model.turns import in_turns
from dispatch.placement.fleet import InstanceView
from dispatch.pool.instance import IdleBehavior, Instance
from dispatch.scheduler.dispatcher import Dispatcher

INSTANCES_TO_A_PAGE = 24
MAX_REASONS = 10
MAX_FOUND = 50
SEARCHED_AT_ONCE = 2000
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_routes() -> list[web.RouteDef]:
    """Open to all, since they hold no data. Read now, so that an upgrade cannot mix versions."""
    return [
        _file_route(file.name, file.read_bytes())
        for file in (files(__package__) / "page").iterdir()
        if PurePath(file.name).suffix in MEDIA_TYPES
    ]


def _file_route(name: str, content: bytes) -> web.RouteDef:
    headers = {"Content-Type": f"{MEDIA_TYPES[PurePath(name).suffix]}; charset=utf-8"}

    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=content, headers=headers | PAGE_HEADERS)

    return web.get("/" if name == "index.html" else f"/dashboard/{name}", handle)


class Dashboard:
    def __init__(self, dispatcher: Dispatcher, pulse: Pulse) -> None:
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._pulse = pulse

    async def overview(self, request: web.Request) -> web.Response:
        try:
            page = int(request.query.get("page", 0))
        except ValueError:
            raise Refusal(400, "page: expected a whole number") from None
        settings = self._dispatcher.settings
        return reply(
            {
                "cluster": settings.cluster_id,
                "standalone": settings.standalone,
                "problems": self._problems(),
                "history": [*self._pulse.history, self._pulse.point()],
                "spent": self._pool.spent(),
                "utilisation": utilisation(self._pool),
                "waiting": self._waiting(),
                "pool": self._page_of_pool(page),
            }
        )

    async def instance(self, request: web.Request) -> web.Response:
        instance = self._pool.find(request.query.get("instance_id", ""))
        if instance is None:
            raise Refusal(404, "there is no such instance")
        return reply(self._drawing(instance))

    async def find(self, request: web.Request) -> web.Response:
        """What has the text in its id, name, batch or type."""
        text, found = request.query.get("text", "").casefold(), []
        entries = list(self._dispatcher.mirror.entries.values())
        async for piece in in_turns(entries, SEARCHED_AT_ONCE):
            found += [
                it.uuid
                for it in (entry.container for entry in piece)
                if text in f"{it.uuid} {it.name} {it.batch}".casefold()
            ]
        instances = [
            {"instance": it.id, "type": it.type.name, "condition": _condition(it)}
            for it in self._pool.instances.values()
            if it.vm and text in f"{it.id} {it.type.name} {it.vm.address}".casefold()
        ]
        explain = self._dispatcher.scheduler.explain
        containers = [self._label(uuid) | {"status": explain(uuid)} for uuid in found[:MAX_FOUND]]
        return reply(
            {
                "containers": containers,
                "instances": instances[:MAX_FOUND],
                "more": max(len(found), len(instances)) > MAX_FOUND,
            }
        )

    def _problems(self) -> list[str]:
        halted = self._pool.rollout.halted.items()
        return [
            *filter(None, read_errors(self._dispatcher).values()),
            *(f"the update of daemon {name} is halted: {why}" for name, why in halted),
        ]

    def _waiting(self) -> list[Json]:
        return [
            {"reason": it.reason, "count": it.count, "first": [*map(self._label, it.first)]}
            for it in waiting_groups(self._dispatcher.scheduler)[:MAX_REASONS]
        ]

    def _page_of_pool(self, page: int) -> Json:
        views = sorted(self._pool.fleet.views.values(), key=lambda view: view.key)
        pages = max(-(-len(views) // INSTANCES_TO_A_PAGE), 1)
        page = min(max(page, 0), pages - 1)
        shown = views[page * INSTANCES_TO_A_PAGE :][:INSTANCES_TO_A_PAGE]
        return {
            "page": page,
            "pages": pages,
            "shown": [self._drawing(self._pool.instances[view.key]) for view in shown],
            "all": [self._dot(view) for view in views],
        }

    def _dot(self, view: InstanceView) -> tuple[str, str, float]:
        """Its id, its condition, and the part of its CPU that is claimed."""
        instance = self._pool.instances[view.key]
        full = 1 - view.capacity.free.millicores / (instance.empty.free.millicores or 1)
        return instance.id, _condition(instance), round(full, 2)

    def _drawing(self, instance: Instance) -> Json:
        entry = instance_entry(self._dispatcher, instance)
        for claim in entry["claims"]:
            if "container_uuid" in claim:
                claim.update(self._label(claim["container_uuid"]))
        return entry | {"key": instance.key, "condition": _condition(instance)}

    def _label(self, uuid: str) -> Json:
        entry = self._dispatcher.mirror.entries.get(uuid)
        name, batch = (entry.container.name, entry.container.batch) if entry else ("", "")
        return {"uuid": uuid, "name": name, "batch": batch}


def _condition(instance: Instance) -> str:
    """The one word that matters most about it."""
    if instance.shutdown:
        return "leaving"
    if instance.ready_at is not None and instance.failing_since is not None:
        return "unreachable"
    if instance.idle_behavior is not IdleBehavior.RUN:
        return "held" if instance.idle_behavior is IdleBehavior.HOLD else "draining"
    if any(daemon_is_down(instance, name) for name in instance.wanted_daemons):
        return "unready"
    return instance.worker_state.value
