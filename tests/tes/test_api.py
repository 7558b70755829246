"""The five calls, on both kinds of database, with the test in the dispatcher's place."""

import json

import aiohttp
import pytest

from dispatch.model.container import Cause, Ending, ExecutorRun
from dispatch.model.controller import Progress
from tests.support.controller import MANAGEMENT, ROOT, serve_controller

TASKS = "/ga4gh/tes/v1/tasks"
TRUE = {"image": "alpine", "command": ["true"]}
SECTIONS = {
    "Containers": {"RuntimeEngine": "podman"},
    "Dispatch": {"Secrets": {"KEY": "hush"}, "Teams": {"ours": {}, "theirs": {}}},
}


@pytest.fixture
async def tes(tmp_path, database):
    async with serve_controller(tmp_path, database=database, **SECTIONS) as served:
        yield served


@pytest.fixture
async def on_sqlite(tmp_path):
    async with serve_controller(tmp_path, **SECTIONS) as served:
        yield served


async def create(tes, token=ROOT, **fields):
    status, reply = await tes.send("POST", TASKS, token, json={"executors": [TRUE], **fields})
    assert status == 200, reply
    return reply["id"]


async def refusal(tes, token=ROOT, **fields):
    status, reply = await tes.send("POST", TASKS, token, json={"executors": [TRUE], **fields})
    assert status == 400, reply
    return "\n".join(reply["errors"])


async def listed(tes, query="", token=ROOT):
    status, reply = await tes.send("GET", f"{TASKS}?{query}", token)
    assert status == 200, reply
    return [task["id"] for task in reply["tasks"]]


async def state(tes, uuid):
    return (await tes.get(f"{TASKS}/{uuid}"))["state"]


async def test_a_task_is_a_container_with_its_resources(tes):
    parameters = {"GPU-Count": "2", "vram": "16GiB", "time_limit": "2h", "secret": "KEY"}
    resources = {"cpu_cores": 4, "ram_gb": 0.5, "disk_gb": 10, "preemptible": True}
    uuid = await create(
        tes,
        name="align",
        resources={**resources, "backend_parameters": parameters},
        tags={"root_workflow_id": "run-1", "parent_workflow_id": None},
    )

    record = await tes.record(uuid)
    needs = record["runtime_constraints"]
    assert (needs["vcpus"], needs["ram"]) == (4, 2**29)
    assert (needs["gpu"]["device_count"], needs["gpu"]["vram"]) == (2, 16 * 2**30)
    assert record["mounts"]["/tmp"]["capacity"] == 10 * 2**30
    assert record["scheduling_parameters"] == {"preemptible": True}
    assert (record["name"], record["batch"]) == ("align", "run-1")
    assert (record["time_limit"], record["secrets"]) == (7200, ["KEY"])


async def test_a_tag_may_ask_for_gpus_and_nulls_mean_the_default(on_sqlite):
    resources = {"cpu_cores": 0, "ram_gb": None}
    uuid = await create(on_sqlite, tags={"gpus": "1"}, resources=resources, inputs=None, id="mine")

    needs = (await on_sqlite.record(uuid))["runtime_constraints"]
    assert (needs["vcpus"], needs["ram"], needs["gpu"]["device_count"]) == (1, 2**28, 1)


