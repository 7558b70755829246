"""A Controller, Cloud and Host that forward reads, and report writes without making them.

Each class lists every method, so that a write added to an interface is never forwarded by mistake.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, cast

from dispatch.model.cloud import BadRequest, Cloud, Order, Price, Vm
from dispatch.model.container import Attempt, Container, State, Status
from dispatch.model.controller import BuiltinController, Changes, Controller, ControllerRefused
from dispatch.model.host import Daemon, Host, Launch, Report
from dispatch.model.printed import Printed
from dispatch.model.resources import InstanceType

Would = Callable[[str], None]

NOT_SENT = "this is a dry run"


class ReadOnlyController:
    def __init__(self, controller: Controller, would: Would) -> None:
        self._controller = controller
        self._would = would

    @property
    def overloaded_at(self) -> float | None:
        return self._controller.overloaded_at

    async def identity(self) -> str:
        return await self._controller.identity()

    async def held(self, after: str) -> Sequence[Status]:
        return await self._controller.held(after)

    async def waiting(self, after: Status | None) -> Sequence[Status]:
        return await self._controller.waiting(after)

    async def statuses(self, uuids: Sequence[str]) -> Sequence[Status]:
        return await self._controller.statuses(uuids)

    async def describe(self, uuids: Sequence[str]) -> Sequence[Container]:
        return await self._controller.describe(uuids)

    async def changes(self, cursor: str) -> Changes:
        return await cast(BuiltinController, self._controller).changes(cursor)

    async def lock(self, uuid: str) -> Status:
        """Pretends to succeed, so that the error of an unsatisfiable container is shown next."""
        self._would(f"lock container {uuid}")
        return Status(uuid, State.LOCKED, 1, await self.identity())

    async def unlock(self, uuid: str) -> Status:
        self._refuse(f"unlock container {uuid}")

    async def cancel(self, uuid: str) -> Status:
        self._refuse(f"cancel container {uuid}")

    async def set_error(self, uuid: str, error: str) -> None:
        self._refuse(f"cancel container {uuid}: {error}")

    def _refuse(self, action: str) -> NoReturn:
        self._would(action)
        raise ControllerRefused(NOT_SENT)


class ReadOnlyCloud:
    def __init__(self, cloud: Cloud, would: Would) -> None:
        self._cloud = cloud
        self._would = would

    @property
    def listing_lag(self) -> float:
        return self._cloud.listing_lag

    def quota_group(self, instance_type: InstanceType) -> str:
        return self._cloud.quota_group(instance_type)

    async def list(self) -> Sequence[Vm]:
        return await self._cloud.list()

    async def count_strangers(self) -> int:
        return await self._cloud.count_strangers()

    async def close(self) -> None:
        await self._cloud.close()

    async def create(self, order: Order) -> Vm:
        self._would(f"create an instance of type {order.type.name}")
        raise BadRequest(NOT_SENT)

    async def set_tags(self, vm_id: str, tags: Mapping[str, str]) -> None:
        self._would(f"tag instance {vm_id} with {', '.join(f'{k}={v}' for k, v in tags.items())}")

    async def destroy(self, vm_id: str) -> None:
        self._would(f"destroy instance {vm_id}")

    async def sweep(self) -> None:
        """Only a real sweep finds out whether there is anything to delete."""


class ReadOnlyHost:
    """`host` must itself be one that deploys nothing."""

    def __init__(self, host: Host, vm_id: str, would: Would) -> None:
        self._host = host
        self._would: Would = lambda action: would(f"{action} on instance {vm_id}")

    async def boot(self) -> None:
        await self._host.boot()

    async def probe(self, prices: Sequence[Price] = ()) -> Report:
        return await self._host.probe()  # crunch-run would save the prices

    async def news(self) -> None:
        await self._host.news()

    async def output(self, attempt: Attempt, offset: int) -> Printed:
        return await self._host.output(attempt, offset)

    def close(self) -> None:
        self._host.close()

    async def start(self, launch: Launch) -> None:
        self._would(f"start container {launch.attempt.uuid}")

    async def stop(self, attempt: Attempt) -> None:
        self._would(f"stop container {attempt.uuid}")

    async def send_input(self, attempt: Attempt, number: int, offset: int, piece: bytes) -> None:
        self._would(f"send an input to container {attempt.uuid}")

    async def parcel(self, attempt: Attempt, offset: int) -> bytes:
        return await self._host.parcel(attempt, offset)

    async def collect(self, attempt: Attempt) -> None:
        self._would(f"delete what is kept of container {attempt.uuid}")

    async def run_daemon(self, daemon: Daemon) -> None:
        self._would(f"run daemon {daemon.name}")

    async def stop_daemon(self, name: str) -> None:
        self._would(f"stop daemon {name}")
