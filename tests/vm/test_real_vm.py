"""One real VM, from a cold boot on the config of `dispatch init`. Run it with `make test-vm`.

The image has KillUserProcesses on, and a unit that fails at every boot. It is emulated, and a boot
takes minutes, so the tests share the VM, in order.
"""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.first_day import initialized_service
from tests.support.waiting import until
from tests.vm.qemu import QemuEc2

PROJECT = Path(__file__).parents[2]
PATIENCE = 1800
IMAGE = "localhost/busybox"
CLOUD_VMS = {
    "InstanceInitCommand": f"""
        docker import /srv/busybox.tar {IMAGE}
        mkdir -p /srv/share /srv/mounted && mount --bind /srv/share /srv/mounted
    """,
    "BootProbeCommand": "cat /proc/sys/kernel/random/boot_id >>probed",
    "MaxInstances": 1,
    "MaxProbesPerSecond": 1,
    "TimeoutBooting": f"{PATIENCE}s",
    "TimeoutProbe": f"{PATIENCE}s",
}

pytestmark = pytest.mark.timeout(2 * PATIENCE)


class Site:
    def __init__(self, ec2, service):
        self.ec2, self.service = ec2, service

    def ssh(self, script, check=True, input=b""):
        """Runs as root on the VM, by a login of its own."""
        (vm,) = self.ec2.vms.values()
        key = self.service.directory / "key"
        key.touch(0o600)
        key.write_text(
            json.loads((self.service.state / "credentials.json").read_text())["private_key"]
        )
        options = "-F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
        options += " -o LogLevel=error -o BatchMode=yes -o ConnectTimeout=60"
        login = ["-i", key, "-p", str(self.ec2.ssh_port), f"ubuntu@{vm.public_address}"]
        command = ["ssh", *options.split(), *login, f"sudo sh -ec {shlex.quote(script)}"]
        done = subprocess.run(command, input=input, capture_output=True)
        assert not check or done.returncode == 0, done.stderr + done.stdout
        return done.stdout.decode().strip()

    def submit(self, script):
        record = {
            "image": IMAGE,
            "mount": ["/srv/mounted:/shared"],
            "command": ["sh", "-c", script],
        }
        return self.service.submit(record)[0]

    def output(self, uuid):
        """Once it has succeeded."""
        self.until(lambda: self.service.record(uuid)["state"] in ("Complete", "Cancelled"))
        record = self.service.record(uuid)
        assert (record["state"], record["exit_code"]) == ("Complete", 0), record
        return self.service.command("logs", uuid).stdout

    def start_gated(self, name):
        """It notes each of its starts, runs until `open_gate`, and would call a TERM a success."""
        wait = f"until [ -e /shared/{name}.gate ]; do sleep 1; done"
        uuid = self.submit(f"trap 'exit 0' TERM; echo start >>/shared/{name}; {wait}; echo done")
        self.until(lambda: self.service.record(uuid)["state"] == "Running")
        self.until(lambda: self.starts(name))
        return uuid

    def open_gate(self, name):
        self.ssh(f"touch /srv/share/{name}.gate")

    def starts(self, name):
        return len(self.ssh(f"cat /srv/share/{name}", check=False).split())

    def logins(self):
        """A login that has ended stays listed, as closing, while a process of its own lives on."""
        sessions = "$(loginctl list-sessions --no-legend | awk '{print $1}')"
        states = self.ssh(f"loginctl show-session -p State --value {sessions}", check=False)
        return sum(state != "closing" for state in states.split())

    def until(self, condition):
        return self.service.until(condition, timeout=PATIENCE)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vm")
    with QemuEc2(directory) as ec2, pytest.MonkeyPatch.context() as patch:
        for name, value in ec2.login().items():
            patch.setenv(name, value)
        service = initialized_service(
            ec2,
            directory / "service",
            # Under this policy an idle VM stays for the whole of TimeoutIdle.
            Dispatch={"Policy": "arvados"},
            Containers={"CloudVMs": CLOUD_VMS | {"TimeoutIdle": "2h"}},
        )
        yield Site(ec2, service.start())
        service.close()


