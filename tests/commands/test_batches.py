"""wait, cancel and retry."""

import asyncio
import os
import pty

import pytest

from tests.support.controller import TRUE


@pytest.mark.parametrize("by_batch", [False, True])
async def test_wait_fails_until_a_retry_has_succeeded(user, controller, by_batch):
    good, bad = await controller.submit(TRUE, TRUE, params={"batch": "b"})
    await controller.submit_one()
    which = ["--batch", "b"] if by_batch else [good, bad, good]

    process = await user.spawn("wait", *which)
    assert await process.stderr.readline() == b"0/2 ended: 2 waiting\n"
    await controller.run(good)
    await controller.run(bad, exit_code=1)
    output, errors = await process.communicate()
    assert (process.returncode, output) == (1, b"2/2 ended: 1 succeeded, 1 failed\n")
    assert b"dispatch containers --failed" in errors

    assert (await user("retry", *which)).stdout == "queued 1 container again\n"
    await controller.run(bad)
    assert (await user("wait", *which)).exit_code == 0


async def test_a_cancelled_container_that_is_still_stopping_is_not_retried(user, controller):
    uuid = await controller.submit_one(priority=7)
    await controller.store.lock(uuid)
    await user("cancel", uuid)
    result = await user("retry", uuid)
    assert result.stdout == "queued 0 containers again\n"
    assert "is stopping" in result.stderr
    assert ["Priority", "7"] in map(str.split, (await user("show", uuid)).stdout.splitlines())


async def test_thousands_can_be_named_at_once(user, controller):
    uuids = await controller.submit(*[TRUE] * 2100)
    assert (await user("cancel", *uuids)).stdout == "cancelled 2,100 containers\n"
    result = await user("wait", *uuids)
    assert (result.exit_code, result.stdout) == (1, "2,100/2,100 ended: 2,100 cancelled\n")


async def test_wait_draws_a_bar_on_a_terminal(user, controller, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    done, pending = await controller.submit(TRUE, TRUE)
    await controller.run(done)
    screen, terminal = pty.openpty()
    process = await user.spawn("wait", done, pending, stderr=terminal)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:  # noqa: PTH123
        seen = b""
        while b"1/2 ended" not in seen:
            seen += await asyncio.to_thread(shown.read, 4096)
        await controller.run(pending)
        assert await process.wait() == 0
    assert "━".encode() in seen


@pytest.mark.parametrize("command", ["wait", "cancel", "retry"])
@pytest.mark.parametrize("args", [[], ["some-uuid", "--batch", "b"]])
async def test_either_uuids_or_a_batch_must_be_named(user, command, args):
    assert (await user(command, *args)).exit_code == 2
