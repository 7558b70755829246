"""The management routes, which are arvados-dispatch-cloud's."""

from math import inf

from aiohttp import web

from dispatch.api.entries import container_entry, in_scheduling_order, instance_entry
from dispatch.api.http import CALLER, Refusal, parameters, reply, reply_items
from dispatch.controller.auth import AUDIT
from dispatch.model.text import printable
from dispatch.pool.events import BehaviorSet, Killed, StopWanted
from dispatch.pool.instance import IdleBehavior
from dispatch.queue.mirror import Entry
from dispatch.scheduler.dispatcher import Dispatcher

MAX_REASON_LENGTH = 500


class Management:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool

    async def containers(self, request: web.Request) -> web.StreamResponse:
        sees = request[CALLER].sees
        entries = (it for it in in_scheduling_order(self._dispatcher) if sees(it.container.team))
        return await reply_items(request, (container_entry(self._dispatcher, it) for it in entries))

    async def container(self, request: web.Request) -> web.Response:
        entry = self._visible(request, request.query.get("container_uuid", ""))
        if entry is None:
            raise Refusal(404, "no such container is in the queue")
        return reply(container_entry(self._dispatcher, entry))

    async def kill_container(self, request: web.Request) -> web.Response:
        uuid, reason = await _target(request, "container_uuid")
        runs = [run for run in self._pool.runs.get(uuid, ()) if run.alive]
        if not runs or not (request[CALLER].scope is None or self._visible(request, uuid)):
            raise Refusal(404, "that container has no process")
        for run in runs:
            self._pool.handle(run.instance, StopWanted(run, reason))
        return web.Response()

    async def instances(self, request: web.Request) -> web.StreamResponse:
        instances = sorted(self._pool.instances.values(), key=lambda it: it.id)
        return await reply_items(
            request, (instance_entry(self._dispatcher, it) for it in instances)
        )

    async def act_on_instance(self, request: web.Request) -> web.Response:
        instance_id, reason = await _target(request, "instance_id")
        instance, action = self._pool.find(instance_id), request.match_info["action"]
        if instance is None:
            raise Refusal(404, "there is no such instance")
        if action == "kill":
            self._pool.handle(instance, Killed(reason))
        elif instance.shutdown and action != IdleBehavior.DRAIN:
            raise Refusal(409, f"the instance is already shutting down: {instance.shutdown.reason}")
        else:
            self._pool.handle(instance, BehaviorSet(IdleBehavior(action), reason))
        return web.Response()

    async def health(self, request: web.Request) -> web.Response:
        error = "; ".join(filter(None, read_errors(self._dispatcher).values()))
        return reply({"health": "ERROR", "error": error} if error else {"health": "OK"})

    def _visible(self, request: web.Request, uuid: str) -> Entry | None:
        entry = self._dispatcher.mirror.entries.get(uuid)
        return entry if entry and request[CALLER].sees(entry.container.team) else None


def read_errors(dispatcher: Dispatcher) -> dict[str, str]:
    """Why our view of the queue, the cloud or the pool is not to be trusted; blank if it is."""
    sync, queue = dispatcher.pool.sync, dispatcher.poller.staleness
    cloud = sync.error or ("no answer yet" if sync.listed_at == -inf else "")
    return {
        "queue": queue and f"the queue cannot be read: {queue}",
        "cloud": cloud and f"the cloud cannot list instances: {cloud}",
        "pool": dispatcher.pool.rival.describe(dispatcher.clock.now()),
    }


async def _target(request: web.Request, name: str) -> tuple[str, str]:
    """What to act on, and why."""
    given = await parameters(request)
    if not given.get(name):
        raise Refusal(400, f"{name} is needed")
    request[AUDIT]["Target"] = given[name][:MAX_REASON_LENGTH]
    why = printable(given.get("reason", "")[:MAX_REASON_LENGTH])
    return given[name], f"via management API: {why}" if why else "via management API"
