"""Containers that wait for others, and arrays."""

import random
from collections import Counter

import pytest

from dispatch.controller.pruning import prune
from dispatch.model.controller import ControllerRefused
from tests.support.controller import TRUE, MovableClock


def step(name, *after, **fields):
    return TRUE | {"name": name, "after": after, **fields}


async def ready(controller):
    return [status.uuid for status in await controller.store.waiting(None)]


async def ending(controller, uuid):
    record = await controller.record(uuid)
    return record["ending"] and (record["ending"]["cause"], record["ending"]["detail"])


async def test_the_dispatcher_sees_a_container_only_once_all_before_it_have_succeeded(controller):
    last, a, b = await controller.submit(step("last", "a", "b", "a"), step("a"), step("b"))
    changes = await controller.store.changes("")
    assert [status.uuid for status, _ in changes.records] == await ready(controller) == [a, b]
    with pytest.raises(ControllerRefused, match="waits for another"):
        await controller.store.lock(last)

    await controller.run(a)
    assert await ready(controller) == [b]
    assert (await controller.record(last))["unmet_dependencies"] == 1
    await controller.run(b)

    changes = await controller.store.changes(changes.cursor)
    assert [status.uuid for status, _ in changes.records] == [a, b, last]
    assert await ready(controller) == [last]


async def test_a_failure_spreads_and_a_retry_resumes_from_it(controller):
    steps = step("d", "c"), step("c", "b"), step("b", "a", retries=1), step("a")
    d, c, b, a = await controller.submit(*steps, params={"batch": "p"})
    await controller.run(a)
    await controller.run(b, exit_code=1)
    assert await ending(controller, c) is None  # it still has a retry of its own
    await controller.run(b, exit_code=1)

    assert await ending(controller, c) == ("dependency_failed", "b did not succeed")
    assert await ending(controller, d) == ("dependency_failed", "c did not succeed")
    assert await controller.post("retry", uuids=[d]) == {"changed": 0}
    assert await controller.post("retry", batch="p") == {"changed": 3}
    for uuid in b, c, d:
        assert await ready(controller) == [uuid]
        await controller.run(uuid)


async def test_one_cancelled_by_its_owner_is_not_resumed_by_a_retry_of_another(controller):
    a, b = await controller.submit(step("a"), step("b", "a"))
    await controller.post("cancel", uuids=[b])
    before = await controller.record(b)
    await controller.run(a, exit_code=1)
    assert await controller.post("retry", uuids=[a]) == {"changed": 1}
    await controller.run(a)

    assert await ready(controller) == []
    assert (await controller.record(b))["finished_at"] == before["finished_at"]
    await controller.post("retry", uuids=[b])
    assert await ready(controller) == [b]


async def test_earlier_containers_are_found_by_uuid_or_by_name_in_the_batch(controller):
    good, bad = await controller.submit(step("good"), step("bad"), params={"batch": "p"})
    await controller.submit_one(name="good", batch="another")
    await controller.run(good)
    await controller.run(bad, exit_code=1)

    by_name = await controller.submit_one(after="good", batch="p")
    doomed, next_one = await controller.submit(step("doomed", bad), step("next", "doomed"))
    _, shadowed = await controller.submit(step("good"), step("", "good"), params={"batch": "p"})

    assert by_name in await ready(controller)
    assert shadowed not in await ready(controller)
    assert await ending(controller, doomed) == ("dependency_failed", f"{bad} did not succeed")
    assert await ending(controller, next_one) == ("dependency_failed", "doomed did not succeed")
    _, reply = await controller.try_submit(step("", "good", batch="p"))
    assert reply["errors"] == ["line 1: after: 2 containers in batch 'p' are named 'good'"]


