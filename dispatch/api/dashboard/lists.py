"""Filtering, sorting and paging the lists that are in memory."""

from collections.abc import Callable, Collection, Iterable, Mapping
from heapq import nlargest, nsmallest
from typing import Any, TypeVar

from aiohttp import web
from pydantic import ValidationError

from dispatch.api.entries import Json
from dispatch.api.http import Refusal
from dispatch.controller.browse import PAGE, Listing
from dispatch.controller.errors import faults_of

T = TypeVar("T")
L = TypeVar("L", bound=Listing)
Sorts = Mapping[str, Callable[[T], Any]]


def listing(request: web.Request, kind: type[L], sorts: Collection[str]) -> L:
    try:
        wanted = kind.model_validate(dict(request.query))
    except ValidationError as error:
        raise Refusal(400, "; ".join(faults_of(error))) from None
    if wanted.sort and wanted.column not in sorts:
        raise Refusal(400, f"sort: expected one of {', '.join(sorts)}")
    return wanted


def matches(wanted: Listing, *texts: str) -> bool:
    return not wanted.q or wanted.q.casefold() in "\n".join(texts).casefold()


def first_pages(items: Iterable[T], wanted: Listing, sorts: Sorts[T]) -> list[T]:
    """In order, up to the end of the wanted page. Unless it is sorted, the nearest match leads."""
    end = wanted.offset + PAGE
    if wanted.sort:
        return (nlargest if wanted.descending else nsmallest)(end, items, sorts[wanted.column])

    def distance(item: T) -> tuple[bool, int]:
        name = sorts["name"](item)
        return (not matches(wanted, name), len(name)) if wanted.q else (False, 0)

    return nsmallest(end, items, distance)


def page_of(
    items: Collection[T], wanted: Listing, sorts: Sorts[T], show: Callable[[T], Json]
) -> Json:
    shown = first_pages(items, wanted, sorts)[wanted.offset :]
    return {"items": [show(item) for item in shown], "count": len(items)}
