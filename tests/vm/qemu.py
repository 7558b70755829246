"""The fake EC2 account, with a QEMU guest for each instance."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.fake_ec2_account import FakeEc2Account

IMAGE = Path(__file__).parents[2] / "build/vm"


class QemuEc2(FakeEc2Account):
    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self._guests = {}

    def __exit__(self, *_):
        for vm in self.vms.values():
            self.halt(vm, "terminated")
        super().__exit__()

    def boot(self, vm):
        super().boot(vm)
        vm.public_address = f"127.0.1.{len(self.vms)}"
        files = self._directory / vm.id
        files.mkdir()
        # cloud-init reads these from a CD, where on EC2 it would ask the metadata service.
        (files / "user-data").write_text(vm.user_data)
        (files / "meta-data").write_text(
            json.dumps({"instance-id": vm.id, "public-keys": [vm.key]})
        )
        make_cd = "genisoimage -quiet -V cidata -J -R -o seed.iso user-data meta-data"
        subprocess.run(make_cd.split(), cwd=files, check=True)
        subprocess.run(["cp", "--sparse=always", IMAGE / "disk", files], check=True)
        os.truncate(files / "disk", vm.root_gib << 30)
        # With restrict=on the guest reaches nothing, and only its sshd can be reached.
        network = (
            f"user,model=virtio,restrict=on,hostfwd=tcp:{vm.public_address}:{self.ssh_port}-:22"
        )
        command = [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-m", "2G"),
            *("-accel", "tcg", "-device", "virtio-rng", "-nic", network),
            *("-kernel", IMAGE / "kernel", "-initrd", IMAGE / "initrd"),
            *("-append", "root=/dev/vda rw console=ttyS0 mitigations=off"),
            *("-drive", "file=disk,if=virtio,format=raw,cache=unsafe,discard=unmap"),
            *("-drive", "file=seed.iso,if=virtio,format=raw,readonly=on"),
            *("-serial", "file:console.log"),
        ]
        self._guests[vm.id] = subprocess.Popen(command, cwd=files, stdin=subprocess.DEVNULL)

    def halt(self, vm, state):
        super().halt(vm, state)
        if guest := self._guests.pop(vm.id, None):
            guest.kill()
            guest.wait()
            (self._directory / vm.id / "disk").unlink()
