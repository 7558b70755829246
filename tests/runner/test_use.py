"""What the runner measures of an attempt."""

from dataclasses import replace

import pytest

from dispatch.model.container import Executor
from dispatch.model.host import Phase
from dispatch.model.resources import Claim, Gpus
from dispatch.runner import gauges
from tests.runner.bench import FOREVER, once
from tests.support.waiting import eventually

MIB = 2**20
HOLD_40_MIB = "dd if=/dev/zero bs=40M count=1 | { sleep 0.7; cat >/dev/null; }"
# Until the kernel has charged the shell half a second, however busy the machine is.
BURN = "until set -- $(cat /proc/$$/stat); [ $((${14}+${15}+${16}+${17})) -ge 50 ]; do :; done"


async def use_of(vm, script, **options):
    process = await vm.reaches(await vm.start(script, **options), Phase.EXITED)
    assert process.ending.exit_code == 0
    return process.use


async def test_a_short_container_is_measured_without_its_cache(make_vm, engine, small):
    vm, request = make_vm(engine=engine.name), replace(small, ram=512 * MIB)
    write = "dd if=/dev/zero of=$TMPDIR/file bs=1M count=120"

    use = await use_of(vm, f"{HOLD_40_MIB}; {BURN}; {write}", request=request)

    assert 40 * MIB <= use.peak_ram < 80 * MIB
    assert 0.4 <= use.cpu_seconds <= use.run_seconds
    assert use.peak_scratch == pytest.approx(120 * MIB, rel=0.05)


async def test_the_cpu_time_of_executors_adds_up(make_vm, engine, small):
    executors = (Executor(small.image, ("sh", "-c", BURN)),) * 2

    use = await use_of(make_vm(engine=engine.name), "unused", request=small, executors=executors)

    assert 0.8 <= use.cpu_seconds <= use.run_seconds


async def test_a_process_is_measured_with_its_children(vm):
    use = await use_of(vm, f"{HOLD_40_MIB} & {HOLD_40_MIB} & sleep 0.5; wait; {BURN}")

    assert 40 * MIB <= use.peak_ram < 120 * MIB
    assert 0.5 <= use.cpu_seconds < 2


async def test_use_shows_while_it_runs_and_outlives_a_killed_supervisor(vm, tmp_path):
    hold = HOLD_40_MIB.replace("sleep 0.7", once(tmp_path / "seen"))
    attempt = await vm.start(f"{hold}; touch {tmp_path}/freed; {once(tmp_path / 'go')}")

    async def shown():
        return ((await vm.process(attempt)).use.peak_ram or 0) >= 40 * MIB

    async def freed():
        return (tmp_path / "freed").exists()

    await eventually(shown)
    (tmp_path / "seen").touch()
    await eventually(freed)
    vm.kill_supervisor(vm.directory(attempt))
    (tmp_path / "go").touch()

    assert (await vm.reaches(attempt, Phase.EXITED)).use.peak_ram >= 40 * MIB


async def test_its_own_gpus_are_measured(make_cloud_vm):
    vm = make_cloud_vm(gpus=Gpus("cuda", count=3))
    vm.install(
        "nvidia-smi",
        'case "$*" in -L) printf "GPU %s\\n" 0 1 2;; '
        '*--id=1,2) printf "900, 50\\n30, 100\\n";; esac',
    )
    attempt = await vm.start(FOREVER, claim=Claim(gpus=(1, 2)))

    async def measured():
        use = (await vm.process(attempt)).use
        return use if use.gpu_seconds else None

    use = await eventually(measured)
    assert use.peak_vram == 900 * MIB
    assert use.gpu_seconds <= 1.5 * use.run_seconds + 0.01


def test_cgroup_v2_counts_a_peak_between_readings_but_not_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(gauges, "CGROUPS", tmp_path)
    (tmp_path / "job").mkdir()
    cgroup = gauges.Cgroup(b"0::/job\n")

    def read(anon, cache, peak):
        files = {
            "memory.stat": f"anon {anon}\nshmem 5\nfile_mapped 10\nfile {cache}",
            "memory.current": anon + 10 + cache,
            "memory.peak": peak,
            "cpu.stat": "usage_usec 1500000",
        }
        for name, text in files.items():
            (tmp_path / "job" / name).write_text(f"{text}\n")
        return cgroup.read()

    assert read(anon=100, cache=900, peak=1010) == (110, 1.5)
    assert read(anon=100, cache=900, peak=1510).ram == 610
    (tmp_path / "job/memory.stat").unlink()
    assert cgroup.read() is None