async def test_each_member_of_an_array_has_its_index_and_waits_for_its_match(controller):
    a4, a5, a6, b5, b6, one, total = await controller.submit(
        step("a", array="4-6", env={"K": "V"}),
        step("b", "a[{index}]", array="5-6"),
        step("one", "a[4]"),
        step("total", "b"),
    )
    await controller.store.lock(a6)
    job = await controller.store.job(a6)
    assert job.environment == {"K": "V", "DISPATCH_ARRAY_INDEX": "6"}
    await controller.end(job.attempt)
    assert await ready(controller) == [a4, a5, b6]
    assert (await controller.record(b6))["array_index"] == 6

    steps = (await controller.get("/dispatch/v1/steps", batch=""))["items"]
    assert [(it["step"], it["queued"], it["complete"], it["failed"]) for it in steps] == [
        ("a", 2, 1, 0),
        ("b", 2, 0, 0),
        ("one", 1, 0, 0),
        ("total", 1, 0, 0),
    ]

    for uuid in a4, a5, b6:
        await controller.run(uuid)
    assert await ready(controller) == [b5, one]
    await controller.run(b5)
    assert await ready(controller) == [one, total]


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ([step("a"), step("b", "typo")], "line 2: after: 'typo' is no container's UUID, and no"),
        ([step("a"), step("a"), step("b", "a")], "line 3: after: 2 containers in this submission"),
        ([step("a", "a")], "line 1: after: a cycle: line 1 waits for line 1"),
        (
            [step("a", "c"), step("b", "a"), step("c", "b")],
            "line 1: after: a cycle: line 1 waits for line 3 waits for line 2 waits for line 1",
        ),
        ([step("a", "a[0]", array="0-1")], "line 1: after: a cycle"),
        ([step("a"), step("b", "a[0]")], "line 2: after: 'a' is not an array"),
        ([step("a", array="0-1"), step("b", "a[{index}]")], "line 2: after: only an array has"),
        (
            [step("a", array="0-1"), step("b", "a[{index}]", array="0-2")],
            "line 2: after: 'a' has no index 2, only 0-1",
        ),
        ([step(""), step("b", "")], "line 2: after: expected a UUID or a name"),
        ([step("a", array="3-1")], "line 1: array: expected FIRST-LAST"),
        ([step("a", array=4)], "line 1: array: expected FIRST-LAST"),
        ([step("a", array="0-999999999")], "line 1: array: expected at most 500,000"),
        ([step("a", array="1-300000")] * 2, "more than 500,000 containers"),
    ],
)
async def test_a_bad_order_refuses_the_whole_submission(controller, steps, fault):
    status, reply = await controller.try_submit(*steps)
    assert (status, reply["errors"][0][: len(fault)]) == (400, fault)
    assert await controller.uuids() == (await controller.get("/dispatch/v1/batches"))["items"] == []


async def test_an_array_counts_as_succeeded_after_some_members_are_pruned(open_controller):
    async with open_controller(clock := MovableClock()) as controller:
        first, second, total = await controller.submit(step("a", array="0-1"), step("total", "a"))
        await controller.run(first)
        clock.elapsed += 10
        await prune(controller.store.database, retention=5)
        assert await controller.uuids() == [second, total]
        await controller.run(second)
        assert await ready(controller) == [total]


@pytest.mark.parametrize("seed", range(4))
async def test_whatever_happens_the_states_agree_with_the_order(controller, seed):
    chance, steps, needs = random.Random(seed), [], []
    for number in range(6):  # arrays of three, each after some earlier ones
        whole, matching = (chance.sample(range(number), min(number, 1)) for _ in range(2))
        after = [*(f"s{n}" for n in whole), *(f"s{n}[{{index}}]" for n in matching)]
        steps.append(step(f"s{number}", *after, array="0-2", batch="p"))
        for index in range(3):
            needs.append([3 * n + i for n in whole for i in range(3)])
            needs[-1] += [3 * n + index for n in matching]
    uuids = await controller.submit(*steps)

    for _ in range(40):
        runnable, action = await ready(controller), chance.choice(["run"] * 3 + ["cancel", "retry"])
        if action == "run" and runnable:
            await controller.run(chance.choice(runnable), exit_code=chance.choice([0, 0, 0, 1]))
        elif action != "run":
            await controller.post(
                action, uuids=chance.sample(uuids, 2 if action == "cancel" else 9)
            )

        records = (await controller.get("/arvados/v1/containers"))["items"]
        runnable = await ready(controller)
        for record, before in zip(records, needs, strict=True):
            unmet = [records[n] for n in before if records[n]["exit_code"] != 0]
            is_doomed = any(it["state"] != "Queued" for it in unmet)
            if record["state"] == "Queued":
                assert not is_doomed
                assert (record["uuid"] in runnable) == (not unmet)
            elif record["ending"]["cause"] == "dependency_failed":
                assert is_doomed
        [counts] = (await controller.get("/dispatch/v1/batches"))["items"]
        states = Counter(record["state"].lower() for record in records)
        assert states.items() <= counts.items()

    await controller.post("retry", batch="p")
    while runnable := await ready(controller):
        await controller.run(runnable[0])
    assert await controller.uuids(["exit_code", "=", 0]) == uuids
