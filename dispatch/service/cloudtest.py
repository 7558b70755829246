"""Buys one VM, tries on it all that the service would, and destroys it whatever happens."""

import asyncio
import secrets
import signal
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from random import SystemRandom

import asyncssh

from dispatch.backends.connect import connector, public_key, ssh_to
from dispatch.backends.ssh import Ssh
from dispatch.cloud.drivers import make_cloud
from dispatch.cloud.orders import Tagging
from dispatch.config.credentials import Credentials
from dispatch.config.settings import Settings
from dispatch.model.cloud import (
    BadCredentials,
    BadRequest,
    NoCapacity,
    Power,
    QuotaExceeded,
    RateLimited,
    Tag,
    Vm,
)
from dispatch.model.container import Attempt, Cause, Ending, Job
from dispatch.model.host import Host, HostError, HostRefused, Launch
from dispatch.model.resources import Claim, InstanceType, Request
from dispatch.model.text import one_line
from dispatch.model.units import format_duration
from dispatch.service.checklist import Checklist, Failed, NotYet, Step, Timeout
from dispatch.service.teardown import Teardown

GREETING = "hello from the cloud"
IMAGE = "docker.io/library/busybox"
GPU_IMAGE = "docker.io/library/ubuntu"  # the engine adds nvidia-smi, which needs glibc
# For each stack, a command that fails unless its container has a GPU.
GPU_COMMANDS = {"cuda": ("nvidia-smi", "-L"), "rocm": ("ls", "/dev/kfd")}
CONTAINER_RAM = 128 << 20
# After any other error, a create may have made a VM.
REFUSALS = (BadCredentials, BadRequest, NoCapacity, QuotaExceeded, RateLimited)


