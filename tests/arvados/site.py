"""An Arvados site: its controller, and EC2 with a real OpenSSH server for each VM."""

import getpass
import hashlib
import secrets
import shutil
import subprocess

import asyncssh

from dispatch.cloud.loopback.machine import localize
from dispatch.cloud.loopback.processes import marks
from dispatch.model.cloud import SECRET_FILE
from tests.support.fake_arvados import TOKEN
from tests.support.fake_cloud import FakeVm
from tests.support.service import merged
from tests.support.sshd import Sshd
from tests.support.waiting import until

KEY = asyncssh.generate_private_key("ssh-ed25519")
SET_ID = hashlib.md5(TOKEN.encode()).hexdigest()
DISK = {"IncludedScratch": "100GB"}
GPUS = {"Stack": "cuda", "DriverVersion": "12.4", "HardwareTarget": "8.6", "DeviceCount": 2}
TYPES = {
    "small": {"ProviderType": "m5.large", "VCPUs": 2, "RAM": "8GiB", "Price": 0.1, **DISK},
    "large": {"ProviderType": "m5.4xlarge", "VCPUs": 16, "RAM": "64GiB", "Price": 0.8, **DISK},
    "gpu": {
        "ProviderType": "g5.4xlarge",
        "VCPUs": 8,
        "RAM": "32GiB",
        "Price": 2,
        "GPU": GPUS,
        **DISK,
    },
}


class BootedSshd(Sshd):
    """On the cluster's one SSH port, and with no secret but what its user data writes."""

    def __init__(self, root, public_key, port, user_data):
        self._cluster_port = port
        super().__init__(root, key=asyncssh.import_public_key(public_key))
        self.path(SECRET_FILE).unlink()
        subprocess.run(["/bin/sh", "-c", localize(user_data, str(root))], check=True)

    def _write_config(self, options):
        self.port = self._cluster_port
        super()._write_config(options)


class Racks:
    """What a FakeCloud boots its VMs on."""

    def __init__(self, tmp_path_factory):
        self.servers = {}
        self._directories = tmp_path_factory

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server_id in list(self.servers):
            self.crash(server_id)

    def create(self, *, user_data, public_key, port, **_):
        server = BootedSshd(self._directories.mktemp("vm"), public_key, port, user_data)
        self.servers[server.id] = server
        return server

    def crash(self, server_id):
        server = self.servers.pop(server_id)
        server.stop()
        server.kill_processes()
        server.close()


class Site:
    def __init__(self, arvados, ec2, racks, serve):
        self.arvados, self.ec2, self._racks, self._serve = arvados, ec2, racks, serve

    def serve(self, start=True, CloudVMs=(), **sections):
        """A dispatcher on the site's config, which has none of our own keys but for a directory."""
        login = {"AdminUsername": getpass.getuser()}
        cloud_vms = self.ec2.cloud_vms(login, BootProbeCommand="true", **dict(CloudVMs))
        config = {
            "SystemRootToken": TOKEN,
            "Services": {"Controller": {"ExternalURL": self.arvados.url}},
            "Containers": {
                "DispatchPrivateKey": KEY.export_private_key().decode(),
                "StaleLockTimeout": "2s",
                "CloudVMs": cloud_vms,
            },
            "InstanceTypes": TYPES,
        }
        return self._serve(start, **merged(config, sections))

    def server(self, vm_id):
        return self._racks.servers[self.ec2.vms[vm_id].backing]

    def upstream_buys(self, type_name="small", idle_behavior="run", set_id=SET_ID):
        """A VM as arvados-dispatch-cloud would have ordered it."""
        secret = secrets.token_hex(20)
        vm = FakeVm(
            id=f"i-{secrets.token_hex(8)}0",
            type=TYPES.get(type_name, TYPES["small"])["ProviderType"],
            location="subnet-a",
            tags={
                "ArvadosInstanceSetID": set_id,
                "ArvadosInstanceType": type_name,
                "ArvadosIdleBehavior": idle_behavior,
                "ArvadosInstanceSecret": secret,
            },
            user_data=f"#!/bin/sh\nprintf {secret} >/var/run/arvados-instance-secret\n",
            key=KEY.export_public_key().decode(),
        )
        with self.ec2.lock:
            self.ec2.boot(vm)
        return vm.id

    def upstream_starts(self, vm_id, installed, *steps, **fields):
        """A container that it has locked, and started with the crunch-run that it deployed."""
        uuid, server = self.arvados.add(*steps, state="Locked", **fields), self.server(vm_id)
        program = server.path(installed.deployed)
        if not program.exists():
            program.parent.mkdir()
            shutil.copy(installed.server, program)
        installed.start(uuid, self.arvados, server.root, marks(server.id, server.address))
        until(lambda: self.arvados.state(uuid) == "Running")
        return uuid
