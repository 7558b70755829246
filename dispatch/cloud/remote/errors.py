"""Turns a cloud's error replies, and its timeouts, into the subclasses of CloudError."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from dispatch.model.cloud import BadCredentials, BadRequest, CloudError, RateLimited
from dispatch.model.text import one_line

CALL_TIMEOUT = 300.0  # for all the requests of one call together
MAX_MESSAGE = 500  # characters

# Clouds quote bad values back: the instance secret is 40 hex digits, and IyEv is "#!/" in base64.
_ORDER_SECRETS = re.compile(r"\b[0-9a-f]{40}\b|\bIyEv[A-Za-z0-9+/=]*")

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Refusal(Exception):
    """The cloud said no. Drivers look at the code, their callers only at the error type."""

    error_type: type[CloudError]
    code: str
    message: str
    status: int = 0
    retry_after: float | None = None

    def __str__(self) -> str:
        return fit_to_show(f"{self.code}: {self.message}")

    def as_error(self) -> CloudError:
        if self.error_type is RateLimited:
            return RateLimited(str(self), self.retry_after)
        return self.error_type(str(self))


def fit_to_show(text: str) -> str:
    text = _ORDER_SECRETS.sub("[hidden]", text)[:MAX_MESSAGE]
    return one_line(text)


def error_type_of_status(status: int) -> type[CloudError]:
    """For a code that a driver does not know. After a 5xx or 408, anything may have happened."""
    if status == 429:
        return RateLimited
    if status in (401, 403):
        return BadCredentials
    return BadRequest if 400 <= status < 500 and status != 408 else CloudError


def error_type_of_message(
    patterns: Mapping[str, type[CloudError]], code: str, message: str
) -> type[CloudError] | None:
    """The error type of the first pattern that is found in "code: message"."""
    said = f"{code}: {message}"[:MAX_MESSAGE]
    return next((patterns[p] for p in patterns if re.search(p, said, re.IGNORECASE)), None)


def require(**keys: object) -> None:
    """For the DriverParameters that `serve` does not check, or that other commands need too."""
    if missing := [name for name, value in keys.items() if not value]:
        raise BadRequest(f"Containers.CloudVMs.DriverParameters has no {' or '.join(missing)}")


@contextmanager
def after_acceptance() -> Iterator[None]:
    """Once the cloud has taken a create, a later refusal does not prove that there is no VM."""
    try:
        yield
    except (Refusal, CloudError) as error:
        raise CloudError(f"the create was accepted, but then: {error}") from None


def cloud_call(method: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """As Cloud promises, the method ends in bounded time and raises only CloudError."""

    @functools.wraps(method)
    async def bounded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                return await method(*args, **kwargs)
        except Refusal as refusal:
            raise refusal.as_error() from None
        except TimeoutError:
            raise CloudError(f"the cloud had not finished after {CALL_TIMEOUT:g}s") from None

    return bounded
