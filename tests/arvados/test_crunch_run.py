import asyncio
import getpass
import hashlib
import hmac
import json
import tracemalloc
from datetime import UTC, datetime

import asyncssh
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatch.backends.arvados.crunch_run import Listing, parse_listing
from dispatch.backends.connect import connector
from dispatch.config.credentials import Credentials
from dispatch.config.errors import ConfigError
from dispatch.config.load import load_settings
from dispatch.model.clock import Clock
from dispatch.model.cloud import Price
from dispatch.model.container import Attempt
from dispatch.model.host import Daemon, HostRefused, Launch, Process, Report
from dispatch.model.resources import Claim, Gpus, InstanceType, Request
from tests.arvados.installation import CLUSTER, Installation
from tests.support.fake_arvados import TOKEN, uuid_for
from tests.support.settings import config_text
from tests.support.waiting import eventually

PLAIN = InstanceType("plain", "m5.xlarge", 4, 16 << 30, 0.2, added_scratch=10**11)
SPOT_GPUS = InstanceType("g", "g5", 8, 1 << 35, 4.0, preemptible=True, gpus=Gpus("cuda", count=4))
KEY = asyncssh.generate_private_key("ssh-ed25519")
PRICES = [Price(datetime(2025, 1, day, tzinfo=UTC), day / 10) for day in (1, 2)]


@pytest.fixture
def prepare(arvados, installed, tmp_path):
    """Writes a config, and gives the Connect that `serve` would make of it."""

    def hosts(key=KEY, read_only=False, cloud_vms=None, sections=None, **containers):
        login = {"DriverParameters": {"AdminUsername": getpass.getuser()}}
        path = tmp_path / "config.yml"
        path.write_text(
            config_text(
                SystemRootToken=TOKEN,
                Services={"Controller": {"ExternalURL": arvados.url}},
                Containers={"CloudVMs": login | (cloud_vms or {}), **containers},
                **sections or {},
            )
        )
        credentials = Credentials("set", TOKEN, "", key.export_private_key().decode())
        return connector(load_settings([path]), credentials, read_only=read_only)

    return hosts


@pytest.fixture
async def connect(prepare, sshd):
    made = []

    def host(instance_type=PLAIN, **options):
        made.append(prepare(sshd.key, **options)(sshd.vm, instance_type, sshd.secret))
        return made[-1]

    yield host
    for each in made:
        each.close()


def launch(uuid, price=0.05, gpus=()):
    return Launch(Attempt(uuid, 0), Request(), Claim(gpus=gpus), price)


async def running(host):
    return [process.attempt.uuid for process in (await host.probe()).processes]


async def start_running(host, arvados, *steps):
    uuid = arvados.add(*steps, state="Locked")
    await host.start(launch(uuid))
    await eventually(lambda: arvados.state(uuid) == "Running")
    return uuid


async def until_empty(host):
    async def empty():
        return not await running(host)

    await eventually(empty)


async def test_a_container_runs_by_the_commands_that_arvados_would_send(
    connect, arvados, installed, sshd, release
):
    host = connect(
        cloud_vms={"BootProbeCommand": "test -d /"},
        CrunchRunArgumentsList=["--container-enable-networking=it's $HOME"],
    )
    await host.boot()
    assert await host.probe() == Report([])

    uuid = await start_running(host, arvados, f"wait:{release}")
    assert await host.probe() == Report([Process(Attempt(uuid, 0))])
    release.touch()
    await until_empty(host)

    assert arvados.history[uuid] == ["Running", "Complete"]
    program = installed.deployed
    _secret, boot, md5sum, _upload, *others = dict.fromkeys(sshd.commands())
    assert (boot, md5sum) == ("test -d /", f"md5sum {program}")
    assert others == [
        f"{program} --list",
        f"{program} --detach --stdin-config '--runtime-engine=docker'"
        f" '--container-enable-networking=it'\\''s $HOME' '{uuid}'",
    ]
    assert installed.events("start")[0]["flags"]["container-enable-networking"] == "it's $HOME"
    assert TOKEN not in "".join(sshd.commands())


