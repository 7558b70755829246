"""Iterating over a long collection in chunks, without blocking the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


async def in_turns(items: Iterable[T], at_once: int) -> AsyncIterator[list[T]]:
    """Other tasks run between the chunks, so `items` must not be a view of what they change."""
    rest = iter(items)
    while chunk := list(islice(rest, at_once)):
        yield chunk
        if len(chunk) == at_once:
            await asyncio.sleep(0)
