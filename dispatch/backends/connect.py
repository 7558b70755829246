"""Picks the backend that the config asks for, and the Host that goes with it."""

from typing import cast

import asyncssh

from dispatch.backends.arvados.backend import ArvadosBackend
from dispatch.backends.arvados.crunch_run import crunch_run_hosts
from dispatch.backends.native.backend import NativeBackend
from dispatch.backends.native.runner import RunnerHost
from dispatch.backends.ssh import Ssh
from dispatch.config.credentials import Credentials
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.cloud import Vm
from dispatch.model.controller import BuiltinController, Controller
from dispatch.model.host import Connect, Host
from dispatch.model.resources import InstanceType
from dispatch.scheduler.backend import Backend


def make_backend(settings: Settings, controller: Controller, clock: Clock) -> Backend:
    """Standalone, `controller` must be a BuiltinController."""
    if settings.standalone:
        return NativeBackend(settings, cast(BuiltinController, controller), clock)
    return ArvadosBackend(settings, controller, clock)


def connector(settings: Settings, credentials: Credentials, *, read_only: bool = False) -> Connect:
    """With `read_only`, its hosts only probe, and deploy nothing. Raises ConfigError."""
    key = asyncssh.import_private_key(credentials.private_key)
    with_crunch_run = None
    if not settings.standalone:
        with_crunch_run = crunch_run_hosts(settings, credentials, Clock(), read_only=read_only)

    def connect(vm: Vm, instance_type: InstanceType, secret: str) -> Host:
        ssh = ssh_to(vm, secret, settings, key)
        runner = RunnerHost(ssh, settings, vm.id, instance_type, read_only=read_only)
        return with_crunch_run(ssh, instance_type, runner) if with_crunch_run else runner

    return connect


def ssh_to(vm: Vm, secret: str, settings: Settings, key: asyncssh.SSHKey) -> Ssh:
    cloud_vms = settings.containers.cloud_vms
    user = cloud_vms.driver_parameters.admin_username
    return Ssh(vm.address, vm.ssh_port or cloud_vms.ssh_port, user, key, secret)


def public_key(credentials: Credentials) -> str:
    key = asyncssh.import_private_key(credentials.private_key)
    key.set_comment(None)
    return key.export_public_key().decode().strip()
