"""What RunnerHost and a session say to each other: JSON objects, one a line.

A request has an `id` and an `op`. Its reply has that `id`, and `result` or `error`. The session
speaks first, with reply 0, and sends `{"news": N}` unasked.
"""

from __future__ import annotations

import json
from typing import Any

Json = dict[str, Any]

MAX_MESSAGE = 16 * 2**20
OUTPUT_PIECE = 256 * 2**10
ENGINE_TIMEOUT = 120.0  # for each call of docker or podman, but a pull
ENGINE_GRACE = 20.0  # for which an engine may refuse connections, as during a restart


class Refusal(Exception):
    """A request that will not be carried out. Its text holds no secret."""


def encode(message: Json) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Json:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ValueError("a line is not a JSON object")
    return message


class Decoder:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[Json]:
        """The messages that `data` completes. Raises ValueError if the stream is not ours."""
        self._unfinished += data
        if len(self._unfinished) > MAX_MESSAGE:
            raise ValueError(f"a line is longer than {MAX_MESSAGE} bytes")
        if b"\n" not in data:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [decode(bytes(line)) for line in lines]
