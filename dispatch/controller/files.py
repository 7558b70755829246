"""Uploads and kept outputs: in the database, or in Dispatch.Storage with only their names here.

Methods raise BadFile, Unavailable if a bucket is down, and the database's errors.
"""

import asyncio
import hashlib
import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog
from sqlalchemy import Connection

from dispatch.config.settings import Settings
from dispatch.controller import bundles, records
from dispatch.controller import file_streams as streams
from dispatch.controller.bundles import File
from dispatch.controller.database import Database
from dispatch.controller.errors import StorageError
from dispatch.controller.file_streams import Files
from dispatch.model.container import Attempt, Job
from dispatch.model.files import FROM, HOST, UPLOAD, Input, Output, StoredFile, outputs_folder
from dispatch.runner import parcels
from dispatch.runner.file_names import (
    MAX_FILES,
    BadFile,
    Unavailable,
    base_name,
    covers,
    is_glob,
    join,
    local_files,
    matches,
    shown,
    split_glob,
    url_of,
)
from dispatch.runner.parcels import MAX_KEPT, PIECE, Entry
from dispatch.runner.rclone import Rclone

log = structlog.get_logger()


class FileStore:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.settings: Callable[[], Settings] = lambda: settings  # a reload may change the logins
        self._database = database

    # Uploads

    async def has_upload(self, team: str, digest: str) -> bool:
        """If so, it is kept for another day."""
        return await self._database.write(partial(bundles.renew_upload, team=team, digest=digest))

    async def add_upload(self, team: str, parcel: AsyncIterable[bytes]) -> str:
        """Returns its digest."""
        digest, storage = hashlib.sha256(), self.settings().dispatch.storage
        folder = storage and f"{storage}/uploads/{secrets.token_hex(16)}"

        async def hashed() -> AsyncIterator[bytes]:
            async for piece in parcel:
                digest.update(piece)
                yield piece

        files = _without_urls(streams.unpacked(hashed()))
        async with self._new_bundle(team, folder) as bundle:
            await self._fill(
                bundle, streams.to_bucket(files, folder, self._rclone()) if folder else files
            )
            await self._database.write(
                partial(bundles.finish_upload, bundle=bundle, digest=digest.hexdigest())
            )
        return digest.hexdigest()

    async def add_bytes(self, team: str, name: str, content: bytes) -> str:
        """Returns the source of an input that is this file."""
        parcel = [parcels.encoded(Entry(name, len(content))), content, parcels.END]
        return f"{UPLOAD}{await self._add_once(team, lambda: iter(parcel))}/{name}"

    async def add_path(self, team: str, path: str) -> str:
        """The same, for a file or directory of the service's host."""
        try:
            name, found = await asyncio.to_thread(local_files, path)
            files = await asyncio.to_thread(
                lambda: [(parcels.entry_of(*it), it[1]) for it in found]
            )
            return f"{UPLOAD}{await self._add_once(team, partial(parcels.pack, files))}/{name}"
        except OSError as error:
            raise BadFile(f"{shown(str(error.filename or path))}: {error.strerror}") from None

    async def _add_once(self, team: str, parcel: Callable[[], Iterator[bytes]]) -> str:
        digest = await asyncio.to_thread(parcels.digest_of, parcel())
        if await self.has_upload(team, digest):
            return digest
        return await self.add_upload(team, streams.in_thread(parcel()))

    # Outputs

    async def keep_outputs(self, attempt: Attempt, parcel: AsyncIterable[bytes]) -> None:
        """Does nothing if it has them already, or the attempt is over."""
        row, kept = await self._database.read(partial(_with_outputs, uuid=attempt.uuid))
        if kept is not None or row.lock_count != attempt.number:
            return
        outputs = records.load_spec(row.spec).job(attempt, row.array_index).outputs
        storage = "" if all(it.url for it in outputs) else self.settings().dispatch.storage
        folder = outputs_folder(storage, attempt.uuid)
        async with self._new_bundle(row.team, "") as bundle:
            await self._fill(bundle, _delivered(streams.unpacked(parcel), attempt, outputs))
            await self._database.write(
                partial(bundles.finish_outputs, bundle=bundle, attempt=attempt, folder=folder)
            )

    async def outputs(self, uuid: str) -> list[StoredFile]:
        return await self._database.read(partial(stored_outputs, uuid=uuid))

    async def kept_outputs(self, uuid: str, path: str = "") -> Files:
        """Those without a URL of their own, all with their bytes."""
        row, bundle = await self._database.read(partial(_with_outputs, uuid=uuid))
        outputs = records.load_spec(row.spec).outputs

        async def kept() -> Files:
            reader = _Reader(self._database, bundle)
            async for file in reader.files(path):
                if not outputs[file.output].url and (not path or covers(path, file.name)):
                    async for item in reader.read(file, file.name):
                        yield item

        return streams.from_buckets(kept(), self._rclone())

    # Inputs

    async def read_input(self, uuid: str, number: int) -> Files:
        """One that is an upload or another container's output, with names relative to its PATH."""
        row = await self._database.read(partial(records.one, uuid=uuid))
        if number >= len(inputs := records.load_spec(row.spec).sources):
            raise BadFile("the container has no such input")
        written = inputs[number]
        source = written if row.array_index is None else written.of_member(row.array_index)
        path = source.source.partition("/")[2]
        async for bundle, member, owner in self._bundles_of(row, written, source):
            found = False
            async for item in _Reader(self._database, bundle).select(path, member):
                found = True
                yield item
            if not found and (path or bundle is None):
                raise BadFile(f"{owner} {shown(path)}")

    async def _bundles_of(
        self, row: records.Row, written: Input, source: Input
    ) -> AsyncIterator[tuple[int | None, str, str]]:
        """Each with the folder that it goes in, and how to say that it lacks a file."""
        read = self._database.read
        if source.upload:
            found = await read(partial(bundles.find_upload, team=row.team, digest=source.upload))
            yield found, "", "the upload has no"
        elif source.source.startswith(FROM):
            target, size, first, _ = await read(
                lambda sql: bundles.find_producer(sql, row.id, written.producer, row.array_index)
            )
            for offset in range(size or 1):
                index = "" if first is None else str(first + offset)
                name = f"{source.producer}[{index}]" if index else source.producer
                found = await read(partial(bundles.find_outputs, container=target + offset))
                yield found, index, f"{name} has no stored output"
        else:
            raise BadFile("the service does not keep it")

    async def read_bytes(self, team: str, source: str) -> bytes:
        """The reverse of `add_bytes`."""
        digest, _, name = source.removeprefix(UPLOAD).partition("/")
        bundle = await self._database.read(partial(bundles.find_upload, team=team, digest=digest))
        files = streams.from_buckets(
            _Reader(self._database, bundle).select(name, ""), self._rclone()
        )
        return b"".join([item async for item in files if isinstance(item, bytes)])

    async def prune(self) -> None:
        """Deletes the bundles that no container needs. A bucket that is down is tried next time."""
        failed = False
        while not failed and (unused := await self._database.write(bundles.release)):
            for bundle, folder in unused:
                try:
                    if folder:
                        await asyncio.to_thread(self._rclone().delete_tree, folder)
                except (Unavailable, OSError):
                    failed = True
                    break
                except BadFile as error:
                    log.warning("cannot delete kept files", error=str(error))
                while await self._database.write(partial(bundles.delete_some, bundle=bundle)):
                    pass

    def _rclone(self) -> Rclone:
        return Rclone({it.entry.url: it.rclone_options() for it in self.settings().buckets})

    @asynccontextmanager
    async def _new_bundle(self, team: str, folder: str) -> AsyncIterator[int]:
        bundle = await self._database.write(partial(bundles.begin, team=team, folder=folder))
        try:
            yield bundle
        except Exception:
            with suppress(StorageError):
                await self._database.write(partial(bundles.abandon, bundle=bundle))
            raise

    async def _fill(self, bundle: int, files: Files) -> None:
        rows: list[File] = []
        data, size, count = bytearray(), 0, 0

        async def flush() -> None:
            await self._database.write(lambda tx: bundles.add(tx, bundle, rows, bytes(data), size))
            rows.clear()
            data.clear()

        async for item in files:
            if isinstance(item, bytes):
                data += item
                size += len(item)
            else:
                name, length, executable, url, output = item
                rows.append(File(name, output, length, int(executable), url, size))
                _check_limits(name, count := count + 1, size + length * (not url))
            if len(data) >= PIECE or len(rows) == bundles.PAGE:
                await flush()
        await flush()


