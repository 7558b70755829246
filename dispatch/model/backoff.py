"""Exponential backoff."""

from dataclasses import dataclass
from math import inf


@dataclass(slots=True)
class Backoff:
    first: float
    longest: float
    pause: float = 0.0  # 0 unless the last outcome was a failure
    until: float = -inf
    reason: str = ""

    def fail(self, now: float, reason: str = "", at_least: float = 0.0) -> None:
        # Calls that were under way together and failed together count as one failure.
        if not self.active(now):
            self.pause = min(max(self.pause * 2, self.first), self.longest)
            self.until = now + self.pause
        self.until = max(self.until, now + at_least)
        self.reason = reason

    def succeed(self) -> None:
        self.pause, self.until, self.reason = 0.0, -inf, ""

    def active(self, now: float) -> bool:
        return now < self.until
