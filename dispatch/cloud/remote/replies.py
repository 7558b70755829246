"""Reading replies: JSON into records, page after page, and operations that take a while."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from dispatch.cloud.remote.errors import fit_to_show
from dispatch.cloud.remote.wire import Reply
from dispatch.model.cloud import CloudError

MAX_PAGES = 1000
FIRST_POLL = 0.5
MAX_POLL = 4.0

T = TypeVar("T")


class Record(BaseModel):
    """The few fields that we read of a cloud's JSON object."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel)


R = TypeVar("R", bound=Record)


def at(*path: str | int, default: object = "") -> Any:
    """A field that lies deeper in the object, and may be absent."""
    return Field(default, validation_alias=AliasPath(str(path[0]), *path[1:]))


def read(shape: type[R], reply: Reply) -> R:
    try:
        return shape.model_validate_json(reply.body)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise malformed(f"{'.'.join(map(str, fault['loc']))} {fault['msg']}") from None


def malformed(why: str) -> CloudError:
    return CloudError(f"cannot read the cloud's reply: {fit_to_show(why)}")


async def every_page(fetch: Callable[[str], Awaitable[tuple[Sequence[T], str]]]) -> list[T]:
    """`fetch(cursor)` gives a page and the next cursor. The first and last cursors are blank."""
    items: list[T] = []
    followed: set[str] = set()
    cursor = ""
    while cursor not in followed and len(followed) < MAX_PAGES:
        followed.add(cursor)
        page, cursor = await fetch(cursor)
        items += page
        if not cursor:
            return items
    raise malformed(f"its pages repeat, or number more than {MAX_PAGES}")


async def poll(fetch: Callable[[], Awaitable[T]], done: Callable[[T], bool]) -> T:
    """The deadline is that of the caller's `cloud_call`."""
    pause = FIRST_POLL
    while True:
        await asyncio.sleep(pause)
        if done(answer := await fetch()):
            return answer
        pause = min(pause * 2, MAX_POLL)
