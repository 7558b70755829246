"""A Host that runs containers with Arvados's crunch-run, and daemons with our own runner."""

import asyncio
import hmac
import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

import structlog

from dispatch.backends.arvados.crunch_run_setup import Deploy, complete_cluster, deployer
from dispatch.backends.ssh import Ssh
from dispatch.config.arvados_sections import keys_of
from dispatch.config.credentials import Credentials
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.cloud import Price
from dispatch.model.container import Attempt
from dispatch.model.host import Daemon, Host, HostError, HostRefused, Launch, Process, Report
from dispatch.model.printed import Printed
from dispatch.model.resources import InstanceType

log = structlog.get_logger()

VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "AMD_VISIBLE_DEVICES"}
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


@dataclass(frozen=True)
class Inputs:
    """What crunch-run reads from its standard input."""

    settings: Settings
    token: str = field(repr=False)
    cluster: object = field(repr=False)  # None: no local keepstore

    def start(self, launch: Launch, instance_type: InstanceType, address: str) -> bytes:
        containers = self.settings.containers
        config = {
            "Env": self._environment(launch, instance_type, address),
            "KeepBuffers": containers.local_keep_blob_buffers_per_vcpu * instance_type.vcpus,
            "EC2SpotCheck": containers.cloud_vms.driver == "ec2" and instance_type.preemptible,
            "Cluster": self.cluster,
        }
        return json.dumps(config).encode()

    def prices(self, history: Sequence[Price]) -> bytes:
        """A VM that may be shared gets an empty list, which also replaces any earlier one.

        Otherwise each of its containers would record the whole price, instead of its share.
        """
        alone = self.settings.containers.cloud_vms.max_running_containers_per_instance == 1
        entries = [
            {"StartTime": price.since.astimezone(UTC).isoformat(), "Price": price.per_hour}
            for price in reversed(history)
        ]
        return json.dumps(entries if alone else []).encode()

    def _environment(
        self, launch: Launch, instance_type: InstanceType, address: str
    ) -> dict[str, str]:
        secret = hmac.new(self.token.encode(), launch.attempt.uuid.encode(), "sha256")
        type_record = keys_of(instance_type) | {"Price": launch.price}
        environment = {
            "ARVADOS_API_HOST": urlsplit(self.settings.services.controller.external_url).netloc,
            "ARVADOS_API_TOKEN": self.token,
            "InstanceType": json.dumps(type_record, indent=4) + "\n",
            "GatewayAddress": f"[{address}]:0" if ":" in address else f"{address}:0",
            "GatewayAuthSecret": secret.hexdigest(),
        }
        if self.settings.tls.insecure:
            environment["ARVADOS_API_HOST_INSECURE"] = "1"
        if launch.claim.gpus and (name := VISIBLE_DEVICES.get(instance_type.gpus.stack)):
            environment[name] = ",".join(map(str, launch.claim.gpus))
        return environment


class CrunchRunHost:
    def __init__(
        self,
        ssh: Ssh,
        instance_type: InstanceType,
        runner: Host,
        *,
        deploy: Deploy,
        inputs: Inputs,
        clock: Clock,
    ) -> None:
        self._ssh = ssh
        self._type = instance_type
        self._runner = runner
        self._deploy = deploy
        self._inputs = inputs
        self._clock = clock
        self._settings = inputs.settings
        # Without daemons the VM needs no Python, and never sees our runner.
        self._has_daemons = bool(self._settings.daemons)
        self._daemons_fault = ""
        self._command = ""
        self._deploying = asyncio.Lock()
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
        try:
            await self._run(f"--kill 15 {shlex.quote(attempt.uuid)}")
        except HostRefused as error:
            # It exits 1 if the process outlives the signal by a second, as most do.
            if "process is still alive" not in str(error):
                raise
        else:
            self._stopped_one.set()

    async def output(self, attempt: Attempt, offset: int) -> Printed:
        """crunch-run sends its logs to Keep itself."""
        return Printed()

    async def send_input(self, attempt: Attempt, number: int, offset: int, piece: bytes) -> None:
        raise HostRefused("crunch-run gets its inputs from Keep")

    async def parcel(self, attempt: Attempt, offset: int) -> bytes:
        raise HostRefused("crunch-run stores its outputs in Keep")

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
        """A failure only keeps new work off the VM. Raising it would endanger its running work."""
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
            self._command = ""  # deploy it again, in case /tmp has been cleaned
            raise

    async def _run(self, arguments: str, stdin: bytes = b"") -> bytes:
        async with self._deploying:
            command = self._command = self._command or await self._deploy(self._ssh)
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
    deploy = deployer(settings, read_only)
    cluster = None if read_only else complete_cluster(settings)
    inputs = Inputs(settings, credentials.root_token, cluster)
    return partial(CrunchRunHost, deploy=deploy, inputs=inputs, clock=clock)


def _quoted(argument: str) -> str:
    """Quotes even what needs no quotes, so that our commands are the same as Arvados's."""
    return "'" + argument.replace("'", "'\\''") + "'"
