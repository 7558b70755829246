"""One line on standard error for each event: JSON for machines, or text for people."""

import json
import logging
import os
import re
import select
import sys
import time
from contextlib import suppress
from errno import EMFILE, ENFILE
from io import UnsupportedOperation
from math import inf
from typing import Any

import structlog
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.web import RequestPayloadError
from structlog.typing import EventDict, WrappedLogger

from dispatch.config.settings import Settings
from dispatch.model.text import printable

LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
    "panic": logging.CRITICAL,
}
READER_TIMEOUT = 1.0
PIECE = select.PIPE_BUF // 4  # characters, which a pipe that has any room takes without blocking
REPEAT_INTERVAL = 60.0
_TOKEN = re.compile(r"(Bearer |OAuth2 |Basic |api_token=)[^\s'\"&]+", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[^\s\"=]+")

log = structlog.get_logger()


def configure_logging(settings: Settings) -> None:
    """May be called again, with reloaded settings."""
    logs = settings.system_logs
    on_terminal = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
    as_text = logs.format == "text" or (on_terminal and "format" not in logs.model_fields_set)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            # structlog's other traceback formats print local variables, which hold tokens.
            structlog.processors.format_exc_info,
            _as_text if as_text else _as_json,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(LEVELS[logs.log_level]),
        logger_factory=lambda *names: _STDERR,
    )
    # Below warning, libraries log the commands and headers that they send.
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries(logging.WARNING)], force=True)
    logging.captureWarnings(True)


class _Stderr:
    """A lost line is better than a service that stops looking after its VMs."""

    def __init__(self) -> None:
        self._lost = 0

    def write(self, line: str) -> None:
        with suppress(OSError, ValueError):
            if sys.stderr is None:
                return
            if self._lost and _has_room(0):
                lost, self._lost = self._lost, 0
                _write("\n")  # the last line may have been cut short
                log.error("log lines were lost, since nothing read them", Count=lost)
            if self._lost or not _write(line + "\n"):
                self._lost += 1

    debug = info = warning = error = critical = write


def _write(text: str) -> bool:
    """Returns False if the reader has stalled."""
    for start in range(0, len(text), PIECE):
        if not _has_room(READER_TIMEOUT):
            return False
        sys.stderr.write(text[start : start + PIECE])
        sys.stderr.flush()
    return True


def _has_room(seconds: float) -> bool:
    try:
        return bool(select.select([], [sys.stderr], [], seconds)[1])
    except UnsupportedOperation:  # it is in memory
        return True


_STDERR = _Stderr()


class _Libraries(logging.Handler):
    _out_of_files_at = -inf

    def emit(self, record: logging.LogRecord) -> None:
        fields: dict[str, Any] = {"logger": record.name}
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError | RequestPayloadError):
            fields["error"] = type(error).__name__  # its text quotes the request's headers
        elif isinstance(error, OSError) and error.errno in (EMFILE, ENFILE):
            # asyncio reports this for each connection that waits, up to a thousand times a second.
            if time.monotonic() < self._out_of_files_at + REPEAT_INTERVAL:
                return
            self._out_of_files_at, fields["error"] = time.monotonic(), error.strerror
        elif error:
            fields["exc_info"] = error
        level = max(known for known in LEVELS.values() if known <= record.levelno)
        # asyncio shows a failed task's exception by its repr, and aiohttp's holds the headers.
        log.log(level, _TOKEN.sub(r"\1...", record.getMessage()), **fields)


def _as_json(_: WrappedLogger, __: str, event: EventDict) -> str:
    head = {"time": event.pop("time"), "level": event.pop("level"), "msg": event.pop("event", "")}
    return _encode({**head, "PID": os.getpid(), **event})


def _as_text(_: WrappedLogger, __: str, event: EventDict) -> str:
    moment, level, message = event.pop("time"), event.pop("level"), event.pop("event", "")
    traceback = str(event.pop("exception", "")).splitlines()
    fields = (f"{name}={_word(value)}" for name, value in event.items())
    line = " ".join([f"{moment[:19]}Z {level:7} {message}", *fields])
    return "\n    ".join(map(printable, [line, *traceback]))


def _word(value: object) -> str:
    return value if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) else _encode(value)


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


_encode = json.JSONEncoder(default=_plain, skipkeys=True, separators=(",", ":")).encode
