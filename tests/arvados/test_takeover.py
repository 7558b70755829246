"""A live `dispatch serve` in the place of arvados-dispatch-cloud, or of another like itself."""

import json
import re
from unittest.mock import ANY

from tests.arvados.site import SET_ID, TYPES
from tests.support.fake_arvados import THEM
from tests.support.service import patched
from tests.support.waiting import until

ONE_GPU = {"stack": "cuda", "driver_version": "12.0", "hardware_target": ["8.0"], "device_count": 1}
WANTS_A_GPU = {"runtime_constraints": {"vcpus": 1, "ram": 2**28, "gpu": ONE_GPU}}
QUICK_LOCK = "from dispatch.service import locks; locks.RETRY_SECONDS = locks.CHECK_SECONDS = 0.2"


def test_all_that_upstream_leaves_finishes_undisturbed(site, arvados, installed, release):
    busy, draining = site.upstream_buys(), site.upstream_buys(idle_behavior="drain")
    outdated, held = site.upstream_buys("retired"), site.upstream_buys(idle_behavior="hold")
    stranger = site.upstream_buys(set_id="another-clusters")
    site.upstream_buys()
    running = [
        site.upstream_starts(vm, installed, f"wait:{release}")
        for vm in (busy, busy, draining, outdated)
    ]
    locked, queued = arvados.add(state="Locked"), arvados.add()
    theirs = arvados.add(state="Locked", by=THEM)

    service = site.serve()

    service.until(lambda: arvados.in_state("Complete") == {locked, queued})
    service.until(lambda: set(site.ec2.resources()) == {busy, draining, outdated, held, stranger})
    assert arvados.in_state("Running") == set(running)
    assert not [c for c in site.server(busy).commands() if "cat >" in c or "--kill" in c]
    release.touch()
    service.until(lambda: set(site.ec2.resources()) == {held, stranger})
    assert [arvados.history[uuid] for uuid in running] == [["Running", "Complete"]] * 4
    assert not [call for call in arvados.writes() if call.path.split("/")[1] in running]
    assert arvados.history[locked] == ["Queued", "Locked", "Running", "Complete"]
    assert arvados.history[theirs] == []
    assert site.server(stranger).commands() == []


def test_what_we_leave_is_what_upstream_would_adopt(site, arvados, installed, release):
    uuid = arvados.add(f"wait:{release}")
    service = site.serve(CloudVMs={"ResourceTags": {"Team": "genomics"}})
    service.until(lambda: arvados.state(uuid) == "Running")
    [vm] = site.ec2.vms.values()
    server = site.server(vm.id)
    service.request("/arvados/v1/dispatch/instances/hold", "POST", instance_id=vm.id)
    service.until(lambda: vm.tags["ArvadosIdleBehavior"] == "hold")

    assert service.stop() == 0

    secret = server.path("/var/run/arvados-instance-secret")
    assert re.fullmatch("[0-9a-f]{40}", secret.read_text())
    assert secret.stat().st_mode & 0o777 == 0o600
    assert vm.tags == {
        "ArvadosInstanceSetID": SET_ID,
        "ArvadosInstanceType": "small",
        "ArvadosIdleBehavior": "hold",
        "ArvadosInstanceSecret": secret.read_text(),
        "ArvadosInstanceSpec": ANY,  # upstream leaves alone a tag that it does not know
        "Team": "genomics",
    }
    assert server.path(installed.deployed).read_bytes() == installed.server.read_bytes()
    assert not [command for command in server.commands() if "python" in command]
    release.touch()
    until(lambda: arvados.state(uuid) == "Complete")


