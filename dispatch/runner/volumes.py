"""What the executors of a TES task share: its volumes, and the files of their streams."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from .container_options import Mount
from .wire import Json
from .workload import NotStarted


def with_volumes(mounts: Sequence[Mount], spec: Json, folder: Path) -> list[Mount]:
    """Adds a mount from `folder` for each of them that is not under another mount already."""
    executors = spec.get("executors", ())
    files = {each[name] for each in executors for name in ("stdout", "stderr") if each[name]}
    paths = sorted(
        {_normal(path): path in files for path in (*spec.get("volumes", ()), *files)}.items()
    )
    mounts, is_first = list(mounts), not folder.exists()
    for number, (path, is_file) in enumerate(paths):
        if not _mount_of(mounts, path):
            if ":" in str(path):
                raise NotStarted("unsatisfiable", f"nothing can be mounted at {path}")
            mounts.append(Mount(folder / str(number), str(path), False))
            if is_file and is_first:
                folder.mkdir(exist_ok=True)
                mounts[-1].source.touch()
        if is_first and not is_file:
            try:
                make_directory(locate(mounts, str(path), True))
            except (FileExistsError, NotADirectoryError, PermissionError) as error:
                why = error.strerror or error
                raise NotStarted("unsatisfiable", f"the volume {path}: {why}") from None
    return mounts


def locate(mounts: Sequence[Mount], path: str, writing: bool) -> Path:
    """Where a path of the container is on the VM. Raises OSError."""
    if not (mount := _mount_of(mounts, _normal(path))):
        raise FileNotFoundError("it is not an input, nor in a volume")
    if writing and mount.read_only:
        raise PermissionError("it is read-only")
    source = Path(os.path.realpath(mount.source))
    place = Path(os.path.realpath(source / _normal(path).relative_to(mount.path)))
    if not place.is_relative_to(source):
        raise PermissionError("it is a link that leads out of its volume")
    return place


def make_directory(place: Path) -> None:
    if not place.is_dir():
        make_directory(place.parent)
        place.mkdir()
        place.chmod(0o777)  # each image chooses its user


def _mount_of(mounts: Sequence[Mount], path: PurePosixPath) -> Mount | None:
    above = (mount for mount in mounts if path.is_relative_to(mount.path))
    return max(above, key=lambda mount: len(mount.path), default=None)


def _normal(path: str) -> PurePosixPath:
    return PurePosixPath("/", path.lstrip("/"))
