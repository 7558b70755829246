"""Checks the promises about containers, on what the VMs, the queue and the wires saw.

It never looks inside the dispatcher. A command is judged when it is sent, since nobody can take
it back from then on, and its effects are judged when they happen.
"""

from collections import Counter, defaultdict
from math import inf

from dispatch.model.cloud import Power
from dispatch.model.container import Cause, State
from tests.faults.diary import now
from tests.faults.machines import is_stuck
from tests.faults.scenario import TIMEOUT_TERM


class Observer:
    def __init__(self, simulation):
        self.withdrawn = set()  # containers that a user or an operator has asked to stop
        self.killed = set()  # and VMs
        self.replaced = set()  # replicas that their service has asked to stop
        self.drained = set()
        self._sim = simulation
        self._check = simulation.diary.check
        self._attempts = defaultdict(list)  # by UUID: (machine, task)
        self._forgiven = set()  # tasks that a user's retry has superseded
        self._lock_of = {}
        self._signalled_at = {}
        self.reports = {}  # by VM: the latest that reached a dispatcher, and when
        self._judged = set()  # VMs whose destroy has been sent since then
        self._starts_sent = set()

    def forgive(self, uuid):
        self._forgiven.update(task for _, task in self._attempts[uuid])

    def on_machine(self, event, machine, task):
        if event == "accepted":
            self._check_alone(machine, task)
            self._attempts[_uuid(task)].append((machine, task))
            self._lock_of[task] = self._sim.locks[_uuid(task)]
        elif event == "started":
            self._check_rerun(task)
            self._check_inputs(task)
        elif event == "signalled":
            self._signalled_at[task] = now()
            has_cause = self._may_stop(_uuid(task)) or self._lost_its_lock(task)
            self._check(has_cause, 4, f"{_uuid(task)} was stopped, though it is wanted")
        if event in ("accepted", "daemon"):
            self._check_room(machine)

    def on_state(self, uuid, before, after):
        self._check(before is not State.COMPLETE or after is State.QUEUED, 4, f"{uuid} was undone")
        if after is State.COMPLETE and self._sim.scenario.standalone:
            self._check_kept(uuid)
        if before.held and not after.held and not self._fits_nothing(uuid):
            self._check_release(uuid, before, after)

    def probe_answered(self, machine, report):
        self.reports[machine.vm.id] = report, now()
        self._judged.discard(machine.vm.id)

    def start_sent(self, machine, launch):
        uuid, name = launch.attempt.uuid, machine.vm.id
        asked_for = self._sim.work[uuid].secrets if launch.job else ()
        self._check(tuple(launch.secrets) == asked_for, 7, f"{uuid} was sent others' secrets")
        lock = uuid, self._sim.locks[uuid], name
        if lock not in self._starts_sent:  # else it is the same start, sent again
            self._starts_sent.add(lock)
            report, _ = self.reports.get(name, (None, 0))
            ready = {status.name for status in report.daemons if status.ready} if report else ()
            for daemon in _daemons_of(machine, self._sim.settings):
                self._check(daemon in ready, 5, f"{uuid} was sent to {name} without {daemon}")

    def stop_daemon_sent(self, machine, daemon):
        # A stop is rightly sent for a config that was replaced only in this same instant.
        recent = [settings for settings, until in self._sim.superseded if until == now()]
        is_needed = machine.live_tasks and all(
            daemon in _daemons_of(machine, settings) for settings in (*recent, self._sim.settings)
        )
        self._check(not is_needed, 5, f"{daemon} was stopped under a container")

    def destroy_sent(self, name):
        machine = self._sim.cloud.machines.get(name)
        if not machine or name in self._judged or self._is_lost(machine):
            return
        self._judged.add(name)
        if not (at_stake := self._at_stake(machine)):
            return
        what = f"{name} was destroyed under {_uuid(at_stake[0])}"
        self._check(self._is_silent(name), 4, what)
        others = [it for it in self._sim.cloud.machines.values() if it is not machine]
        another = any(self._at_stake(it) and not self._is_lost(it) for it in others)
        all_silent = all(map(self._is_silent, self.reports))
        self._check(not (another and all_silent), 4, f"{what}, when no VM at all could be reached")

    def _check_alone(self, machine, task):
        for other, earlier in self._attempts[_uuid(task)]:
            where = f"{other.vm.id} and {machine.vm.id}"
            self._check(earlier.ending, 1, f"{_uuid(task)} has processes on {where}")

    def _check_rerun(self, task):
        """A result counts unless its VM was lost with it."""
        uuid = _uuid(task)
        results = [
            earlier.ending
            for machine, earlier in self._attempts[uuid]
            if earlier.ending and earlier.ending.cause is Cause.EXIT
            if earlier not in self._forgiven and not self._is_lost(machine)
        ]
        may_retry = len(results) <= self._sim.work[uuid].retries
        all_failed = all(ending.exit_code for ending in results)
        self._check(may_retry and all_failed, 1, f"{uuid} was run again after it had ended")

    def _check_inputs(self, task):
        for number, given in enumerate(task.launch.job.inputs if task.launch.job else ()):
            has_succeeded = self._sim.queue.records[given.producer].lifecycle.succeeded
            is_whole = task.inputs[number] == self._sim.work[given.producer].program.parcel
            self._check(has_succeeded and is_whole, 11, f"{_uuid(task)} ran without its input")

    def _check_kept(self, uuid):
        record = self._sim.queue.records[uuid]
        kept = record.parcels.get(record.lifecycle.lock_count, b"")
        is_whole = kept == self._sim.work[uuid].program.parcel
        self._check(is_whole or record.lifecycle.failed, 11, f"{uuid} succeeded with no result")

    def _check_release(self, uuid, before, after):
        standalone, record = self._sim.scenario.standalone, self._sim.queue.records[uuid]
        for machine, task in self._attempts[uuid]:
            # crunch-run gives up by itself if its container is no longer Locked.
            is_harmless = task.ending or (task.started_at is None and not standalone)
            self._check(is_harmless, 1, f"{uuid} became {after} while it ran on {machine.vm.id}")
            if standalone and task.launch.attempt.number == record.lifecycle.lock_count:
                self._check_result(machine, task, record)
        if after is State.CANCELLED and uuid not in self.withdrawn | self.replaced:
            if standalone:
                has_cause = record.lifecycle.ending.cause in (Cause.VM_LOST, Cause.START_FAILED)
            else:
                has_cause = before is State.RUNNING or record.error == "MaxDispatchAttempts"
            self._check(has_cause, 9, f"{uuid} was cancelled, though it could run")

    def _check_result(self, machine, task, record):
        if task.ending and not self._is_lost(machine):
            kept = record.lifecycle.ending, record.output.get(task.launch.attempt.number, b"")
            is_whole = (kept[0].cause, kept[0].exit_code, kept[1]) == (
                task.ending.cause,
                task.ending.exit_code,
                task.output,
            )
            self._check(is_whole, 4, f"the result of {_uuid(task)} was lost")

    def _check_room(self, machine):
        """By what the containers asked for, whatever the dispatcher has claimed for them."""
        bought, name, tasks = machine.type, machine.vm.id, machine.live_tasks
        requests = [self._sim.work[_uuid(task)].container.request for task in tasks]
        users = requests + [status.claim for status in machine.daemons.values()]
        shared = 1000 * any(not request.millicores for request in requests)
        most = self._sim.settings.containers.cloud_vms.max_running_containers_per_instance
        amounts = {
            "CPU": (sum(user.millicores for user in users) + shared, bought.vcpus * 1000),
            "RAM": (sum(user.ram for user in users), bought.ram),
            "scratch": (sum(user.scratch for user in users), bought.scratch),
            "containers": (len(tasks), most or inf),
        }
        for what, (used, there) in amounts.items():
            self._check(used <= there, 2, f"{name} is over-committed in {what}")
        gpus = [gpu for task in tasks for gpu in task.launch.claim.gpus]
        for held, holders in Counter([*gpus, *(p for user in users for p in user.ports)]).items():
            self._check(holders == 1, 2, f"GPU or port {held} of {name} has {holders} holders")
        are_real = len(gpus) == sum(it.gpu.count for it in requests)
        self._check(are_real and all(gpu < bought.gpus.count for gpu in gpus), 2, "wrong GPUs")
        may_be_spot = all(request.preemptible for request in requests)
        self._check(may_be_spot or not bought.preemptible, 2, f"{name} is a spot VM")

    def _at_stake(self, machine):
        """Its processes that may yet end, and its results that the controller awaits."""
        report, _ = self.reports.get(machine.vm.id, (None, 0))
        # One that was last seen outliving KILL may have been ended since, by a reboot.
        stuck = {it.attempt for it in report.processes if it.stuck} if report else ()
        return [
            task
            for attempt, task in machine.tasks.items()
            if attempt not in stuck
            and (self._is_awaited(task) if task.ending else not self._will_not_die(task))
        ]

    def _is_awaited(self, task):
        uuid, number = task.launch.attempt
        standalone = self._sim.scenario.standalone
        return standalone and self._sim.queue.records[uuid].lifecycle.is_running_attempt(number)

    def _will_not_die(self, task):
        if self._sim.scenario.standalone:
            return is_stuck(task)
        return now() - self._signalled_at.get(task, inf) >= TIMEOUT_TERM

    def _is_silent(self, name):
        _, answered_at = self.reports.get(name, (None, -inf))
        return now() - answered_at >= self._sim.settings.containers.cloud_vms.timeout_probe

    def _is_lost(self, machine):
        name = machine.vm.id
        is_going = name in self.killed or name in self._sim.cloud.doomed
        return is_going or machine.vm.power is not Power.ON

    def _may_stop(self, uuid):
        return uuid in self.withdrawn or uuid in self.replaced or self._fits_nothing(uuid)

    def _lost_its_lock(self, task):
        """crunch-run may be unlocked before it has begun."""
        uuid = _uuid(task)
        is_held = self._sim.queue.records[uuid].status.state.held
        is_same_lock = is_held and self._lock_of[task] == self._sim.locks[uuid]
        return task.started_at is None and not is_same_lock

    def _fits_nothing(self, uuid):
        """Beside the daemons of any configuration so far."""
        request = self._sim.work[uuid].container.request
        return any(chooser.choose(request).error for chooser in self._sim.choosers)


def _daemons_of(machine, settings):
    return [it.name for it in settings.daemons if it.runs_on(machine.type)]


def _uuid(task):
    return task.launch.attempt.uuid
