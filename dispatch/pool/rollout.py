"""Which version of each daemon an instance should run. Changes go out a host at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dispatch.model.host import Daemon
from dispatch.model.resources import Claim, InstanceType
from dispatch.pool.instance import Instance, State


class Rollout:
    """It changes no instance. The state machine asks it what each should have."""

    def __init__(self, daemons: Sequence[Daemon]) -> None:
        self.daemons = {daemon.name: daemon for daemon in daemons}
        self.halted: dict[str, str] = {}  # a daemon's name: why its version is not rolled out
        self._proven: dict[str, Daemon] = {}  # the latest definition seen ready
        self._outdated: dict[Instance, list[str]] = {}
        self._updating: set[Instance] = set()

    def configure(self, daemons: Sequence[Daemon]) -> None:
        before, self.daemons = self.daemons, {daemon.name: daemon for daemon in daemons}
        self.halted = {
            name: reason
            for name, reason in self.halted.items()
            if name in self.daemons and self.daemons[name].version == before[name].version
        }
        self._proven = {name: old for name, old in self._proven.items() if name in self.daemons}

    def observe(self, instance: Instance) -> bool:
        """Learns from an instance that has changed. Returns whether that halts an update."""
        halted_before = len(self.halted)
        for name, status in instance.daemons.items():
            daemon = self.daemons.get(name)
            if daemon is None or name in self.halted:
                continue
            if status.rejected_version == daemon.version:
                self.halted[name] = status.detail or "it did not become ready"
                instance.log.error("daemon update halted", Daemon=name, Reason=self.halted[name])
            elif status.version == daemon.version and status.ready:
                self._proven[name] = daemon
        self._outdated.pop(instance, None)
        self._updating.discard(instance)
        if instance.state is not State.GONE and (names := self._outdated_on(instance)):
            self._outdated[instance] = names
        if instance.state is State.READY and self._update_is_under_way(instance):
            self._updating.add(instance)
        return len(self.halted) > halted_before

    def next_update(self) -> tuple[Instance, str] | None:
        """Whose turn it is to have which daemon replaced."""
        candidates = (
            (instance, name)
            for instance, names in self._outdated.items()
            for name in names
            if instance.failing_since is None and not instance.updating
            if instance.has_room_for(name)
        )
        return None if self._updating else next(candidates, None)

    def in_force(self) -> list[Daemon]:
        """Where an update is halted, this has the version from before it."""
        return [
            replace(self._proven[name], instance_types=daemon.instance_types)
            if name in self.halted and name in self._proven
            else daemon
            for name, daemon in self.daemons.items()
        ]

    def wanted_on(self, instance_type: InstanceType) -> dict[str, Daemon]:
        return {it.name: it for it in self.in_force() if it.runs_on(instance_type)}

    def claims_on(self, instance: Instance) -> dict[str, Claim]:
        """Room for the daemons that it runs, and for the versions that are to replace them."""
        claims = {name: [status.claim] for name, status in instance.daemons.items()}
        for name, daemon in instance.wanted_daemons.items():
            if not (name in claims and self._is_rejected(daemon)):
                claims.setdefault(name, []).append(daemon.claim)
        for name, claim in instance.sent_daemons:  # it may land though it is no longer wanted
            claims.setdefault(name, []).append(claim)
        return {name: _envelope(versions) for name, versions in claims.items()}

    def should_install(self, instance: Instance, daemon: Daemon) -> bool:
        status = instance.daemons.get(daemon.name)
        if status and (
            status.stopping or daemon.version in (status.version, status.rejected_version)
        ):
            return False
        if not instance.has_room_for(daemon.name):
            return False  # its claim already keeps for it the next room that is freed
        if status is None or instance.updating == daemon.name:
            return True
        # One that is down has nothing to lose, so it need not wait for its turn.
        return not status.ready and not self._is_rejected(daemon)

    def is_updating(self, instance: Instance) -> bool:
        """Whether the update whose turn it was given is still unfinished."""
        name = instance.updating
        if name not in instance.wanted_daemons or name in self.halted:
            return False
        status, version = instance.daemons.get(name), instance.wanted_daemons[name].version
        return not (status and status.version == version and status.ready)

    def _is_rejected(self, daemon: Daemon) -> bool:
        return daemon.name in self.halted and daemon.version == self.daemons[daemon.name].version

    def _update_is_under_way(self, instance: Instance) -> bool:
        """Also one that an earlier dispatcher began."""
        return bool(instance.updating) or any(
            not status.ready and status.version == daemon.version and name not in self._proven
            for name, daemon in self.daemons.items()
            if (status := instance.daemons.get(name))
        )

    def _outdated_on(self, instance: Instance) -> list[str]:
        return [
            name
            for name, daemon in instance.wanted_daemons.items()
            if name in instance.daemons
            and name not in self.halted
            and instance.daemons[name].version != daemon.version
        ]


def _envelope(claims: Iterable[Claim]) -> Claim:
    """The least room in which each of these would fit."""
    first, *others = claims
    for other in others:
        first = replace(
            first,
            millicores=max(first.millicores, other.millicores),
            ram=max(first.ram, other.ram),
            ports=first.ports | other.ports,
        )
    return first
