"""A container's life under the process engine."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import pytest

from dispatch.model.container import Attempt, Cause, Ending
from dispatch.model.host import HostRefused, Phase
from dispatch.model.resources import Claim, Gpus, Port
from dispatch.runner.output import HEAD, TAIL
from tests.runner.bench import FOREVER, alive, launch, once
from tests.support.waiting import eventually


async def test_a_container_runs_is_reported_and_is_collected(vm):
    claim = Claim(500, 2**30, 10**9, (1, 0), frozenset({Port(80), Port(53, "udp")}), True)
    attempt = await vm.start("echo out; echo err >&2; touch junk; exit 3", claim=claim)

    process = await vm.reaches(attempt, Phase.EXITED)
    assert process.ending == Ending(Cause.EXIT, 3)
    assert (process.claim, process.started, process.output_size) == (claim, True, 8)
    assert process.seconds > 0
    assert await vm.output(attempt) == "out\nerr\n"
    assert await vm.host.output(attempt, 4) == (b"err\n", (0,))
    assert not list(vm.state.rglob("junk"))

    await vm.host.collect(attempt)
    await vm.host.collect(attempt)
    assert await vm.process(attempt) is None
    assert not list(vm.state.rglob(f"{attempt.uuid}*"))


async def test_news_alone_is_enough_to_follow_a_container(vm, tmp_path):
    async def follow(condition):
        while not condition(await vm.process(attempt)):
            await asyncio.wait_for(vm.host.news(), 90)

    attempt = await vm.start(f"{once(tmp_path / 'a')}; echo hi; {once(tmp_path / 'b')}")
    await follow(lambda process: process.started)
    (tmp_path / "a").touch()
    await follow(lambda process: process.output_size == 3)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(vm.host.news(), 0.3)
    (tmp_path / "b").touch()
    await follow(lambda process: process.ending == Ending(Cause.EXIT, 0))


async def test_endings_name_their_cause(vm, tmp_path):
    assert (await vm.run("kill -SEGV $$"))[0] == Ending(Cause.SIGNAL, 139, "killed by SIGSEGV")

    ending, output = await vm.run(["no-such-program"])
    assert (ending.cause, ending.exit_code) == (Cause.EXIT, 127)
    assert output == "dispatch: no-such-program: command not found\n"

    ending, output = await vm.run([str(tmp_path)])
    assert (ending.exit_code, "Permission denied" in output) == (126, True)

    ending, _ = await vm.run(FOREVER, time_limit=0.2)
    assert (ending.cause, ending.exit_code) == (Cause.TIME_LIMIT, 143)


@pytest.mark.parametrize(
    "options",
    [
        {"command": ["echo", "a\0b"]},
        {"command": ["echo", "\ud800"]},
        {"command": ["echo", "x" * 200_000]},
        {"command": ["true"], "environment": {"A=B": "c"}},
    ],
)
async def test_a_command_that_no_vm_could_run_is_not_blamed_on_this_one(vm, options):
    ending, _ = await vm.run(**options)
    assert ending.cause is Cause.UNSATISFIABLE


async def test_the_environment_holds_only_what_is_documented(make_vm):
    vm = make_vm(environment={"CONTAINERS_CONF": "ours"}, gpus=Gpus("cuda", count=4))
    mine = {"A": "$(x) 'y'", "CUDA_VISIBLE_DEVICES": "3", "DISPATCH_CONTAINER_UUID": "other"}
    attempt = await vm.start(
        ["env"], environment=mine, secrets={"S": "s"}, claim=Claim(gpus=(0, 2))
    )
    await vm.ending(attempt)

    seen = dict(line.split("=", 1) for line in (await vm.output(attempt)).splitlines())
    scratch = str(vm.directory(attempt) / "scratch")
    assert seen.pop("PATH")
    assert seen == {
        **dict.fromkeys(["HOME", "TMPDIR", "DISPATCH_SCRATCH"], scratch),
        "LANG": "C.UTF-8",
        "A": "$(x) 'y'",
        "S": "s",
        "CUDA_VISIBLE_DEVICES": "0,2",
        "AMD_VISIBLE_DEVICES": "",
        "DISPATCH_CONTAINER_UUID": attempt.uuid,
        "DISPATCH_ATTEMPT": "1",
        "DISPATCH_INSTANCE_ID": vm.sshd.id,
        "DISPATCH_INSTANCE_ADDRESS": vm.sshd.address,
    }
    _, output = await vm.run('echo "[${CUDA_VISIBLE_DEVICES-unset}]"', environment=mine)
    assert output == "[]\n"


async def test_it_starts_in_its_workdir_which_must_exist(vm, tmp_path):
    assert (await vm.run(["pwd"], workdir=str(tmp_path)))[1] == f"{tmp_path}\n"

    ending, _ = await vm.run(["pwd"], workdir="/no/such")
    assert ending == Ending(
        Cause.UNSATISFIABLE, None, "the VM has no directory /no/such to work in"
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change user")
async def test_it_runs_as_its_user_who_can_write_in_its_scratch(vm):
    ending, output = await vm.run("touch a $TMPDIR/b && id -u && id -G && pwd", user="1234:99")

    uid, groups, scratch = output.splitlines()
    assert (ending, uid, groups) == (Ending(Cause.EXIT, 0), "1234", "99")
    assert not Path(scratch).exists()


async def test_a_command_inherits_no_descriptor_and_no_blocked_signal(vm):
    _, descriptors = await vm.run(["ls", "/proc/self/fd"])
    assert descriptors.split() == ["0", "1", "2", "3"]  # the last is the listing's own
    _, signals = await vm.run(["grep", "^Sig[BI]", "/proc/self/status"])
    assert [int(mask, 16) % 2**31 for mask in signals.split()[1::2]] == [0, 0]


async def test_reused_supervisors_keep_no_state_and_exit_when_idle(vm):
    script = 'echo $PPID $(ls /proc/self/fd | wc -l) "${S-}"'
    first = (await vm.run(script, secrets={"S": "secret"}))[1].split()
    later = [(await vm.run(script))[1].split() for _ in range(5)]

    assert first[1:] == ["4", "secret"] and all(seen[1:] == ["4"] for seen in later)
    assert len({seen[0] for seen in later}) < len(later)
    await eventually(lambda: not any(alive(seen[0]) for seen in later))


async def test_a_secret_reaches_no_file_and_no_command_line(vm):
    attempt = await vm.start(f"echo ${{#TOKEN}}; {FOREVER}", secrets={"TOKEN": "marked-secret"})
    assert await vm.first_line(attempt) == "13"
    assert vm.places_with("marked-secret") == []


async def test_nothing_outlives_the_command(vm):
    _, pid = await vm.run("(env -i setsid sleep 1000 & echo $!)")
    assert not alive(pid)


async def test_a_scratch_directory_is_removed_however_deep_or_locked(vm):
    attempt = await vm.start(f"mkdir -p {'d/' * 1500} && chmod 0 d/d")
    assert await vm.ending(attempt) == Ending(Cause.EXIT, 0)
    assert not (vm.directory(attempt) / "scratch").exists()


async def test_a_stop_sends_term_to_all_and_waits_for_the_last(vm, tmp_path):
    child = f"trap '{once(tmp_path / 'done')}; echo tidy; exit' TERM; echo up; {once('/never')}"
    attempt = await vm.start(["sh", "-c", 'setsid sh -c "$0" & wait', child], stop_timeout=3600)
    await vm.first_line(attempt)

    await vm.host.stop(attempt)
    assert (await vm.process(attempt)).phase is Phase.STOPPING
    with pytest.raises(HostRefused, match="has not exited"):
        await vm.host.collect(attempt)

    (tmp_path / "done").touch()
    assert (await vm.ending(attempt)).cause is Cause.CANCELLED
    assert (await vm.output(attempt)).endswith("tidy\n")


async def test_a_container_that_ignores_term_is_killed_with_no_dispatcher_there(vm):
    attempt = await vm.start(f"trap '' TERM; echo $$; {FOREVER}", stop_timeout=0.5)
    pid = await vm.first_line(attempt)
    await vm.host.stop(attempt)
    vm.restart_dispatcher()

    await eventually(lambda: not alive(pid))
    assert await vm.ending(attempt) == Ending(Cause.CANCELLED, 137, "stopped by the dispatcher")


async def test_an_attempt_starts_once_however_often_it_is_sent(vm, tmp_path):
    work = launch(f"echo ran >> {tmp_path}/runs")
    await asyncio.gather(*(vm.host.start(work) for _ in range(3)))
    await vm.ending(work.attempt)
    vm.restart_dispatcher()
    await vm.host.start(work)
    await vm.host.collect(work.attempt)
    vm.restart_dispatcher()

    with pytest.raises(HostRefused, match="stopped or collected before"):
        await vm.host.start(work)
    assert (tmp_path / "runs").read_text() == "ran\n"


async def test_a_stop_that_overtakes_its_start_prevents_it(vm):
    work = launch("true")
    await vm.host.stop(work.attempt)
    vm.restart_dispatcher()

    with pytest.raises(HostRefused, match="stopped or collected before"):
        await vm.host.start(work)
    await vm.host.start(replace(work, attempt=Attempt(work.attempt.uuid, 2)))


async def test_a_gpu_a_port_and_a_container_have_one_live_holder(vm):
    held = Claim(gpus=(1,), ports=frozenset({Port(8080)}))
    holder = await vm.start(FOREVER, claim=held)

    with pytest.raises(HostRefused, match="holds GPU 1"):
        await vm.start("true", claim=Claim(gpus=(0, 1)))
    with pytest.raises(HostRefused, match="holds port 8080/tcp"):
        await vm.start("true", claim=Claim(ports=held.ports))
    with pytest.raises(HostRefused, match="same container"):
        await vm.start("true", attempt=Attempt(holder.uuid, 2))
    await vm.start("true", claim=Claim(gpus=(0,), ports=frozenset({Port(8080, "udp")})))

    await vm.host.stop(holder)
    await vm.ending(holder)
    await vm.start("true", claim=held)


async def test_a_name_that_is_a_path_is_refused(vm):
    with pytest.raises(HostRefused, match="cannot name a directory"):
        await vm.host.collect(Attempt("../daemons", 1))


async def test_long_output_keeps_its_head_and_its_tail(vm):
    _, output = await vm.run(f"echo first; head -c {HEAD + 3 * TAIL} /dev/zero; echo last")

    assert output.startswith("first\n") and output.endswith("last\n")
    assert f"[dispatch: {2 * TAIL + len('first last ')} bytes left out]" in output
    assert HEAD + TAIL < len(output) < HEAD + TAIL + 200


async def test_forty_start_at_once_on_an_sshd_that_allows_ten_channels(vm, tmp_path):
    starts = [vm.start(["cat", "/proc/self/stat"]) for _ in range(40)]
    *attempts, report = await asyncio.gather(*starts, vm.host.probe())

    assert report.broken == ""
    assert {await vm.ending(attempt) for attempt in attempts} == {Ending(Cause.EXIT, 0)}
    assert len(vm.sshd.commands()) == 4  # the secret, a look for the runner, its upload, a session
