"""Why a request fails, other than by breaking a rule of state changes."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

from dispatch.config.errors import in_words

MAX_FAULTS = 20


class BadRequest(Exception):
    """Each argument is one fault, as a message for the user."""


class Forbidden(Exception):
    """The caller's token does not allow it."""


class NotFound(Exception):
    """Also for what belongs to another team, so that its existence is not given away."""

    def __init__(self, name: str, what: str = "container") -> None:
        super().__init__(f"there is no {what} {name[:100]!r}")


class StorageError(Exception):
    """The database cannot be used, for now or at all. Nothing that was acknowledged is lost."""


class Damaged(StorageError):
    pass


class Unavailable(StorageError):
    """It is worth trying again. A write may have been applied."""


class InUse(Unavailable):
    """Another service holds PostgreSQL's lock."""


class Disconnected(Unavailable):
    """The connection that held PostgreSQL's lock has ended, so a standby may take over."""


def faults_of(error: ValidationError, fields: Iterable[str] = ()) -> list[str]:
    """Names each field, but quotes no value: it may be a secret."""
    faults = []
    for fault in error.errors(include_input=False, include_url=False)[:MAX_FAULTS]:
        key, message = in_words(fault)
        place = ".".join(str(step)[:100] for step in key)
        if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            alike = get_close_matches(place.lower(), fields, n=1, cutoff=0.7)
            message = f"unknown field; did you mean {alike[0]}?" if alike else "unknown field"
        elif fault["type"] == "json_invalid":
            message = message.replace("at line 1 column", "at column")
        faults.append(f"{place}: {message}" if place else message)
    return faults
