"""The containers that wait outside the pending queue, by team and reason."""

from typing import NamedTuple


class Why(NamedTuple):
    reason: str
    team: str
    started: bool  # it is Locked or Running, and only its process has yet to be found


class Parked:
    def __init__(self) -> None:
        self.groups: dict[Why, dict[str, None]] = {}
        self._index: dict[str, Why] = {}

    def put(self, uuid: str, why: Why) -> None:
        self.remove(uuid)
        self._index[uuid] = why
        self.groups.setdefault(why, {})[uuid] = None

    def remove(self, uuid: str) -> None:
        if why := self._index.pop(uuid, None):
            del self.groups[why][uuid]
            if not self.groups[why]:
                del self.groups[why]

    def reason(self, uuid: str) -> str:
        return self._index[uuid].reason if uuid in self._index else ""
