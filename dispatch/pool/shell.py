"""Runs one instance's state machine: carries out its commands, and feeds back what happened."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf

from dispatch.cloud.orders import Tagging
from dispatch.model.clock import Clock
from dispatch.model.cloud import Cloud, CloudError, Order, Vm
from dispatch.model.host import Connect, Host, HostError, HostUnreachable, Report
from dispatch.pool import events as ev
from dispatch.pool.instance import Instance, State
from dispatch.pool.offerings import Offerings
from dispatch.pool.sync import CloudSync


@dataclass(frozen=True, slots=True)
class Services:
    """What the shells share."""

    clock: Clock
    cloud: Cloud
    sync: CloudSync
    connect: Connect
    tagging: Tagging
    offerings: Offerings
    creates: asyncio.Semaphore
    tasks: asyncio.TaskGroup
    handle: Callable[[Instance, ev.Event], None]
    record_create: Callable[[Instance, CloudError | None], None]


class _Withdrawn(Exception):
    """The request was no longer wanted when its turn came, and has not been sent."""


class Shell:
    def __init__(self, instance: Instance, services: Services) -> None:
        self._instance = instance
        self._services = services
        self._handle = partial(services.handle, instance)
        self._now = services.clock.now
        self._offerings_revision = services.offerings.revision
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    def execute(self, command: ev.Request | ev.Connect | ev.ListSoon | ev.WakeAt) -> None:
        instance, services = self._instance, self._services
        match command:
            case ev.WakeAt(moment):
                self._set_timer(moment)
            case ev.ListSoon():
                services.sync.list_soon.wake()
            case ev.Connect(vm):
                if instance.host:
                    instance.host.close()
                self._handle(ev.Connected(services.connect(vm, instance.type, instance.secret)))
            case _:
                self._spawn(self.send(command), type(command).__name__)

    def close(self) -> None:
        """What runs on the VM lives on."""
        self._set_timer(inf)
        for task in self._tasks:
            task.cancel()
        if self._instance.host:
            self._instance.host.close()

    async def send(self, request: ev.Request) -> None:
        if isinstance(request, ev.Probe):
            await self._pause_before(request)
        sent = self._now()
        try:
            done = ev.Done(request, sent, result=await self._call(request))
        except (CloudError, HostError) as error:
            done = ev.Done(request, sent, error)
        except _Withdrawn:
            return
        self._handle(done)

    def _set_timer(self, moment: float) -> None:
        if self._timer and self._timer.when() != moment:
            self._timer.cancel()
            self._timer = None
        if moment < inf and not self._timer:
            self._timer = asyncio.get_running_loop().call_at(moment, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._spawn(self._tick(), "Tick")

    async def _tick(self) -> None:
        """In a task, so that a bug stops the service rather than only being logged by the loop."""
        self._handle(ev.Tick())

    def _spawn(self, work: Coroutine[None, None, None], name: str) -> None:
        try:
            task = self._services.tasks.create_task(work, name=name)
        except RuntimeError:  # the pool is stopping, while the API or the scheduler has not yet
            work.close()
            return
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _pause_before(self, probe: ev.Probe) -> None:
        if probe.on_news and self._instance.host:
            with suppress(TimeoutError):
                async with asyncio.timeout(probe.after):
                    await self._instance.host.news()
        elif probe.after:
            await asyncio.sleep(probe.after)

    async def _call(self, request: ev.Request) -> Vm | Report | None:
        instance, cloud, sync = self._instance, self._services.cloud, self._services.sync
        match request:
            case ev.Create(order):
                return await self._create(order)
            case ev.SaveTags(tags):
                named = {self._services.tagging.name(tag): value for tag, value in tags.items()}
                await sync.call("SetTags", partial(cloud.set_tags, instance.id, named))
            case ev.Destroy():
                await sync.call("Destroy", partial(self._destroy, request))
            case ev.Probe(boot=True):
                await self._host.boot()
            case ev.Probe():
                return await self._host.probe(instance.vm.prices if instance.vm else ())
            case ev.StartRun(_, launch):
                await self._host.start(launch)
            case ev.StopRun(run):
                await self._host.stop(run.attempt)
            case ev.RunDaemon(daemon=daemon):
                await self._host.run_daemon(daemon)
            case ev.StopDaemon(name):
                await self._host.stop_daemon(name)
        return None

    @property
    def _host(self) -> Host:
        if self._instance.host is None:
            raise HostUnreachable("it has no address yet")
        return self._instance.host

    async def _create(self, order: Order) -> Vm:
        services, offerings = self._services, self._services.offerings
        async with services.creates:
            if self._instance.state is State.REQUESTED:
                # If an order ahead of this one has failed, the planner must choose again.
                if offerings.revision != self._offerings_revision or offerings.paused(self._now()):
                    self._handle(ev.Retired("what can be bought has changed"))
                    raise _Withdrawn
                self._handle(ev.OrderSent())
            try:
                vm = await services.sync.call("Create", partial(services.cloud.create, order))
            except CloudError as error:
                services.record_create(self._instance, error)
                raise
        services.record_create(self._instance, None)
        return vm

    async def _destroy(self, request: ev.Destroy) -> None:
        if self._instance.shutdown is not request.shutdown:  # cancelled while a rate limit held it
            raise _Withdrawn
        await self._services.cloud.destroy(self._instance.id)
