"""containers, show and cost."""

import csv
import json

import pytest

from dispatch.model.container import Cause
from dispatch.model.controller import Usage
from tests.support.controller import TRUE

HOSTILE = "[red]x\x1b[2J\nforged"


@pytest.fixture
async def history(controller):
    """One that succeeded, one that failed, one out of memory and one queued."""
    uuids = await controller.submit(
        TRUE | {"name": "align-1", "batch": "b", "vcpus": 1.5, "scratch": "1GB", "gpus": 1},
        TRUE | {"name": "=cmd(),2", "batch": "b", "priority": 7},
        TRUE | {"name": HOSTILE, "env": {"KEY": "marked-value"}},
        TRUE | {"batch": "b"},
    )
    await controller.run(uuids[0], seconds=30)
    await controller.run(uuids[1], 3, seconds=0.2)
    await controller.run(
        uuids[2], 137, cause=Cause.OUT_OF_MEMORY, detail="over 256MiB", seconds=9.8
    )
    await controller.store.record_usage([Usage("vm-1", "big", 3.6, 100, 10)])
    return uuids


def first_column(result):
    return [line.split()[0] for line in result.stdout.splitlines()[1:]]


async def test_the_queue_comes_from_the_scheduler_with_arvados_too(user, controller):
    record = await controller.record(await controller.submit_one(name=HOSTILE))
    user.queue = [{"container": record, "phase": "waiting", "scheduling_status": "at quota " * 30}]
    user.configure(services={"Controller": {"ExternalURL": "https://127.0.0.1:1"}})

    _, row = (await user("containers", color=True)).stdout.splitlines()
    assert row.startswith(f"{record['uuid']}  [red]x\\x1b[2J\\nforged")
    assert row.count("at quota") == 30
    assert json.loads((await user("containers", "--json")).stdout) == {"items": user.queue}

    refused = await user("containers", "--all")
    assert refused.exit_code == 2
    assert "needs the built-in controller" in refused.stderr


async def test_a_queue_that_the_scheduler_has_not_read_is_said_to_be_longer(user, controller):
    await controller.submit(TRUE | {"array": "1-1500"})

    assert "1,500 more are queued" in (await user("containers")).stderr


async def test_all_and_batch_choose_what_is_listed(user, history):
    assert first_column(await user("containers", "--all")) == history
    assert first_column(await user("containers", "--batch", "b")) == history[3:]
    listed = json.loads((await user("containers", "--all", "--batch", "b", "--json")).stdout)
    assert [record["exit_code"] for record in listed["items"]] == [0, 3, None]


async def test_failed_says_which_and_why(user, history):
    result = await user("containers", "--failed")
    _, exited, starved = result.stdout.splitlines()
    assert first_column(result) == history[1:3]
    assert exited.endswith("exit code 3")
    assert starved.endswith("out of memory: over 256MiB")
    assert "2 containers failed" in result.stderr


async def test_csv_is_a_workload_of_what_ran(user, history):
    result = await user("containers", "--all", "--csv")
    assert [",".join(row[:8]) for row in csv.reader(result.stdout.splitlines())] == [
        "submit_s,runtime_s,vcpus,ram_bytes,scratch_bytes,gpus,priority,kind",
        "0,30,2,268435456,1000000000,1,500,align-",
        "0,1,1,268435456,0,0,7,'=cmd(),",
        "0,10,1,268435456,0,0,500,[red]x\\x1b[J\\nforged",
    ]


async def test_show_tells_why_it_ended_where_and_at_what_cost(user, history):
    text = (await user("show", history[2], color=True)).stdout
    for fact in "out of memory: over 256MiB", "vm-1", "big", "$0.009800", "KEY", "\\x1b[2J":
        assert fact in text
    assert "marked-value" not in text
    record = json.loads((await user("show", history[2], "--json")).stdout)
    assert (record["state"], record["exit_code"]) == ("Complete", 137)


async def test_show_adds_why_it_waits_where_the_scheduler_knows(user, history):
    assert "Queued" in (await user("show", history[3])).stdout
    entry = {"phase": "waiting", "scheduling_status": "a VM is booting"}
    user.queue = [{"container": {"uuid": history[3]}, **entry}]
    assert "a VM is booting" in (await user("show", history[3])).stdout
    assert json.loads((await user("show", history[3], "--json")).stdout).items() > entry.items()


async def test_cost_shows_boot_and_idle_apart(user, history):
    rows = [line.split() for line in (await user("cost")).stdout.splitlines()]
    assert ["b", "$0.0302", "30%"] in rows
    assert ["big", "$0.0400", "$0.0100", "$0.0500", "$0.1000"] in rows
    assert json.loads((await user("cost", "--json")).stdout)["total"] == 0.1
    assert json.loads((await user("cost", "--batch", "b", "--json")).stdout)["total"] == 0.0302
