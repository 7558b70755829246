"""Decides what a waiting container is to be given, where that may differ from what it asks for."""

from collections import defaultdict
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

from dispatch.config.settings import Settings
from dispatch.model.sizing import Profile, Size
from dispatch.queue.mirror import Entry, Mirror

LOSSES_BEFORE_ON_DEMAND = 2


class Sizer:
    def __init__(self, settings: Settings, mirror: Mirror) -> None:
        self.sizes: WeakKeyDictionary[Entry, Size] = WeakKeyDictionary()  # of those that differ
        self._mirror = mirror
        self._right_size = settings.dispatch.right_size
        # With no limit on its RAM, a container that outgrew its claim would harm its neighbours.
        self._limits_ram = settings.containers.runtime_engine != "process"
        self._learned: dict[Profile, Size] = {}  # only those that are smaller than the request
        self._waiting: defaultdict[Profile, WeakSet[Entry]] = defaultdict(WeakSet)

    def learn(self, profile: Profile, size: Size) -> None:
        """Those of that kind that wait are sized again, so a batch learns from its own start."""
        if not self._right_size:
            return
        asked = Size(profile.millicores, profile.ram)
        size = size if self._limits_ram else size._replace(ram=profile.ram)
        before = self._learned.pop(profile, asked)
        if size[:2] != asked[:2]:
            self._learned[profile] = size
        if size[:2] != before[:2]:
            self._mirror.announce(it.status.uuid for it in self._waiting.pop(profile, ()))
        elif not self._waiting.get(profile, True):
            del self._waiting[profile]

    def resize(self, entry: Entry) -> None:
        request, status, size = entry.container.request, entry.status, self._size_for(entry)
        if size:
            self.sizes[entry] = size
            request = replace(request, millicores=size.millicores, ram=size.ram)
        elif not (self.sizes.pop(entry, None) or request.spot_fallback):
            return
        # One that is still held is being evicted, and that loss is not counted yet.
        if request.spot_fallback and status.losses + status.state.held >= LOSSES_BEFORE_ON_DEMAND:
            request = replace(request, preemptible=False, spot_fallback=False)
        self._mirror.choose(entry, request)

    def _size_for(self, entry: Entry) -> Size | None:
        asked, next_ram = entry.container.request, entry.status.next_ram
        if next_ram > asked.ram:
            return Size(asked.millicores, next_ram, "it ran out of memory with less")
        if next_ram:
            return Size(asked.millicores, asked.ram, "as it asked, since it failed with less")
        if not (self._right_size and entry.container.is_named) or asked.service:
            return None
        self._waiting[entry.container.profile].add(entry)
        return self._learned.get(entry.container.profile)
