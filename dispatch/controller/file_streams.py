"""Streams of files, as the service passes them between clients, VMs, buckets and its own disk.

A stream has each file's Entry, and then its bytes unless the entry has a URL.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from dispatch.runner import parcels
from dispatch.runner.file_names import BadFile, Unavailable, join, shown
from dispatch.runner.parcels import PIECE, Entry, Item
from dispatch.runner.rclone import Rclone

T = TypeVar("T")
Files = AsyncIterator[Item]

# Starting rclone costs as much as moving megabytes, so small files share a run, by way of the disk.
SMALL = 8 * 2**20
BATCH_BYTES = 128 * 2**20
BATCH_FILES = 2000


async def unpacked(parcel: AsyncIterable[bytes]) -> Files:
    unpacker = parcels.Unpacker()
    async for piece in parcel:
        for item in unpacker.feed(piece):
            if isinstance(item, Entry) and item.name in ("", parcels.EMPTY):
                raise BadFile("a file has no name")
            yield item
    unpacker.finish()


async def packed(files: Files, size: int) -> AsyncIterator[bytes]:
    """In pieces of that size. A failure between two files is passed on to the reader."""
    pending, left = bytearray(), 0
    try:
        async for item in files:
            left = left - len(item) if isinstance(item, bytes) else item.size * (not item.url)
            pending += parcels.encoded(item)
            while len(pending) >= size:
                yield bytes(pending[:size])
                del pending[:size]
        pending += parcels.END
    except (BadFile, Unavailable) as error:
        # Within a file, the words would be taken for its bytes. The reader finds the stream cut.
        pending += b"" if left else parcels.failure(str(error))
    yield bytes(pending)


async def bytes_of(entry: Entry, files: Files) -> AsyncIterator[bytes]:
    """Those that follow the entry, which has just been taken from the stream."""
    left = 0 if entry.url else entry.size
    while left:
        piece = await anext(files)
        assert isinstance(piece, bytes)
        left -= len(piece)
        yield piece


async def entries_of(files: Files) -> AsyncIterator[Entry]:
    """The caller takes each one's bytes before it asks for the next."""
    async for entry in files:
        assert isinstance(entry, Entry)
        yield entry


async def in_thread(items: Iterator[T], at_once: int = 16) -> AsyncIterator[T]:
    while some := await asyncio.to_thread(lambda: list(islice(items, at_once))):
        for item in some:
            yield item


@asynccontextmanager
async def entered(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """For one that blocks as it is entered or left."""
    value = await asyncio.to_thread(manager.__enter__)
    try:
        yield value
    except BaseException as error:
        if not await asyncio.to_thread(manager.__exit__, type(error), error, error.__traceback__):
            raise
    else:
        await asyncio.to_thread(manager.__exit__, None, None, None)


async def write_file(entry: Entry, files: Files, place: Path) -> None:
    folder = place if entry.is_directory else place.parent
    await asyncio.to_thread(folder.mkdir, parents=True, exist_ok=True)
    if not entry.is_directory:
        async with entered(parcels.Draft(place, entry)) as draft:
            async for piece in bytes_of(entry, files):
                await asyncio.to_thread(draft.write, piece)


async def to_bucket(files: Files, folder: str, rclone: Rclone) -> Files:
    """The same files, with URLs in place of their bytes. They are all there once it has ended."""
    async with entered(TemporaryDirectory(prefix="dispatch-")) as spool:
        batch: dict[str, Path] = {}
        size = 0
        async for entry in entries_of(files):
            url = join(folder, entry.name)
            if entry.size > SMALL:
                async with entered(rclone.writing(url, entry.size)) as pipe:
                    async for piece in bytes_of(entry, files):
                        await asyncio.to_thread(pipe.write, piece)
            elif not entry.is_directory:
                place = batch.setdefault(url, Path(spool, str(len(batch))))
                content = b"".join([piece async for piece in bytes_of(entry, files)])
                size += await asyncio.to_thread(place.write_bytes, content)
            yield entry._replace(url=url)
            if size >= BATCH_BYTES or len(batch) == BATCH_FILES:
                await asyncio.to_thread(rclone.upload, batch)
                batch, size = {}, 0
        await asyncio.to_thread(rclone.upload, batch)


async def from_buckets(files: Files, rclone: Rclone) -> Files:
    """The same files, all with their bytes, and perhaps in another order."""
    batch: list[Entry] = []
    size = 0
    async for item in files:
        if isinstance(item, bytes) or not item.url:
            yield item
            continue
        batch.append(item)
        size += item.size
        if size >= BATCH_BYTES or len(batch) == BATCH_FILES:
            async for fetched in in_thread(_fetched(batch, rclone)):
                yield fetched
            batch, size = [], 0
    async for fetched in in_thread(_fetched(batch, rclone)):
        yield fetched


def _fetched(entries: list[Entry], rclone: Rclone) -> Iterator[Item]:
    with TemporaryDirectory(prefix="dispatch-") as spool:
        small = (it for it in entries if 0 < it.size <= SMALL)
        places = {it.url: Path(spool, str(number)) for number, it in enumerate(small)}
        rclone.download(places, Path(spool))
        for entry in entries:
            yield entry._replace(url="")
            if entry.size <= SMALL:
                yield from parcels.contents(entry, places.get(entry.url, Path()))
                continue
            left = entry.size
            with rclone.reading(entry.url) as pipe:
                while left and (piece := pipe.read(min(left, PIECE))):
                    left -= len(piece)
                    yield piece
            if left:
                raise BadFile(f"{shown(entry.url)} has been deleted or replaced")