def test_gpus_are_shared_out_except_beside_an_adopted_container(site, arvados, installed, release):
    adopted = site.upstream_buys("gpu")
    site.upstream_starts(adopted, installed, f"wait:{release}", **WANTS_A_GPU)
    ours = [arvados.add(f"wait:{release}", **WANTS_A_GPU) for _ in range(2)]

    service = site.serve()

    service.until(lambda: len(arvados.in_state("Running")) == 3)
    first, second = (installed.events("start", uuid)[0] for uuid in ours)
    assert first["vm"] == second["vm"] != str(site.server(adopted).root)
    assert {start["Env"]["CUDA_VISIBLE_DEVICES"] for start in (first, second)} == {"0", "1"}
    prices = [json.loads(start["Env"]["InstanceType"])["Price"] for start in (first, second)]
    assert 0 < prices[0] == prices[1] <= TYPES["gpu"]["Price"] / 2


def test_a_vm_whose_crunch_run_gives_up_drains_though_polls_outrun_probes(site, arvados):
    for _ in range(3):
        arvados.add("give-up:always")

    service = site.serve(
        InstanceTypes={"small": TYPES["large"]}, CloudVMs={"ProbeInterval": "1h", "MaxInstances": 1}
    )

    drain = service.until(lambda: service.logged("setting idle behavior"))[0]
    assert "containers fail to start on it" in drain["Reason"]


def test_starts_that_a_cut_spoils_do_not_drain_the_vm(site, arvados, installed, tmp_path):
    # Each first start loses its connection, and so its input: its process exits a little later.
    (program := tmp_path / "crunch-run").write_text(
        "for uuid; do :; done\n"
        f'[ "$1" = --detach ] && mkdir $uuid.cut || exec {installed.server} "$@"\n'
        'setsid flock $uuid.lock sh -c "printf \\$\\$ >$uuid.lock; sleep 3" >/dev/null 2>&1 &\n'
        "sleep 1; kill -9 $PPID\n"
    )
    uuids = {arvados.add() for _ in range(3)}

    service = site.serve(
        InstanceTypes={"small": TYPES["large"]},
        CloudVMs={"DeployRunnerBinary": "", "TimeoutTERM": "1s", "InitialQuotaEstimate": 3},
        Containers={"CrunchRunCommand": f"exec sh {program}"},
    )

    service.until(lambda: arvados.in_state("Complete") == uuids)
    assert len(service.logged("start unanswered")) >= 3
    assert service.logged("setting idle behavior") == []


def test_a_standby_takes_over_from_one_that_loses_the_lock(site, arvados, postgres, release):
    database = {"PostgreSQL": {"Connection": postgres.connection}}
    uuid = arvados.add(f"wait:{release}")
    first, standby = (site.serve(start=False, **database) for _ in range(2))
    first.program = standby.program = patched(QUICK_LOCK)
    with postgres.connect() as upstream:
        upstream.execute("SELECT pg_advisory_lock(10005)")
        first.start(wait=False)
        first.until(lambda: first.logged("waiting for the dispatcher lock"))
        assert (arvados.calls, site.ec2.calls, first.logged("listening")) == ([], [], [])
    first.until(lambda: arvados.state(uuid) == "Running")
    standby.start(wait=False)
    standby.until(lambda: standby.logged("waiting for the dispatcher lock"))

    postgres.query(f"SELECT pg_terminate_backend({postgres.lock_holder()})")

    assert first.process.wait(60) == 1
    assert "lost the dispatcher lock" in first.logged("exiting")[0]["error"]
    standby.until(lambda: standby.logged("found container"))
    release.touch()
    standby.until(lambda: not site.ec2.resources())
    assert arvados.history[uuid] == ["Locked", "Running", "Complete"]
    assert site.ec2.count("create") == 1


def test_a_missing_arvados_server_exits_2_without_waiting_for_the_lock(site, installed, postgres):
    installed.server.unlink()
    with postgres.connect() as upstream:
        upstream.execute("SELECT pg_advisory_lock(10005)")
        service = site.serve(start=False, PostgreSQL={"Connection": postgres.connection})

        refused = service.command("serve", check=False)

    assert refused.returncode == 2
    assert "needs arvados-server" in refused.stderr
