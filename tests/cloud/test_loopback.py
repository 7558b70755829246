"""The loopback cloud: real endpoints, real processes, and a server that may be killed."""

import asyncio
import fcntl
import json
import os
import random
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import asyncssh
import pytest

from dispatch.backends.ssh import Ssh
from dispatch.cloud.drivers import make_cloud
from dispatch.model.cloud import SECRET_FILE, CloudError, Order
from dispatch.model.host import HostRefused, HostUnreachable
from dispatch.model.resources import InstanceType
from tests.support.loopback import Loopback, path_on, processes
from tests.support.podman import podman  # noqa: F401
from tests.support.programs import free_port
from tests.support.settings import make_settings
from tests.support.waiting import eventually

KEY = asyncssh.generate_private_key("ssh-ed25519")
PUBLIC_KEY = KEY.export_public_key().decode()
USER_DATA = f"#!/bin/sh\numask 0177 && printf secret >'{SECRET_FILE}'\n"
DETACHED = "setsid sleep 600 >/dev/null 2>&1 &"


def order(set_id="ours", **changes):
    small = InstanceType("small", "t.small", vcpus=2, ram=1 << 30, price=0.1)
    tags = {"ArvadosInstanceSetID": set_id}
    return replace(Order(secrets.token_hex(16), small, tags, USER_DATA, PUBLIC_KEY), **changes)


def cloud_in(state):
    return make_cloud(make_settings(Dispatch={"StateDirectory": state}), "ours")


