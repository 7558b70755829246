"""Destroying every VM of a set, and seeing that they have gone."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from dispatch.model.clock import Clock
from dispatch.model.cloud import (
    BadCredentials,
    BadRequest,
    Cloud,
    CloudError,
    Power,
    RateLimited,
    Vm,
)

TIMEOUT = 600.0
REPEAT_AFTER = 30.0
FIRST_PAUSE, MAX_PAUSE = 0.1, 5.0
MAX_CONCURRENT = 8
PERMANENT_ERRORS = (BadCredentials, BadRequest)


def billed(listing: Sequence[Vm]) -> list[Vm]:
    return [vm for vm in listing if vm.power is not Power.TERMINATED]


class Teardown:
    """`known` VMs are destroyed even if listings leave them out. `say` is told of the progress."""

    def __init__(self, cloud: Cloud, say: Callable[[str], None], known: Iterable[str] = ()) -> None:
        self._cloud = cloud
        self._say = say
        self._now = Clock().now
        self._left = set(known)
        self._seen: set[str] = set()
        self._accepted: dict[str, float] = {}  # when the cloud last accepted each destroy
        self._errors: list[CloudError] = []  # of this round
        self._told: set[str] = set()
        self._turns = asyncio.Semaphore(MAX_CONCURRENT)

    async def run(self, *, expect_one: bool = False) -> int:
        """How many it destroyed. Raises CloudError, naming those that are left, if it gives up.

        `expect_one` keeps it looking, while listings may lag, for a VM that none has shown yet.
        """
        started, pause = self._now(), FIRST_PAUSE
        while True:
            asked = self._now()
            await self._round()
            lagging = expect_one and not self._seen and asked < started + self._cloud.listing_lag
            if not (self._left or self._errors or lagging):
                return len(self._accepted)
            if (
                self._only_permanent_errors()
                or self._now() > started + self._cloud.listing_lag + TIMEOUT
            ):
                raise CloudError(self._failure())
            limits = [e.retry_after or 0 for e in self._errors if isinstance(e, RateLimited)]
            await asyncio.sleep(min(max([pause, *limits]), TIMEOUT))
            pause = min(pause * 2, MAX_PAUSE)

    async def _round(self) -> None:
        self._errors = []
        try:
            self._update(await self._cloud.list())
            if not self._left:
                await self._cloud.sweep()
        except CloudError as error:
            self._note(error)
        await asyncio.gather(*map(self._destroy, sorted(self._left)))

    def _update(self, listing: Sequence[Vm]) -> None:
        listed = {vm.id for vm in billed(listing)}
        for vm_id in listed - self._seen:
            # A cloud that did not know the VM yet will have ignored an earlier destroy.
            self._accepted.pop(vm_id, None)
        self._seen.update(vm.id for vm in listing)
        self._left = listed | (self._left - self._accepted.keys())

    async def _destroy(self, vm_id: str) -> None:
        if vm_id in self._accepted and self._now() < self._accepted[vm_id] + REPEAT_AFTER:
            return
        try:
            async with self._turns:
                await self._cloud.destroy(vm_id)
        except CloudError as error:
            self._note(error)
        else:
            self._tell(f"destroying {vm_id}")
            self._accepted[vm_id] = self._now()

    def _only_permanent_errors(self) -> bool:
        """Whether the cloud has refused in a way that waiting will not change."""
        refusals = sum(isinstance(error, PERMANENT_ERRORS) for error in self._errors)
        return refusals == len(self._errors) >= max(len(self._left), 1)

    def _failure(self) -> str:
        why = str(self._errors[-1]) if self._errors else "timed out"
        return f"{why}; may still be billed: {', '.join(sorted(self._left))}" if self._left else why

    def _note(self, error: CloudError) -> None:
        self._errors.append(error)
        self._tell(f"the cloud says: {error}")

    def _tell(self, news: str) -> None:
        if news not in self._told:
            self._told.add(news)
            self._say(news)
