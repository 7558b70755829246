"""Trying a create in one subnet or zone after another."""

from collections.abc import Awaitable, Callable, Sequence

import structlog

from dispatch.cloud.remote.errors import Refusal
from dispatch.model.cloud import CloudError, NoCapacity, Vm

log = structlog.get_logger()

REMEMBERED_ORDERS = 1000


class Failover:
    def __init__(self, names: Sequence[str], is_local: Callable[[Refusal], bool]) -> None:
        """`is_local` says whether a refusal may be particular to one subnet or zone."""
        self._names = names
        self._is_local = is_local
        self._current = 0
        # A cloud recognises a repeated order only in the subnet or zone where it was made.
        self._last_tried: dict[str, int] = {}

    async def try_each(self, token: str, create: Callable[[str], Awaitable[Vm]]) -> Vm:
        first = self._last_tried.get(token, self._current)
        refusals: list[Refusal] = []
        for step in range(len(self._names)):
            index = (first + step) % len(self._names)
            if refusals:
                log.info("trying elsewhere", Location=self._names[index], error=str(refusals[-1]))
            self._remember(token, index)
            try:
                return await create(self._names[index])
            except Refusal as refusal:
                if refusal.error_type is CloudError or not self._is_local(refusal):
                    raise
                refusals.append(refusal)
        # Prefer a lack of capacity, which tells the pool that another type may work.
        raise next((r for r in refusals if issubclass(r.error_type, NoCapacity)), refusals[-1])

    def _remember(self, token: str, index: int) -> None:
        self._current = self._last_tried[token] = index
        if len(self._last_tried) > REMEMBERED_ORDERS:
            del self._last_tried[next(iter(self._last_tried))]
