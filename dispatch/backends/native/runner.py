"""The Host whose containers and daemons are run by our own runner."""

import asyncio
import base64
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path

from dispatch.backends.native import runner_messages as messages
from dispatch.backends.native import runner_package as package
from dispatch.backends.native.runner_channel import RunnerAbsent, RunnerChannel
from dispatch.backends.ssh import Channel, Ssh
from dispatch.cloud.first_boot import readiness_command
from dispatch.config.settings import Settings
from dispatch.model.cloud import Price
from dispatch.model.container import Attempt
from dispatch.model.host import Daemon, HostError, HostRefused, HostUnreachable, Launch, Report
from dispatch.model.printed import Printed
from dispatch.model.resources import InstanceType
from dispatch.runner.wire import ENGINE_GRACE, ENGINE_TIMEOUT, Json, decode

REPLY_TIMEOUT = 90.0


class RunnerHost:
    """With `read_only` it only probes, and leaves the VM and its present session as they are."""

    def __init__(
        self,
        ssh: Ssh,
        settings: Settings,
        vm_id: str,
        instance_type: InstanceType,
        *,
        read_only: bool = False,
    ) -> None:
        self.vm_id = vm_id
        self._ssh = ssh
        self._settings = settings
        self._flags = _session_flags(settings, vm_id, instance_type)
        self._read_only = read_only
        self._channel: RunnerChannel | None = None
        self._opening = asyncio.Lock()
        self._news = asyncio.Event()
        self._rivals: list[str] = []  # the dispatchers that took the session from us, unreported

    async def boot(self) -> None:
        if self._settings.dispatch.prepare_image:
            await self._ssh.run(readiness_command(self._settings))
        command = self._settings.containers.cloud_vms.boot_probe_command.strip()
        await self._ssh.run(command or "true", as_root=False)

    async def probe(self, prices: Sequence[Price] = ()) -> Report:
        if self._read_only:
            return await self._read_files()
        try:
            async with self._session() as channel:
                result = await channel.ask({"op": "probe"})
            answer = result if isinstance(result, dict) else {}
            report = messages.read_report(answer.get("report"))
        except HostError:
            self._news.clear()  # the caller knows of this failure, and must not spin on it
            raise
        if answer.get("sequence") == channel.sequence and not channel.closed:
            self._news.clear()
        # Once is no proof: a session that our predecessor asked for may have started late.
        if len(self._rivals) > 1:
            report, self._rivals = replace(report, rival=self._rivals[-1]), []
        return report

    async def news(self) -> None:
        await self._news.wait()

    async def start(self, launch: Launch) -> None:
        if launch.job is None or not (launch.job.command or launch.job.use_entrypoint):
            raise HostRefused("the container has no command for the runner")
        spec = messages.container_spec(launch, launch.job, self._settings)
        await self._ask("start", messages.name_of(launch.attempt), spec=await self._with_auth(spec))

    async def stop(self, attempt: Attempt) -> None:
        await self._ask("stop", messages.name_of(attempt))

    async def output(self, attempt: Attempt, offset: int) -> Printed:
        result = await self._ask("output", messages.name_of(attempt), offset=offset)
        return messages.read_output(result)

    async def send_input(self, attempt: Attempt, number: int, offset: int, piece: bytes) -> None:
        data = base64.b64encode(piece).decode()
        await self._ask("input", messages.name_of(attempt), number=number, offset=offset, data=data)

    async def parcel(self, attempt: Attempt, offset: int) -> bytes:
        result = await self._ask("parcel", messages.name_of(attempt), offset=offset)
        return messages.read_bytes(result)

    async def collect(self, attempt: Attempt) -> None:
        await self._ask("collect", messages.name_of(attempt))

    async def run_daemon(self, daemon: Daemon) -> None:
        spec = messages.daemon_spec(daemon, self._settings)
        await self._ask("run_daemon", daemon.name, spec=await self._with_auth(spec))

    async def stop_daemon(self, name: str) -> None:
        await self._ask("stop_daemon", name)

    @asynccontextmanager
    async def terminal(self, attempt: Attempt | None) -> AsyncIterator[Channel]:
        """A channel to runner/terminal.py, for a container or else for the VM itself.

        It has a connection of its own, so that a user's traffic cannot hold up probes.
        """
        if self._channel is None:
            async with self._session():  # which deploys the runner
                pass
        flags = [*self._flags, f"--attempt={messages.name_of(attempt) if attempt else ''}"]
        with closing(self._ssh.duplicate()) as ssh:
            yield await ssh.open(package.runner_command("terminal", flags))

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._ssh.close()

    async def _ask(self, op: str, name: str, **arguments: object) -> object:
        if self._read_only:
            raise HostRefused(f"a dry run does not {op.replace('_', ' ')}")
        async with self._session() as channel:
            return await channel.ask({"op": op, "name": name, **arguments})

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[RunnerChannel]:
        try:
            async with asyncio.timeout(REPLY_TIMEOUT):
                async with self._opening:
                    if self._channel is None or self._channel.closed:
                        self._channel = await self._deploy_and_open()
                        self._news.set()  # anything may have happened while there was none
                yield self._channel
        except TimeoutError:
            self.close()  # a hung session keeps its channel for as long as the connection lasts
            raise HostUnreachable(f"the runner gave no answer in {REPLY_TIMEOUT:g}s") from None

    async def _deploy_and_open(self) -> RunnerChannel:
        try:
            return await self._open()
        except RunnerAbsent:
            await self._ssh.run(package.deploy_command(), package.zipapp())
            return await self._open()

    async def _open(self) -> RunnerChannel:
        """Nothing is sent before the greeting, so a session that starts late has nothing to do."""
        command = package.runner_command("session", self._flags)
        channel = RunnerChannel(await self._ssh.open(command), self._news.set)
        try:
            previous = await channel.greeted()
        except BaseException:
            channel.close()
            raise
        if self._channel and previous not in ("", _our_name()):
            self._rivals.append(previous)
        return channel

    async def _read_files(self) -> Report:
        try:
            return messages.read_report(decode(await self._ssh.run(package.report_command())))
        except ValueError as error:
            raise HostUnreachable(f"the runner's report cannot be read: {error}") from None

    async def _with_auth(self, spec: Json) -> Json:
        """The file is read each time, since the tokens in it may be short-lived."""
        path, auth, problem = self._settings.dispatch.registry_auth_file, "", ""
        if path and spec["engine"] != "process":
            try:
                auth = await asyncio.to_thread(Path(path).read_text, "utf-8-sig", "replace")
                problem = "" if auth else f"RegistryAuthFile {path} is empty"
            except OSError as error:  # not this VM's fault, and it matters only to a private pull
                problem = f"RegistryAuthFile {path}: {error.strerror}"
        return {**spec, "registry_auth": auth, "registry_auth_error": problem}


def _our_name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _session_flags(settings: Settings, vm_id: str, instance_type: InstanceType) -> list[str]:
    flags = [
        f"--instance-id={vm_id}",
        f"--dispatcher={_our_name()}",
        f"--gpu-stack={instance_type.gpus.stack}",
        f"--engine-timeout={ENGINE_TIMEOUT}",
        f"--engine-grace={ENGINE_GRACE}",
    ]
    if settings.standalone:  # with Arvados, containers and the VM's health are crunch-run's
        flags += [
            f"--engine={messages.engine_of(settings)}",
            f"--gpus={instance_type.gpus.count}",
            f"--orphan-timeout={settings.dispatch.orphan_timeout}",
        ]
    driver = settings.containers.cloud_vms.driver
    if driver == "loopback":
        flags.append("--loopback")
    elif settings.standalone and instance_type.preemptible:
        flags.append(f"--spot={driver}")
    return flags
