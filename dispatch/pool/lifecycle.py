"""An instance's state machine: an event in, commands out. It does no I/O and reads no clock.

`handle` is the only code that changes an Instance or a Run. It takes the event, then applies any
deadline that has passed, and then asks for whatever is still wanted of the cloud and the host. So
a lost command needs no code of its own: it is sent again until its effect has been seen.
"""

from dataclasses import replace
from math import inf

from dispatch.model.backoff import Backoff
from dispatch.model.cloud import BadCredentials, CloudError, Power, RateLimited, Tag, Vm
from dispatch.model.container import Attempt, Cause, Ending
from dispatch.model.host import HostRefused, HostUnreachable, Phase, Process, Report
from dispatch.model.resources import Claim
from dispatch.model.units import format_size
from dispatch.pool import events as ev
from dispatch.pool.due import Environment, deadlines, requests
from dispatch.pool.instance import (
    Conditions,
    Delivery,
    IdleBehavior,
    Instance,
    Run,
    Shutdown,
    ShutdownCause,
    State,
)

# The moves that each state allows. A listing that shows the VM as terminated ends any of them.
MOVES = {
    State.REQUESTED: {State.CREATING},
    State.CREATING: {State.BOOTING},
    State.FOUND: {State.BOOTING, State.READY, State.STOPPING},
    State.BOOTING: {State.READY, State.STOPPING},
    State.READY: {State.STOPPING},
    # A shutdown for silence is cancelled if the VM answers before the cloud accepts the destroy.
    State.STOPPING: {State.DESTROYING, State.BOOTING, State.READY},
    State.DESTROYING: set[State](),
}

RESEND_CREATE_AFTER = 5.0  # and after the listings have had time to show the VM
FIRST_PROBE_RETRY = 0.1
BOOT_PROBE_INTERVAL = 1.0  # short, since containers are waiting for the instance
FAILED_STARTS_TO_DRAIN = 3


def handle(
    instance: Instance, event: ev.Event, conditions: Conditions, environment: Environment
) -> list[ev.Command]:
    step = _Step(instance, conditions, environment)
    step.take(event)
    if instance.state is not State.GONE:
        step.follow_up()
    return step.commands


