"""Fetching an attempt's inputs and storing its outputs. This blocks, so it has its own process.

`files` is the spec's part of that name. Uploads and other containers' outputs come from the service
as parcels, and what was stored goes back to it as one.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from . import input_cache, parcels, web_inputs
from .file_names import (
    MAX_FILES,
    BadFile,
    Unavailable,
    base_name,
    checked_name,
    is_glob,
    join,
    kept_name,
    service_of,
    shown,
    split_glob,
    url_of,
    walk,
)
from .file_tree import FileTree
from .parcels import MAX_KEPT, PIECE, Entry
from .rclone import Listing, Rclone
from .wire import Json

AT_ONCE = 8  # inputs
OUTPUT_PATIENCE = 3600.0  # for a store that is down; then the work is given up, and runs again
MAX_PAUSE = 30.0
BUCKETS = ("s3://", "gs://", "az://")
WEB = ("http://", "https://")
STDIN = "stdin"  # its name in the staging folder

Tell = Callable[..., None]  # takes fields of a model.host.Transfer


def inbox(folder: Path, number: int) -> Path:
    return folder / f"input-{number}"


def bucket_outputs(files: Json) -> list[str]:
    urls = (each["url"] or files["storage"] for each in files["outputs"])
    return [url for url in urls if url.startswith(BUCKETS)]


class Fetcher:
    def __init__(
        self, files: Json, tree: FileTree, folder: Path, cache: Path, accepted: float, tell: Tell
    ) -> None:
        self._files = files
        self._tree = tree
        self._folder = folder
        self._cache = cache
        self._accepted = accepted
        self._tell = tell
        self._rclone = Rclone(files["logins"])
        self._awaited: set[int] = set()
        self._turn = threading.Lock()

    def fetch(self) -> None:
        """After a failure, other threads may still be at work."""
        # No work is begun whose result would have to wait.
        for url in {service_of(url): url for url in bucket_outputs(self._files)}.values():
            self._rclone.check_up(url)
        paths = [each["path"] for each in self._files["inputs"]]
        depths = [len(Path(path).parts) for path in paths]
        threads = ThreadPoolExecutor(AT_ONCE)
        for depth in sorted(set(depths)):  # so that a file replaces that of a directory around it
            numbers = [number for number, it in enumerate(depths) if it == depth]
            for done in as_completed([threads.submit(self._fetch_one, it) for it in numbers]):
                done.result()

    def _fetch_one(self, number: int) -> None:
        path, source, key = (self._files["inputs"][number][it] for it in ("path", "source", "key"))
        try:
            listing = self._rclone.look_up(source) if source.startswith(BUCKETS) else None
            with input_cache.locked(self._cache, key) as cached:
                if source.startswith(WEB):
                    web_inputs.refresh(cached, source, self._files["submission"], self._accepted)
                elif listing and cached.version != listing.version:
                    cached.fill(listing.version, partial(self._download, source, listing))
                elif cached.version is None:
                    cached.fill("", partial(self._receive, number))
                with self._turn:
                    cached.copy_to(self._place(path, source, cached.data.is_dir()))
        except BadFile as error:
            raise BadFile(f"{shown(path or STDIN)}: {error}") from None
        except OSError as error:
            raise OSError(error.errno, f"{shown(path or STDIN)}: {error.strerror}") from None

    def _place(self, path: str, source: str, is_directory: bool) -> Path:
        place = self._tree.locate(path) if path else self._folder / STDIN
        if is_directory or path.endswith("/"):
            if place.is_file():  # it only stood in for this, to be mounted
                place.unlink()
            if not is_directory:
                place /= base_name(urlsplit(source).path if source.startswith(WEB) else source)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def _download(self, url: str, listing: Listing, data: Path) -> None:
        if listing.is_file:
            self._rclone.download({url: data}, data.parent)
        else:
            self._rclone.download_tree(url, data, listing.files)

    def _receive(self, number: int, data: Path) -> None:
        parcel = inbox(self._folder, number)
        self._toggle_awaited(number)
        while not parcel.exists():
            time.sleep(0.01)
        self._toggle_awaited(number)
        with parcel.open("rb") as file:
            parcel.unlink()
            entries = parcels.unpack(iter(partial(file.read, PIECE), b""), data.joinpath)
        if not entries:
            data.mkdir()
        in_buckets = [it for it in entries if it.url and not it.is_directory]
        self._rclone.download({it.url: data / it.name for it in in_buckets}, data.parent)
        for entry in in_buckets:
            place = data / entry.name
            if not place.is_file() or place.stat().st_size != entry.size:
                raise BadFile(f"{shown(entry.url)} has been replaced since it was stored")
            if entry.executable:
                mode = place.stat().st_mode
                place.chmod(mode | (mode & 0o444) >> 2)

    def _toggle_awaited(self, number: int) -> None:
        with self._turn:
            self._awaited ^= {number}
            self._tell(awaited=sorted(self._awaited))


def store(files: Json, tree: FileTree, parcel: Path, succeeded: bool, tell: Tell) -> None:
    """What can be stored is, even if another output is missing."""
    found: list[tuple[Entry, Path]] = []
    faults = []
    for number, output in enumerate(files["outputs"]):
        if succeeded or output["on_failure"]:
            try:
                own = [_entry(files, number, *it) for it in _find(tree, output["path"])]
            except BadFile as error:
                faults.append(str(error))
                continue
            if not own and succeeded and not output["optional"]:
                faults.append(f"{shown(output['path'])} was not made")
            found += own
    _check_limits(files, [entry for entry, _ in found])
    uploads = {it.url: place for it, place in found if it.url and not it.is_directory}
    _persevere(partial(Rclone(files["logins"]).upload, uploads, parcel.parent), tell)
    if found:
        with parcel.open("wb") as file:
            file.writelines(parcels.pack(found))
            file.flush()
            os.fsync(file.fileno())
        tell(parcel_size=parcel.stat().st_size)
    if faults:
        raise BadFile("; ".join(faults[:10]))


def _find(tree: FileTree, path: str) -> Iterator[tuple[str, Path]]:
    """A file whose name looks like a glob is taken as it is."""
    root, pattern = path, ""
    if is_glob(path) and not tree.locate(path).exists():
        root, pattern = split_glob(path)
    if not (place := tree.locate(root)).exists():
        return
    if kept_name(root) and not pattern and place.is_dir() and not any(place.iterdir()):
        yield f"{kept_name(root).removesuffix('/')}/", place
    for name, place in walk(root.rstrip("/") or ".", tree.locate, pattern):
        yield checked_name(join(kept_name(root).removesuffix("/"), name)), place


def _entry(files: Json, number: int, name: str, place: Path) -> tuple[Entry, Path]:
    output = files["outputs"][number]
    if output["url"].startswith(BUCKETS):
        url = url_of(name, output["path"], output["url"], output["prefix"])
    else:
        url = join(files["storage"], name) if files["storage"] and not output["url"] else ""
    return parcels.entry_of(name, place)._replace(url=url, output=number), place


def _check_limits(files: Json, entries: Sequence[Entry]) -> None:
    if len(entries) > MAX_FILES:
        raise BadFile(f"there are more than {MAX_FILES:,} files")
    kept = [it for it in entries if not (it.url or files["outputs"][it.output]["url"])]
    if sum(it.size for it in kept) > MAX_KEPT:
        raise BadFile(parcels.too_large(max(kept, key=lambda it: it.size).name))


def _persevere(upload: Callable[[], None], tell: Tell) -> None:
    deadline, pause = time.monotonic() + OUTPUT_PATIENCE, 1.0
    while True:
        try:
            return upload()
        except Unavailable as error:
            if time.monotonic() > deadline:
                raise
            tell(detail=str(error))
        time.sleep(pause)
        pause = min(2 * pause, MAX_PAUSE)