def test_a_stock_image_with_a_failed_unit_runs_a_container_from_cold(site):
    free_kib = site.output(site.submit("df -Pk / | awk 'END {print $4}'"))

    assert int(free_kib) > 40 * 2**20, "30 GiB and the type's 20 of scratch, less the system"
    assert "always-fails.service" in site.ssh("systemctl --failed")
    assert site.ssh("docker info -f '{{.LiveRestoreEnabled}}'; command -v rclone").split() == [
        "true",
        "/usr/bin/rclone",
    ]
    assert site.ssh("systemctl is-enabled apt-daily-upgrade.timer", check=False) == "masked"


def test_a_container_outlives_an_sshd_restart_and_the_end_of_every_login(site):
    uuid = site.start_gated("login")

    site.ssh("systemctl restart ssh")
    site.service.stop()
    until(lambda: site.logins() == 1, timeout=PATIENCE)  # the one that asks
    site.service.start()
    site.open_gate("login")

    assert (site.output(uuid), site.starts("login")) == ("done\n", 1)


def test_killing_the_runners_login_makes_no_false_success(site):
    """As KillUserProcesses does on an image that PrepareImage has not changed."""
    uuid = site.start_gated("killed")

    site.service.stop()
    site.ssh("loginctl terminate-user ubuntu", check=False)
    site.service.start()
    site.open_gate("killed")

    assert site.output(uuid).endswith("done\n")


def test_a_container_outlives_a_restart_of_docker(site):
    uuid = site.start_gated("docker")

    site.ssh("systemctl restart docker")
    site.until(lambda: "output may be missing here" in site.service.command("logs", uuid).stdout)
    site.open_gate("docker")

    assert site.output(uuid).endswith("]\ndone\n")
    assert site.starts("docker") == 1


def test_after_a_reboot_the_vm_is_set_up_and_probed_again_before_its_container_runs_again(site):
    uuid = site.start_gated("reboot")
    before = site.ssh("cat /proc/sys/kernel/random/boot_id")

    site.ssh("systemctl reboot", check=False)
    site.until(lambda: site.starts("reboot") == 2)
    site.open_gate("reboot")

    assert site.output(uuid).endswith("done\n")
    after = site.ssh("cat /proc/sys/kernel/random/boot_id")
    assert before != after == site.ssh("tail -n 1 probed")


def test_a_restarted_service_adopts_the_rebooted_vm(site):
    site.service.stop()
    site.service.start()

    assert site.output(site.submit("echo again")) == "again\n"
    assert len(site.ec2.vms) == 1


def test_our_unit_serves_reloads_and_restarts_under_a_running_container(site):
    """In the guest, which is the only live systemd that a test can have."""
    files = ["dispatch", "systemd/dispatch.service"]
    source = subprocess.check_output(["tar", "-c", "--exclude=__pycache__", *files], cwd=PROJECT)
    config = {"Clusters": {"local": {"Dispatch": {"StateDirectory": "/var/lib/dispatch"}}}}
    install = f"""
        cd /opt/dispatch/lib/python3.11/site-packages; rm -r dispatch; tar -x
        /opt/dispatch/bin/python -m compileall -q dispatch
        mv systemd/dispatch.service /etc/systemd/system
        useradd --system --home-dir /var/lib/dispatch dispatch
        mkdir /etc/dispatch; echo '{json.dumps(config)}' >/etc/dispatch/config.yml
        systemctl start dispatch || journalctl -u dispatch
    """
    assert site.ssh(install, input=source) == ""
    dispatch = "DISPATCH_CONFIG=/etc/dispatch/config.yml /opt/dispatch/bin/dispatch"
    script = "echo start >>/tmp/starts; until [ -e /tmp/gate ]; do sleep 1; done; echo done"
    batch = json.dumps({"command": ["sh", "-c", script]}).encode()
    uuid = site.ssh(f"{dispatch} submit -", input=batch)
    site.ssh("timeout 600 sh -c 'until [ -e /tmp/starts ]; do sleep 1; done'")

    site.ssh("systemctl reload dispatch; systemctl restart dispatch; touch /tmp/gate")

    assert site.ssh(f"{dispatch} logs --follow {uuid}; cat /tmp/starts") == "done\nstart"
    assert site.ssh("systemctl show dispatch -p NRestarts -p ActiveState").split() == [
        "NRestarts=0",
        "ActiveState=active",
    ]
