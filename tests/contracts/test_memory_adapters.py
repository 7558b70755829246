"""What the simulations run on behaves as the real controller and the real runner do."""

import asyncio
from functools import partial
from itertools import count

import pytest

from dispatch.controller import rules
from dispatch.model.cloud import Vm
from dispatch.model.container import Attempt, Cause, Container, Ending, State
from dispatch.model.controller import ControllerRefused, Progress
from dispatch.model.host import Daemon, HostRefused, Phase
from dispatch.model.resources import Claim, InstanceType
from dispatch.sim.controller import MemoryController
from dispatch.sim.host import MemoryHost
from dispatch.sim.machine import DaemonProgram, Machine, Program, Software
from tests.runner.bench import Bench, launch
from tests.support.controller import serve_controller
from tests.support.settings import make_settings
from tests.support.waiting import eventually

SUCCESS = Ending(Cause.EXIT, 0)
LIMITS = {"MaxDispatchAttempts": 2, "MaxRetryAttempts": 1}
FOREVER, FAILS = "exec sleep 1000", "printf hello; exit 3"
PROGRAMS = {FOREVER: Program(1000), FAILS: Program(0, Ending(Cause.EXIT, 3), b"hello")}


class MemoryQueue:
    def __init__(self):
        self.client = MemoryController(make_settings(Containers=LIMITS))
        self._numbers = count()

    async def submit(self, priority=500, retries=0):
        uuid = f"c{next(self._numbers)}"
        self.client.submit(Container(uuid), priority, retries)
        return uuid

    async def cancel(self, uuid):
        self.client.change(uuid, rules.cancel(self.client.records[uuid].lifecycle))


class RealQueue:
    def __init__(self, served):
        self.client = served.store
        self.submit = served.submit_one
        self._served = served

    async def cancel(self, uuid):
        await self._served.post("cancel", uuids=[uuid])


@pytest.fixture(params=["memory", "real"])
async def queue(request, tmp_path):
    if request.param == "memory":
        yield MemoryQueue()
    else:
        async with serve_controller(tmp_path, Containers=LIMITS) as served:
            yield RealQueue(served)


async def attempt(client, uuid, ending):
    status = await client.lock(uuid)
    progress = Progress(Attempt(uuid, status.lock_count), started=True, ending=ending)
    return (await client.report(progress)).status.state


async def test_those_that_wait_come_by_priority_and_those_held_by_uuid(queue):
    low, high, *taken = [await queue.submit(priority=priority) for priority in (1, 9, 5, 5)]
    client = queue.client
    for uuid in taken:
        await client.lock(uuid)

    waiting, held = await client.waiting(None), await client.held("")

    assert [status.uuid for status in waiting] == [high, low]
    assert await client.waiting(waiting[0]) == waiting[1:]
    assert [status.uuid for status in held] == sorted(taken)
    assert {status.locked_by for status in held} == {await client.identity()}
    assert not await client.held(held[-1].uuid)


async def test_a_lock_is_counted_and_cannot_be_taken_twice(queue):
    uuid, client = await queue.submit(), queue.client

    first = await client.lock(uuid)
    with pytest.raises(ControllerRefused):
        await client.lock(uuid)
    unlocked = await client.unlock(uuid)
    with pytest.raises(ControllerRefused):
        await client.job(uuid)
    second = await client.lock(uuid)

    assert (first.lock_count, second.lock_count) == (1, 2)
    assert first.revision < unlocked.revision < second.revision
    assert (await client.job(uuid)).attempt == (uuid, 2)
    assert (await client.unlock(uuid)).state is State.CANCELLED


async def test_a_lost_vm_and_a_failure_each_have_their_own_retries(queue):
    uuid, lost, failure = (
        await queue.submit(retries=1),
        Ending(Cause.VM_LOST),
        Ending(Cause.EXIT, 1),
    )

    states = [await attempt(queue.client, uuid, ending) for ending in (lost, failure, failure)]

    assert states == [State.QUEUED, State.QUEUED, State.COMPLETE]
    with pytest.raises(ControllerRefused):
        await queue.client.cancel(uuid)


async def test_news_of_an_earlier_attempt_changes_nothing(queue):
    uuid, client = await queue.submit(), queue.client
    await attempt(client, uuid, Ending(Cause.VM_LOST))
    locked = await client.lock(uuid)

    receipt = await client.report(Progress(Attempt(uuid, 1), ending=SUCCESS))

    assert receipt.status == locked