class CloudTest:
    def __init__(
        self,
        settings: Settings,
        credentials: Credentials,
        instance_type: InstanceType,
        image: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._settings = settings
        # With a set id of its own, neither it nor a running service can touch the other's VMs.
        self._credentials = replace(credentials, set_id=secrets.token_hex(16))
        self._type = instance_type
        self._image = image
        self._say = say
        self._steps = Checklist(say)
        self._cloud_vms = settings.containers.cloud_vms
        self._boot_timeout = Timeout("TimeoutBooting", self._cloud_vms.timeout_booting)
        self._connect = connector(settings, credentials)  # may fail, so before a VM is bought
        self._cloud = make_cloud(settings, self._credentials.set_id)
        self._tagging = Tagging(settings, self._credentials.set_id)
        self._order = self._tagging.order(instance_type, public_key(credentials), SystemRandom())
        self._creating: asyncio.Task[Vm] | None = None
        self._was_listed = False

    async def run(self) -> bool:
        """Whether every step passed. Signals cut the checks short, but never the cleaning up."""
        checks = asyncio.create_task(self._check(), name="cloudtest")

        def interrupt() -> None:
            checks.cancel()
            self._say("Interrupted. Leaving as soon as no VM is left.")

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, interrupt)
        await asyncio.wait([checks])
        with suppress(Failed):
            await self._clean_up()
        await self._cloud.close()
        if checks.cancelled():
            return False
        checks.result()  # a bug of ours is raised only now, with the VM gone
        return self._steps.conclude()

    async def _check(self) -> None:
        with suppress(Failed):
            vm = await self._check_cloud()
            secret = self._tagging.read(vm, Tag.SECRET)
            await self._check_ssh(vm, secret)
            with closing(self._connect(vm, self._type, secret)) as host:
                await self._check_host(host)

    async def _check_cloud(self) -> Vm:
        steps, timeout = self._steps, self._boot_timeout
        with steps.doing(Step.LIST, f"{self._cloud_vms.driver}, set id {self._credentials.set_id}"):
            if await self._cloud.list():
                raise Failed("the cloud lists VMs for a set id that none can have")
        with steps.doing(Step.CREATE):
            self._creating = asyncio.create_task(self._cloud.create(self._order), name="create")
            # An interrupt must not cost us the reply, which names the VM.
            vm_id = (await asyncio.shield(self._creating)).id
            names = f"{self._type.name} ({self._type.provider_type})"
            steps.detail = f"{vm_id}, {names} at ${self._type.price:g} an hour"
        with steps.doing(Step.LISTED):
            await steps.retry(lambda: self._listed(vm_id, self._order.tags), timeout)
        with steps.doing(Step.SET_TAGS):
            change = {self._tagging.name(Tag.IDLE_BEHAVIOR): "drain"}
            await steps.retry(lambda: self._cloud.set_tags(vm_id, change), timeout)
            await steps.retry(lambda: self._listed(vm_id, {**self._order.tags, **change}), timeout)
        with steps.doing(Step.ADDRESS):
            vm = await steps.retry(lambda: self._addressed(vm_id), timeout)
            steps.detail = vm.address
        return vm

    async def _listed(self, vm_id: str, tags: Mapping[str, str]) -> Vm:
        vm = next((vm for vm in await self._cloud.list() if vm.id == vm_id), None)
        if vm is None:
            raise NotYet(f"{vm_id} is not in the cloud's list")
        self._was_listed = True
        if vm.power is not Power.ON:
            raise Failed(
                f"the cloud says that {vm_id} is {vm.power}: {vm.state_reason}".rstrip(": ")
            )
        if wrong := [name for name, value in tags.items() if vm.tags.get(name) != value]:
            raise NotYet(f"these tags are missing or differ: {', '.join(wrong)}")
        return vm

    async def _addressed(self, vm_id: str) -> Vm:
        vm = await self._listed(vm_id, {})
        if not vm.address:
            raise NotYet(f"{vm_id} has no address")
        return vm

    async def _check_ssh(self, vm: Vm, secret: str) -> None:
        key = asyncssh.import_private_key(self._credentials.private_key)
        with self._steps.doing(Step.SSH), closing(ssh_to(vm, secret, self._settings, key)) as ssh:
            await self._steps.retry(lambda: self._log_in(ssh, vm.id), self._boot_timeout)

    async def _log_in(self, ssh: Ssh, vm_id: str) -> None:
        try:
            await ssh.connect()
        except HostError:
            await self._listed(vm_id, {})  # the cloud may have killed the launch, and says why
            raise

    async def _check_host(self, host: Host) -> None:
        steps = self._steps
        with steps.doing(Step.BOOT, self._cloud_vms.boot_probe_command):
            await steps.retry(lambda: _boot(host), self._boot_timeout)
        with steps.doing(Step.RUNNER if self._settings.standalone else Step.CRUNCH_RUN):
            report = await steps.retry(host.probe, self._boot_timeout)
            if report.broken:
                raise Failed(report.broken)
        if not self._settings.standalone:
            return
        with steps.doing(Step.CONTAINER, self._settings.containers.runtime_engine):
            if GREETING not in await self._run_container(host, IMAGE, ("echo", GREETING)):
                raise Failed("the container's output did not come back")
        command = GPU_COMMANDS.get(self._type.gpus.stack)
        # The loopback cloud's GPUs are only numbers.
        if command and self._type.gpus.count and self._cloud_vms.driver != "loopback":
            with steps.doing(Step.GPU):
                steps.detail = one_line(await self._run_container(host, GPU_IMAGE, command, (0,)))

    async def _run_container(
        self, host: Host, default_image: str, command: tuple[str, ...], gpus: tuple[int, ...] = ()
    ) -> str:
        """The end of its output."""
        attempt = Attempt(f"{self._settings.cluster_id}-dz642-{secrets.token_hex(8)[1:]}", 1)
        request = Request(millicores=1000, ram=CONTAINER_RAM, image=self._image or default_image)
        claim = Claim(request.millicores, request.ram, gpus=gpus)
        await host.start(Launch(attempt, request, claim, self._type.price, Job(attempt, command)))
        timeout = Timeout("StartTimeout", self._settings.dispatch.start_timeout)
        ending = await self._steps.retry(lambda: _ending(host), timeout)
        output = (await host.output(attempt, 0)).data.decode(errors="replace")[-500:]
        await host.collect(attempt)
        if (ending.cause, ending.exit_code) != (Cause.EXIT, 0):
            raise Failed(ending.detail or f"exit status {ending.exit_code}: {output}")
        return output

    async def _clean_up(self) -> None:
        if not self._creating:
            return
        await asyncio.wait([self._creating])
        error = self._creating.exception()
        known = [] if error else [self._creating.result().id]
        unseen = not self._was_listed and not isinstance(error, REFUSALS)
        if unseen and self._cloud.listing_lag:
            lag = format_duration(self._cloud.listing_lag)
            self._steps.note(f"a VM may exist that is not listed yet: looking for up to {lag}")
        with self._steps.doing(Step.DESTROY):
            count = await Teardown(self._cloud, self._steps.note, known).run(expect_one=unseen)
            self._steps.detail = "gone from the cloud's list" if count else "no VM was made"


async def _boot(host: Host) -> None:
    try:
        await host.boot()
    except HostRefused as error:
        if "PrepareImage failed" in str(error):
            raise Failed(error) from None
        raise


async def _ending(host: Host) -> Ending:
    """Of the only container on the host."""
    for process in (await host.probe()).processes:
        if process.ending:
            return process.ending
        raise NotYet(f"the container is {process.phase}")
    raise Failed("the runner lost the container")
