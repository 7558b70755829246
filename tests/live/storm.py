"""A stream of containers, and seeded blows to everything that carries them."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from random import Random

from dispatch.backends.native.backend import OUTPUT_LOST
from tests.live.site import one_type
from tests.support.loopback import path_on, processes
from tests.support.service import merged
from tests.support.waiting import until

# However often one container is unlucky, it must still run in the end.
SECTIONS = merged(
    one_type(vcpus=4, most=3),
    {"Containers": {"MaxRetryAttempts": 1000, "MaxDispatchAttempts": 1000}},
)


class Storm:
    """The seed fixes the work, the blows and how far the work has got at each; not the timing."""

    def __init__(self, site, seed):
        self.struck = Counter()
        self._site = site
        self._rng = Random(seed)

    def blow(self, containers, **blows):
        """`blows` says how many there are of each kind, such as `serve=3`."""
        plan = list(Counter(blows).elements())
        self._rng.shuffle(plan)
        with ThreadPoolExecutor(1) as submitter:
            for number, kind in enumerate(plan):
                size = containers * (number + 1) // len(plan) - containers * number // len(plan)
                specs = [self._spec() for _ in range(size)]
                submitting = submitter.submit(self._submit, specs, key=f"part {number}")
                self._await_starts(self._rng.randint(0, size))
                self._strike(kind)
                submitting.result()

    def check_outputs(self):
        """How many are not whole. Only a killed VM or supervisor may have lost one."""
        site = self._site
        missing = 0
        hosts = {life.who: life.instance for life in site.journal.lives()}
        for uuid, record in site.records().items():
            if record["ending"]["detail"] == OUTPUT_LOST:
                assert hosts[uuid] in site.deeds.lost
                missing += 1
            elif site.output(uuid) != f"{uuid}\n":
                assert uuid in site.deeds.orphaned
                assert site.output(uuid) == ""
                missing += 1
        return missing

    def _spec(self):
        work = f"sleep {self._rng.uniform(0, 0.4):.2f}"
        script = f"{work}; echo $DISPATCH_CONTAINER_UUID; exit {self._rng.choice([0, 0, 0, 3])}"
        return self._site.spec(script, vcpus=self._rng.choice([0.5, 1, 1, 2]))

    def _submit(self, specs, key):
        """As the command does, it asks again with the same key until it has an answer."""

        def acknowledged():
            with suppress(OSError, HTTPException):
                return self._site.queue(*specs, key=key)

        until(acknowledged)

    def _await_starts(self, count):
        journal = self._site.journal
        enough = len(journal.lines("start")) + count
        self._site.until(lambda: len(journal.lines("start")) >= enough or self._is_quiet())

    def _is_quiet(self):
        return not self._site.unfinished()

    def _strike(self, kind):
        """A blow waits for a victim. If the work runs out first, it gets one that stays."""

        def struck():
            if getattr(self, f"_strike_{kind}")():
                return True
            if self._is_quiet():
                self._site.run("echo $DISPATCH_CONTAINER_UUID", gate="bait")
            return False

        self._site.until(struck, f"a {kind} to strike")
        self.struck[kind] += 1
        self._site.journal.open_all()

    def _strike_serve(self):
        self._site.kill()
        return self._site.start()

    def _strike_vm(self):
        if vm := self._busy_vm():
            self._site.crash(vm.id)
        return vm

    def _strike_connection(self):
        if vm := self._busy_vm():
            self._site.cloud.cut(vm.id)
        return vm

    def _strike_session(self):
        vm = self._busy_vm()
        return vm and any(_kill(pid) for pid in processes(vm) if _holds(pid, "session"))

    def _strike_supervisor(self):
        """It is stopped first, so that we know which container it has."""
        vm = self._busy_vm()
        for pid in processes(vm) if vm else ():
            if _holds(pid, "bell") and not _holds(pid, "session") and _kill(pid, signal.SIGSTOP):
                attempts = [bell.parent.name for bell in _holds(pid, "bell")]
                self._site.deeds.orphaned.update(name.partition(".")[0] for name in attempts)
                return _kill(pid)
        return False

    def _busy_vm(self):
        attempts = "/var/lib/dispatch-runner/attempts"
        busy = [vm for vm in self._site.vms() if any(path_on(vm, attempts).glob("*"))]
        return busy and Random(self.struck.total()).choice(busy)


def _holds(pid, name):
    """Its open files of that name."""
    try:
        paths = [descriptor.readlink() for descriptor in Path(f"/proc/{pid}/fd").iterdir()]
    except OSError:
        return []
    return [path for path in paths if path.name == name]


def _kill(pid, number=signal.SIGKILL):
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        return False
    return True
