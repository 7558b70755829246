"""Uploading the inputs that are on this machine, and downloading kept outputs."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from dispatch.client import routes
from dispatch.client.connection import Connection, ServiceError
from dispatch.model.files import INDEX, UPLOAD, is_local, split_input
from dispatch.runner import parcels
from dispatch.runner.file_names import BadFile, confined_to, local_files, shown
from dispatch.runner.parcels import PIECE, Entry


class Uploader:
    """Its methods raise BadFile. A relative path is taken from `directory`."""

    def __init__(self, service: Connection, directory: str = "") -> None:
        self._service = service
        self._directory = directory
        self._sources: dict[tuple[str, range | None], str] = {}

    def with_uploads(self, written: Any, array: object) -> Any:
        """A record's `input`, with uploads for its paths. The service finds any other fault."""
        if isinstance(written, list | tuple):
            return [self.with_uploads(each, array) for each in written]
        try:
            path, source = split_input(written)
        except ValueError:
            return written
        if not is_local(source):
            return written
        place = posixpath.join(self._directory, posixpath.expanduser(source))
        key = place, _indexes(array) if INDEX in place else None
        if key not in self._sources:
            self._sources[key] = self._upload_path(*key)
        return {"path": path, "source": self._sources[key]}

    def upload_file(self, name: str, place: Path) -> str:
        return f"{UPLOAD}{self._upload([(name, place)])}/{name}"

    def _upload_path(self, path: str, indexes: range | None) -> str:
        if indexes is None:
            name, files = local_files(path)
            return f"{UPLOAD}{self._upload(files)}/{name}"
        # One upload has what every member needs, and each is sent only its own part.
        cut = path.partition(INDEX)[0].rfind("/") + 1
        files = []
        for index in indexes:
            member = path[cut:].replace(INDEX, str(index)).rstrip("/")
            name, found = local_files(path[:cut] + member)
            if name:
                files.append((member, found[0][1]))
            else:
                files += [(f"{member}/{it}", place) for it, place in found or [("", Path())]]
        return f"{UPLOAD}{self._upload(files)}/{path[cut:]}"

    def _upload(self, found: Iterable[tuple[str, Path]]) -> str:
        files = [(parcels.entry_of(*it), it[1]) for it in found]
        size = sum(entry.size for entry, _ in files)
        # The limit is learned first, so that a large folder is refused without being read.
        if size > parcels.MAX_KEPT and routes.find_upload(self._service, "0")["max_size"]:
            raise BadFile(parcels.too_large(max(files, key=lambda it: it[0].size)[0].name))
        digest = parcels.digest_of(_parcel(files))
        if routes.find_upload(self._service, digest)["exists"]:
            return digest
        return routes.upload(self._service, _Repeatable(partial(_parcel, files)))


class _Repeatable:
    """The body of a request that may be sent again."""

    def __init__(self, pieces: Callable[[], Iterator[bytes]]) -> None:
        self._pieces = pieces

    def __iter__(self) -> Iterator[bytes]:
        return self._pieces()


def _parcel(files: list[tuple[Entry, Path]]) -> Iterator[bytes]:
    try:
        yield from parcels.pack(files)
    except OSError as error:  # which would otherwise be taken for a fault of the connection
        raise BadFile(f"{shown(str(error.filename))}: {error.strerror}") from None


def _indexes(array: object) -> range | None:
    match = re.fullmatch(r" *([0-9]{1,9}) *- *([0-9]{1,9}) *", str(array))
    return range(int(match[1]), int(match[2]) + 1) if match else None


def download(service: Connection, uuid: str, directory: Path, path: str = "") -> list[Path]:
    """Returns the files that it wrote. Each appears whole or not at all."""
    locate = confined_to(str(directory))

    def place_of(name: str) -> Path:
        """A link where the file goes is replaced, and one above it must stay inside."""
        place = directory / name
        return locate(str(place)) if name.endswith("/") else locate(str(place.parent)) / place.name

    try:
        pieces = routes.download(service, uuid, path, PIECE)
        return [
            directory / it.name for it in parcels.unpack(pieces, place_of) if not it.is_directory
        ]
    except BadFile as error:
        raise ServiceError(f"cannot get the outputs of {uuid}: {error}") from None