class _Reader:
    """Of one bundle, which has no files if it is None."""

    def __init__(self, database: Database, bundle: int | None) -> None:
        self._database = database
        self._bundle = bundle
        self._start, self._chunk = 0, b""

    async def files(self, prefix: str) -> AsyncIterator[File]:
        last = None
        while self._bundle is not None:
            query = partial(bundles.files, bundle=self._bundle, prefix=prefix, after=last)
            for last in (page := await self._database.read(query)):
                yield last
            if len(page) < bundles.PAGE:
                return

    async def select(self, path: str, folder: str) -> Files:
        """That file, what is in that directory, or else what that glob matches."""
        directory, previous = f"{path.removesuffix('/')}/" if path else "", None
        root, pattern = split_glob(path) if is_glob(path) else (path.removesuffix("/"), "")
        async for file in self.files(root):
            if file.name == previous:  # two outputs found it
                continue
            if file.name == path and not path.endswith("/"):
                name = folder and join(folder, base_name(path))
            elif file.name.startswith(directory):
                name = f"{folder}/" * bool(folder) + file.name[len(directory) :] or parcels.EMPTY
            elif pattern and matches(pattern, file.name[len(root) :]):
                name = join(folder, file.name[len(root) :])
            else:
                continue
            if file.url.startswith(HOST):
                raise BadFile(f"{shown(file.name)} went to the service's host, and is not kept")
            previous = file.name
            async for item in self.read(file, name):
                yield item

    async def read(self, file: File, name: str) -> Files:
        yield Entry(name, file.size, bool(file.executable), file.url)
        offset, end = file.start, file.start + file.size * (not file.url)
        while offset < end:
            if not self._start <= offset < self._start + len(self._chunk):
                query = partial(bundles.chunk, bundle=self._bundle or 0, offset=offset)
                self._start, self._chunk = await self._database.read(query)
            if not (piece := self._chunk[offset - self._start : end - self._start]):
                raise BadFile(f"{shown(file.name)} is older than Dispatch.Retention")
            offset += len(piece)
            yield piece


