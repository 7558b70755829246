import asyncio
import gc
import weakref

from dispatch.service import heap
from dispatch.sim.loop import run_virtually


class Cycle:
    def __init__(self):
        self.itself = self


def test_frozen_garbage_is_passed_over_until_the_heap_has_outgrown_the_work(monkeypatch):
    monkeypatch.setattr(heap, "SLOW", -1)
    monkeypatch.setattr(heap.sys, "getallocatedblocks", lambda: blocks)
    blocks, work = 1000, 0

    async def story():
        nonlocal blocks, work
        tending = asyncio.create_task(heap.tend_heap(lambda: work))
        await asyncio.sleep(1)
        cycle = Cycle()
        survivor = weakref.ref(cycle)
        gc.collect()
        del cycle
        newcomer = weakref.ref(Cycle())
        await asyncio.sleep(heap.CHECK_INTERVAL)
        gc.collect()
        assert survivor() and not newcomer()

        blocks, work = 100 * blocks, 10_000
        await asyncio.sleep(heap.CHECK_INTERVAL)
        assert survivor()

        blocks *= 2
        await asyncio.sleep(heap.CHECK_INTERVAL)
        assert not survivor()

        tending.cancel()
        await asyncio.wait([tending])
        gc.collect()
        assert gc.get_freeze_count() == 0

    run_virtually(story())