async def test_standard_input_is_complete(connect, arvados, installed, sshd, tmp_path):
    uuid = arvados.add(state="Locked")
    host = connect(LocalKeepBlobBuffersPerVCPU=2, sections={"TLS": {"Insecure": True}})

    await host.start(launch(uuid, price=0.05))

    [start] = await eventually(lambda: installed.events("start"))
    assert json.loads(start["Env"].pop("InstanceType")) == {
        "ProviderType": "m5.xlarge",
        "VCPUs": 4,
        "RAM": 16 << 30,
        "IncludedScratch": 0,
        "AddedScratch": 10**11,
        "Price": 0.05,
        "Preemptible": False,
        "GPU": {
            "Stack": "",
            "DriverVersion": "",
            "HardwareTarget": "",
            "DeviceCount": 0,
            "VRAM": 0,
        },
    }
    assert start["Env"] == {
        "ARVADOS_API_HOST": arvados.url.removeprefix("http://"),
        "ARVADOS_API_HOST_INSECURE": "1",
        "ARVADOS_API_TOKEN": TOKEN,
        "GatewayAddress": f"{sshd.address}:0",
        "GatewayAuthSecret": hmac.new(TOKEN.encode(), uuid.encode(), hashlib.sha256).hexdigest(),
    }
    assert (start["KeepBuffers"], start["EC2SpotCheck"], start["Cluster"]) == (8, False, CLUSTER)
    assert (installed.root / "dump-arguments").read_text() == f"-config={tmp_path}/config.yml"


@pytest.mark.parametrize(("stack", "vendor"), [("cuda", "CUDA"), ("rocm", "AMD")])
async def test_packed_containers_get_their_own_gpus(connect, arvados, installed, stack, vendor):
    instance_type = InstanceType(
        "g", "g5", 8, 1 << 35, 4.0, preemptible=True, gpus=Gpus(stack, count=4)
    )
    host = connect(instance_type, LocalKeepBlobBuffersPerVCPU=0)

    for gpus in [(0,), (1, 3)]:
        await host.start(launch(arvados.add(state="Locked"), gpus=gpus))

    await eventually(lambda: len(installed.events("start")) == 2)
    starts = installed.events("start")
    assert {start["Env"][f"{vendor}_VISIBLE_DEVICES"] for start in starts} == {"0", "1,3"}
    assert {(s["KeepBuffers"], s["EC2SpotCheck"], s["Cluster"]) for s in starts} == {
        (0, True, None)
    }


async def test_a_start_sent_twice_makes_one_process(connect, arvados, installed, release):
    host = connect()
    uuid = await start_running(host, arvados, f"wait:{release}")

    await host.start(launch(uuid))

    assert len(installed.events("start")) == 1


async def test_a_start_that_fails_says_why(connect, arvados):
    host = connect(CrunchRunArgumentsList=["--no-such-flag"])

    with pytest.raises(HostRefused, match="not defined: -no-such-flag"):
        await host.start(launch(arvados.add(state="Locked")))


async def test_a_stop_is_one_term_and_then_there_is_news(
    connect, arvados, installed, sshd, release
):
    host = connect()
    uuid = await start_running(host, arvados, f"wait:{release}")
    await host.probe()
    news = asyncio.create_task(host.news())
    await host.probe()
    assert not news.done()

    async def stopped():
        await host.stop(Attempt(uuid, 0))  # on a busy machine, it may take over a second to die
        return news.done()

    await eventually(stopped)

    assert sshd.commands()[-1] == f"{installed.deployed} --kill 15 {uuid}"
    assert (arvados.state(uuid), await running(host)) == ("Cancelled", [])


async def test_a_process_that_outlives_term_is_no_error_and_still_listed(connect, arvados, release):
    host = connect()
    uuid = await start_running(host, arvados, "ignore-term", f"wait:{release}")

    await host.stop(Attempt(uuid, 0))

    assert await running(host) == [uuid]
    with pytest.raises(HostRefused, match="missing required argument"):
        await host.stop(Attempt("not-a-uuid", 0))


