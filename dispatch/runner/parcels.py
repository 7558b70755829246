"""Many files as one stream, between a client, the service and a VM.

Each file is a line of JSON and then its bytes. The line `{}` ends the stream, so a cut one is
never taken for whole. Unlike tar, it can say that a file is in a bucket, and it has no links.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Union

from .file_names import BadFile, checked_name, shown, stays_inside
from .wire import decode, encode

END = b"{}\n"
EMPTY = "./"  # the name of the parcel's own directory, if that has nothing in it
PIECE = 2**20
MAX_HEADER = 2**16
MAX_KEPT = 2**30  # bytes of one upload, or of one container's kept outputs, without a bucket


class Entry(NamedTuple):
    name: str  # ends in / for an empty directory; blank if the whole parcel stands for this file
    size: int = 0
    executable: bool = False
    url: str = ""  # where its bytes are, if they do not follow
    output: int = 0  # which of its container's outputs found it

    @property
    def is_directory(self) -> bool:
        return self.name.endswith("/")


Item = Union[Entry, bytes]  # a file, or the next of its bytes


def entry_of(name: str, place: Path) -> Entry:
    if name.endswith("/"):
        return Entry(name)
    status = place.stat()
    return Entry(name, status.st_size, bool(status.st_mode & 0o100))


def encoded(item: Item) -> bytes:
    if isinstance(item, bytes):
        return item
    return encode({"name": item.name, **{k: v for k, v in item._asdict().items() if v}})


def failure(text: str) -> bytes:
    """In place of the next file, it makes the reader raise BadFile."""
    return encode({"error": text})


def too_large(name: str) -> str:
    return (
        f"{shown(name)} makes it more than the {MAX_KEPT >> 30}GiB that the service keeps: "
        "use a bucket's URL, or set Dispatch.Storage"
    )


def digest_of(parcel: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in parcel:
        digest.update(piece)
    return digest.hexdigest()


def pack(files: Iterable[tuple[Entry, Path]]) -> Iterator[bytes]:
    for entry, place in files:
        yield encoded(entry)
        if not entry.url:
            yield from contents(entry, place)
    yield END


def contents(entry: Entry, place: Path) -> Iterator[bytes]:
    if left := entry.size:
        with place.open("rb") as file:
            while left and (piece := file.read(min(left, PIECE))):
                left -= len(piece)
                yield piece
    if left:
        raise BadFile(f"{shown(entry.name)} changed while it was read")


class Unpacker:
    """Its methods raise BadFile."""

    def __init__(self) -> None:
        self._header = b""
        self._left = 0
        self._ended = False

    def feed(self, data: bytes) -> Iterator[Item]:
        start = 0
        while start < len(data) and not self._ended:
            if self._left:
                piece = data[start : start + self._left]
                start, self._left = start + len(piece), self._left - len(piece)
                yield piece
                continue
            end = data.find(b"\n", start) + 1 or len(data)
            self._header, start = self._header + data[start:end], end
            if len(self._header) > MAX_HEADER:
                raise BadFile("the line that describes a file is too long")
            if self._header.endswith(b"\n"):
                line, self._header = self._header, b""
                self._ended = line == END
                if not self._ended:
                    entry = _parse(line)
                    self._left = 0 if entry.url else entry.size
                    yield entry

    def finish(self) -> None:
        if not self._ended:
            raise BadFile("the stream of files was cut short")


def _parse(line: bytes) -> Entry:
    try:
        fields = decode(line)
        if "error" in fields:
            raise BadFile(str(fields["error"]))
        entry = Entry(**fields)
    except (ValueError, TypeError):
        raise BadFile("expected a line of JSON that describes a file") from None
    has_right_types = list(map(type, entry)) == list(map(type, Entry("")))
    if not (has_right_types and 0 <= entry.size < (1 if entry.is_directory else 2**50)):
        raise BadFile("a file's description has impossible values")
    if entry.name not in ("", EMPTY) and not stays_inside(checked_name(entry.name)):
        raise BadFile(f"the name {shown(entry.name)} leads out of its folder")
    return entry


def unpack(pieces: Iterable[bytes], place_of: Callable[[str], Path]) -> list[Entry]:
    """Writes each file that has its bytes in the stream, and returns all the entries."""
    entries: list[Entry] = []
    items = _items(pieces)
    for entry in items:
        assert isinstance(entry, Entry)
        entries.append(entry)
        place = place_of(entry.name)
        (place if entry.is_directory else place.parent).mkdir(parents=True, exist_ok=True)
        if not (entry.is_directory or entry.url):
            with Draft(place, entry) as draft:
                while not draft.is_whole:
                    draft.write(next(items))
    return entries


def _items(pieces: Iterable[bytes]) -> Iterator[Item]:
    unpacker = Unpacker()
    for piece in pieces:
        yield from unpacker.feed(piece)
    unpacker.finish()


class Draft:
    """A file that gets its name only once it is whole."""

    def __init__(self, place: Path, entry: Entry) -> None:
        self._place = place
        self._left = entry.size
        self._draft = place.with_name(f".dispatch-{os.urandom(8).hex()}")
        mode = 0o777 if entry.executable else 0o666
        self._file = os.fdopen(
            os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb"
        )

    @property
    def is_whole(self) -> bool:
        return not self._left

    def write(self, piece: Item) -> None:
        assert isinstance(piece, bytes)
        self._file.write(piece)
        self._left -= len(piece)

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._file.close()
            if self.is_whole:
                self._draft.replace(self._place)
        finally:
            self._draft.unlink(missing_ok=True)
