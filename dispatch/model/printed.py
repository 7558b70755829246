"""What a container printed: its two streams merged, and where each takes over from the other."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import pairwise
from typing import Literal, NamedTuple

Stream = Literal["stdout", "stderr"]


class Printed(NamedTuple):
    data: bytes = b""
    switches: tuple[int, ...] = ()  # offsets, in order. Before the first it is standard output

    @classmethod
    def joined(cls, parts: Iterable["Printed"]) -> "Printed":
        data, switches = bytearray(), list[int]()
        for part in parts:
            switches += [len(data)] * (len(switches) % 2)
            switches += [len(data) + offset for offset in part.switches]
            data += part.data
        return cls(bytes(data), tuple(switches))

    def cut(self, start: int, end: int | None = None) -> "Printed":
        data = self.data[start:end]
        first = bisect_right(self.switches, start)
        inside = self.switches[first : bisect_left(self.switches, start + len(data))]
        return Printed(data, (0,) * (first % 2) + tuple(offset - start for offset in inside))

    def only(self, stream: Stream | None) -> bytes:
        if stream is None:
            return self.data
        spans = list(pairwise([0, *self.switches, len(self.data)]))
        return b"".join(self.data[start:end] for start, end in spans[stream == "stderr" :: 2])
