"""Containers and instances as the management API shows them."""

import heapq
from collections.abc import Iterable, Iterator
from datetime import UTC, timedelta
from itertools import chain
from typing import Any

from dispatch.config.arvados_sections import keys_of
from dispatch.model.container import Container, State, Status
from dispatch.model.host import Phase
from dispatch.model.resources import Claim, GpuRequest, Resources
from dispatch.pool.instance import Instance, Run
from dispatch.queue.mirror import Entry
from dispatch.scheduler.dispatcher import Dispatcher

Json = dict[str, Any]


def in_scheduling_order(dispatcher: Dispatcher) -> Iterator[Entry]:
    """Each entry once, though the queue may change between one and the next."""
    entries, runs = dispatcher.mirror.entries, dispatcher.pool.runs

    def rank(uuid: str) -> tuple[bool, bool, int, int]:
        status = entries[uuid].status
        return (
            uuid not in runs,
            status.state is State.QUEUED,
            -status.priority,
            entries[uuid].serial,
        )

    begun = sorted(
        {*dispatcher.mirror.taken, *(uuid for uuid in runs if uuid in entries)}, key=rank
    )
    groups = [list(group.members) for group in dispatcher.scheduler.pending.groups.values()]
    seen = set()
    for uuid in chain(begun, (it.uuid for it in heapq.merge(*groups)), list(entries)):
        if uuid not in seen and (entry := entries.get(uuid)):
            seen.add(uuid)
            yield entry


def container_entry(dispatcher: Dispatcher, entry: Entry) -> Json:
    uuid, shape, container = entry.status.uuid, entry.shape, entry.container
    runs = dispatcher.pool.runs.get(uuid)
    return {
        "container": record_of(entry.status, container)
        | {"name": container.name, "batch": container.batch, "team": container.team},
        "instance_resources": {
            "VCPUs": -(-shape.needs.millicores // 1000),  # Arvados's clients take only an integer
            "RAM": shape.needs.ram,
            "Scratch": shape.needs.scratch,
            "GPUs": shape.needs.gpus,
            "GPUVRAM": container.request.gpu.vram,
        },
        "instance_types": [{"Name": it.name} | keys_of(it) for it in shape.types.eligible],
        "first_seen_at": entry.first_seen_at,
        "scheduling_status": dispatcher.scheduler.explain(uuid),
        "phase": dispatcher.scheduler.phase(uuid),
        "instance": runs[-1].instance.id if runs else "",
    }


def record_of(status: Status, container: Container) -> Json:
    """As Arvados would show it, from what the model keeps. Its tmp mounts appear as one."""
    request = container.request
    whole_vcpus, fraction = divmod(request.millicores, 1000)
    created_at = container.created_at
    extras = {
        "revision": status.revision,
        "name": container.name,
        "batch": container.batch,
        "ports": [str(port) for port in sorted(request.ports)],
        "avoid_stopping": request.avoid_stopping,
    }
    return {
        "uuid": status.uuid,
        "state": status.state.value,
        "priority": status.priority,
        "locked_by_uuid": status.locked_by,
        "lock_count": status.lock_count or 0,
        "created_at": created_at and created_at.astimezone(UTC).isoformat().replace("+00:00", "Z"),
        "container_image": request.image,
        "mounts": {"/tmp": {"kind": "tmp", "capacity": request.scratch}} if request.scratch else {},
        "runtime_constraints": {
            # Go refuses 2.0 for an integer.
            "vcpus": request.millicores / 1000 if fraction else whole_vcpus,
            "ram": request.ram,
            "keep_cache_ram": request.keep_cache_ram,
            "keep_cache_disk": request.keep_cache_disk,
            "gpu": _gpu_record(request.gpu),
        },
        "scheduling_parameters": {
            "preemptible": request.preemptible,
            "supervisor": request.supervisor,
        },
        **{key: value for key, value in extras.items() if value},
    }


def _gpu_record(gpu: GpuRequest) -> Json:
    return {
        "stack": gpu.stack,
        "driver_version": gpu.driver_version or "",
        "hardware_target": list(gpu.hardware_targets or ()),
        "device_count": gpu.count,
        "vram": gpu.vram,
        **({"any_device": True} if gpu != GpuRequest() and gpu.hardware_targets is None else {}),
    }


def instance_entry(dispatcher: Dispatcher, instance: Instance) -> Json:
    clock, capacity = dispatcher.clock, instance.capacity
    return {
        "instance": instance.id,
        "address": instance.vm.address if instance.vm else "",
        "price": instance.price,
        "arvados_instance_type": instance.type.name,
        "provider_instance_type": instance.type.provider_type,
        "last_container_uuid": instance.last_container,
        "last_busy": clock.wall() - timedelta(seconds=clock.now() - instance.last_busy),
        "running_container_uuids": sorted(run.uuid for run in instance.live_runs),
        "worker_state": instance.worker_state.value,
        "idle_behavior": instance.idle_behavior.value,
        "capacity": _amounts(instance.empty.free, range(instance.type.gpus.count)),
        "free": _amounts(capacity.free, instance.free_gpus),
        "ports_in_use": [str(port) for port in sorted(capacity.taken_ports)],
        "claims": [_claim_entry(instance, *held) for held in instance.claims.items()],
        "daemons": [_daemon_entry(instance, name) for name in daemon_names(instance)],
        "bought_for": instance.bought_for,
        "drain_reason": instance.drain_reason,
        "shutdown_reason": instance.shutdown.reason if instance.shutdown else "",
        "probe_error": instance.probe_error,
    }


def daemon_names(instance: Instance) -> list[str]:
    return list(dict.fromkeys([*instance.wanted_daemons, *instance.daemons]))


def phase_of(instance: Instance, holder: Run | str) -> str:
    if isinstance(holder, Run):
        return holder.phase.value
    status = instance.daemons.get(holder)
    if holder not in instance.wanted_daemons or (status and status.stopping):
        return Phase.STOPPING.value
    return (Phase.RUNNING if status and status.ready else Phase.STARTING).value


def _amounts(amounts: Resources, gpus: Iterable[int]) -> Json:
    return {
        "vcpus": amounts.millicores / 1000,
        "ram": amounts.ram,
        "scratch": amounts.scratch,
        "gpus": list(gpus),
    }


def _claim_entry(instance: Instance, holder: Run | str, claim: Claim) -> Json:
    return {
        **({"container_uuid": holder.uuid} if isinstance(holder, Run) else {"daemon": holder}),
        "phase": phase_of(instance, holder),
        **_amounts(claim.resources, claim.gpus),
        "ports": [str(port) for port in sorted(claim.ports)],
    }


def _daemon_entry(instance: Instance, name: str) -> Json:
    status = instance.daemons.get(name)
    return {
        "name": name,
        "version": status.version if status else "",
        "ready": bool(status and status.ready),
        "detail": status.detail if status else "",
    }
