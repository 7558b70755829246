"""The routes that only the dashboard uses. Each shows the caller only what it may see."""

from aiohttp import web
from aiohttp.typedefs import Handler

from dispatch.api.dashboard import instances, queue
from dispatch.api.dashboard.instances import InstanceListing, Instances
from dispatch.api.dashboard.lists import listing
from dispatch.api.dashboard.queue import Queue
from dispatch.api.dashboard.stored import BATCH_SORTS, FILE_SORTS, BatchListing, Stored
from dispatch.api.entries import Json
from dispatch.api.http import CALLER, Refusal, reply
from dispatch.api.management import read_errors
from dispatch.api.pulse import Point, Pulse
from dispatch.controller.auth import Access
from dispatch.controller.browse import CONTAINER_SORTS, ContainerListing, Listing
from dispatch.controller.store import Store
from dispatch.placement.chooser import Chooser
from dispatch.scheduler.dispatcher import Dispatcher

MAX_REASONS = 10


class Dashboard:
    def __init__(self, dispatcher: Dispatcher, store: Store | None) -> None:
        """With Arvados there is no store, and the scheduler's queue is all that we know."""
        self.pulse = Pulse(dispatcher.clock, self._point)
        self._dispatcher = dispatcher
        self._instances = Instances(dispatcher)
        self._queue = Queue(dispatcher)
        self._stored = Stored(store, Chooser(dispatcher.settings)) if store else None

    def routes(self) -> list[tuple[str, str, Handler, Access]]:
        handlers: dict[Access, list[Handler]] = {
            Access.READ: [
                *(self.status, self.overview, self.containers, self.container),
                *(self.files, self.batches, self.batch, self.teams),
            ],
            Access.OPERATE: [self.instances, self.instance],
        }
        return [
            ("GET", f"/dashboard/{handler.__name__}", handler, access)
            for access in handlers
            for handler in handlers[access]
        ]

    async def status(self, request: web.Request) -> web.Response:
        """It reads no database, so a late answer means that the service itself is stalled."""
        caller, halted = request[CALLER], self._dispatcher.pool.rollout.halted.items()
        settings = self._dispatcher.settings
        return reply(
            {
                "cluster": settings.cluster_id,
                "standalone": bool(self._stored),
                "has_teams": bool(settings.dispatch.teams),
                "caller": {"name": caller.name, "role": caller.role, "team": caller.scope},
                "may": {access.name.lower(): caller.may(access) for access in Access},
                "problems": [
                    *filter(None, read_errors(self._dispatcher).values()),
                    *(f"the update of daemon {name} is halted: {why}" for name, why in halted),
                ],
            }
        )

    async def overview(self, request: web.Request) -> web.Response:
        caller = request[CALLER]
        shown: Json = {"counts": None if self._stored else self._queue.statuses()}
        try:
            shown |= await self._stored.overview(caller) if self._stored else {}
        except Refusal as refusal:  # the pool is still worth seeing
            shown["store_error"] = str(refusal)
        shown["waiting"] = self._queue.reasons(caller)[:MAX_REASONS]
        if caller.scope is None:
            shown["pool"] = self._instances.overview()
            shown["history"] = list(self.pulse.history)
        if not self._stored:
            shown["spent"] = self.pulse.history[-1].spent if self.pulse.history else 0
        return reply(shown)

    async def containers(self, request: web.Request) -> web.Response:
        caller = request[CALLER]
        if not self._stored or "waiting_for" in request.query:
            wanted = listing(request, ContainerListing, queue.SORTS)
            return reply(await self._queue.page(wanted, caller))
        wanted = listing(request, ContainerListing, CONTAINER_SORTS)
        page = await self._stored.containers(wanted, caller)
        return reply(page | {"items": [self._with_scheduling(it) for it in page["items"]]})

    async def container(self, request: web.Request) -> web.Response:
        uuid = request.query.get("container_uuid", "")
        if self._stored:
            return reply(self._with_scheduling(await self._stored.container(uuid, request[CALLER])))
        if entry := self._dispatcher.mirror.entries.get(uuid):
            return reply(self._queue.record(entry))
        raise Refusal(404, "there is no such container")

    async def files(self, request: web.Request) -> web.Response:
        uuid, wanted = (
            request.query.get("container_uuid", ""),
            listing(request, Listing, FILE_SORTS),
        )
        return reply(await self._store().files(uuid, wanted, request[CALLER]))

    async def teams(self, request: web.Request) -> web.Response:
        configured = self._dispatcher.settings.dispatch.teams
        return reply({"items": await self._store().teams(configured, request[CALLER])})

    async def batches(self, request: web.Request) -> web.Response:
        wanted = listing(request, BatchListing, BATCH_SORTS)
        return reply(await self._store().batches(wanted, request[CALLER]))

    async def batch(self, request: web.Request) -> web.Response:
        return reply(await self._store().batch(request.query.get("batch", ""), request[CALLER]))

    async def instances(self, request: web.Request) -> web.Response:
        return reply(self._instances.page(listing(request, InstanceListing, instances.SORTS)))

    async def instance(self, request: web.Request) -> web.Response:
        if instance := self._dispatcher.pool.find(request.query.get("instance_id", "")):
            return reply(self._instances.describe(instance))
        if self._instances.listing == "failed":
            raise Refusal(503, "whether it exists is unknown until the cloud lists its instances")
        raise Refusal(404, "there is no such instance")

    def _store(self) -> Stored:
        if not self._stored:
            raise Refusal(404, "with Arvados, the cluster keeps the history")
        return self._stored

    def _with_scheduling(self, record: Json) -> Json:
        return record | self._queue.scheduling(record["uuid"])

    async def _point(self) -> Point:
        try:
            counts = await self._stored.statuses(None) if self._stored else self._queue.statuses()
        except Refusal:
            counts = None
        waiting, running = (None if counts is None else counts[it] for it in ("waiting", "running"))
        count, price = self._instances.totals()
        spent = None if self._stored else self._dispatcher.pool.spent()
        now = round(self._dispatcher.clock.now(), 1)
        return Point(now, waiting, running, count, price, spent)