async def test_a_stale_lock_is_no_process_and_breaks_the_vm_if_it_lasts(
    connect, arvados, monkeypatch, release
):
    monkeypatch.setattr(Clock, "now", lambda _: 100)
    host = connect()
    uuid = arvados.add(f"linger:{release}", state="Locked")
    await host.start(launch(uuid))
    await until_empty(host)

    monkeypatch.setattr(Clock, "now", lambda _: 105)
    assert await host.probe() == Report([])
    monkeypatch.setattr(Clock, "now", lambda _: 106)
    assert uuid in (await host.probe()).broken


async def test_a_vm_that_says_broken_still_shows_its_processes(connect, arvados, sshd, release):
    host = connect()
    uuid = await start_running(host, arvados, f"wait:{release}")
    (sshd.root / "crunch-run-broken").touch()

    report = await host.probe()

    assert "broken" in report.broken
    assert report.processes == [Process(Attempt(uuid, 0))]


def test_other_clusters_and_chatter_are_ignored():
    ours, stale, theirs = uuid_for(1), uuid_for(2), "yyyyy-dz642-000000000000003"
    output = f"Welcome\r\n{ours}\r\n{stale} stale\n{theirs}\n{theirs} stale\nzzzzz; reboot\n"

    assert parse_listing(output.encode(), "zzzzz") == Listing((ours,), (stale,))


@given(st.binary(), st.binary())
def test_no_noise_hides_a_process(before, after):
    output = b"\n".join([before, uuid_for(1).encode(), after])

    assert parse_listing(output, "zzzzz").running == (uuid_for(1),)


@pytest.mark.parametrize("version", [(3, 2, 1), (3, 1, 0)])
async def test_spot_prices_reach_old_and_new_releases(connect, sshd, tmp_path, version):
    binary = Installation(tmp_path, version).server
    host = connect(
        SPOT_GPUS, cloud_vms={"DeployRunnerBinary": binary, "MaxRunningContainersPerInstance": 1}
    )

    await host.probe(PRICES)
    await host.probe(PRICES)

    assert json.loads((sshd.root / "crunch-run-prices.json").read_text()) == [
        {"StartTime": "2025-01-02T00:00:00+00:00", "Price": 0.2},
        {"StartTime": "2025-01-01T00:00:00+00:00", "Price": 0.1},
    ]
    assert sum("--stdin-prices" in c for c in sshd.commands()) == (2 if version[1] == 2 else 1)


async def test_containers_that_may_share_a_spot_vm_are_not_each_billed_all_of_it(connect, sshd):
    (sshd.root / "crunch-run-prices.json").write_text('[{"Price": 4}]')

    await connect(SPOT_GPUS).probe(PRICES)

    assert (sshd.root / "crunch-run-prices.json").read_text() == "[]"


async def test_the_binary_is_uploaded_only_if_missing_or_damaged(connect, installed, sshd):
    def uploads():
        return sum("cat >" in command for command in sshd.commands())

    await asyncio.gather(*[(host := connect()).probe(), host.probe()])
    await connect().probe()
    assert uploads() == 1

    sshd.path(installed.deployed).write_text("#!/bin/sh\nexit 3")
    with pytest.raises(HostRefused):
        await host.probe()
    assert await host.probe() == Report([])
    assert uploads() == 2


async def test_an_upload_that_hangs_on_a_lost_connection_does_not_block_the_next(
    connect, installed, sshd
):
    sshd.path(installed.deployed).parent.mkdir()

    with sshd.path(installed.deployed).open("w"):  # Linux runs no file that is open for writing
        assert await connect().probe() == Report([])


async def test_a_large_binary_is_not_copied_in_memory(connect, sshd, tmp_path):
    binary = tmp_path / "large"
    binary.write_bytes(b"#!/bin/sh\nexit\n" + bytes(24 << 20))
    host = connect(cloud_vms={"DeployRunnerBinary": binary})

    tracemalloc.start()
    try:
        await host.probe()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    [copy] = sshd.path("/tmp/arvados-crunch-run").iterdir()
    assert copy.read_bytes() == binary.read_bytes()
    assert peak < 12 << 20


