"""--after and --array, as the commands show them."""

import asyncio
import json

from dispatch.client import connection, routes
from tests.support.controller import TRUE
from tests.support.waiting import eventually

PIPELINE = """\
- {name: split, command: [split]}
- name: count
  array: 0-1
  command: [wc]
  after: split
- name: total
  command: [cat]
  after: [split, count]
"""


async def test_one_that_waits_says_for_what_and_a_retry_resumes_it(user, controller):
    uuids = (await user("submit", "-", "--batch", "p", input=PIPELINE)).stdout.split()
    split, first, _, total = uuids
    listing = (await user("containers")).stdout.splitlines()
    assert listing[1].split()[:4] == [first, "count[0]", "p", "waiting"]
    assert listing[3].endswith("waiting for split, count to succeed")

    await controller.run(split)
    shown = json.loads((await user("show", total, "--json")).stdout)
    assert (shown["state"], shown["phase"]) == ("Queued", "waiting")
    assert shown["scheduling_status"] == "waiting for 1 of split, count to succeed"

    await controller.run(first, exit_code=1)
    assert "dependency failed: count did not succeed" in (await user("show", total)).stdout
    steps = [
        "  split: 1/1 ended: 1 succeeded",
        "  count: 1/2 ended: 1 waiting, 1 failed",
        "  total: 1/1 ended: 1 cancelled",
    ]
    assert (await user("containers", "--batch", "p")).stderr.splitlines()[-3:] == steps
    assert (await user("retry", "--batch", "p")).stdout == "queued 2 containers again\n"

    await user("cancel", "--batch", "p")
    assert "  count: 2/2 ended: 2 cancelled\n" in (await user("wait", "--batch", "p")).stderr


async def test_an_unknown_name_is_refused_with_its_line_in_the_file(user, controller):
    result = await user("submit", "-", input=PIPELINE.replace("[split, count]", "cuont"))
    assert result.exit_code == 2
    assert "line 8: after: 'cuont' is no container's UUID" in result.stderr


async def test_run_follows_each_member_and_exits_as_the_first_that_failed(user, controller):
    run = asyncio.create_task(user("run", "--array", "1-3", "true"))
    uuids = await eventually(controller.uuids)
    for uuid, exit_code in zip(reversed(uuids), (4, 3, 0), strict=True):
        await controller.run(uuid, exit_code, output=b"%d" % exit_code)
    assert ((result := await run).exit_code, result.stdout) == (3, "034")

    detached = await user("run", "--detach", "--array", "0-1", "--after", uuids[0], "true")
    assert detached.stdout.split() == (await controller.uuids())[3:]


async def test_a_large_submission_goes_in_pieces_and_shows_progress(user, controller, monkeypatch):
    lines = f"{json.dumps(TRUE)}\n" * 100
    monkeypatch.setattr(connection, "PIECE", len(lines) // 4)

    result = await user("submit", "-", input=lines)

    assert (len(result.stdout.split()), result.stderr) == (100, "25% sent\n")


async def test_an_interrupted_cancel_says_how_to_finish(user, controller, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(routes, "change_batch", interrupted)
    await controller.submit(TRUE | {"batch": "b"})

    result = await user("cancel", "--batch", "b")

    assert result.exit_code == 1 and "run this again" in result.stderr


async def test_a_large_batch_is_cancelled_in_several_requests(user, controller, monkeypatch):
    monkeypatch.setattr(routes, "CHANGES_PER_REQUEST", 500)
    await controller.submit(TRUE | {"array": "1-1200", "batch": "b"})
    result = await user("cancel", "--batch", "b")
    assert result.stdout == "cancelled 1,200 containers\n"
    assert result.stderr == "500 so far, of at most 1,200\n"
    assert (await user("wait", "--batch", "b")).stdout == "1,200/1,200 ended: 1,200 cancelled\n"
    assert len((await user("containers", "--all")).stdout.splitlines()) == 1201
