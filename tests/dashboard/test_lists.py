"""What the dashboard reads from the store, on both databases."""

import shutil
import sqlite3
from pathlib import Path

import pytest

from dispatch.controller.browse import CONTAINER_SORTS
from dispatch.controller.engines import SQLITE_FILE
from dispatch.controller.pruning import prune
from dispatch.model.container import Cause
from tests.dashboard.conftest import TEAMS
from tests.support.controller import TRUE

STATUSES = ("waiting", "blocked", "running", "succeeded", "failed", "cancelled")


@pytest.fixture
async def history(open_history, database):
    async with open_history(TEAMS, database=database) as controller:
        yield controller


async def listed(history, **options):
    return [it["name"] for it in (await history.get("/dashboard/containers", **options))["items"]]


async def checked_counts(history):
    """The overview's counts, each of which must be the length of the list that it leads to."""
    overview = await history.get("/dashboard/overview")
    counts = [overview["counts"].get(status, 0) for status in STATUSES]
    assert counts == [len(await listed(history, status=status)) for status in STATUSES]
    for it in overview["failures"]:
        names = await listed(history, **{key: it[key] for key in ("batch", "cause", "exit_code")})
        assert len(names) == it["count"]
        assert {example["name"] for example in it["latest"]} == set(names)
    return counts


async def test_the_counts_follow_failure_cancel_retry_and_pruning(history):
    good, bad, slow, unwanted, *_ = await history.submit(
        *(TRUE | {"name": name} for name in ("good", "bad", "slow", "unwanted")),
        TRUE | {"name": "map", "array": "1-3", "after": "bad"},
        params={"batch": "b"},
    )
    assert await checked_counts(history) == [7, 3, 0, 0, 0, 0]

    await history.run(good)
    await history.run(bad, 3, detail='"cause":"cancelled"')
    await history.run(slow, None, cause=Cause.TIME_LIMIT)
    await history.post("cancel", uuids=[unwanted])
    assert await checked_counts(history) == [0, 0, 0, 1, 5, 1]
    steps = (await history.get("/dashboard/batch", batch="b"))["steps"]
    assert {it["step"]: it["counts"] for it in steps}["unwanted"] == {"cancelled": 1}
    assert await listed(history, batch="b", step="map") == ["map"] * 3

    await history.post("retry", uuids=[bad])
    await history.start(bad)
    assert await checked_counts(history) == [3, 3, 1, 1, 1, 1]

    await prune(history.store.database, retention=0)
    assert await checked_counts(history) == [3, 3, 1, 0, 0, 0]


async def test_a_search_takes_its_text_as_written_in_any_case(history):
    names = ["50%", "500", "a_b", "axb", "back\\slash", "Étude", "ÉTUDE-2"]
    await history.submit(*(TRUE | {"name": name} for name in names))

    for text, found in {"0%": ["50%"], "A_": ["a_b"], "\\": ["back\\slash"], "\0": []}.items():
        assert await listed(history, q=text) == found
    assert await listed(history, q="étude") == ["Étude", "ÉTUDE-2"]


async def test_every_column_sorts_both_ways(history):
    a, b = await history.submit(
        TRUE | {"name": "a", "batch": "x", "priority": 1}, TRUE | {"name": "B", "batch": "y"}
    )
    await history.run(a, 1, seconds=1)
    await history.run(b, 0, seconds=2)

    for column in CONTAINER_SORTS:
        assert await listed(history, sort=column) == ["a", "B"], column
        assert await listed(history, sort=f"-{column}") == ["B", "a"], column


async def test_a_bad_option_is_named(history):
    for name, value in [("sort", "size"), ("page", "0"), ("status", "x"), ("exit_code", "9" * 30)]:
        status, reply = await history.send("GET", "/dashboard/containers", params={name: value})

        assert status == 400 and reply["errors"][0].startswith(name)


async def test_the_failures_of_the_first_release_are_counted(open_history, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data/controller-v1.db", tmp_path / SQLITE_FILE)

    async with open_history() as history:
        assert await checked_counts(history) == [1, 0, 1, 1, 1, 1]


async def test_the_overview_costs_the_same_however_long_the_queue(open_history, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counting_connect(*args, **options):
        connection = connect(*args, **options)
        connection.set_progress_handler(lambda: steps.append(1), 100)
        return connection

    async def steps_after_adding(count):
        first = await history.submit_one()
        for cause in await history.submit_one(), first:
            await history.submit(TRUE | {"array": f"1-{count}", "after": cause})
        await history.run(first, 1)
        before = len(steps)
        await history.get("/dashboard/overview")
        return len(steps) - before

    monkeypatch.setattr(sqlite3, "connect", counting_connect)
    async with open_history() as history:
        at_first = await steps_after_adding(600)
        assert 0 < await steps_after_adding(6000) < at_first * 1.5