async def test_an_unknown_parameter_is_dropped_with_a_warning_or_refused_if_strict(on_sqlite):
    resources = {"backend_parameters": {"VmSize": "big", "retries": "1"}}
    uuid = await create(on_sqlite, resources=resources)

    task = await on_sqlite.get(f"{TASKS}/{uuid}", view="FULL")
    assert task["resources"]["backend_parameters"] == {"retries": "1"}
    assert "VmSize: not supported" in task["logs"][0]["system_logs"][0]
    strict = {**resources, "backend_parameters_strict": True}
    assert "VmSize: not supported" in await refusal(on_sqlite, resources=strict)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (Ending(Cause.EXIT, 0), "COMPLETE"),
        (Ending(Cause.EXIT, 3), "EXECUTOR_ERROR"),
        (Ending(Cause.OUT_OF_MEMORY, 137), "EXECUTOR_ERROR"),
        (Ending(Cause.TIME_LIMIT, 0), "SYSTEM_ERROR"),
        (Ending(Cause.BAD_IMAGE, None, "there is no such image"), "SYSTEM_ERROR"),
        (Ending(Cause.VM_LOST, None), "QUEUED"),
    ],
)
async def test_the_state_follows_the_container(tes, ending, expected):
    uuid = await create(tes)
    states = [await state(tes, uuid)]
    await tes.store.lock(uuid)
    states.append(await state(tes, uuid))
    attempt = (await tes.store.job(uuid)).attempt
    for progress in Progress(attempt, started=True), Progress(attempt, ending=ending):
        await tes.store.report(progress)
        states.append(await state(tes, uuid))

    assert states == ["QUEUED", "INITIALIZING", "RUNNING", expected]
    assert await listed(tes, f"state={expected}") == [uuid]
    [log] = (await tes.get(f"{TASKS}/{uuid}", view="FULL"))["logs"]
    assert (ending.cause in "".join(log["system_logs"])) == (expected != "COMPLETE")


async def test_a_cancel_ends_what_has_not_ended_and_may_be_repeated(tes):
    waiting, running, done = [await create(tes) for _ in range(3)]
    attempt = await tes.start(running)
    await tes.run(done)
    for uuid in (waiting, running, done) * 2:
        assert await tes.send("POST", f"{TASKS}/{uuid}:cancel") == (200, {})

    assert await state(tes, running) == "RUNNING"
    await tes.end(attempt, 143, Cause.CANCELLED)
    assert await listed(tes, "state=CANCELED") == [running, waiting]
    assert await state(tes, done) == "COMPLETE"


async def test_each_view_adds_to_the_one_before_and_the_log_is_the_latest_attempts(tes):
    executors = [TRUE | {"env": {"A": "b"}}, TRUE | {"ignore_error": True}]
    uuid = await create(tes, name="two", description="é", executors=executors)
    await tes.run(uuid, None, b"lost", cause=Cause.VM_LOST)
    attempt = await tes.start(uuid, b"one\ntwo\xff")
    runs = ExecutorRun(0, 1, 0, 0, 4), ExecutorRun(1, 2.5, 9, 4, 8)
    await tes.store.report(Progress(attempt, executors=runs))
    await tes.end(attempt)

    minimal, basic, full = [
        await tes.get(f"{TASKS}/{uuid}", view=view) for view in ("", "basic", "FULL")
    ]
    assert minimal == {"id": uuid, "state": "COMPLETE"}
    assert (basic["name"], basic["description"], basic["executors"]) == ("two", "é", executors)
    [log] = basic["logs"]
    assert "system_logs" not in log and log["metadata"]["attempt"] == "2"
    assert log["logs"][1] == {
        "start_time": "1970-01-01T00:00:01.000000Z",
        "end_time": "1970-01-01T00:00:02.500000Z",
        "exit_code": 9,
    }
    assert [it["stdout"] for it in full["logs"][0]["logs"]] == ["one\n", "two\ufffd"]
    assert full["logs"][0]["system_logs"][0].startswith("attempt 1: vm_lost")
    assert (await tes.get(TASKS, view="FULL"))["tasks"] == [full]


async def test_pages_hold_each_task_once_while_others_are_created(tes):
    uuids = [await create(tes) for _ in range(5)]
    await tes.submit_one(image="alpine")  # not a task

    pages, token = [], ""
    while token is not None:
        page = await tes.get(TASKS, page_size=2, page_token=token)
        pages.append([task["id"] for task in page["tasks"]])
        token = page.get("next_page_token")
        await create(tes)

    assert pages == [uuids[:2:-1], uuids[2:0:-1], uuids[:1]]


async def test_filters_take_text_as_it_is(tes):
    plain = await create(tes, name="ab", tags={"foo": "bar", "baz": "bat"})
    odd = await create(tes, name="a%_'", tags={"foo": ""})
    capital = await create(tes, name="Ab")

    assert await listed(tes, "name_prefix=a") == [odd, plain]
    assert await listed(tes, "name_prefix=a%25") == [odd]
    assert await listed(tes, "name_prefix=") == [capital, odd, plain]
    assert await listed(tes, "tag_key=foo") == [odd, plain]
    assert await listed(tes, "tag_key=foo&tag_value=bar&tag_key=baz&tag_value=") == [plain]
    assert await listed(tes, "tag_key=foo&tag_value=bat") == []
    assert await listed(tes, "tag_key=foo&state=RUNNING") == []