def with_producers(sql: Connection, row: records.Row, job: Job) -> Job:
    """Adds what its VM must know of the containers whose outputs it reads."""
    uuids: dict[str, str] = {}
    urls: set[str] = set()
    for written, filled in zip(records.load_spec(row.spec).sources, job.inputs, strict=True):
        if written.producer and filled.producer not in uuids:
            found = bundles.find_producer(sql, row.id, written.producer, row.array_index)
            for producer in records.by_id(sql, [found.target]):
                uuids[filled.producer] = f"{producer.uuid}+{found.size}"
                urls.update(it.url for it in records.load_spec(producer.spec).outputs)
    return replace(job, producers=uuids, producer_urls=tuple(sorted(urls)))


def stored_outputs(sql: Connection, uuid: str) -> list[StoredFile]:
    """Every file that its latest attempt has stored, with or without a URL."""
    row, bundle = _with_outputs(sql, uuid)
    outputs = records.load_spec(row.spec).outputs
    files: list[File] = []
    while bundle is not None and (page := bundles.files(sql, bundle, "", *files[-1:])):
        files += page
    return [
        StoredFile(
            f"/{it.name}" if outputs[it.output].path.startswith("/") else it.name,
            it.size,
            it.url if outputs[it.output].url else "",
        )
        for it in files
    ]


def _with_outputs(sql: Connection, uuid: str) -> tuple[records.Row, int | None]:
    row = records.one(sql, uuid)
    return row, bundles.find_outputs(sql, row.id)


def _check_limits(name: str, count: int, size: int) -> None:
    if count > MAX_FILES:
        raise BadFile(f"there are more than {MAX_FILES:,} files")
    if size > MAX_KEPT:
        raise BadFile(parcels.too_large(name))


async def _without_urls(files: Files) -> Files:
    """A URL in an upload would be read with the service's own login."""
    async for item in files:
        if isinstance(item, Entry) and (item.url or item.output):
            raise BadFile(f"{shown(item.name)}: expected only a name, a size and `executable`")
        yield item


async def _delivered(files: Files, attempt: Attempt, outputs: tuple[Output, ...]) -> Files:
    """Writes those that go to the service's host. The VM is not trusted to say where each went."""
    async for entry in streams.entries_of(files):
        if not 0 <= entry.output < len(outputs):
            raise BadFile(f"{shown(entry.name)} is none of its outputs")
        output = outputs[entry.output]
        url = output.url and url_of(entry.name, output.path, output.url, output.prefix)
        if url.startswith(HOST) and not entry.url:
            place = Path(url.removeprefix(HOST))
            # Its links were followed when it was checked against LocalPaths, so any here is new.
            if await asyncio.to_thread(os.path.realpath, place.parent) != str(place.parent):
                raise BadFile(f"{shown(url)} is behind a link")
            try:
                await streams.write_file(entry, files, place)
            except OSError as error:
                raise BadFile(f"{shown(url)}: {error.strerror}") from None
            yield entry._replace(url=url)
            continue
        in_storage = entry.url.endswith(f"/{attempt.uuid}/{attempt.number}/{entry.name}")
        if entry.url != url and (url or not in_storage):
            raise BadFile(f"{shown(entry.name)} is not where it belongs")
        yield entry
        async for piece in streams.bytes_of(entry, files):
            yield piece
