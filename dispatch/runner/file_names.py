"""Names of files, globs, and walking a folder without leaving it. The service uses these too."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

MAX_NAME = 1024  # bytes, as in S3
MAX_FILES = 200_000  # in one upload, one input, or the outputs of one container
MAX_DEPTH = 100
KEPT = "kept files"  # stands for Dispatch.Storage among the services that a container needs
_WILDCARD = re.compile(r"[*?[]")


class BadFile(Exception):
    """A file that cannot be carried. Its text names the file."""


class Unavailable(Exception):
    """The store or server that has a URL is down, so it is worth trying later."""

    def __init__(self, url: str, why: str) -> None:
        super().__init__(url, why)
        self.url, self.why = url, why

    def __str__(self) -> str:
        return f"{service_of(self.url)} is unavailable: {self.why}"


def service_of(address: str) -> str:
    """What must be up for a source or an output's URL to be reached."""
    match = re.match(r"(s3|gs|az|https?)://[^/?#]*", address)
    return match[0] if match else KEPT


def covers(prefix: str, url: str) -> bool:
    return f"{url}/".startswith(prefix if prefix.endswith("/") else f"{prefix}/")


def kept_name(path: str) -> str:
    """The name under which a path of a container is kept."""
    return path.lstrip("/").removeprefix("./")


def url_of(name: str, path: str, url: str, prefix: str) -> str:
    """Where a file goes, given the fields of the output that found it."""
    own = kept_name(path)
    if name == own and not name.endswith("/"):
        is_folder = url.endswith("/") or url.count("/") == 2
        return join(url, base_name(name)) if is_folder else url
    root = own if covers(own, name) else kept_name(prefix) or split_glob(own)[0]
    return join(url, name.removeprefix(root).lstrip("/"))


def is_glob(path: str) -> bool:
    return bool(_WILDCARD.search(path))


def split_glob(path: str) -> tuple[str, str]:
    """The directory before the first wildcard, which is blank or ends in /, and the rest."""
    cut = _WILDCARD.split(path, maxsplit=1)[0].rfind("/") + 1
    return path[:cut], path[cut:]


def matches(pattern: str, name: str) -> bool:
    """Whether it matches that file, or a directory above it. ** is any number of directories."""
    steps = pattern.rstrip("/").split("/")
    return len(steps) in _positions(steps, name)


def may_match_below(pattern: str, directory: str) -> bool:
    return bool(_positions(pattern.rstrip("/").split("/"), directory))


def _positions(steps: list[str], name: str) -> set[int]:
    """How many of a pattern's steps the name may have used up."""

    def skipping_stars(positions: set[int]) -> set[int]:
        for position, step in enumerate(steps[:-1]):
            if step == "**" and position in positions:
                positions.add(position + 1)
        return positions

    positions = skipping_stars({0})
    for part in name.rstrip("/").split("/"):
        if len(steps) in positions:
            break
        following = {it + 1 for it in positions if fnmatchcase(part, steps[it])}
        positions = skipping_stars(following | {it for it in positions if steps[it] == "**"})
    return positions


def stays_inside(name: str) -> bool:
    """Whether it names something in the folder that it is joined to."""
    return "\0" not in name and not {"", ".", ".."} & set(name.removesuffix("/").split("/"))


def join(directory: str, name: str) -> str:
    """Of a path or a URL. A blank name is the directory itself."""
    if not (directory and name):
        return directory or name
    return f"{directory.removesuffix('/')}/{name}"


def base_name(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))


def shown(name: str) -> str:
    """For a message. A URL loses its query, which may hold a signature."""
    text = name.partition("?")[0] if name.startswith(("http://", "https://")) else name
    return text.encode(errors="backslashreplace").decode()[:300]


def walk(
    root: str,
    locate: Callable[[str], Path],
    pattern: str = "",
) -> Iterator[tuple[str, Path]]:
    """The name and real place of each file under `root`, or of those that the pattern matches.

    An empty directory has a name that ends in /. `locate` follows the links in a path, and raises
    BadFile if they lead where they must not.
    """

    def visit(name: str, above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
        path = join(root, name)
        place = locate(path)
        mode = _mode(place, path)
        wanted = not pattern or bool(name and matches(pattern, name))
        if stat.S_ISDIR(mode):
            if place in above or len(above) > MAX_DEPTH:
                raise BadFile(f"{shown(path)} is a loop of links, or too deep")
            entries = sorted(os.listdir(place))  # noqa: PTH208 (only the names are needed)
            if name and wanted and not entries:
                yield f"{checked_name(name)}/", place
            for entry in (join(name, entry) for entry in entries):
                if not pattern or may_match_below(pattern, entry):
                    yield from visit(entry, (*above, place))
        elif wanted and stat.S_ISREG(mode):
            yield checked_name(name), place
        elif wanted:
            raise BadFile(f"{shown(path)} is neither a file nor a directory")

    for count, found in enumerate(visit("", ()), 1):
        if count > MAX_FILES:
            raise BadFile(f"{shown(root)} has more than {MAX_FILES:,} files")
        yield found


def _mode(place: Path, path: str) -> int:
    try:
        return place.stat().st_mode
    except OSError as error:
        raise BadFile(f"{shown(path)}: {error.strerror}") from None


def checked_name(name: str) -> str:
    try:
        if len(name.encode()) > MAX_NAME:
            raise BadFile(f"the name {shown(name)} is longer than {MAX_NAME} bytes")
    except UnicodeError:
        raise BadFile(f"the name {shown(name)} is not UTF-8 text") from None
    return name


def confined_to(folder: str) -> Callable[[str], Path]:
    """A `locate` for a folder of this machine."""
    real = Path(os.path.realpath(folder))

    def locate(path: str) -> Path:
        if not (place := Path(os.path.realpath(path))).is_relative_to(real):
            raise BadFile(f"{shown(path)} is a link that leads out of {shown(folder)}")
        return place

    return locate


def local_files(path: str) -> tuple[str, list[tuple[str, Path]]]:
    """A file's name, or a blank for a directory; and what `walk` finds there."""
    try:
        place = Path(os.path.realpath(path))
        if stat.S_ISREG(mode := _mode(place, path)):
            return checked_name(name := base_name(path)), [(name, place)]
        if not stat.S_ISDIR(mode):
            raise BadFile(f"{shown(path)} is neither a file nor a directory")
        return "", list(walk(path, confined_to(path)))
    except OSError as error:
        raise BadFile(f"{shown(str(error.filename))}: {error.strerror}") from None
    except ValueError:
        raise BadFile(f"{shown(path)!r} cannot be the name of a file") from None
