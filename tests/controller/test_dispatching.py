"""The controller as the dispatcher sees it, through Store."""

import asyncio
import json

import pytest

from dispatch.model.container import Attempt, Cause, Ending, Job, State
from dispatch.model.controller import ControllerRefused, Progress
from dispatch.model.resources import GpuRequest, Port, Request
from tests.support.controller import TRUE


async def catch_up(client, cursor=""):
    pages = []
    while (changes := await client.changes(cursor)).records:
        pages.append([status.uuid for status, _ in changes.records])
        cursor = changes.cursor
    return pages, changes.cursor


async def test_all_that_was_submitted_reaches_the_dispatcher(controller):
    uuid = await controller.submit_one(
        command=["sh", "-c", "echo '$HOME' \"é\"; \\"],
        image="busybox",
        name="align-17",
        batch="monday",
        vcpus=0.5,
        ram="1GiB",
        scratch="2GB",
        gpus=2,
        vram="16GiB",
        port=[8080, "53/UDP"],
        env={"K": "`V`\n"},
        secret="HF_TOKEN",
        mount=["/data:/in", "/ref:/ref:ro", "/out:/out:rw"],
        workdir="/in",
        user="1000:100",
        label={"team": "a=b"},
        shm="2GiB",
        pull="always",
        priority=7,
        preemptible=True,
        time_limit="1h",
        stop_timeout=0,
        avoid_stopping=True,
    )

    [(status, container)] = (await controller.store.changes("")).records
    assert status[:5] == (uuid, State.QUEUED, 7, None, 0)
    assert (container.name, container.batch, container.kind) == ("align-17", "monday", "align-")
    assert container.request == Request(
        millicores=500,
        ram=2**30,
        scratch=2 * 10**9,
        image="busybox",
        gpu=GpuRequest("cuda", None, None, 2, 16 * 2**30),
        ports=frozenset({Port(8080), Port(53, "udp")}),
        preemptible=True,
        avoid_stopping=True,
    )
    assert await controller.store.describe([uuid]) == [container]

    locked = await controller.store.lock(uuid)
    assert locked[1:5] == (State.LOCKED, 7, await controller.store.identity(), 1)
    assert locked.revision > status.revision
    assert await controller.store.held("") == [locked]
    assert await controller.store.job(uuid) == Job(
        Attempt(uuid, 1),
        ("sh", "-c", "echo '$HOME' \"é\"; \\"),
        {"K": "`V`\n"},
        secrets=("HF_TOKEN",),
        mounts=(("/data", "/in"), ("/out", "/out")),
        read_only_mounts=(("/ref", "/ref"),),
        workdir="/in",
        user="1000:100",
        labels={"team": "a=b"},
        shm=2**31,
        pull="always",
        time_limit=3600,
        stop_timeout=0,
    )


async def test_a_kind_is_taken_as_written(controller):
    uuid = await controller.submit_one(name="align-17", kind="task11932")
    [container] = await controller.store.describe([uuid])
    assert container.kind == (await controller.record(uuid))["kind"] == "task11932"


async def test_each_attempt_keeps_the_digest_of_its_image(controller):
    uuid = await controller.submit_one(retries=1)
    for digest in "sha256:old", "sha256:new":
        attempt = await controller.start(uuid)
        await controller.store.report(Progress(attempt, image_digest=digest))
        await controller.end(attempt, exit_code=1)
    attempts = (await controller.record(uuid))["attempts"]
    assert [attempt["image_digest"] for attempt in attempts] == ["sha256:old", "sha256:new"]


async def test_waiting_containers_come_by_priority_and_then_age(controller):
    low, high, later = await controller.submit(*(TRUE | {"priority": p} for p in (1, 9, 9)))
    page = await controller.store.waiting(None)
    assert [status.uuid for status in page] == [high, later, low]
    assert await controller.store.waiting(page[1]) == [page[2]]


async def test_of_many_locks_at_once_one_wins(controller):
    uuid = await controller.submit_one()
    locks = [controller.store.lock(uuid) for _ in range(10)]
    outcomes = await asyncio.gather(*locks, return_exceptions=True)
    assert sum(isinstance(outcome, ControllerRefused) for outcome in outcomes) == 9
    assert (await controller.record(uuid))["lock_count"] == 1


async def test_a_job_is_given_only_under_a_lock(controller):
    with pytest.raises(ControllerRefused, match="Queued, not Locked"):
        await controller.store.job(await controller.submit_one())


async def test_the_last_allowed_unlock_cancels(open_controller):
    async with open_controller(Containers={"MaxDispatchAttempts": 2}) as controller:
        uuid, states = await controller.submit_one(), []
        for _ in range(2):
            await controller.store.lock(uuid)
            states.append((await controller.store.unlock(uuid)).state)
    assert states == [State.QUEUED, State.CANCELLED]


