"""A whole service in a temporary directory, from the first submit to the last destroy."""

import asyncio
import json
import signal
import socket
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from rich.console import Console
from rich.live import Live

from dispatch.cli.cost import print_bill
from dispatch.cli.demo import view
from dispatch.cli.demo.batch import LIMIT, MEANT_TO_FAIL, NUMBERS, RESULT, records
from dispatch.cli.display import plain
from dispatch.cli.progress import Counts
from dispatch.cli.records import why_it_ended
from dispatch.client import Client, Container, routes
from dispatch.client.connection import Connection
from dispatch.config.load import load_settings
from dispatch.config.servable import check_servable
from dispatch.config.settings import Settings
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.service.logs import configure_logging
from dispatch.service.serve import Service, open_service
from dispatch.service.teardown import Teardown

MAX_INSTANCES = 3
FRAME = 0.2
FRAMES_PER_LINE = 10  # where there is no terminal to draw on
INTERRUPTED = 130


async def run_demo(given: Settings, results: Path | None) -> int:
    """Returns the exit status."""
    loop, interrupted = asyncio.get_running_loop(), asyncio.Event()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(stop, interrupted.set)
    with TemporaryDirectory(prefix="dispatch-demo-") as directory:
        settings = _configure(Path(directory), given)
        check_servable(settings)
        configure_logging(settings)
        async with open_service(settings) as service:
            client = Connection([service.url], service.credentials.root_token)
            try:
                last = await _run_batch(service, client, Path(directory, NUMBERS), interrupted)
            finally:
                await Teardown(service.dispatcher.cloud, say=lambda message: None).run()
            if interrupted.is_set():
                click.echo("Interrupted. The VMs are destroyed.", err=True)
                return INTERRUPTED
            await asyncio.to_thread(_print_result_file, last, Path(directory), results)
            return await asyncio.to_thread(_print_results, client)


def _configure(directory: Path, given: Settings) -> Settings:
    """A new state directory means a new instance set id, so the demo touches no other VM."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    types = given.model_dump(mode="json", by_alias=True)["InstanceTypes"]
    cloud_vms = {"MaxInstances": MAX_INSTANCES, "TimeoutIdle": "2s", "PollInterval": "1s"}
    cluster = {
        "Services": {"DispatchCloud": {"InternalURLs": {url: {}}}},
        "SystemLogs": {"LogLevel": "error"},
        "Containers": {"CloudVMs": cloud_vms},
        "InstanceTypes": types,
        "Dispatch": {"StateDirectory": str(directory)},
    }
    path = directory / "config.yml"
    path.write_text(json.dumps({"Clusters": {"local": cluster}}))
    return load_settings([path])


async def _run_batch(
    service: Service, client: Connection, numbers: Path, interrupted: asyncio.Event
) -> Container:
    """Returns the pipeline's last container."""
    dispatcher = service.dispatcher
    numbers.write_text("".join(f"{number}\n" for number in range(2, LIMIT)))
    user = Client(service.url, service.credentials.root_token)
    containers = await asyncio.to_thread(user.submit_many, records(str(numbers)))
    click.echo(
        f"Running {len(containers)} containers on at most {MAX_INSTANCES} loopback VMs: SSH "
        "endpoints on this machine.\nThe processes are real; the VMs' sizes, GPUs and prices are "
        f"made up.\n{_dashboard_link(service)}\n"
    )
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(dispatcher.run(), name="dispatcher")
        await _watch(dispatcher, client, interrupted)
        running.cancel()
    return containers[-1]


def _dashboard_link(service: Service) -> str:
    """The token is shown to a person, and never written to what may be a log."""
    if Console().is_terminal:
        return f"Dashboard: {service.url}/#token={service.credentials.management_token}"
    directory = service.dispatcher.settings.dispatch.state_directory
    return f"Dashboard: {service.url}/ (management_token in {directory}/credentials.json)"


async def _watch(dispatcher: Dispatcher, client: Connection, interrupted: asyncio.Event) -> None:
    console, frame = Console(), 0
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while not interrupted.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(interrupted.wait(), FRAME)
            counts = await asyncio.to_thread(_counts, client)
            if console.is_terminal:
                live.update(view.picture(dispatcher, counts), refresh=True)
            elif frame % FRAMES_PER_LINE == 0:
                click.echo(view.summary(dispatcher, counts))
            frame += 1
            is_quiet = not dispatcher.pool.instances and not dispatcher.mirror.entries
            if is_quiet and counts.ended == sum(counts):
                break
    click.echo(view.summary(dispatcher, await asyncio.to_thread(_counts, client)))


def _counts(client: Connection) -> Counts:
    batches = map(Counts.of, client.get("/dispatch/v1/batches")["items"])
    return Counts(*map(sum, zip(*batches, strict=True)))


def _print_result_file(last: Container, temporary: Path, results: Path | None) -> None:
    try:
        written = last.get(results or temporary)
    except OSError as error:
        raise click.ClickException(f"cannot write in {results}: {error.strerror}") from None
    for path in written:
        click.echo(
            f"\nA pipeline split the numbers below {LIMIT:,}, factored each part, and added up."
        )
        click.echo(f"Its result, {path if results else RESULT}: {path.read_text().strip()}")


def _print_results(client: Connection) -> int:
    ended = list(routes.every(client, [], None))
    failed = [record for record in ended if record["exit_code"] != 0]
    click.echo(f"\n{len(ended) - len(failed)} succeeded, {len(failed)} failed:")
    for record in failed:
        intended = " (as intended)" if record["batch"] == MEANT_TO_FAIL else ""
        why = why_it_ended(record["ending"])
        click.echo(f"  {record['name']}: {plain(why)}{intended}")
    click.echo("\nThe bill:\n")
    print_bill(client.get("/dispatch/v1/cost"))
    click.echo("\nNext: `dispatch serve` in one terminal, `dispatch run -- echo hello` in another.")
    return int(any(record["batch"] != MEANT_TO_FAIL for record in failed))