async def test_output_is_kept_once_and_a_gap_holds_back_the_ending(queue):
    uuid, client = await queue.submit(), queue.client
    await client.lock(uuid)

    async def send(offset, output, ending=None):
        receipt = await client.report(
            Progress(Attempt(uuid, 1), None, True, offset, output, ending)
        )
        return receipt.status.state, receipt.output_size

    assert await send(0, b"abc") == await send(0, b"abc") == (State.RUNNING, 3)
    assert await send(9, b"z", SUCCESS) == (State.RUNNING, 3)
    assert await send(2, b"cde", SUCCESS) == (State.COMPLETE, 5)


async def test_a_cancel_leaves_a_held_container_held_and_is_in_the_changes(queue):
    waiting, held, client = await queue.submit(), await queue.submit(), queue.client
    await client.lock(held)
    cursor = (await client.changes("")).cursor

    for uuid in (waiting, held):
        await queue.cancel(uuid)

    changed = [status[:3] for status, _ in (await client.changes(cursor)).records]
    assert changed == [(waiting, State.CANCELLED, 0), (held, State.LOCKED, 0)]


@pytest.fixture(params=["memory", "real"])
async def connect(request, make_sshd, tmp_path):
    """Each call makes the Host of one more dispatcher, for the same VM."""
    if request.param == "real":
        bench = Bench(make_sshd(), tmp_path)
        make = bench.new_host
    else:
        software = Software(
            lambda machine, launch: PROGRAMS[launch.job.command[-1]],
            lambda machine, daemon: DaemonProgram(is_broken=daemon.command[-1] == FAILS),
        )
        kind = InstanceType("big", "big", 8, 2**35, 0.4)
        make = partial(MemoryHost, Machine(Vm("vm", "big", {}), kind, software, 0, 0))
    hosts = []

    async def connect():
        hosts.append(make())
        await hosts[-1].probe()
        return hosts[-1]

    yield connect
    for host in hosts:
        host.close()


async def shown(host, what, condition):
    async def find():
        return next(filter(condition, getattr(await host.probe(), what)), None)

    return await eventually(find)


async def reaches(host, phase):
    return await shown(host, "processes", lambda process: process.phase is phase)


async def test_a_result_is_kept_for_any_dispatcher_until_it_is_collected(connect):
    work = launch(FAILS, claim=Claim(1000, gpus=(0,)))
    await (await connect()).start(work)
    host = await connect()

    process = await reaches(host, Phase.EXITED)

    assert (process.attempt, process.claim, process.started) == (work.attempt, work.claim, True)
    assert (process.ending.cause, process.ending.exit_code) == (Cause.EXIT, 3)
    assert (process.output_size, (await host.output(work.attempt, 2)).data) == (5, b"llo")
    await host.collect(work.attempt)
    await host.collect(work.attempt)
    assert not (await host.probe()).processes
    assert (await host.output(work.attempt, 0)).data == b""
    with pytest.raises(HostRefused):
        await host.start(work)


async def test_a_start_sent_twice_makes_one_process_which_a_stop_ends(connect):
    host, work = await connect(), launch(FOREVER)
    await host.start(work)
    await host.start(work)
    await reaches(host, Phase.RUNNING)
    assert len((await host.probe()).processes) == 1
    with pytest.raises(HostRefused):
        await host.collect(work.attempt)

    await host.stop(work.attempt)

    await asyncio.wait_for(host.news(), 60)
    assert (await reaches(host, Phase.EXITED)).ending.cause is Cause.CANCELLED


async def test_a_start_that_comes_after_its_stop_is_refused(connect):
    host, work = await connect(), launch(FOREVER)
    await host.stop(work.attempt)

    with pytest.raises(HostRefused):
        await host.start(work)

    assert not (await host.probe()).processes


async def test_a_daemons_broken_update_is_undone_and_a_stopped_daemon_goes(connect):
    host = await connect()
    good, broken = (Daemon("logs", ("sh", "-c", script)) for script in (FOREVER, FAILS))
    await host.run_daemon(good)
    await shown(host, "daemons", lambda status: status.ready)

    await host.run_daemon(broken)

    status = await shown(host, "daemons", lambda status: status.ready and status.rejected_version)
    assert (status.version, status.rejected_version) == (good.version, broken.version)
    await host.stop_daemon("logs")

    async def is_gone():
        return not (await host.probe()).daemons

    await eventually(is_gone)
