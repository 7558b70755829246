"""From what a container asks for to what it needs, and to the types that have it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakValueDictionary

from dispatch.config.settings import Settings
from dispatch.model.resources import GpuRequest, Gpus, InstanceType, Request, Resources
from dispatch.model.text import counted
from dispatch.model.units import format_size
from dispatch.placement.capacity import SHARED_CPU, Capacity, Shape, TypeSet, new_capacities

MIB = 2**20
GPU_STACKS = ("", "cuda", "rocm")
_COLLECTION_HASH = re.compile(r"[0-9a-f]{32}\+(\d{1,18})", re.ASCII)
_VERSION = re.compile(r"\d{1,9}(\.\d{1,9})*", re.ASCII)


class Chooser:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._types = sorted(
            settings.instance_types.values(),
            key=lambda it: (it.price, -it.ram, -it.vcpus, -it.scratch, it.name),
        )
        self._capacities = new_capacities(settings, settings.daemons)
        self._shapes: WeakValueDictionary[object, Shape] = WeakValueDictionary()
        self._type_sets: dict[tuple[str, ...], TypeSet] = {}

    def choose(self, request: Request) -> Shape:
        needs = Resources(
            request.millicores, self._ram(request), _scratch(request), request.gpu.count, slots=1
        )
        avoid_stopping = request.avoid_stopping or self._settings.dispatch.avoid_stopping
        flags = (request.preemptible, request.spot_fallback, request.supervisor, avoid_stopping)
        key = (needs, request.gpu, request.ports, flags, request.service, request.compact)
        shape = self._shapes.get(key)
        if shape is None:
            shape = Shape(needs, request.ports, request.supervisor, avoid_stopping)
            shape = replace(shape, service=request.service, compact=request.compact)
            shape = self._shapes[key] = self._with_types(shape, request)
        return shape

    def why_never(self, request: Request) -> str:
        """What keeps it from running even on an empty pool; blank if nothing does."""
        shape, cap = self.choose(request), self._settings.dispatch.max_price_per_hour
        if shape.error:
            return f"{shape.error}. It will be cancelled"
        cheapest = shape.types.eligible[0]
        if cap and cheapest.price > cap:
            return (
                f"the cheapest type that fits, {cheapest.name}, costs ${cheapest.price:g} an hour, "
                f"which is above MaxPricePerHour (${cap:g}). It will wait until that is raised"
            )
        return ""

    def _ram(self, request: Request) -> int:
        containers = self._settings.containers
        ram = request.ram + request.keep_cache_ram + containers.reserve_extra_ram
        if (per_vcpu := containers.local_keep_blob_buffers_per_vcpu) > 0:
            buffers = per_vcpu * (request.millicores // 1000)
            ram += 220 * MIB + buffers * 64 * MIB * 11 // 10
        return ram * 100 // 95  # the kernel keeps a part of what the cloud advertises

    def _with_types(self, shape: Shape, request: Request) -> Shape:
        fitting = tuple(
            it
            for it in self._types
            if self._capacities[it.name].holds(shape) and not any(_mismatches(request, it))
        )
        if not fitting:
            return replace(shape, error=self._explain(shape, request))
        names = tuple(it.name for it in fitting)
        if names not in self._type_sets:
            # Where it may fall back to on demand, the cheapest of those must be eligible.
            base = next((it for it in fitting if not it.preemptible), fitting[0])
            max_price = base.price * max(self._settings.containers.maximum_price_factor, 1)
            self._type_sets[names] = TypeSet(fitting, max_price)
        worth = fitting[0].price / self._capacities[names[0]].holds(shape)
        return replace(shape, types=self._type_sets[names], worth=worth)

    def _explain(self, shape: Shape, request: Request) -> str:
        if request.gpu.stack not in GPU_STACKS:
            return f"unknown GPU stack {request.gpu.stack!r}: expected cuda or rocm"
        if reserved := sorted(request.ports & self._settings.reserved_ports):
            return f"port {reserved[0]} is in ReservedPorts, so no container can have it"
        if not self._types:
            return "no instance types are configured"
        _, nearest, lacks = min(
            (self._distance(shape, request, it) for it in self._types),
            key=lambda candidate: candidate[0],
        )
        large = next((it for it in self._types if self._capacities[it.name].holds(shape)), nearest)
        if large is not nearest:
            lacks[-1] += f"; {large.name} is large enough, but {next(_mismatches(request, large))}"
        return (
            f"no instance type fits {_describe(shape, request)}; "
            f"the nearest, {nearest.name}, {' and '.join(lacks)}"
        )

    def _distance(
        self, shape: Shape, request: Request, instance_type: InstanceType
    ) -> tuple[float, InstanceType, list[str]]:
        """How far the type is from fitting, and what it lacks."""
        mismatches = list(_mismatches(request, instance_type))
        shortfalls = list(_shortfalls(shape, self._capacities[instance_type.name], instance_type))
        distance = len(mismatches) + sum(missing for missing, _ in shortfalls)
        return distance, instance_type, mismatches + [words for _, words in shortfalls]


def _scratch(request: Request) -> int:
    # An image in Keep is named for its manifest's length, which grows by 42 for each 64 MiB block.
    match = _COLLECTION_HASH.fullmatch(request.image)
    image = max(int(match[1]) - 80, 0) // 42 * 64 * MIB if match else 0
    return max(request.scratch, image) + image + request.keep_cache_disk


def _mismatches(request: Request, instance_type: InstanceType) -> Iterator[str]:
    if request.preemptible != instance_type.preemptible and not request.spot_fallback:
        yield "is preemptible" if instance_type.preemptible else "is not preemptible"
    wanted, has = request.gpu, instance_type.gpus
    if wanted.stack != has.stack:
        yield f"is for {has.stack} work only" if has.stack else f"has no {wanted.stack} GPUs"
        return
    if wanted.vram > has.vram:
        yield f"has only {format_size(has.vram)} of VRAM a device"
    if wanted.count and not _at_least(has.driver_version, wanted.driver_version):
        yield f"has driver version {has.driver_version!r}, for {wanted.driver_version!r} wanted"
    if wanted.count and not _hardware_matches(wanted, has):
        targets = list(wanted.hardware_targets or ())
        yield f"has hardware target {has.hardware_target!r}, for {targets} wanted"


def _hardware_matches(wanted: GpuRequest, has: Gpus) -> bool:
    targets = wanted.hardware_targets
    if targets and len(targets) == 1 and wanted.stack == "cuda":
        return _at_least(has.hardware_target, targets[0])
    return targets is None or has.hardware_target in targets


def _at_least(version: str, wanted: str | None) -> bool:
    if wanted is None:
        return True
    if not (_VERSION.fullmatch(version) and _VERSION.fullmatch(wanted)):
        return False
    # The padding makes 12 as new as 12.0.
    padded = [*map(int, version.split(".")), *[0] * wanted.count(".")]
    return padded >= [*map(int, wanted.split("."))]


def _shortfalls(
    shape: Shape, capacity: Capacity, instance_type: InstanceType
) -> Iterator[tuple[float, str]]:
    """Each amount that the type lacks: the part of it that is missing, and that in words."""
    needs = shape.needs if shape.needs.millicores else shape.needs.plus(SHARED_CPU)
    amounts = zip(needs, capacity.free, instance_type.resources, strict=True)
    for (needed, free, whole), words in zip(amounts, _in_words(capacity.free), strict=False):
        if needed > free:
            note = " beside its daemons" if free < whole else ""
            yield 1 - free / max(needed, 1), f"has only {words}{note}"
    for port in sorted(shape.ports & capacity.taken_ports):
        yield 1, f"has a daemon on port {port}"


def _in_words(amounts: Resources) -> tuple[str, ...]:
    return (
        counted(amounts.millicores / 1000, "vCPU"),
        f"{format_size(amounts.ram)} of RAM",
        f"{format_size(amounts.scratch)} of scratch",
        counted(amounts.gpus, "GPU"),
    )


def _describe(shape: Shape, request: Request) -> str:
    needs, gpu = shape.needs, request.gpu
    cpu, ram, scratch, _ = _in_words(needs._replace(ram=request.ram))
    parts = [cpu, f"{ram} ({format_size(needs.ram)} with overheads)"]
    if needs.scratch:
        parts.append(scratch)
    if gpu.count:
        vram = f" with {format_size(gpu.vram)} of VRAM each" if gpu.vram else ""
        parts.append(counted(gpu.count, f"{gpu.stack} GPU") + vram)
    parts += [f"port {port}" for port in sorted(shape.ports)]
    if request.preemptible and not request.spot_fallback:
        parts.append("preemptible")
    return ", ".join(parts)
