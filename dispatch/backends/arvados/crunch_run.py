"""A Host that runs containers with Arvados's crunch-run, and daemons with our own runner."""

import asyncio
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

import structlog

from dispatch.backends.arvados.crunch_run_input import Inputs
from dispatch.backends.arvados.crunch_run_program import Program
from dispatch.backends.arvados.crunch_run_setup import choose_program, complete_cluster
from dispatch.backends.ssh import Ssh
from dispatch.config.credentials import Credentials
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.cloud import Price
from dispatch.model.container import Attempt
from dispatch.model.host import Daemon, Host, HostError, HostRefused, Launch, Process, Report
from dispatch.model.resources import InstanceType

log = structlog.get_logger()

_LINE = re.compile(r"([0-9a-z]{5})-dz642-[0-9a-z]{15}( stale)?")


class Listing(NamedTuple):
    running: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()  # exited, while something that it started still holds its lock
    broken: bool = False


def parse_listing(output: bytes, cluster_id: str) -> Listing:
    """Other lines are other clusters' containers, or a login script's chatter."""
    lines = [line.strip() for line in output.decode(errors="replace").splitlines()]
    ours = [match for match in map(_LINE.fullmatch, lines) if match and match[1] == cluster_id]
    return Listing(
        running=tuple(dict.fromkeys(match[0] for match in ours if not match[2])),
        stale=tuple(match[0].removesuffix(match[2]) for match in ours if match[2]),
        broken="broken" in lines,
    )


class CrunchRunHost:
    def __init__(
        self,
        ssh: Ssh,
        instance_type: InstanceType,
        runner: Host,
        program: Program,
        inputs: Inputs,
        clock: Clock,
    ) -> None:
        self._ssh = ssh
        self._type = instance_type
        self._runner = runner
        self._program = program
        self._inputs = inputs
        self._clock = clock
        self._settings = inputs.settings
        # Without daemons the VM needs no Python, and never sees our runner.
        self._has_daemons = bool(self._settings.daemons)
        self._daemons_fault = ""
        self._command: str | None = None
        self._providing = asyncio.Lock()
        self._prices_flag = " --stdin-prices"
        self._stale_since: dict[str, float] = {}
        self._stopped_one = asyncio.Event()

    async def boot(self) -> None:
        await self._runner.boot()  # the same command, which needs no runner

    async def probe(self, prices: Sequence[Price] = ()) -> Report:
        self._stopped_one.clear()
        listing = await self._list(prices)
        broken = self._why_broken(listing)
        runners = await self._probe_daemons() if self._has_daemons else Report()
        processes = [Process(Attempt(uuid, 0)) for uuid in listing.running]
        return Report(processes, runners.daemons, broken or runners.broken)

    async def news(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            waits: list[asyncio.Task[object]] = [tasks.create_task(self._stopped_one.wait())]
            if self._has_daemons:
                waits.append(tasks.create_task(self._runner.news()))
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()

    async def start(self, launch: Launch) -> None:
        containers, uuid = self._settings.containers, launch.attempt.uuid
        engine = f"--runtime-engine={containers.runtime_engine}"
        arguments = " ".join(map(_quoted, [engine, *containers.crunch_run_arguments_list, uuid]))
        config = self._inputs.start(launch, self._type, self._ssh.address)
        try:
            await self._run(f"--detach --stdin-config {arguments}", config)
        except HostRefused:
            # crunch-run refuses a second start, and may also fail after it has started.
            if uuid not in (await self._list(())).running:
                raise

    async def stop(self, attempt: Attempt) -> None:
        """Never SIGKILL: that would end crunch-run alone, and its container would live unseen."""
        await self._run(f"--kill 15 {shlex.quote(attempt.uuid)}")
        self._stopped_one.set()

    async def output(self, attempt: Attempt, offset: int) -> bytes:
        """crunch-run sends its logs to Keep itself."""
        return b""

    async def collect(self, attempt: Attempt) -> None:
        """crunch-run keeps nothing."""

    async def run_daemon(self, daemon: Daemon) -> None:
        self._has_daemons = True
        await self._runner.run_daemon(daemon)

    async def stop_daemon(self, name: str) -> None:
        await self._runner.stop_daemon(name)

    def close(self) -> None:
        self._runner.close()  # and with it the connection that we share

    async def _probe_daemons(self) -> Report:
        """With no daemon ready the VM takes no new work. A failed probe would cost it its old."""
        try:
            report, self._daemons_fault = await self._runner.probe(), ""
        except HostError as error:
            if str(error) != self._daemons_fault:
                log.warning("cannot probe the daemons", Address=self._ssh.address, error=str(error))
            report, self._daemons_fault = Report(), str(error)
        return report

    async def _list(self, prices: Sequence[Price]) -> Listing:
        flag, stdin = (self._prices_flag, self._inputs.prices(prices)) if prices else ("", b"")
        try:
            return parse_listing(await self._run(f"--list{flag}", stdin), self._settings.cluster_id)
        except HostRefused as error:
            if flag and "not defined: -stdin-prices" in str(error):
                self._prices_flag = ""  # before 3.2.1, it reads them unasked
                return await self._list(prices)
            self._command = None  # a cleaner of /tmp may have taken it
            raise

    async def _run(self, arguments: str, stdin: bytes = b"") -> bytes:
        async with self._providing:
            command = self._command = self._command or await self._program.provide(self._ssh)
        return await self._ssh.run(f"{command} {arguments}", stdin) if command else b""

    def _why_broken(self, listing: Listing) -> str:
        now = self._clock.now()
        self._stale_since = {uuid: self._stale_since.get(uuid, now) for uuid in listing.stale}
        for uuid, since in self._stale_since.items():
            if now - since > self._settings.containers.cloud_vms.timeout_stale_run_lock:
                return f"the run lock of {uuid} has been stale for longer than TimeoutStaleRunLock"
        return "crunch-run reports that the instance is broken" if listing.broken else ""


def crunch_run_hosts(
    settings: Settings, credentials: Credentials, clock: Clock, *, read_only: bool
) -> Callable[[Ssh, InstanceType, Host], Host]:
    """Makes a VM's Host, given our runner's, which is for its daemons.

    For start-up only: it reads the binary and asks Arvados for its config. Raises ConfigError.
    """
    program = choose_program(settings, read_only)
    cluster = None if read_only else complete_cluster(settings)
    inputs = Inputs(settings, credentials.root_token, cluster)
    return lambda ssh, kind, runner: CrunchRunHost(ssh, kind, runner, program, inputs, clock)


def _quoted(argument: str) -> str:
    """Always, unlike shlex: the VM gets the very commands that Arvados would send."""
    return "'" + argument.replace("'", "'\\''") + "'"
