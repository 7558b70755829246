"""What is due for an instance: its deadlines, and what is still wanted of the cloud and the host.

These only read the record. The state machine asks them after every event.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from dispatch.config.arvados_sections import CloudVms
from dispatch.model.host import Phase
from dispatch.model.units import format_duration
from dispatch.pool import events as ev
from dispatch.pool.instance import (
    Conditions,
    Delivery,
    IdleBehavior,
    Instance,
    ShutdownCause,
    State,
)
from dispatch.pool.offerings import Offerings
from dispatch.pool.rollout import Rollout
from dispatch.pool.stats import Stats

DAEMON_EXIT_MARGIN = 15.0  # past StopTimeout, for the KILL and the probe that shows its effect


@dataclass(frozen=True, slots=True)
class Environment:
    """The same for every instance."""

    settings: CloudVms
    stop_timeout: float
    late_command_window: float  # for how long an unanswered command can harm the next attempt
    rollout: Rollout
    offerings: Offerings
    stats: Stats


class Deadline(NamedTuple):
    moment: float
    cause: ShutdownCause
    reason: str


def deadlines(instance: Instance, conditions: Conditions, settings: CloudVms) -> Iterator[Deadline]:
    """When it is to be shut down. TimeoutIdle is not here, since the policy applies that."""
    held = instance.idle_behavior is IdleBehavior.HOLD
    if held or instance.shutdown or instance.state is State.REQUESTED:
        return
    boot_by = max(instance.since, instance.resumed_at) + settings.timeout_booting
    may_have_work = not instance.accounted_for and conditions.work_unaccounted_for
    if instance.state is State.CREATING:
        if all(retry.until < inf for retry in instance.retries.values()):  # none is in flight
            yield Deadline(boot_by, ShutdownCause.UNNEEDED, "its create was never answered")
    elif instance.state is not State.READY and not may_have_work:
        waited = format_duration(settings.timeout_booting)
        reason = f"not ready after {waited} ({instance.unready_reason})"
        yield from _once_probed(instance, Deadline(boot_by, ShutdownCause.BOOT_FAILED, reason))
    elif instance.failing_since is not None:
        since = max(instance.failing_since, instance.excused_at, instance.resumed_at)
        waited = format_duration(settings.timeout_probe)
        reason = f"unreachable for {waited} ({instance.probe_error})"
        moment = since + settings.timeout_probe
        yield from _once_probed(instance, Deadline(moment, ShutdownCause.UNREACHABLE, reason))
    draining = instance.idle_behavior is IdleBehavior.DRAIN and instance.accounted_for
    if draining and all(run.will_not_die or not run.on_vm for run in instance.runs):
        yield Deadline(-inf, ShutdownCause.UNNEEDED, f"drained: {instance.drain_reason}")


def _once_probed(instance: Instance, deadline: Deadline) -> Iterator[Deadline]:
    """When many instances fail, their probes are far apart, and one may have recovered unseen."""
    if instance.failing_since is None or instance.failed_at >= deadline.moment:
        yield deadline


def requests(instance: Instance, env: Environment) -> Iterator[tuple[ev.Request, float]]:
    """Each request whose effect has not been seen yet, and the earliest time to send it."""
    if instance.order and not instance.vm:
        yield ev.Create(instance.order), -inf
    elif shutdown := instance.shutdown:
        graceful = instance.daemons and instance.failing_since is None and not instance.live_runs
        daemons_gone_by = shutdown.since + env.stop_timeout + DAEMON_EXIT_MARGIN
        yield ev.Destroy(shutdown), daemons_gone_by if graceful else -inf
    elif instance.unsaved_tags:
        yield ev.SaveTags(dict(instance.unsaved_tags)), -inf
    if instance.host and instance.failing_since is None:
        for request in (*_stops(instance), *_daemon_changes(instance, env.rollout)):
            yield request, -inf


def _stops(instance: Instance) -> Iterator[ev.StopRun]:
    for run in instance.runs:
        wanted = run.stop_reason and run.alive and run.process.phase is not Phase.STOPPING
        if wanted and run.delivery not in (Delivery.UNSENT, Delivery.SENDING):
            yield ev.StopRun(run)


def _daemon_changes(instance: Instance, rollout: Rollout) -> Iterator[ev.Request]:
    if not instance.booted or instance.probed_at == -inf:
        return
    for name, daemon in instance.wanted_daemons.items():
        if rollout.should_install(instance, daemon):
            # A start that was decided while the daemons were ready must land before they are not.
            starting = any(run.delivery is not Delivery.SETTLED for run in instance.live_runs)
            if not starting or name not in instance.daemons:
                yield ev.RunDaemon(name, daemon.version, daemon)
    for name, status in instance.daemons.items():
        unwanted = name not in instance.wanted_daemons and not status.stopping
        if unwanted and not (instance.shutdown and instance.live_runs):
            yield ev.StopDaemon(name)