class _Step:
    def __init__(self, instance: Instance, conditions: Conditions, env: Environment) -> None:
        self.instance, self.conditions, self.env = instance, conditions, env
        self.now, self.settings = conditions.now, env.settings
        self.commands: list[ev.Command] = []

    def take(self, event: ev.Event) -> None:
        instance = self.instance
        match event:
            case ev.Done():
                self._done(event)
            case ev.Requested(order, reason):
                instance.order, instance.bought_for = order, reason
            case ev.OrderSent():
                instance.since = instance.last_busy = self.now
                self._move(State.CREATING)
            case ev.Found():
                self._found(event)
            case ev.Listed(vm):
                self._listed(vm)
            case ev.Unlisted(asked):
                self._unlisted(asked)
            case ev.Connected(host):
                instance.host = host
            case ev.Retired(reason) if instance.state is State.REQUESTED:
                self._remove(reason)
            case ev.Retired(reason):
                self._shut_down(ShutdownCause.UNNEEDED, reason)
            case ev.Killed(reason):
                self._shut_down(ShutdownCause.KILLED, reason)
            case ev.BehaviorSet(behavior, reason):
                self._set_behavior(behavior, reason)
            case ev.VacatingSet(vacating, reason):
                what = "consolidating instance" if vacating else "consolidation ended"
                instance.log.info(what, Reason=reason)
                instance.vacating = vacating
            case ev.UpdateGranted(daemon):
                instance.log.info("updating daemon", Daemon=daemon)
                instance.updating = daemon
            case ev.Tick():
                pass
            case _:
                self._run_event(event)

    def follow_up(self) -> None:
        if self.instance.outdated:
            self._drain(self.instance.outdated)
        if any(run.will_not_die for run in self.instance.runs):
            self._drain("a process on it will not die")
        deadline = self._apply_deadlines()
        if self.instance.state is not State.GONE:
            self._assign_daemons()
            self.commands.append(ev.WakeAt(min(deadline, self._send_requests())))

    # The instance's own state

    def _move(self, state: State) -> None:
        before = self.instance.state
        assert state is before or state in MOVES[before], f"{before} to {state}"
        self.instance.state = state

    def _found(self, event: ev.Found) -> None:
        instance = self.instance
        instance.age_when_found, instance.idle_behavior = event.age, event.behavior
        if event.behavior is IdleBehavior.DRAIN:
            instance.drain_reason = "it was already draining when the service started"
        instance.outdated = event.outdated
        instance.unsaved_tags.update(event.missing_tags)
        self._attach(event.vm)
        instance.log.info("found instance")
        self.commands.append(ev.Probe(boot=True, after=event.first_probe_after))
        self._listed(event.vm)

    def _attach(self, vm: Vm) -> None:
        instance, before = self.instance, self.instance.vm
        instance.vm = vm
        moved = before is None or (before.address, before.ssh_port) != (vm.address, vm.ssh_port)
        if vm.address and moved:
            self.commands.append(ev.Connect(vm))
        if instance.state is State.CREATING:
            instance.log.info("created instance", Reason=instance.bought_for)
            self._move(State.BOOTING)
            self.commands.append(ev.Probe(boot=True))
            if not vm.address:
                self.commands.append(ev.ListSoon())

    def _listed(self, vm: Vm) -> None:
        self.instance.absent_since = None
        self._attach(vm)
        why = f" ({vm.state_reason})" if vm.state_reason else ""
        if vm.power is Power.TERMINATED:
            self._remove(f"the cloud has terminated it{why}")
        elif vm.power is Power.OFF:
            self._shut_down(ShutdownCause.POWERED_OFF, f"it is powered off{why}")

    def _unlisted(self, asked: float) -> None:
        """Listings lag, and may leave out a live VM, so absence is never trusted alone."""
        instance, shutdown = self.instance, self.instance.shutdown
        if instance.absent_since is None:
            instance.absent_since = self.now  # the listing may have been made this late
        long_absent = asked > instance.absent_since + self.conditions.listing_lag
        has_vanished = instance.failing_since is not None and long_absent
        if shutdown and shutdown.accepted_at <= asked:
            # A VM runs on for a while after its destroy, and it may be the listing that is wrong.
            is_empty = instance.accounted_for and not instance.live_runs
            if has_vanished or is_empty or shutdown.cause is ShutdownCause.POWERED_OFF:
                self._remove(shutdown.reason)
        elif has_vanished:
            # It is destroyed all the same: were it alive after all, its work would run twice.
            self._shut_down(ShutdownCause.VANISHED, "it has vanished")

    def _set_behavior(self, behavior: IdleBehavior, reason: str) -> None:
        instance = self.instance
        instance.log.info("setting idle behavior", IdleBehavior=behavior.value, Reason=reason)
        if behavior is not instance.idle_behavior:
            instance.unsaved_tags[Tag.IDLE_BEHAVIOR] = behavior.value
            if behavior is IdleBehavior.RUN:
                instance.resumed_at = self.now
        instance.idle_behavior = behavior
        instance.drain_reason = reason if behavior is IdleBehavior.DRAIN else ""
        instance.failed_starts.clear()

    def _drain(self, reason: str) -> None:
        """Leaves a held instance alone, since an operator's hold outranks our own reasons."""
        instance = self.instance
        if instance.idle_behavior is IdleBehavior.RUN and not instance.shutdown:
            self._set_behavior(IdleBehavior.DRAIN, reason)
            if instance.order and not instance.has_worked:
                self.env.offerings.failed(instance.type, reason, self.now)

    def _take_spot_notice(self) -> None:
        instance = self.instance
        if instance.idle_behavior is IdleBehavior.RUN and not instance.shutdown:
            self._set_behavior(IdleBehavior.DRAIN, "the cloud is about to reclaim it")
        if not instance.reclaimed:
            instance.reclaimed = True
            self.env.stats.spot_notices += 1
            self.env.offerings.reclaimed(instance.type, instance.age(self.now), self.now)
            self.commands += map(ev.Announce, instance.runs)

    def _shut_down(self, cause: ShutdownCause, reason: str) -> None:
        instance, state = self.instance, self.instance.worker_state
        if instance.shutdown is None:
            instance.log.info("shutting down instance", State=state.value, Reason=reason)
            instance.shutdown = Shutdown(cause, reason, self.now, state)
            self._move(State.STOPPING)
            if cause is ShutdownCause.BOOT_FAILED:
                self.env.offerings.failed(instance.type, reason, self.now)
        elif cause is ShutdownCause.KILLED:
            instance.shutdown.cause = cause  # so that an answer from the VM cannot cancel it

    def _cancel_shutdown(self) -> None:
        instance, shutdown = self.instance, self.instance.shutdown
        for_silence = (ShutdownCause.UNREACHABLE, ShutdownCause.VANISHED)
        if shutdown and shutdown.cause in for_silence and instance.state is State.STOPPING:
            instance.log.info("shutdown called off: the instance answers")
            instance.shutdown = None
            self._move(State.BOOTING if instance.ready_at is None else State.READY)

    def _remove(self, reason: str) -> None:
        instance, offerings = self.instance, self.env.offerings
        for run in instance.runs:
            self._vanish(run, f"instance {instance.id} was lost: {reason}")
        if instance.vm:
            instance.log.info("instance is gone", Reason=reason)
            not_by_us = (ShutdownCause.VANISHED, ShutdownCause.POWERED_OFF)
            taken_away = instance.shutdown is None or instance.shutdown.cause in not_by_us
            self.env.stats.count_departure(instance, taken_away, self.now)
            if instance.type.preemptible:
                if taken_away and not instance.reclaimed:  # a notice is counted when it comes
                    offerings.reclaimed(instance.type, instance.age(self.now), self.now)
            elif taken_away and instance.order and not instance.has_worked:
                offerings.failed(instance.type, reason, self.now)
        instance.state = State.GONE

    def _apply_deadlines(self) -> float:
        """Acts on the deadlines that have passed, and returns when the next one is."""
        instance, upcoming = self.instance, inf
        if instance.failing_since is not None and self.conditions.network_suspect:
            instance.excused_at = self.now
        for moment, cause, reason in list(deadlines(instance, self.conditions, self.settings)):
            if moment > self.now:
                upcoming = min(upcoming, moment)
            elif instance.vm:
                self._shut_down(cause, reason)
            else:
                self._remove(reason)
        return upcoming

    # Requests and their answers

    def _send_requests(self) -> float:
        """Sends those that are wanted and due. Returns when the next is due."""
        instance, before, upcoming = self.instance, self.instance.retries, inf
        instance.retries = {}
        for request, earliest in requests(instance, self.env):
            retry = instance.retries[request] = before.get(request) or Backoff(1, 300)
            if (due := max(earliest, retry.until)) > self.now:
                upcoming = min(upcoming, due)
                continue
            retry.until = inf  # while it is in flight
            self.commands.append(request)
            if isinstance(request, ev.StopRun):
                request.run.commands_in_flight += 1
            elif isinstance(request, ev.RunDaemon):
                instance.sent_daemons[request.name, request.daemon.claim] = inf
        return upcoming

    def _done(self, done: ev.Done) -> None:
        request, error = done.request, done.error
        resend_after = self.settings.timeout_signal
        match request:
            case ev.Probe():
                self._probe_done(request, done)
            case ev.Create():
                self._create_done(done)
                resend_after = self.conditions.listing_lag + RESEND_CREATE_AFTER
            case ev.SaveTags(tags):
                unsaved = self.instance.unsaved_tags.items() - ({} if error else tags).items()
                self.instance.unsaved_tags, resend_after = dict(unsaved), 0
            case ev.Destroy(shutdown):
                self._destroy_done(shutdown, failed=bool(error))
                resend_after = self.settings.timeout_shutdown
            case ev.StartRun(run):
                self._start_done(run, done)
            case ev.StopRun(run):
                self._stop_done(run, done)
            case ev.RunDaemon(name, daemon=daemon):
                self.instance.sent_daemons[name, daemon.claim] = self.now
                self._log_command_error(done)
            case _:
                self._log_command_error(done)
        if retry := self.instance.retries.get(request):
            retry.until = -inf
            if error and isinstance(request, ev.SaveTags | ev.Destroy):
                retry.fail(self.now)
            else:
                retry.pause, retry.until = 0, self.now + resend_after

    def _create_done(self, done: ev.Done) -> None:
        """An order that may have made a VM is resent with its token, so it makes no second one."""
        instance, error = self.instance, done.error
        proves_nothing = instance.create_in_doubt and isinstance(
            error, RateLimited | BadCredentials
        )
        if isinstance(done.result, Vm):
            self._attach(instance.vm or done.result)  # a listing that has it is the later news
        elif type(error) is CloudError or proves_nothing:
            instance.create_in_doubt = True
            self.commands.append(ev.ListSoon())
        elif instance.vm:
            self._shut_down(ShutdownCause.UNNEEDED, str(error))
        else:
            self._remove(str(error))

    def _destroy_done(self, shutdown: Shutdown, failed: bool) -> None:
        instance = self.instance
        shutdown.failing = failed and instance.state is State.STOPPING
        if failed:
            return
        self.commands.append(ev.ListSoon())
        if instance.state is not State.DESTROYING:
            # A destroy cannot be recalled, even if the VM answered while it was under way.
            self._shut_down(shutdown.cause, shutdown.reason)
            self._move(State.DESTROYING)
            instance.shutdown, shutdown.accepted_at = shutdown, self.now

    def _log_command_error(self, done: ev.Done) -> None:
        if done.error and str(done.error) != self.instance.command_error:
            self.instance.command_error = str(done.error)
            self.instance.log.warning("command failed", error=str(done.error))

    # Probes. Each answer sends the next probe, so there is always exactly one.

    def _probe_done(self, probe: ev.Probe, done: ev.Done) -> None:
        stats = self.env.stats
        if isinstance(done.result, Report):
            stats.good_probes.add(self.now - done.sent)
            self._take_report(done.result, done.sent)
        elif probe.boot and not isinstance(done.error, HostUnreachable):
            self._boot_probed(f"the boot probe fails: {done.error}" if done.error else "")
        else:
            if not probe.boot:
                stats.failed_probes.add(self.now - done.sent)
            self._probe_failed(str(done.error))

    def _boot_probed(self, error: str) -> None:
        instance = self.instance
        instance.booted, instance.boot_error = not error, error
        if instance.order and instance.answered_at is None:
            instance.answered_at = self.now
            self.env.stats.time_to_ssh.add(self.now - instance.since)
        # A VM that may have containers is asked about them, whatever its boot probe says.
        if error and instance.accounted_for and not instance.live_runs:
            self._probe_failed(error)
        else:
            self.commands.append(ev.Probe(boot=False))

    def _probe_failed(self, error: str) -> None:
        instance, interval = self.instance, self.settings.probe_interval
        instance.probe_error, instance.failed_at = error, self.now
        if instance.failing_since is None:
            instance.failing_since = self.now
            if instance.state is State.READY:
                instance.log.warning("probe failed", error=error)
                self.commands.append(ev.ListSoon())  # it may have been reclaimed
        longest = interval if instance.booted else min(interval, BOOT_PROBE_INTERVAL)
        pause = min(instance.probe_pause * 2, longest) or FIRST_PROBE_RETRY
        instance.probe_pause = max(pause, self.conditions.min_retry_interval)
        self.commands.append(ev.Probe(not instance.booted, after=instance.probe_pause))

    def _take_report(self, report: Report, asked: float) -> None:
        instance = self.instance
        if not instance.accounted_for:  # if containers run there, it passed its boot probe once
            instance.booted |= any(it.phase is not Phase.EXITED for it in report.processes)
        if instance.failing_since is not None and instance.ready_at is not None:
            instance.log.info("instance answers again")
        instance.probed_at, instance.failing_since, instance.probe_error = asked, None, ""
        instance.daemons = {status.name: status for status in report.daemons}
        instance.sent_daemons = {it: at for it, at in instance.sent_daemons.items() if at >= asked}
        self._take_processes(report, asked)
        if report.reclaimed:
            self._take_spot_notice()
        elif report.broken and instance.order and instance.ready_at is None:
            self._shut_down(ShutdownCause.BOOT_FAILED, report.broken)
        elif report.broken:
            self._drain(report.broken)
        self._cancel_shutdown()
        self._note_readiness()
        rebooted = instance.boot_id and report.boot_id != instance.boot_id
        instance.boot_id = report.boot_id
        if rebooted:
            instance.log.warning("instance has rebooted")
            instance.booted, instance.resumed_at = False, self.now
            self.commands.append(ev.Probe(boot=True))
        elif instance.booted:
            instance.probe_pause = 0
            interval = max(self.settings.probe_interval, self.conditions.min_probe_interval)
            self.commands.append(ev.Probe(boot=False, after=interval, on_news=True))
        else:
            self._probe_failed(instance.boot_error)

    def _note_readiness(self) -> None:
        instance, stats = self.instance, self.env.stats
        if instance.state not in (State.FOUND, State.BOOTING):
            return
        if not (instance.runs or (instance.booted and instance.daemons_ready)):
            self._move(State.BOOTING)
            return
        self._move(State.READY)
        instance.ready_at = self.now
        instance.log.info("instance is ready")
        stats.boot_outcomes["success"] += 1
        if instance.answered_at is not None:
            stats.time_to_ready.add(self.now - instance.answered_at)

    def _take_processes(self, report: Report, asked: float) -> None:
        """A report cannot overrule what has happened since it was asked for."""
        instance = self.instance
        instance.collected = {it: when for it, when in instance.collected.items() if when >= asked}
        shown = {process.attempt: process for process in report.processes}
        for run in instance.runs:
            if not run.on_vm or run.delivery is Delivery.UNSENT:
                continue
            if process := shown.pop(run.attempt, None):
                run.refusal = ""
                self._deliver(run, Delivery.SETTLED)
                self._update(run, process)
            elif asked > run.delivery_at:
                self._not_shown(run, asked)
        for process in shown.values():
            if process.attempt not in instance.collected:
                instance.log.info("found container", ContainerUUID=process.attempt.uuid)
                run = Run(instance, process, self.now, None, None, Delivery.SETTLED, self.now)
                run.exited_at = self.now if process.phase is Phase.EXITED else None
                instance.last_container, instance.last_busy = run.uuid, self.now
                self._add(run)

    def _not_shown(self, run: Run, asked: float) -> None:
        run.stop_answered_at = None  # if the process appears later, TimeoutTERM starts afresh
        may_yet_land = run.commands_in_flight and self.env.late_command_window
        if run.delivery is Delivery.UNANSWERED:
            self._deliver(run, Delivery.MISSED)
        elif run.delivery is Delivery.SETTLED and asked >= run.in_doubt_until and not may_yet_land:
            self._vanish(run, f"instance {self.instance.id} no longer has it")

    # Containers

    def _run_event(self, event: ev.RunEvent) -> None:
        instance = self.instance
        match event:
            case ev.Claimed(uuid, tenant):
                claim = tenant.shape.claim(instance.free_gpus[: tenant.shape.needs.gpus])
                process = Process(Attempt(uuid, 0), Phase.STARTING, claim)
                self._add(Run(instance, process, self.now, tenant))
                return
            case ev.Described(run, tenant):
                run.tenant = tenant
                if not run.process.claim:
                    # crunch-run does not say which devices a container has, so it holds them all.
                    gpus = range(instance.type.gpus.count if tenant.shape.needs.gpus else 0)
                    run.process = replace(run.process, claim=tenant.shape.claim(tuple(gpus)))
                    self._log_claim("claimed", run.process.claim, ContainerUUID=run.uuid)
            case ev.StartSent(run, launch):
                instance.log.info("starting container", ContainerUUID=run.uuid)
                instance.last_container, instance.last_busy = run.uuid, self.now
                run.process, run.launch = replace(run.process, attempt=launch.attempt), launch
                run.commands_in_flight += 1
                self._deliver(run, Delivery.SENDING)
            case ev.Confirmed(run):
                run.confirmed = True
                self._record_start(run, started=True)
                if run.delivery is Delivery.MISSED:  # it did land, so the next probe decides
                    self._deliver(run, Delivery.SETTLED)
            case ev.StopWanted(run, reason, outlived) if run.alive and not run.stop_reason:
                instance.log.info("stopping container", ContainerUUID=run.uuid, Reason=reason)
                run.stop_reason, run.outlived = reason, outlived
            case ev.Dismissed(run, started):
                self._dismiss(run, started)
        self.commands.append(ev.Announce(event.run))

    def _add(self, run: Run) -> None:
        self.instance.runs.append(run)
        self.commands.append(ev.Announce(run))
        if run.alive:
            self._log_claim("claimed", run.process.claim, ContainerUUID=run.uuid)

    def _dismiss(self, run: Run, started: bool | None) -> None:
        self.instance.runs.remove(run)
        if run.alive:
            self._log_claim("released", run.process.claim, ContainerUUID=run.uuid)
        elif run.on_vm:
            self.instance.collected[run.attempt] = self.now
        if started is not None and self.instance.state is not State.GONE:
            self._record_start(run, started)

    def _record_start(self, run: Run, started: bool) -> None:
        """Drains an instance that fails every start, or its free room would attract all work."""
        instance, offerings, failures = (
            self.instance,
            self.env.offerings,
            self.instance.failed_starts,
        )
        if started:
            if instance.order and not instance.has_worked:
                offerings.worked(instance.type)
            instance.has_worked = True
            failures.clear()
            return
        failures.append(run.uuid)
        # One container that fails again and again says nothing against a VM that has run others.
        if len(set(failures) if instance.has_worked else failures) >= FAILED_STARTS_TO_DRAIN:
            ending = run.process.ending
            self._drain(f"containers fail to start on it ({ending.detail if ending else ''})")

    def _deliver(self, run: Run, delivery: Delivery) -> None:
        if delivery is not run.delivery:
            run.delivery, run.delivery_at = delivery, self.now
            run.launch = None if delivery is Delivery.SETTLED else run.launch
            self.commands.append(ev.Announce(run))

    def _start_done(self, run: Run, done: ev.Done) -> None:
        """Whatever the answer, it is the probes that tell what came of it."""
        unanswered = self._command_returned(run, done)
        run.start_was_cut |= unanswered
        if done.error:
            what = "start unanswered" if unanswered else "start failed"
            self.instance.log.warning(what, ContainerUUID=run.uuid, error=str(done.error))
        if run.delivery is Delivery.SENDING:  # else a probe has already shown it
            run.refusal = str(done.error) if isinstance(done.error, HostRefused) else ""
            self._deliver(run, Delivery.UNANSWERED if unanswered else Delivery.SETTLED)

    def _stop_done(self, run: Run, done: ev.Done) -> None:
        self._log_command_error(done)
        if self._command_returned(run, done):
            return
        # TimeoutTERM counts from the answer, so that a VM is not blamed for being unreachable.
        if run.stop_answered_at is None:
            run.stop_answered_at = self.now
        # Only a probe shows that it lives on: a stop is answered alike once it has ended.
        ignored_for = self.instance.probed_at - run.stop_answered_at
        run.ignores_stop |= ignored_for >= self.settings.timeout_term
        if not done.error:
            self._deliver(run, Delivery.SETTLED)

    def _command_returned(self, run: Run, done: ev.Done) -> bool:
        """Returns whether it went unanswered, and so may still take effect."""
        run.commands_in_flight -= 1
        if unanswered := isinstance(done.error, HostUnreachable):
            run.in_doubt_until = max(run.in_doubt_until, done.sent + self.env.late_command_window)
        return unanswered

    def _vanish(self, run: Run, how: str) -> None:
        """Its VM has gone, or no longer shows it."""
        if run.refusal:
            ending = Ending(Cause.START_FAILED, detail=run.refusal)
        elif run.stop_reason:
            ending = Ending(Cause.CANCELLED, detail=run.stop_reason)
        else:
            ending = Ending(Cause.VM_LOST, detail=how)
        run.on_vm = False
        self._update(run, replace(run.process, phase=Phase.EXITED, ending=ending))
        self.commands.append(ev.Announce(run))

    def _update(self, run: Run, process: Process) -> None:
        if not run.alive:
            return
        before = run.process
        run.process = process if process.claim else replace(process, claim=before.claim)
        if process.phase is Phase.EXITED:
            run.exited_at = self.instance.last_busy = self.now
            if run.tenant and run.tenant.shape.service and not run.stop_reason:
                self.instance.replica_exited_at = self.now
            self.env.stats.count_use(process.use)
            self._log_claim("released", run.process.claim, ContainerUUID=run.uuid)
        if _progress(process) != _progress(before):
            self.commands.append(ev.Announce(run))

    # Daemons

    def _assign_daemons(self) -> None:
        """Decides which daemons the instance should run, and claims room for them."""
        instance, rollout, before = self.instance, self.env.rollout, self.instance.daemon_claims
        if not (before or rollout.daemons or instance.daemons):
            return
        instance.wanted_daemons = {} if instance.shutdown else rollout.wanted_on(instance.type)
        instance.daemon_claims = claims = rollout.claims_on(instance)
        for name in before | claims:
            if name not in claims:
                self._log_claim("released", before[name], Daemon=name)
            elif claims[name] != before.get(name):
                self._log_claim("claimed", claims[name], Daemon=name)
        if instance.updating and not rollout.is_updating(instance):
            instance.updating = ""
        if instance.state is not State.READY or (instance.daemons_ready and not instance.updating):
            instance.daemons_down_since = None
        elif instance.daemons_down_since is None:
            instance.daemons_down_since = self.now

    def _log_claim(self, what: str, claim: Claim | None, **holder: str) -> None:
        if claim:
            ports = sorted(claim.ports)
            self.instance.log.info(
                what,
                **holder,
                vcpus=claim.millicores / 1000,
                ram=format_size(claim.ram),
                scratch=format_size(claim.scratch),
                gpus=list(claim.gpus),
                ports_tcp=[port.number for port in ports if port.protocol == "tcp"],
                ports_udp=[port.number for port in ports if port.protocol == "udp"],
            )


def _progress(process: Process) -> tuple[object, ...]:
    return (
        process.phase,
        process.stuck,
        process.started,
        process.output_size,
        process.transfer,
        process.health,
    )
