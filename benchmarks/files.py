"""Staging against rclone alone, on MinIO; and what a container's output costs the service.

python -m benchmarks.files staging    # needs about 25 GB of disk
python -m benchmarks.files output
"""

import os
import re
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import live
from benchmarks.store import cpu_seconds
from dispatch import Client
from dispatch.runner.rclone import FLAGS
from tests.support.loopback import processes
from tests.support.service import ROOT_TOKEN, Service
from tests.support.stores import BUCKET, running_store

ONE_LASTING_VM = {"CloudVMs": {"MaxInstances": 1, "TimeoutIdle": "1h"}}
LINES, LINE_GAP = 400, 0.2


@click.group(help=__doc__)
def main() -> None:
    pass


def timed(work: Callable[[], object]) -> float:
    os.sync()
    began = time.monotonic()
    work()
    return time.monotonic() - began


def warm_client(service: Service) -> Client:
    live.start(service)
    client = Client(service.url, ROOT_TOKEN)
    client.submit(command=["true"]).wait()
    return client


def run(client: Client, service: Service, peaks: list[float], **record: object) -> None:
    """Adds to `peaks` the peak memory, in MB, of each process of the VM."""
    container = client.submit(**record)
    while (ended := _wait(container)) is None:
        for pid in processes(*service.cloud.list()):
            peaks += [int(it) / 1000 for it in re.findall(r"VmHWM:\s*(\d+)", _status(pid))]
    if ended["exit_code"] != 0:
        raise SystemExit(f"it failed: {ended['ending']}")


def _wait(container) -> dict | None:
    try:
        return container.wait(0.5)
    except TimeoutError:
        return None


def _status(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return ""


@main.command()
@click.option("--megabytes", default=5000, show_default=True, help="Of the one large file.")
@click.option("--files", default=10_000, show_default=True, help="Of 1 kB each.")
def staging(megabytes: int, files: int) -> None:
    """From submit to the end of a container that only renames its input, against two copies."""
    met = []
    for title, count, blocks, size in (
        (f"{megabytes:,} MB", 1, megabytes, 10**6),
        (f"{files:,} files", files, 1, 1000),
    ):
        with (
            TemporaryDirectory(prefix="dispatch-benchmark-") as temporary,
            running_store("s3", Path(temporary, "minio")) as store,
            live.configured(
                Containers=ONE_LASTING_VM, Dispatch={"Buckets": {"it": store.entry}}
            ) as service,
        ):
            local, peaks = Path(temporary, "local"), [0.0]
            local.mkdir()
            for number in range(count):
                with (local / str(number)).open("wb") as file:
                    file.writelines([os.urandom(size)] * blocks)
            store.rclone(*FLAGS, "move", local, f"r:{BUCKET}/in")
            client = warm_client(service)

            def by_hand(store=store, local=local) -> None:
                store.rclone(*FLAGS, "copy", f"r:{BUCKET}/in", local)
                store.rclone(*FLAGS, "copy", "--no-check-dest", local, f"r:{BUCKET}/alone")

            alone = timed(by_hand)
            shutil.rmtree(local)
            store.rclone("delete", f"r:{BUCKET}/alone")
            record = {"input": f"a/={store.url}/in/", "output": f"b/={store.url}/out/"}
            ours = timed(partial(run, client, service, peaks, command=["mv", "a", "b"], **record))
            store.rclone("check", "--size-only", f"r:{BUCKET}/in", f"r:{BUCKET}/out")
            print(
                f"{title}, in and out: {ours:.1f} s, and rclone alone {alone:.1f} s. Peak memory: "
                f"{max(peaks):.0f} MB on the VM, {live.peak_megabytes(service):.0f} MB in serve"
            )
            met.append(live.verdict("To rclone's time", ours / alone, most=1.5))
    raise SystemExit(not all(met))


@main.command()
@click.option("--program", help="Another `dispatch` to measure, such as an earlier release's.")
def output(program: str | None) -> None:
    """One container prints 32 kB in short lines. The cost of one that is silent is taken off."""
    with live.configured(Containers=ONE_LASTING_VM) as service:
        service.program = [program] if program else service.program
        live.start(service)

        def cost(each_line: str, lines: int = LINES) -> tuple[float, int]:
            script = f"for n in $(seq {lines}); do {each_line}; sleep {LINE_GAP}; done"
            cpu, written = cpu_seconds(service), _written(service)
            [uuid] = live.submit(service, live.json_lines([{"command": ["sh", "-c", script]}]))
            time.sleep(lines * LINE_GAP)
            live.wait_for(lambda: service.record(uuid)["state"] == "Complete", "its end", pause=2)
            return cpu_seconds(service) - cpu, _written(service) - written

        cost("true", lines=1)
        (idle_cpu, idle_bytes), (cpu, written) = cost("true"), cost("printf '%079d\\n' $n")
    per_line = (cpu - idle_cpu) / LINES
    print(f"CPU a line: {per_line * 1000:.2f} ms, or {per_line / live.yardstick():.5f} yardsticks")
    print(f"Written for {LINES * 80 // 1000} kB of lines: {(written - idle_bytes) / 1e6:.2f} MB")


def _written(service: Service) -> int:
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{service.process.pid}/io").read_text())[1])


if __name__ == "__main__":
    main()
