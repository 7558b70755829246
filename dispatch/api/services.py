"""Services over HTTP: deploying, looking, discovery and metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from math import ceil
from typing import Any, NamedTuple

from aiohttp import web

from dispatch.api.exposition import Family
from dispatch.backends.native.services import ServiceController
from dispatch.controller.admission import MAX_LINE, decode
from dispatch.controller.auth import Access, Caller
from dispatch.controller.database import Database
from dispatch.controller.errors import BadRequest, NotFound
from dispatch.controller.http import Call, Route, reply
from dispatch.controller.services.admission import parse_service
from dispatch.controller.services.rules import Observation, is_listed
from dispatch.controller.services.store import costs
from dispatch.model.clock import Clock
from dispatch.model.replicas import Replica, Service, Stage
from dispatch.model.units import format_duration

BASE = "/dispatch/v1"

Json = dict[str, Any]


class _Seen(NamedTuple):
    replica: Replica
    observation: Observation

    @property
    def ready(self) -> bool:
        return is_listed(*self)

    @property
    def address(self) -> str:
        host, port = self.observation.host or self.replica.host, self.replica.port
        if not (host and port):
            return host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def entry(self) -> Json:
        replica, seen = self
        waits = replica.stage is Stage.STARTING and seen.placed_at is None
        return {
            "uuid": replica.uuid,
            "version": replica.version,
            "address": self.address,
            "ready": self.ready,
            "instance": seen.instance or replica.instance,
            "phase": "waiting" if waits else replica.stage.value,
            "status": self.status,
        }

    @property
    def status(self) -> str:
        if self.observation.silent:
            return "its instance does not answer"
        return "" if self.ready or not self.replica.is_active else self.observation.detail


class ServicesApi:
    def __init__(self, controller: ServiceController, database: Database, clock: Clock) -> None:
        self._controller = controller
        self._database = database
        self._clock = clock

    def routes(self) -> list[Route]:
        return [
            Route("GET", f"{BASE}/services", self.every, Access.READ),
            Route("POST", f"{BASE}/services", self.deploy, Access.WRITE),
            Route("GET", f"{BASE}/services/{{name}}", self.one, Access.READ),
            Route("DELETE", f"{BASE}/services/{{name}}", self.undeploy, Access.WRITE),
            Route("GET", f"{BASE}/discovery", self.discovery, Access.READ),
        ]

    async def every(self, call: Call) -> web.Response:
        return reply({"items": await self._entries(self._visible(call.caller))})

    async def one(self, call: Call) -> web.Response:
        return await self._reply_with(self._named(call.request.match_info["name"], call.caller))

    async def deploy(self, call: Call) -> web.Response:
        if len(body := await call.request.read()) > MAX_LINE:
            raise BadRequest(f"larger than {MAX_LINE // 2**20}MiB")
        name, version = parse_service(decode(body), call.settings, call.caller)
        restart = bool(call.json("restart"))
        service = await self._controller.deploy(call.caller.team, name, version, restart=restart)
        call.note(Service=name)
        return await self._reply_with(service)

    async def undeploy(self, call: Call) -> web.Response:
        service = self._named(call.request.match_info["name"], call.caller)
        return await self._reply_with(await self._controller.undeploy(service.team, service.name))

    async def discovery(self, call: Call) -> web.Response:
        name, form = call.params.get("service"), call.params.get("format", "prometheus")
        services = self._visible(call.caller) if name is None else [self._named(name, call.caller)]
        ready = [(service, it) for service in services for it in self._seen(service) if it.ready]
        if form == "prometheus":
            return reply([_target(*each) for each in ready])
        if form == "text":
            return web.Response(text="".join(f"{it.address}\n" for _, it in ready))
        raise BadRequest("format: expected prometheus or text")

    def metrics(self) -> list[Family]:
        entries = [self._entry(it, {}) for it in self._controller.services.values()]

        def gauge(name: str, about: str, field: str, convert: Any = float) -> Family:
            values = {(it["name"], it["team"]): float(convert(it[field])) for it in entries}
            return Family("gauge", f"dispatch_service_{name}", about, values, ("service", "team"))

        return [
            gauge("replicas_wanted", "Replicas that the service's file asks for.", "wanted"),
            gauge("replicas_ready", "Replicas that discovery lists.", "ready"),
            gauge("replicas_stopping", "Replicas on their way out.", "stopping", len),
            gauge("deploy_undone", "1 if the latest deploy was undone.", "undone", bool),
            gauge("dollars_per_hour", "What its replicas' room costs.", "cost_per_hour"),
        ]

    def _visible(self, caller: Caller) -> list[Service]:
        services = (it for it in self._controller.services.values() if caller.sees(it.team))
        return sorted(services, key=lambda it: (it.name, it.team))

    def _named(self, name: str, caller: Caller) -> Service:
        """For a caller who sees every team, its own team's comes first."""
        named = [it for it in self._visible(caller) if it.name == name]
        named = [it for it in named if it.team == caller.team] or named
        if not named:
            raise NotFound(name, "service")
        if len(named) > 1:
            teams = ", ".join(repr(it.team) for it in named)
            raise BadRequest(f"the teams {teams} each have a service {name!r}: choose with --team")
        return named[0]

    def _seen(self, service: Service) -> list[_Seen]:
        return [_Seen(it, self._controller.observe(it)) for it in service.replicas]

    async def _reply_with(self, service: Service) -> web.Response:
        return reply((await self._entries([service]))[0])

    async def _entries(self, services: Sequence[Service]) -> list[Json]:
        uuids = [it.uuid for service in services for it in service.replicas]
        spent = await self._database.read(partial(costs, uuids=uuids))
        return [self._entry(it, spent) for it in services]

    def _entry(self, service: Service, spent: Mapping[str, float]) -> Json:
        seen, version = self._seen(service), service.current
        ready, wanted = sum(it.ready for it in seen), version.replicas if version else 0
        return {
            "name": service.name,
            "team": service.team,
            "state": _state(service, lacks_replicas=ready < wanted),
            "status": self._status(service, seen),
            "version": version and version.number,
            "wanted": wanted,
            "ready": ready,
            "ready_timeout": version and version.ready_timeout,
            "cost": service.spent + sum(spent.get(it.uuid, 0.0) for it in service.replicas),
            "cost_per_hour": sum(it.observation.price for it in seen),
            "undone": service.undone and asdict(service.undone),
            "last_failure": service.last_failure and asdict(service.last_failure),
            "replicas": [it.entry() for it in seen if it.replica.is_active],
            "stopping": [it.entry() for it in seen if not it.replica.is_active],
        }

    def _status(self, service: Service, seen: Sequence[_Seen]) -> str:
        if service.last_failure and (left := service.paused_until - self._clock.now()) > 0:
            return f"{service.last_failure.reason}; next try in {format_duration(ceil(left))}"
        if status := next((it.status for it in seen if it.status), ""):
            return status
        undone = service.undone
        return f"version {undone.version} was undone: {undone.reason}" if undone else ""


def _state(service: Service, lacks_replicas: bool) -> str:
    if service.undeployed:
        return "stopping"
    if service.target:
        return "deploying"
    if not service.stable:
        return "failed"
    return "degraded" if lacks_replicas else "running"


def _target(service: Service, seen: _Seen) -> Json:
    """As Prometheus's http_sd_configs reads it."""
    entry = seen.entry() | {"team": service.team}
    meta = {
        f"__meta_dispatch_{it}": str(entry[it]) for it in ("team", "uuid", "version", "instance")
    }
    return {"targets": [seen.address], "labels": {"service": service.name, **meta}}
