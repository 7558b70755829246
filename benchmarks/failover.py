"""Two services on one PostgreSQL, killed in turn under load: python -m benchmarks.failover"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from threading import Event

import click

from benchmarks import live
from dispatch import Client, Container
from tests.support.postgres import postgres_server
from tests.support.service import DISPATCH, ROOT_TOKEN, Service


def keep_submitting(client: Client, starts: Path, done: Event) -> list[Container]:
    script = f"echo $DISPATCH_CONTAINER_UUID | tee -a {starts}; sleep 0.5"
    step = {"command": ["sh", "-c", script], "vcpus": 0.25}
    acknowledged = []
    while not done.wait(0.5):
        pipeline = [step | {"name": "map", "array": "0-1"}, step | {"after": "map"}]
        acknowledged += client.submit_many(pipeline)
    return acknowledged


@click.command()
@click.option("--blows", type=click.IntRange(1), default=50, show_default=True)
@click.option("--seed", default=1, show_default=True)
def main(blows: int, seed: int) -> None:
    """Check that nothing acknowledged is lost, and that nothing runs twice."""
    rng, struck, takeovers, done = Random(seed), Counter(), [], Event()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="dispatch-benchmark-")))
        postgres = stack.enter_context(postgres_server())
        # The loopback cloud is kept in StateDirectory, so the two share that too.
        shared = {"Database": postgres.new_database(), "StateDirectory": directory / "0/state"}
        pair = [
            stack.enter_context(closing(Service(directory / name, Dispatch=shared)))
            for name in "01"
        ]
        for service in pair:
            service.program = DISPATCH
            service.start(wait=False)

        def active() -> Service | None:
            for service in pair:
                try:
                    service.request("/dispatch/v1/batches")
                except OSError:
                    continue
                return service
            return None

        live.wait_for(active, "a service to listen", pause=0.1)
        client = Client(",".join(service.url for service in pair), ROOT_TOKEN)
        submitter = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(done.set)
        submitting = submitter.submit(keep_submitting, client, directory / "starts", done)
        for _ in range(blows):
            time.sleep(rng.uniform(1, 4))
            struck[victim := rng.choice(["service", "database"])] += 1
            if victim == "service":
                live.wait_for(active, "a service to listen", pause=0.1)
                (service := active()).kill()
                service.start(wait=False)
            else:
                postgres.crash()
                postgres.start()
            began = time.monotonic()
            time.sleep(1.5)  # the active one notices a lost connection at its next heartbeat
            live.wait_for(active, "a service to take over", pause=0.1)
            takeovers.append(time.monotonic() - began)
            for service in pair:  # as systemd would, if it started while the database was down
                if service.process.poll() is not None:
                    service.start(wait=False)
        done.set()
        acknowledged = submitting.result()
        whole = sum(
            it.wait(live.PATIENCE)["exit_code"] == 0 and it.logs() == f"{it.uuid}\n".encode()
            for it in acknowledged
        )
        starts = Counter((directory / "starts").read_text().split())
    once = starts == Counter(it.uuid for it in acknowledged)
    print(f"Blows: {dict(struck)}. The longest wait for a service was {max(takeovers):.1f} s.")
    print(f"{whole} of {len(acknowledged)} acknowledged containers succeeded, with their output.")
    print(f"There were {starts.total()} starts, of {len(starts)} containers.")
    raise SystemExit(not (once and whole == len(acknowledged)))


if __name__ == "__main__":
    main()