async def test_an_upload_that_the_vm_refuses_says_why(connect, sshd, tmp_path):
    (tmp_path / "large").write_bytes(bytes(8 << 20))
    sshd.path("/tmp/arvados-crunch-run").write_text("in the way")

    with pytest.raises(HostRefused, match=r"cannot deploy crunch-run: .*File exists"):
        await connect(cloud_vms={"DeployRunnerBinary": tmp_path / "large"}).probe()


async def test_a_crunch_run_on_the_image_needs_no_arvados_here(connect, installed, sshd):
    installed.server.rename(sshd.root / "bin/crunch-run")

    await connect(cloud_vms={"DeployRunnerBinary": ""}, LocalKeepBlobBuffersPerVCPU=0).probe()

    assert sshd.commands()[1:] == ["crunch-run --list"]


async def test_read_only_uses_the_binary_that_is_there(connect, arvados, installed, sshd, release):
    assert await running(connect(read_only=True)) == []
    assert not sshd.path(installed.deployed).parent.exists()
    uuid = await start_running(connect(), arvados, f"wait:{release}")
    sshd.path(f"/tmp/arvados-crunch-run/crunch-run~{'0' * 32}").write_text("cut short")
    installed.server.unlink()

    assert await running(connect(read_only=True)) == [uuid]


DAEMON = Daemon("logs", ("sleep", "600"))
ON_LOOPBACK = {"cloud_vms": {"Driver": "loopback"}, "RuntimeEngine": "process"}


async def test_daemons_run_beside_crunch_run(connect, arvados, release):
    host = connect(**ON_LOOPBACK)
    uuid = await start_running(host, arvados, f"wait:{release}")

    await host.run_daemon(DAEMON)
    while not any(daemon.ready for daemon in (await host.probe()).daemons):
        await host.news()
    assert await running(host) == [uuid]

    await host.stop_daemon(DAEMON.name)
    while (await host.probe()).daemons:
        await host.news()
    assert await running(host) == [uuid]


async def test_a_vm_that_cannot_run_daemons_keeps_its_containers(connect, arvados, sshd, release):
    (sshd.root / "bin/python3").unlink()
    (sshd.root / "bin/python3").symlink_to("/bin/false")
    daemons = {"Dispatch": {"Daemons": {DAEMON.name: {"Command": DAEMON.command}}}}
    host = connect(sections=daemons, **ON_LOOPBACK)
    uuid = await start_running(host, arvados, f"wait:{release}")

    assert await host.probe() == Report([Process(Attempt(uuid, 0))])
    assert any("python3" in command for command in sshd.commands())


def test_the_dispatchers_own_package_will_do_for_arvados_server(prepare, installed):
    installed.server.rename(installed.bin / "arvados-dispatch-cloud")

    prepare()

    assert (installed.root / "dump-arguments").exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "DeployRunnerBinary: needs arvados-server"),
        ({"DeployRunnerBinary": ""}, "LocalKeepBlobBuffersPerVCPU: needs arvados-server"),
        ({"DeployRunnerBinary": "/no/such"}, "cannot read /no/such: No such file"),
    ],
)
def test_a_binary_that_is_needed_and_absent_is_a_fault(prepare, installed, options, complaint):
    installed.server.unlink()

    with pytest.raises(ConfigError, match=complaint):
        prepare(cloud_vms=options)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo hunter2 >&2; exit 1", "exited with status 1"),
        ("echo 'Clusters: {yyyyy: {Key: hunter2}}'", "printed no Clusters.zzzzz"),
        ("echo 'Clusters: {hunter2'", "printed no Clusters.zzzzz"),
        ("true", "printed no Clusters.zzzzz"),
    ],
)
def test_a_bad_dump_is_a_fault_that_quotes_no_secret(prepare, installed, script, complaint):
    installed.server.write_text(f"#!/bin/sh\n{script}\n")

    with pytest.raises(ConfigError, match=complaint) as raised:
        prepare()
    assert "hunter2" not in str(raised.value)