async def test_a_bad_query_is_refused_by_name(on_sqlite):
    queries = "view=ALL state=DONE page_size=2048 page_size=-1 page_token=x tag_value=a"
    for query in [*queries.split(), "name_prefix=%00", f"page_token={2**63}"]:
        status, reply = await on_sqlite.send("GET", f"{TASKS}?{query}")

        assert status == 400 and query.partition("=")[0] in reply["errors"][0]


async def test_a_bad_task_is_refused_with_the_place_of_its_fault(on_sqlite):
    faults = {
        "executors: ": {"executors": []},
        "executors.1.image: ": {"executors": [TRUE, {"command": ["true"]}]},
        "executors.0.command: ": {"executors": [TRUE | {"command": "true"}]},
        "executors.0.command.0: ": {"executors": [TRUE | {"command": ["a\0"]}]},
        "executors.0.stdout: expected an absolute": {"executors": [TRUE | {"stdout": "out"}]},
        "executors.0.env": {"executors": [TRUE | {"env": {"A=": "b"}}]},
        "volumes.0: ": {"volumes": ["/a/../.."]},
        "volumes.1: ": {"volumes": ["/a", "/."]},
        "inputs.0: expected url or content": {"inputs": [{"path": "/a"}]},
        "outputs.0: expected a path_prefix": {
            "outputs": [{"path": "/out/*", "path_prefix": "/ou", "url": "s3://bucket"}]
        },
        "resources.backend_parameters.optional_outputs: ": {"tags": {"optional_outputs": "maybe"}},
        "resources.ram_gb: ": {"resources": {"ram_gb": 1e-9}},
        "resources.cpu_cores: ": {"resources": {"cpu_cores": 10**9}},
        "resources.backend_parameters.gpus: ": {"resources": {"backend_parameters": {"gpu": "x"}}},
        "volume: unknown field; did you mean volumes?": {"volume": []},
    }
    for fault, fields in faults.items():
        assert (await refusal(on_sqlite, **fields)).startswith(fault)
    for body in b"", b"[]", b"{", b"\xff", b"[" * 10**5, b'{"name": "\\ud800"}':
        assert (await on_sqlite.send("POST", TASKS, data=body))[0] == 400
    assert await listed(on_sqlite) == []


async def test_a_task_may_begin_with_a_byte_order_mark(on_sqlite):
    body = json.dumps({"executors": [TRUE]}).encode("utf-8-sig")

    assert (await on_sqlite.send("POST", TASKS, data=body))[0] == 200


async def test_paths_need_a_container_engine(tmp_path):
    async with serve_controller(tmp_path) as tes:
        await create(tes)

        assert await refusal(tes, volumes=["/a"]) == "volumes: needs RuntimeEngine docker or podman"


async def test_only_a_task_has_executors_and_only_a_task_is_found(on_sqlite):
    status, reply = await on_sqlite.try_submit(TRUE | {"volumes": ["/a"]})
    assert (status, reply["errors"]) == (400, ["line 1: volumes: unknown field"])

    uuid = await on_sqlite.submit_one(image="alpine")
    assert (await on_sqlite.send("GET", f"{TASKS}/{uuid}"))[0] == 404
    assert (await on_sqlite.send("POST", f"{TASKS}/{uuid}:cancel"))[0] == 404
    assert (await on_sqlite.record(uuid))["state"] == "Queued"


async def test_a_team_has_only_its_own_tasks_and_secrets(tes):
    ours, theirs = await tes.token("ours"), await tes.token("theirs")
    uuid = await create(tes, theirs)

    assert (await listed(tes, token=ours), await listed(tes, token=theirs)) == ([], [uuid])
    assert (await tes.send("GET", f"{TASKS}/{uuid}", ours))[0] == 404
    assert (await tes.send("POST", f"{TASKS}/{uuid}:cancel", ours))[0] == 404
    assert await state(tes, uuid) == "QUEUED"
    secret = {"backend_parameters": {"secret": "KEY"}}
    assert "Teams.ours.Secrets does not allow" in await refusal(tes, ours, resources=secret)


