"""Uploads and kept outputs in the database: whose they are, and how long they last."""

import pytest
from sqlalchemy import func, select

from dispatch.controller import pruning, schema
from dispatch.controller.admission import parse_spec
from dispatch.controller.auth import Caller, Role
from dispatch.controller.errors import BadRequest
from dispatch.model.files import StoredFile
from dispatch.runner import parcels
from dispatch.runner.parcels import END, Entry, encoded
from tests.support.controller import MovableClock
from tests.support.settings import make_settings

DAY = 24 * 3600


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture
async def controller(open_controller, clock):
    async with open_controller(clock=clock) as served:
        yield served


async def stream(*items):
    for item in items:
        yield encoded(item)


async def succeed(controller, uuid, *items):
    attempt = await controller.start(uuid)
    assert await controller.store.keep_outputs(attempt, stream(*items, END)) == ""
    await controller.end(attempt)


async def read_input(controller, uuid, folder):
    pieces = [piece async for piece in controller.store.read_input(uuid, 0)]
    parcels.unpack(pieces, folder.joinpath)


async def prune_after(controller, clock, seconds):
    """Returns how many chunks of files are left."""
    clock.elapsed += seconds
    await pruning.prune(controller.store.database, retention=DAY)
    await controller.store.files.prune()
    count = select(func.count()).select_from(schema.bundle_data)
    return await controller.store.database.read(lambda sql: sql.scalar(count))


async def test_an_upload_lasts_as_long_as_a_container_that_uses_it(controller, clock):
    files = controller.store.files
    used = await files.add_bytes("", "used", b"used")
    await files.add_bytes("", "unused", b"unused")
    uuid = await controller.submit_one(input=f"it={used}")

    assert await prune_after(controller, clock, DAY / 2) == 2
    assert await prune_after(controller, clock, 9 * DAY) == 1
    assert await files.read_bytes("", used) == b"used"
    await controller.run(uuid)
    assert await prune_after(controller, clock, 2 * DAY) == 0


async def test_an_output_outlasts_retention_until_it_has_been_read(controller, clock, tmp_path):
    *members, gather = await controller.submit(
        {"name": "a", "array": "7-8", "command": ["true"], "output": "n"},
        {"command": ["true"], "input": "all/=from:a/n"},
    )
    for uuid, content in zip(members, (b"7", b"8"), strict=True):
        await succeed(controller, uuid, Entry("n", 1), content)

    assert await prune_after(controller, clock, 9 * DAY) == 2
    await read_input(controller, gather, tmp_path)
    assert [(tmp_path / it).read_text() for it in ("7/n", "8/n")] == ["7", "8"]
    assert await controller.store.files.outputs(members[0]) == [StoredFile("n", 1, "")]
    await controller.run(gather)
    assert await prune_after(controller, clock, 0) == 0


async def test_more_files_than_a_page_come_back_whole(controller, tmp_path):
    names = sorted(map(str, range(2100)))
    producer = await controller.submit_one(output="./")
    await succeed(
        controller, producer, *(it for n in names for it in (Entry(n, len(n)), n.encode()))
    )

    await read_input(
        controller, await controller.submit_one(input=f"d/=from:{producer}/"), tmp_path / "d"
    )

    assert sorted(it.read_text() for it in (tmp_path / "d").iterdir()) == names


async def test_an_upload_is_its_teams_own(controller):
    source = await controller.store.files.add_bytes("theirs", "it", b"private")

    status, reply = await controller.try_submit({"command": ["true"], "input": f"it={source}"})

    assert status == 400 and "there is no upload" in reply["errors"][0]


@pytest.mark.parametrize(
    ("parcel", "fault"),
    [
        (encoded(Entry("../it")) + END, "leads out of its folder"),
        (encoded(Entry("/it")) + END, "leads out of its folder"),
        (encoded(Entry("it", url="s3://other/it")) + END, "expected only a name"),
        (encoded(Entry("it", 9)) + END, "cut short"),
        (encoded(Entry("it", 2**30 + 1)), "more than the 1GiB"),
        (b'{"name": "it", "size": "9"}\n', "impossible values"),
        (b"just a file\n", "expected a line of JSON"),
    ],
)
async def test_a_bad_upload_is_refused(controller, parcel, fault):
    status, reply = await controller.send("POST", "/dispatch/v1/uploads", data=parcel)

    assert status == 400 and fault in reply["errors"][0]


async def test_a_vm_cannot_point_a_kept_output_at_another_url(controller):
    attempt = await controller.start(await controller.submit_one(output="it"))

    fault = await controller.store.keep_outputs(attempt, stream(Entry("it", url="s3://b/k"), END))

    assert fault == "it is not where it belongs"


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("s3://ours/reads/1", True),
        ("s3://theirs/reads", False),
        ("s3://ours/kept/outputs", False),
        ("s3://ours/", False),
        ("s3://ours/{index}", False),
    ],
)
def test_a_team_uses_only_its_buckets_and_never_the_services_storage(url, is_allowed):
    buckets = {it: {"URL": f"s3://{it}"} for it in ("ours", "theirs")}
    dispatch = {
        "Buckets": buckets,
        "Storage": "s3://ours/kept",
        "Teams": {"a": {"Buckets": ["ours"]}},
    }
    settings = make_settings(Dispatch=dispatch)
    caller = Caller("user", Role.USER, "a", "a", settings.dispatch.teams["a"])
    record = {"command": ["true"], "image": "any", "input": f"it={url}"}

    if is_allowed:
        assert parse_spec(record, settings, caller).inputs[0].source == url
    else:
        with pytest.raises(BadRequest, match="Buckets does not allow"):
            parse_spec(record, settings, caller)


def test_a_role_is_tried_only_if_named_and_never_on_loopback():
    def options(driver, **entry):
        buckets = {"it": {"URL": "s3://data", **entry}}
        settings = make_settings(
            Containers={"CloudVMs": {"Driver": driver}}, Dispatch={"Buckets": buckets}
        )
        return settings.buckets.logins(["s3://data/it"])["s3://data"]

    assert "env_auth" in options("ec2", UseRole=True)
    assert "env_auth" not in options("ec2") | options("loopback", UseRole=True)
