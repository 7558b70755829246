"""Arvados's containers API, as a Controller."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from dispatch.backends.arvados.records import MalformedRecord, container_of, status_of, uuid_of
from dispatch.backends.arvados.transport import MAX_REPLY, ReplyTooLarge, ServerFault, Transport
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.container import Container, State, Status
from dispatch.model.controller import ControllerRefused, ControllerUnavailable

Filter = tuple[str, str, object]

PAGE = 1000
MAX_IN_FLIGHT = 64  # where the controller states no limit
MAX_DESCRIBED = 20  # containers in one request, since their records can be large
MAX_DESCRIPTIONS = 192 << 20  # Arvados cuts a page at 128MiB of mounts, by default
QUEUED: Filter = ("state", "=", State.QUEUED)


class ArvadosClient(Transport):
    """A Controller, and an async context manager."""

    status_fields: tuple[str, ...] = ("uuid", "state", "priority", "locked_by_uuid", "lock_count")
    container_fields: tuple[str, ...] = (
        "uuid",
        "created_at",
        "command",
        "container_image",
        "mounts",
        "runtime_constraints",
        "scheduling_parameters",
    )

    def __init__(self, url: str, token: str, settings: Settings, clock: Clock) -> None:
        limit = settings.api.max_concurrent_requests
        in_flight = max(1, limit // 4) if limit else MAX_IN_FLIGHT
        super().__init__(url, token, clock, in_flight, settings.tls.insecure)
        self._identity = ""

    async def identity(self) -> str:
        if not self._identity:
            reply = await self.request("GET", "api_client_authorizations/current")
            with well_formed():
                self._identity = uuid_of(reply)
        return self._identity

    async def held(self, after: str) -> Sequence[Status]:
        return await self._by_uuid([("locked_by_uuid", "=", await self.identity())], after)

    async def waiting(self, after: Status | None) -> Sequence[Status]:
        if after is None:
            return await self._by_priority()
        # Filters have no "or", so the rest of this priority and the lower ones are two requests.
        ties = await self._by_uuid([QUEUED, ("priority", "=", after.priority)], after.uuid)
        return ties or await self._by_priority(("priority", "<", after.priority))

    async def statuses(self, uuids: Sequence[str]) -> Sequence[Status]:
        return await self._statuses([("uuid", "in", list(uuids))], ["uuid"])

    async def describe(self, uuids: Sequence[str]) -> Sequence[Container]:
        if not (uuids := uuids[:MAX_DESCRIBED]):
            return []
        try:
            return await self._describe([("uuid", "in", list(uuids))])
        except (ServerFault, ControllerRefused) as error:
            if len(uuids) == 1:
                return await self._describe_failing(uuids[0], error)
        half = len(uuids) // 2
        return [*await self.describe(uuids[:half]), *await self.describe(uuids[half:])]

    async def lock(self, uuid: str) -> Status:
        return await self._change_lock(uuid, "lock")

    async def unlock(self, uuid: str) -> Status:
        return await self._change_lock(uuid, "unlock")

    async def cancel(self, uuid: str) -> Status:
        return _status_about(uuid, await self._update(uuid, {"state": State.CANCELLED}))

    async def set_error(self, uuid: str, error: str) -> None:
        await self._update(uuid, {"runtime_status": {"error": error}})

    async def _change_lock(self, uuid: str, action: str) -> Status:
        status = _status_about(uuid, await self.request("POST", f"containers/{uuid}/{action}"))
        # Arvados's reply does not tell the count, and 0 cannot be the count after a lock.
        return status._replace(lock_count=status.lock_count or None)

    async def _update(self, uuid: str, changes: dict[str, object]) -> dict[str, Any]:
        # Without `select` the reply would hold the mounts, which may be too large to read.
        params = {"container": changes, "select": self.status_fields}
        return await self.request("PUT", f"containers/{uuid}", params)

    async def _by_uuid(self, filters: list[Filter], after: str) -> list[Status]:
        page = await self._statuses(
            [*filters, ("uuid", ">", after)] if after else filters, ["uuid"]
        )
        if any(status.uuid <= after for status in page):
            raise ControllerUnavailable("the controller ignored a filter, so paging would not end")
        return page

    async def _by_priority(self, *filters: Filter) -> list[Status]:
        return await self._statuses(
            [QUEUED, ("priority", ">", 0), *filters], ["priority desc", "uuid"]
        )

    async def _statuses(self, filters: list[Filter], order: list[str]) -> list[Status]:
        items = await self._list(filters, self.status_fields, order, PAGE, MAX_REPLY)
        with well_formed():
            return [status_of(item) for item in items]

    async def _describe(self, filters: list[Filter], limit: int = PAGE) -> list[Container]:
        items = await self._list(filters, self.container_fields, ["uuid"], limit, MAX_DESCRIPTIONS)
        with well_formed():
            return [container_of(item) for item in items if uuid_of(item)]

    async def _describe_failing(self, uuid: str, error: Exception) -> list[Container]:
        """Blames the record only if it keeps failing while others can be read.

        A container with a fault is cancelled, so an outage must not be mistaken for one.
        """
        if not isinstance(error, ReplyTooLarge):
            for _ in range(2):
                if not await self._describe([("uuid", "!=", uuid)], limit=1):
                    raise error
                with suppress(ServerFault, ControllerRefused):
                    return await self._describe([("uuid", "in", [uuid])])
        return [Container(uuid, fault=f"the controller cannot serve its record: {error}")]

    async def _list(
        self, filters: list[Filter], select: Sequence[str], order: list[str], limit: int, size: int
    ) -> list[Any]:
        query = {"filters": filters, "select": select, "order": order, "limit": limit}
        reply = await self.request("GET", "containers", {**query, "count": "none"}, max_reply=size)
        items = reply.get("items")
        if not isinstance(items, list) or len(items) > limit:
            raise ControllerUnavailable(f"the reply has no list of at most {limit} items")
        return items


@contextmanager
def well_formed() -> Iterator[None]:
    """Turns MalformedRecord into ControllerUnavailable."""
    try:
        yield
    except MalformedRecord as error:
        raise ControllerUnavailable(f"the controller sent a record whose {error}") from None


def _status_about(uuid: str, reply: dict[str, Any]) -> Status:
    with well_formed():
        status = status_of(reply)
    if status.uuid != uuid:
        raise ControllerUnavailable(f"the controller answered about {status.uuid}, not {uuid}")
    return status
