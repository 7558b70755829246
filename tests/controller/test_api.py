"""The routes: who may use them, and what they make of their parameters."""

import asyncio
import json

import pytest

from dispatch.controller.app import MAX_BODY
from dispatch.model.controller import Progress
from tests.support.controller import MANAGEMENT, TRUE

LIST = "/arvados/v1/containers"


async def test_the_management_token_sees_no_environment(controller):
    uuid = await controller.submit_one(env={"KEY": "marked-value"})
    assert (await controller.record(uuid))["environment"] == {"KEY": "marked-value"}
    for path in LIST, f"{LIST}/{uuid}":
        for params in {}, {"select": '["environment"]'}, {"filters": '[["spec", ">", ""]]'}:
            status, reply = await controller.send("GET", path, MANAGEMENT, params=params)
            assert "marked-value" not in json.dumps(reply)
            assert status == 200 or params


async def test_filters_order_limit_and_offset(controller):
    a, b, c = await controller.submit(
        *(TRUE | {"priority": n, "name": f"n{n}", "batch": "'; --"} for n in (1, 3, 2))
    )
    await controller.store.lock(b)
    await controller.run(c, exit_code=1)

    assert await controller.uuids(order="priority desc") == [b, c, a]
    assert await controller.uuids(order=["priority"], limit=1, offset=1) == [c]
    assert await controller.uuids(["state", "not in", ["Locked"]], ["uuid", ">", a]) == [c]
    assert await controller.uuids(["locked_by_uuid", "=", None]) == [a, c]
    assert await controller.uuids(["locked_by_uuid", "=", "another"]) == []
    assert await controller.uuids(["exit_code", "!=", None]) == [c]
    assert await controller.uuids(["failed", "=", True]) == [c]
    assert await controller.uuids(["batch", "=", "'; --"], ["name", "=", "n1"]) == [a]
    assert await controller.uuids(["priority", "in", [1, "2", 2.5]]) == [a, c]
    assert await controller.uuids(["priority", ">", 1.5], ["name", "!=", 7]) == [b, c]
    assert await controller.uuids(["batch", "in", ["a\0b"]]) == []
    assert await controller.uuids(["batch", "=", "a\0b"]) == []
    assert await controller.uuids(order="exit_code desc", offset=2**40) == []
    assert await controller.uuids(order="exit_code desc") == [c, a, b]
    assert await controller.get(f"{LIST}/{a}", select=["name"]) == {"uuid": a, "name": "n1"}


async def test_a_long_question_comes_as_a_post(controller):
    uuids = await controller.submit(*[TRUE] * 120)
    form = {"filters": json.dumps([["uuid", "in", uuids]]), "limit": "1000"}
    _, reply = await controller.send(
        "POST", LIST, headers={"X-Http-Method-Override": "GET"}, data=form
    )
    assert [record["uuid"] for record in reply["items"]] == uuids
    assert await controller.uuids() == uuids[:100]


async def test_pages_of_large_records_are_cut_by_size(controller):
    uuids = await controller.submit(*[{"command": ["echo", "x" * 900_000]}] * 7)
    assert await controller.uuids() == uuids[:5]
    assert await controller.uuids(["uuid", ">", uuids[4]]) == uuids[5:]
    await controller.store.lock(uuids[0])
    assert len((await controller.store.job(uuids[0])).command[1]) == 900_000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("filters", "nonsense"),
        ("filters", "[" * 2000),
        ("filters", '[["uuid; DROP TABLE containers", "=", 1]]'),
        ("filters", '[["uuid", "= 1 OR", 1]]'),
        ("filters", '[["uuid", "in", [[]]]]'),
        ("filters", '[["priority", ">", 99999999999999999999999]]'),
        ("filters", '[["uuid", "=", "\\ud800"]]'),
        ("filters", '[["priority", ">", "high"]]'),
        ("order", "(SELECT 1)"),
        ("order", "[{}]"),
        ("select", '["spec"]'),
        ("select", '{"a": 1}'),
        ("limit", "-1"),
        ("offset", "1e99"),
    ],
)
async def test_a_bad_parameter_is_named(controller, name, value):
    status, reply = await controller.send("GET", LIST, params={name: value})
    assert (status, reply["errors"][0].split(":")[0]) == (400, name)


@pytest.mark.parametrize("action", ["cancel", "retry"])
async def test_a_bad_body_is_refused(controller, action):
    for body in b"", b"{}", b"[[]]", b"\xff", b'{"uuids": [], "batch": ""}', b"[" * 5000:
        assert (await controller.send("POST", f"/dispatch/v1/{action}", data=body))[0] == 400


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_too_large_a_body_is_refused(controller):
    status, reply = await controller.send("POST", "/dispatch/v1/cancel", data=b" " * (MAX_BODY + 1))
    assert (status, reply) == (413, {"errors": ["the request is larger than 16MiB"]})


async def test_a_refused_report_does_not_spoil_those_sent_with_it(controller):
    attempt = await controller.start(await controller.submit_one())
    reports = Progress(attempt._replace(uuid="nobody")), Progress(attempt, offset=-1)
    unknown, negative, good = await asyncio.gather(
        *map(controller.store.report, [*reports, Progress(attempt, output=b"ok")]),
        return_exceptions=True,
    )
    assert "there is no container 'nobody'" in str(unknown)
    assert "offset: expected a number from 0" in str(negative)
    assert good.output_size == 2


async def test_arvados_lock_route_answers_with_the_count_and_then_refuses(controller):
    path = f"{LIST}/{await controller.submit_one()}/lock"
    _, reply = await controller.send("POST", path)
    assert (reply["state"], reply["lock_count"], reply["revision"]) == ("Locked", 1, 2)
    assert (await controller.send("POST", path))[0] == 422
    assert (await controller.send("POST", f"{LIST}/nobody/lock"))[0] == 404


async def test_an_unknown_uuid_keeps_a_cancel_from_changing_anything(controller):
    uuid = await controller.submit_one()
    body = {"uuids": [uuid, "nobody"]}
    assert (await controller.send("POST", "/dispatch/v1/cancel", json=body))[0] == 404
    assert (await controller.record(uuid))["state"] == "Queued"


async def test_a_batch_is_cancelled_and_retried_whole_and_alone(controller):
    done, running, *_ = await controller.submit(*[TRUE] * 1200, params={"batch": "b"})
    other = await controller.submit_one()
    await controller.run(done)
    await controller.start(running)

    assert await controller.post("cancel", batch="b") == {"changed": 1199}
    [counts] = (await controller.get("/dispatch/v1/batches", batch="b"))["items"]
    assert [counts[name] for name in ("complete", "running", "failed")] == [1, 1, 1198]
    assert await controller.uuids(["priority", ">", 0]) == [done, other]
    assert await controller.post("retry", batch="b") == {"changed": 1198}


async def test_a_long_poll_for_output_wakes_when_some_comes(controller):
    attempt = await controller.start(await controller.submit_one())
    path = f"/dispatch/v1/containers/{attempt.uuid}/output"
    poll = asyncio.create_task(controller.get(path, wait=60))
    assert await controller.get(path, wait=0.05) == b""
    await controller.store.report(Progress(attempt, output=b"news"))
    assert await poll == b"news"
