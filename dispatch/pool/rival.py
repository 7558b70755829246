"""Noticing another dispatcher on our VMs, which no lock stops if it has a copy of our state."""

from math import inf

import structlog

log = structlog.get_logger()

MEMORY = 120.0


class Rival:
    def __init__(self) -> None:
        self._name = ""
        self._seen_at = -inf

    def seen(self, name: str, now: float) -> None:
        is_news = not self.describe(now)
        self._name, self._seen_at = name, now
        if is_news:
            log.error("another service is using our instances", Reason=self.describe(now))

    def describe(self, now: float) -> str:
        """Blank unless one has been seen lately."""
        if now > self._seen_at + MEMORY:
            return ""
        return (
            f"another service ({self._name}) has the same instance set id, as from a copy of "
            "StateDirectory. Stop one of the two, or each will stop the other's containers"
        )
