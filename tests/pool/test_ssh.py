"""Ssh, against a real OpenSSH server."""

import asyncio
import os
import random
import signal

import asyncssh
import pytest

from dispatch.backends import ssh as ssh_module
from dispatch.backends.ssh import Ssh
from dispatch.model.cloud import SECRET_COPY, SECRET_FILE
from dispatch.model.host import HostRefused, HostUnreachable
from tests.support.waiting import eventually

ASK = f"cat {SECRET_FILE}"


async def test_the_secret_is_asked_for_first_and_once(sshd):
    ssh = sshd.ssh()
    replies = await asyncio.gather(ssh.run("echo one"), ssh.run("echo two"))
    assert replies == [b"one\n", b"two\n"]
    assert sshd.commands()[0] == ASK
    assert sshd.commands().count(ASK) == 1


@pytest.mark.parametrize("shown", ["another", "", "{secret}\n", "{secret}0", None])
async def test_a_host_without_the_secret_is_sent_nothing_else(sshd, shown):
    if shown is None:
        sshd.path(SECRET_FILE).unlink()
    else:
        sshd.path(SECRET_FILE).write_text(shown.format(secret=sshd.secret))
    ssh = sshd.ssh()
    for call in (ssh.run, ssh.open):
        with pytest.raises(HostUnreachable, match="instance secret") as failure:
            await call("echo token")
        assert sshd.secret not in str(failure.value)
    assert set(sshd.commands()) - {f"cat {SECRET_COPY}"} == {ASK}


async def test_an_empty_secret_never_matches(sshd):
    sshd.path(SECRET_FILE).write_text("")
    with pytest.raises(HostUnreachable, match="no secret"):
        await sshd.ssh(secret="").run("true")
    assert sshd.commands() == []


async def test_a_proved_key_still_counts_after_a_reboot_and_a_new_one_must_prove_itself(sshd):
    ssh = sshd.ssh()
    connection = await ssh.connect()
    sshd.reboot()
    await connection.wait_closed()
    assert await ssh.run("echo back") == b"back\n"

    connection = await ssh.connect()
    sshd.change_host_key()
    sshd.reboot()
    await connection.wait_closed()
    with pytest.raises(HostUnreachable, match="instance secret"):
        await ssh.run("echo token")
    assert "echo token" not in sshd.commands()

    sshd.path(SECRET_FILE).write_text(sshd.secret)
    assert await ssh.run("echo again") == b"again\n"


async def test_a_refused_key_and_a_closed_port_are_told_apart(sshd):
    stranger = asyncssh.generate_private_key("ssh-ed25519")
    with pytest.raises(HostUnreachable, match="Permission denied"):
        await Ssh(sshd.address, sshd.port, sshd.user, stranger, sshd.secret).run("true")
    sshd.stop()
    with pytest.raises(HostUnreachable, match=f"{sshd.port}: Connection refused"):
        await sshd.ssh().run("true")


async def test_bytes_pass_unchanged_and_input_always_ends(sshd):
    ssh = sshd.ssh()
    data = random.Random(1).randbytes(5_000_000)
    assert await ssh.run("cat", data) == data
    assert await ssh.run("cat") == b""
    assert await ssh.run("echo unread", data) == b"unread\n"


async def test_a_failure_carries_its_status_and_harmless_words(sshd):
    ssh = sshd.ssh()
    with pytest.raises(HostRefused) as failure:
        await ssh.run(r"printf 'no\033[2J\nway\377' >&2; exit 3")
    assert str(failure.value) == "exit status 3: no [2J way\ufffd"
    with pytest.raises(HostRefused, match="exit status 1: degraded"):
        await ssh.run("echo degraded; exit 1")
    with pytest.raises(HostRefused, match="signal 9"):
        await ssh.run("kill -9 $$")


@pytest.mark.parametrize("last", ["sleep 600", "sleep 600 & exit 0"])
async def test_a_cut_reply_is_no_reply(sshd, last):
    ssh = sshd.ssh()
    call = asyncio.create_task(ssh.run(f"echo half; touch said; {last}"))
    await eventually((sshd.root / "said").exists)
    await ssh.run("true")
    sshd.cut()
    with pytest.raises(HostUnreachable):
        await call
    assert await ssh.run("echo whole") == b"whole\n"


@pytest.mark.parametrize("allowed", [10, 3])
async def test_forty_commands_wait_their_turn_beside_a_long_lived_channel(make_sshd, allowed):
    sshd = make_sshd(options={"MaxSessions": allowed})
    ssh = sshd.ssh()
    channel = await ssh.open("cat")
    replies = await asyncio.gather(*(ssh.run(f"echo {n}") for n in range(40)))
    assert [int(reply) for reply in replies] == list(range(40))
    assert len(sshd.commands()) == 42
    channel.stdin.write(b"still here\n")
    assert await channel.stdout.readline() == b"still here\n"


async def test_a_hung_command_gives_its_channel_back(make_sshd):
    ssh = make_sshd(options={"MaxSessions": 1}).ssh()
    with pytest.raises(HostUnreachable, match="timed out"):
        await ssh.run("sleep 600", timeout=0.5)
    assert await ssh.run("echo free") == b"free\n"


@pytest.mark.parametrize("command", ["cat /dev/zero", "cat /dev/zero >&2"])
async def test_endless_output_is_refused(sshd, command):
    with pytest.raises(HostUnreachable, match="passed 16 MiB"):
        await sshd.ssh().run(command)


async def test_keepalives_find_a_frozen_host(sshd, monkeypatch):
    monkeypatch.setattr(ssh_module, "KEEPALIVE_INTERVAL", 1)
    channel = await sshd.ssh().open("cat")
    sshd.signal_connections(signal.SIGSTOP)
    with pytest.raises(asyncssh.ConnectionLost):
        await channel.stdout.read()


async def test_closing_ends_calls_with_an_error_not_a_cancellation(sshd):
    sshd.path(SECRET_FILE).unlink()
    os.mkfifo(sshd.path(SECRET_FILE))  # reading it hangs
    ssh = sshd.ssh()
    call = asyncio.create_task(ssh.run("true"))
    await eventually(sshd.commands)
    ssh.close()
    with pytest.raises(HostUnreachable, match="closed"):
        await call
