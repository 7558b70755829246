"""One line on standard error for each event: JSON for machines, or text for people."""

import json
import logging
import os
import re
import sys
from contextlib import suppress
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
    def write(self, line: str) -> None:
        # A lost line is better than a service that stops looking after its VMs.
        with suppress(OSError, ValueError):
            if sys.stderr is not None:
                sys.stderr.write(line + "\n")
                sys.stderr.flush()

    debug = info = warning = error = critical = write


_STDERR = _Stderr()


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields: dict[str, Any] = {"logger": record.name}
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError | RequestPayloadError):
            fields["error"] = type(error).__name__  # its text quotes the request's headers
        elif error:
            fields["exc_info"] = error
        level = max(known for known in LEVELS.values() if known <= record.levelno)
        # asyncio shows a failed task's exception by its repr, and aiohttp's holds the headers.
        log.log(level, _TOKEN.sub(r"\1...", record.getMessage()), **fields)


def _as_json(_: WrappedLogger, __: str, event: EventDict) -> str:
    head = {"time": event.pop("time"), "level": event.pop("level"), "msg": event.pop("event", "")}
    return _encode({**head, "PID": os.getpid(), **event})


def _as_text(_: WrappedLogger, __: str, event: EventDict) -> str:
    time, level, message = event.pop("time"), event.pop("level"), event.pop("event", "")
    traceback = str(event.pop("exception", "")).splitlines()
    fields = (f"{name}={_word(value)}" for name, value in event.items())
    line = " ".join([f"{time[:19]}Z {level:7} {message}", *fields])
    return "\n    ".join(map(printable, [line, *traceback]))


def _word(value: object) -> str:
    return value if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) else _encode(value)


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


_encode = json.JSONEncoder(default=_plain, skipkeys=True, separators=(",", ":")).encode