def server_has_exited(outside):
    with (outside.directory / "server.lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def outside(state):
    with Loopback(state) as outside:
        yield outside


@pytest.fixture
async def cloud(state, outside):
    cloud = cloud_in(state)
    yield cloud
    await cloud.close()


@pytest.fixture
async def login():
    clients = []

    async def login(vm, user="root"):
        clients.append(ssh := Ssh(vm.address, vm.ssh_port, user, KEY, "secret"))

        async def booted():
            try:
                return await ssh.connect()
            except HostUnreachable:
                return False

        await eventually(booted)
        return ssh

    yield login
    for client in clients:
        client.close()


async def test_listing_nothing_creates_nothing(cloud, state):
    assert await cloud.list() == []
    assert not state.exists()


async def test_listings_honour_token_set_id_and_tags(cloud):
    ours = order()
    first, second = await asyncio.gather(cloud.create(ours), cloud.create(ours))
    await cloud.create(order("theirs"))
    assert await cloud.list() == [first] == [second]
    assert await cloud.count_strangers() == 1

    await cloud.set_tags(first.id, {"Colour": "red"})
    assert (await cloud.list())[0].tags == {"ArvadosInstanceSetID": "ours", "Colour": "red"}
    with pytest.raises(CloudError, match="no VM lo-0"):
        await cloud.set_tags("lo-0", {})
    await cloud.destroy("lo-0")


async def test_vms_share_no_address_key_or_private_path(cloud, login, tmp_path):
    same = order()
    with Loopback(tmp_path / "other"):
        vms = [await cloud.create(same), await cloud_in(tmp_path / "other").create(same)]
        one, other = [await login(vm) for vm in vms]
        assert vms[0].id != vms[1].id and vms[0].address != vms[1].address
        assert len({(await ssh.connect()).get_server_host_key() for ssh in (one, other)}) == 2
        await one.run("mkdir /var/lib/dispatch-runner /tmp/arvados-crunch-run")
        await other.run("! test -e /var/lib/dispatch-runner -o -e /tmp/arvados-crunch-run")


async def test_only_the_orders_key_is_let_in(cloud):
    vm = await cloud.create(order())
    stranger = asyncssh.generate_private_key("ssh-ed25519")
    with pytest.raises(HostUnreachable, match="Permission denied"):
        await Ssh(vm.address, vm.ssh_port, "root", stranger, "secret").run("true")
    with pytest.raises(CloudError, match="public key"):
        await cloud.create(order(public_key="nonsense"))
    assert await cloud.list() == [vm]


@pytest.mark.parametrize("state_name", ['it\'s "my" $state: é', "long" * 40])
async def test_any_state_directory_will_do(tmp_path, login, state_name):
    with Loopback(tmp_path / state_name) as outside:
        ssh = await login(await cloud_in(tmp_path / state_name).create(order()), user="crunch")
        assert await ssh.run(shlex.join(["sh", "-c", f"cat '{SECRET_FILE}'"])) == b"secret"
        [vm] = outside.list()
        assert path_on(vm, SECRET_FILE).resolve().is_relative_to(outside.directory)
    assert not os.path.lexists(vm.root)


async def test_processes_get_a_clean_environment_and_our_python(cloud, login, monkeypatch):
    monkeypatch.setenv("CLOUD_PASSWORD", "hunter2")
    monkeypatch.setenv("CONTAINERS_CONF", "/some/conf")
    vm = await cloud.create(order())
    ssh = await login(vm)
    seen = (await ssh.run("env; tr '\\0' '\\n' </proc/$PPID/environ")).decode().splitlines()
    assert "CLOUD_PASSWORD=hunter2" not in seen
    assert {f"DISPATCH_INSTANCE_ID={vm.id}", f"DISPATCH_LOOPBACK_ADDRESS={vm.address}"} < set(seen)
    assert "CONTAINERS_CONF=/some/conf" in seen
    python = (await ssh.run("command -v python3")).decode().strip()
    assert Path(python).samefile(sys.executable)


async def test_channels_behave_as_sshds_do(cloud, login):
    ssh = await login(await cloud.create(order()))
    data = random.Random(1).randbytes(8_000_000)
    assert await ssh.run("cat", data) == data
    assert await ssh.run("echo unread", data) == b"unread\n"
    assert await ssh.run("(sleep 0.1; echo late) & echo early") == b"early\nlate\n"
    with pytest.raises(HostRefused, match="exit status 3: no"):
        await ssh.run("echo no >&2; exit 3")
    with pytest.raises(HostRefused, match="signal 15"):
        await ssh.run("kill $$")
    channel = await ssh.open("cat")
    for line in (b"one\n", b"two\n"):
        channel.stdin.write(line)
        assert await channel.stdout.readline() == line


async def test_destroy_asks_nicely_then_ends_every_process_of_that_vm(
    cloud, outside, login, tmp_path
):
    doomed, spared = await cloud.create(order()), await cloud.create(order())
    record = outside.list()[0]
    await (await login(spared)).run(DETACHED)
    ssh = await login(doomed)
    scripts = [
        f"trap 'touch {tmp_path}/tidied; exit' TERM; echo $$; sleep 600 & wait",
        "trap '' TERM; echo $$; exec sleep 600",
        "env -i setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 600' & wait",
        "DISPATCH_INSTANCE_ID=renamed setsid sh -c 'echo $$; exec sleep 600' &",
    ]
    pids = {int(await (await ssh.open(script)).stdout.readline()) for script in scripts}
    assert pids <= set(processes(record))

    await cloud.destroy(doomed.id)
    await eventually(lambda: outside.ids() == [spared.id])
    assert not any(map(is_alive, pids))
    assert (tmp_path / "tidied").exists()
    assert not Path(record.root).exists()
    assert processes(*outside.list())
    with pytest.raises(HostUnreachable):
        await ssh.run("true")


def is_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


async def test_staged_faults(cloud, outside, login):
    vm = await cloud.create(order())
    ssh = await login(vm)
    channel = await ssh.open("echo up; exec sleep 600")
    await channel.stdout.readline()
    [record] = outside.list()
    with outside.unreachable(vm.id):
        await channel.wait_closed()
        with pytest.raises(HostUnreachable):
            await ssh.run("true")
    assert await ssh.run("echo back") == b"back\n"
    assert processes(record)

    outside.crash(vm.id)
    assert processes(record) == []


async def test_a_crash_ends_a_container_and_podman_knows_it(podman, cloud, outside, login):  # noqa: F811
    vm = await cloud.create(order())
    ssh = await login(vm)
    # catatonit adopts orphans, as the runner does, which makes podman's monitor one of the VM's.
    engine = f"catatonit -- podman run --pull=never --network=none {podman.image}"
    await (await ssh.open(f"{engine} sh -c 'echo up; sleep 600'")).stdout.readline()
    [container] = podman.containers()
    pid = int(podman("inspect", "--format={{.State.Pid}}", container))
    outside.crash(vm.id)
    assert not is_alive(pid)
    assert podman("inspect", "--format={{.State.ExitCode}}", container).strip() == "137"
    podman("rm", container)


def test_the_caller_may_choose_the_port(outside):
    port = free_port()
    fields = {"provider_type": "t", "tags": {}, "user_data": "", "public_key": PUBLIC_KEY}
    vms = [outside.create(token=token, port=port, **fields) for token in "ab"]
    assert [vm.port for vm in vms] == [port, port]


async def test_vms_outlive_their_creators_whole_process_group(cloud, state, login):
    script = f"""
import os, pathlib
from dispatch.cloud.loopback.client import Machines
Machines(pathlib.Path({str(state)!r})).create(
    token="t", provider_type="t", tags={order().tags!r},
    user_data={USER_DATA!r}, public_key={PUBLIC_KEY!r})
print(Machines(pathlib.Path({str(state)!r})).server_pid(), flush=True)
os.killpg(0, 9)
"""
    creator = subprocess.run(
        [sys.executable, "-c", script], start_new_session=True, stdout=subprocess.PIPE
    )
    assert creator.returncode == -signal.SIGKILL
    [vm] = await cloud.list()
    assert await (await login(vm)).run("echo $PPID") == creator.stdout


async def test_a_killed_server_is_replaced_and_its_vms_go_on(cloud, outside, login):
    vm = await cloud.create(order())
    ssh = await login(vm)
    await ssh.run(f"rm {SECRET_FILE}; {DETACHED}")
    connection = await ssh.connect()
    os.kill(outside.server_pid(), signal.SIGKILL)
    await connection.wait_closed()

    assert await cloud.list() == [vm]
    assert await ssh.run("echo same key") == b"same key\n"
    [record] = outside.list()
    assert processes(record)
    outside.destroy_all()
    assert processes(record) == []
    await eventually(lambda: server_has_exited(outside))


async def test_a_destroy_is_finished_by_the_next_server(cloud, outside, login):
    vm = await cloud.create(order())
    await (await login(vm)).run(f"trap '' TERM; {DETACHED}")
    [record], server = outside.list(), outside.server_pid()
    await cloud.destroy(vm.id)
    os.kill(server, signal.SIGKILL)
    await eventually(lambda: not outside.list())
    assert processes(record) == []


@pytest.mark.parametrize("fault", ["terminated", "directory removed"])
async def test_a_server_that_must_go_takes_its_vms_along(cloud, outside, login, state, fault):
    await (await login(await cloud.create(order()))).run(DETACHED)
    [record], server = outside.list(), outside.server_pid()
    if fault == "terminated":
        os.kill(server, signal.SIGTERM)
    else:
        shutil.rmtree(state)
    await eventually(lambda: not is_alive(server))
    assert processes(record) == []
    assert await cloud.list() == []


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(json.dumps({"version": 2}), "newer version"), ("", "damaged"), ("[1]", "damaged")],
)
async def test_a_record_that_cannot_be_read_is_named_and_left_alone(tmp_path, content, complaint):
    (tmp_path / "loopback").mkdir()
    (record := tmp_path / "loopback/lo-1.json").write_text(content)
    cloud = cloud_in(tmp_path)
    for call in (cloud.list(), cloud.create(order())):
        with pytest.raises(CloudError, match=f"lo-1.json .*{complaint}"):
            await call
    assert record.read_text() == content
