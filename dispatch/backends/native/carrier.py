"""Carrying files between the controller and a VM. After a failure, a parcel is sent again whole."""

from collections.abc import AsyncIterator
from dataclasses import replace

from dispatch.model.container import Cause, Ending
from dispatch.model.controller import BuiltinController
from dispatch.model.host import HostRefused
from dispatch.pool.instance import Run
from dispatch.runner import parcels


async def send_input(controller: BuiltinController, run: Run, number: int) -> None:
    async def send(parcel: AsyncIterator[bytes]) -> None:
        offset = 0
        async for piece in parcel:
            if not (run.alive and run.instance.host):
                return
            if piece:
                await run.instance.host.send_input(run.attempt, number, offset, piece)
                offset += len(piece)
        if run.alive and run.instance.host:
            await run.instance.host.send_input(run.attempt, number, offset, b"")

    async def failure(error: HostRefused) -> AsyncIterator[bytes]:
        yield parcels.failure(f"its VM could not take it: {error}")

    try:
        await send(controller.read_input(run.uuid, number))
    except HostRefused as error:  # its disk is full, most likely, and this makes room
        await send(failure(error))


async def keep_outputs(controller: BuiltinController, run: Run, ending: Ending) -> Ending:
    """Returns how it ends: it has not succeeded unless the controller has its outputs."""
    try:
        cause = Cause.OUTPUT_FAILED
        fault = await controller.keep_outputs(run.attempt, _parcel(run))
    except HostRefused as error:
        cause, fault = Cause.VM_LOST, f"its outputs could not be read from its instance: {error}"
    if not fault:
        return ending
    if ending.cause is Cause.EXIT and ending.exit_code == 0:
        return Ending(cause, detail=fault)
    return replace(ending, detail="; ".join(filter(None, [ending.detail, fault])))


async def _parcel(run: Run) -> AsyncIterator[bytes]:
    offset = 0
    while offset < run.process.transfer.parcel_size:
        if not (run.on_vm and run.instance.host):
            raise HostRefused("it has gone")
        if not (piece := await run.instance.host.parcel(run.attempt, offset)):
            raise HostRefused("they have gone")
        offset += len(piece)
        yield piece
