"""Empties one instance at a time of replicas that would cost clearly less elsewhere.

It only marks the instance. The services' own rules then move the replicas, as for a drain.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from dispatch.model.backoff import Backoff
from dispatch.model.replicas import Service, Stage
from dispatch.placement.consolidation import cheaper_price, has_only_replicas
from dispatch.placement.fleet import InstanceView
from dispatch.pool.events import VacatingSet
from dispatch.pool.instance import IdleBehavior, Instance
from dispatch.scheduler.dispatcher import Dispatcher

EXAMINED_AT_ONCE = 3  # each takes a look at the whole pool
MIN_WAIT = 1.0


@dataclass(slots=True)
class _Move:
    instance: Instance
    services: set[str]
    bill: float  # the price of all the instances that had replicas when it began
    began: float


class Consolidator:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._move: _Move | None = None
        self._due: dict[int, float] = {}  # when to examine each instance that has only replicas
        # A move that saved nothing must not be repeated at once, or replicas would go in circles.
        self._backoffs: dict[str, Backoff] = {}
        self._bill_before: dict[str, float] = {}  # by service, until its last move has been judged

    def step(self, services: Mapping[str, Service]) -> None:
        now, fleet = self._dispatcher.clock.now(), self._pool.fleet
        # An instance that batch work has only just left is given as long as an idle one is.
        wait = max(self._dispatcher.settings.containers.cloud_vms.timeout_idle, MIN_WAIT)
        self._due = {
            key: self._due.get(key, now + wait)
            for key, view in fleet.pinned.items()
            if has_only_replicas(view)
        }
        self._judge_moves(services, now)
        self._backoffs = {key: it for key, it in self._backoffs.items() if key in services}
        if self._move:
            self._follow(self._move, services, now)
            return
        due = [fleet.views[key] for key, at in self._due.items() if at <= now]
        due = [view for view in due if self._may_move(view, services, now)]
        due.sort(key=lambda it: (self._due[it.key], -it.type.price, len(it.tenants)))
        for view in due[:EXAMINED_AT_ONCE]:
            if self._begin(view, now):
                return
            self._due[view.key] = now + wait

    def _may_move(self, view: InstanceView, services: Mapping[str, Service], now: float) -> bool:
        return all(
            key in services
            and _is_settled(services[key])
            and not (key in self._backoffs and self._backoffs[key].active(now))
            for key in view.services
        )

    def _begin(self, view: InstanceView, now: float) -> bool:
        price = cheaper_price(
            self._dispatcher.settings, self._dispatcher.scheduler.snapshot(), view
        )
        if price is not None:
            self._move = _Move(self._pool.instances[view.key], view.services, self._bill(), now)
            reason = f"its replicas fit elsewhere for ${price:g} an hour, not ${view.type.price:g}"
            self._pool.handle(self._move.instance, VacatingSet(True, reason))
        return price is not None

    def _follow(self, move: _Move, services: Mapping[str, Service], now: float) -> None:
        if not (reason := self._why_over(move, services, now)):
            return
        self._move = None
        if move.instance.key in self._pool.instances:
            self._pool.handle(move.instance, VacatingSet(False, reason))
        self._bill_before |= dict.fromkeys(move.services, move.bill)

    def _judge_moves(self, services: Mapping[str, Service], now: float) -> None:
        """Only once a service is whole: while a replica has no instance, the bill looks lower."""
        for key in list(self._bill_before):
            if key in services and not _is_settled(services[key]):
                continue
            if self._bill() < self._bill_before.pop(key):
                self._backoffs.pop(key, None)
            else:
                self._backoffs.setdefault(key, Backoff(600, 86400)).fail(now)

    def _why_over(self, move: _Move, services: Mapping[str, Service], now: float) -> str:
        if move.instance.key not in self._pool.fleet.pinned:
            return "its replicas have left"
        if move.instance.idle_behavior is not IdleBehavior.RUN:
            return f"it has been set to {move.instance.idle_behavior}"
        boot_timeout = self._dispatcher.settings.containers.cloud_vms.timeout_booting
        for service in (services[key] for key in sorted(move.services) if key in services):
            if service.paused_until > move.began:
                return f"a replica of {service.name} has failed"
            waits = (now - it.since for it in service.replicas if it.stage is Stage.STARTING)
            if (
                service.current
                and max(waits, default=0) > boot_timeout + service.current.ready_timeout
            ):
                return f"a replica of {service.name} has found no room"
        return ""

    def _bill(self) -> float:
        return round(sum(view.type.price for view in self._pool.fleet.pinned.values()), 6)


def _is_settled(service: Service) -> bool:
    stages = [it.stage for it in service.replicas if it.stage is not Stage.STOPPING]
    wanted = [Stage.READY] * service.stable.replicas if service.stable else None
    return not service.target and stages == wanted
