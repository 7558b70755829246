"""`dispatch demo` leaves nothing behind, however it ends."""

import os
import signal
import subprocess
from contextlib import contextmanager

from dispatch.cloud.loopback import records
from tests.support.loopback import processes
from tests.support.service import DISPATCH
from tests.support.waiting import until


class Demo:
    def __init__(self, directory):
        self.vms = {}
        self._temporary = directory / "tmp"
        self._temporary.mkdir()
        self._printed = directory / "printed"
        with self._printed.open("wb") as printed:
            self.process = subprocess.Popen(
                [*DISPATCH, "demo"],
                stdout=printed,
                stderr=printed,
                env=os.environ | {"TMPDIR": str(self._temporary)},
                start_new_session=True,
            )

    def has_ended(self):
        """Also takes note of its VMs."""
        for cloud in self._temporary.glob("*/loopback"):
            self.vms |= {vm.id: vm for vm in records.load_all(cloud)}
        return self.process.poll() is not None

    def printed(self):
        return self._printed.read_text()

    def check_that_nothing_is_left(self):
        assert self.vms
        assert processes(*self.vms.values()) == []
        assert list(self._temporary.iterdir()) == []
        assert "Traceback" not in self.printed()
        until(lambda: not self._servers())

    def _servers(self):
        listed = subprocess.check_output(["ps", "-eww", "-o", "args"], text=True)
        return [line for line in listed.splitlines() if str(self._temporary) in line]


@contextmanager
def running_demo(directory):
    demo = Demo(directory)
    try:
        yield demo
        demo.check_that_nothing_is_left()
    finally:
        demo.process.terminate()
        demo.process.wait(60)


def test_it_runs_its_batch_and_prints_the_bill(tmp_path):
    with running_demo(tmp_path) as demo:
        until(demo.has_ended, timeout=220)

        assert demo.process.returncode == 0, demo.printed()
        assert "primes.txt: 78498 primes" in demo.printed()
        assert "1 failed" in demo.printed()
        assert "(as intended)" in demo.printed()
        assert "total" in demo.printed().partition("The bill")[2]


def test_ctrl_c_while_containers_run(tmp_path):
    with running_demo(tmp_path) as demo:
        until(lambda: demo.has_ended() or len(processes(*demo.vms.values())) > 10)

        os.killpg(demo.process.pid, signal.SIGINT)

        assert demo.process.wait(90) == 130
        assert "The VMs are destroyed" in demo.printed()