async def test_one_cancelled_with_an_error_ends_as_unsatisfiable(controller):
    uuid = await controller.submit_one()
    await controller.store.lock(uuid)
    await controller.store.set_error(uuid, "no type has 999 vCPUs")
    assert (await controller.store.cancel(uuid)).state is State.CANCELLED

    record = await controller.record(uuid)
    assert record["runtime_status"] == {"error": "no type has 999 vCPUs"}
    assert record["ending"]["cause"] == "unsatisfiable"
    assert record["ending"]["detail"] == "no type has 999 vCPUs"


async def test_a_late_cancel_cannot_undo_a_result(controller):
    await controller.run(uuid := await controller.submit_one())
    update = {"container": json.dumps({"state": "Cancelled"})}
    status, _ = await controller.send("PUT", f"/arvados/v1/containers/{uuid}", data=update)
    assert (status, (await controller.record(uuid))["state"]) == (422, "Complete")


async def test_changes_begin_with_what_is_not_final_in_pages_of_1000(controller):
    done, *queued = await controller.submit(*[TRUE] * 1502)
    await controller.run(done)
    pages, _ = await catch_up(controller.store)
    assert pages == [queued[:1000], queued[1000:]]


async def test_a_reader_that_is_behind_is_shown_the_head_and_the_latest(controller):
    *_, urgent = await controller.submit(*[TRUE] * 1100, TRUE | {"priority": 1000})
    *_, latest = await controller.submit(*[TRUE] * 100)

    first = await controller.store.changes("")
    last = await controller.store.changes(first.cursor)

    numbers = {status.uuid: container.number for status, container in first.preview}
    assert (numbers[urgent], numbers[latest]) == (1101, 1201)
    assert not numbers.keys() & {status.uuid for status, _ in first.records}
    assert not last.preview


async def test_an_ending_while_the_reader_catches_up_is_not_missed(controller):
    uuid = await controller.submit_one()
    cursor = (await controller.store.changes("")).cursor
    await controller.run(uuid)
    [(status, _)] = (await controller.store.changes(cursor)).records
    assert status.state is State.COMPLETE


async def test_long_polls_wake_on_a_change_and_hold_up_no_other_request(controller):
    _, cursor = await catch_up(controller.store)
    polls = [asyncio.create_task(controller.store.changes(cursor)) for _ in range(70)]
    await controller.store.identity()
    uuid = await controller.submit_one()
    assert {page.records[0][0].uuid for page in await asyncio.gather(*polls)} == {uuid}


async def test_a_long_poll_with_no_news_ends_empty(open_controller):
    async with open_controller(Containers={"CloudVMs": {"PollInterval": "10ms"}}) as c:
        _, cursor = await catch_up(c.store)
        assert await c.store.changes(cursor) == ([], cursor, ())


async def test_output_sent_twice_or_overlapping_is_kept_once(controller):
    attempt = await controller.start(uuid := await controller.submit_one())
    for offset, data, size in (0, b"\xff\x00ab", 4), (0, b"\xff\x00ab", 4), (2, b"abcd", 6):
        receipt = await controller.store.report(Progress(attempt, offset=offset, output=data))
        assert receipt.output_size == size
    path = f"/dispatch/v1/containers/{uuid}/output"
    assert await controller.get(path) == b"\xff\x00abcd"
    assert await controller.get(path, offset=3) == b"bcd"


async def test_an_ending_waits_for_output_that_is_missing(controller):
    attempt = await controller.start(await controller.submit_one(), b"ab")
    late = Progress(attempt, offset=5, output=b"z", ending=Ending(Cause.EXIT, 0))
    status, size, _ = await controller.store.report(late)
    assert (status.state, size) == (State.RUNNING, 2)


async def test_each_attempt_keeps_its_output_instance_cause_and_charge(controller):
    uuid = await controller.submit_one()
    first = await controller.start(uuid, b"one")
    lost = await controller.end(first, None, Cause.VM_LOST, "bad \udcff name", seconds=10)
    second = await controller.start(uuid, b"second")
    stale = Progress(first, offset=3, output=b"!", ending=Ending(Cause.EXIT, 0))
    assert (await controller.store.report(stale)).status.state is State.RUNNING
    await controller.end(second, 3, seconds=20, vm="vm-2")

    record = await controller.record(uuid)
    assert lost.state is State.QUEUED
    assert (record["state"], record["exit_code"], record["cost"]) == ("Complete", 3, 0.03)
    assert [
        (each["instance"], each["ending"]["cause"], each["output_size"], each["cost"])
        for each in record["attempts"]
    ] == [("vm-1", "vm_lost", 3, 0.01), ("vm-2", "exit", 6, 0.02)]
    assert await controller.get(f"/dispatch/v1/containers/{uuid}/output", attempt=1) == b"one"