async def test_variables_are_only_for_those_who_may_submit(on_sqlite):
    tes = on_sqlite
    user, viewer = await tes.token("ours"), await tes.token("ours", "viewer")
    uuid = await create(tes, user, executors=[TRUE | {"env": {"A": "private"}}])

    for token in user, viewer, MANAGEMENT:
        for path in TASKS, f"{TASKS}/{uuid}":
            assert ("private" in str(await tes.get(path, token, view="FULL"))) == (token == user)
        assert "private" not in str(await tes.get(f"/arvados/v1/containers/{uuid}", token))


async def test_both_prefixes_are_served_and_take_a_basic_login(on_sqlite):
    login = {"Authorization": aiohttp.encode_basic_auth("anyone", ROOT)}
    for prefix in "/ga4gh/tes/v1", "/v1":
        status, info = await on_sqlite.send("GET", f"{prefix}/service-info", None, login)

        assert (status, info["type"]["artifact"], info["type"]["version"]) == (200, "tes", "1.1.0")
        assert "gpus" in info["tesResources_backend_parameters"]
        assert (await on_sqlite.send("GET", f"{prefix}/tasks", None))[0] == 401
    assert set(await on_sqlite.get("/v1/tasks/service-info")) == {"name", "doc", "storage"}


async def test_inline_content_is_as_private_as_variables(tes, capsys):
    user, viewer = await tes.token("ours"), await tes.token("ours", "viewer")
    inputs = [
        {"path": "/script", "content": "private\0é"},
        {"path": "/empty", "content": ""},
        {"path": "/signed", "url": "http://127.0.0.1/file?signature=private"},
    ]
    uuid = await create(tes, user, inputs=inputs)

    assert (await tes.get(f"{TASKS}/{uuid}", user, view="FULL"))["inputs"] == inputs
    assert "content" not in (await tes.get(f"{TASKS}/{uuid}", user, view="BASIC"))["inputs"][0]
    for token in viewer, MANAGEMENT:
        assert "private" not in str(await tes.get(TASKS, token, view="FULL"))
    assert "private" not in str(await tes.record(uuid)) + capsys.readouterr().out


async def test_a_path_of_the_services_machine_must_be_allowed_to_the_caller(tmp_path):
    for name in "local/ours/file", "local/other", "local-not/file":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    local = tmp_path / "local"
    (local / "ours/link").symlink_to(tmp_path / "local-not")
    dispatch = {"TES": {"LocalPaths": local}, "Teams": {"ours": {"LocalPaths": local / "ours"}}}
    faults = {
        f"{local}/other": "not under Dispatch.Teams.ours.LocalPaths",
        f"{local}-not/file": "not under Dispatch.TES.LocalPaths",
        f"file://{local}/../local-not/file": "not under Dispatch.TES.LocalPaths",
        f"{local}/ours/link/file": "not under Dispatch.TES.LocalPaths",
        "ours/file": "expected s3://",
        "ftp://127.0.0.1/file": "expected s3://",
        "from:other/file": "expected s3://",
        "s3://bucket/file": "Buckets",
    }
    (local / "state").mkdir()
    async with serve_controller(local / "state", **SECTIONS | {"Dispatch": dispatch}) as tes:
        user = await tes.token("ours")
        for field in "inputs", "outputs":
            await create(tes, user, **{field: [{"path": "/d/f", "url": f"{local}/ours/file"}]})
            for url, fault in faults.items():
                said = await refusal(tes, user, **{field: [{"path": "/d/f", "url": url}]})
                assert said.startswith(field) and fault in said
            for url in local, local / "state/controller.db":
                said = await refusal(tes, **{field: [{"path": "/d/f", "url": str(url)}]})
                assert "overlaps Dispatch.StateDirectory" in said
        for url, fault in (local / "none", "No such file"), (local / "ours", "leads out"):
            assert fault in await refusal(tes, inputs=[{"path": "/d", "url": str(url)}])
