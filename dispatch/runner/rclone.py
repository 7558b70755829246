"""Buckets, through rclone, which checks each transfer. The service uses this too.

Calls block. They raise BadFile if the fault is the request's, and Unavailable if the store's.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import posixpath
import re
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, NamedTuple

from .file_names import MAX_FILES, BadFile, Unavailable, covers, join, shown, stays_inside

FLAGS = (
    *("--config=/dev/null", "--use-json-log", "--use-server-modtime", "--transfers=16"),
    *("--retries=1", "--low-level-retries=3", "--contimeout=10s", "--timeout=60s"),
)
PAUSES = (1.0, 2.0)  # before the second and third tries
_PASSED_ON = re.compile(r"PATH|SSL_CERT_\w+|(HTTPS?|NO)_PROXY", re.IGNORECASE)
_ROLE_OPTIONS = {"env_auth", "use_msi"}
_FULL_DISK = re.compile("no space left on device|disk quota exceeded")
# A login that no longer works is an outage too: it is for the operator to fix, and work waits.
_OUTAGE = re.compile(
    r"connection (refused|reset)|broken pipe|no route to host|network is unreachable|dial tcp"
    r"|send request failed|timeout|timed out|deadline exceeded|\bEOF\b|closed network connection"
    r"|transport connection broken|server closed|x509:|tls:|corrupted on transfer|SlowDown"
    r"|(status code|error|status):? (408|429|5\d\d)\b|ServerBusy|InternalError|ServiceUnavailable"
    r"|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|RequestTimeTooSkewed"
    r"|NoCredentialProviders|AuthenticationFailed|oauth2:|failed to configure|MSI token",
    re.IGNORECASE,
)
# rclone is given a control character as its picture, and such a picture with a quote before it.
_CONTROLS = {**{code: 0x2400 + code for code in range(1, 32)}, 127: 0x2421}
_QUOTE = "\u201b"
_ENCODING = {
    **{code: chr(picture) for code, picture in _CONTROLS.items()},
    **{picture: _QUOTE + chr(picture) for picture in _CONTROLS.values()},
}


class Listing(NamedTuple):
    is_file: bool
    files: int
    version: str  # changes whenever anything that is listed does


class Rclone:
    """`logins` maps a URL prefix to the options of an rclone remote."""

    def __init__(self, logins: Mapping[str, Mapping[str, str]]) -> None:
        self._logins = logins

    def look_up(self, url: str) -> Listing:
        if not url.endswith("/"):
            about = self._run(url, "lsjson", "--stat", "--hash", _remote(url))
            if not json.loads(about)["IsDir"]:
                return Listing(True, 1, hashlib.sha256(about).hexdigest())
        lines = self._run(url, "lsf", "-R", "--files-only", "--format=psth", _remote(url))
        if not (count := lines.count(b"\n")):
            raise BadFile(f"{shown(url)} does not exist")
        if count > MAX_FILES:
            raise BadFile(f"{shown(url)} has more than {MAX_FILES:,} files")
        version = hashlib.sha256(b"\n".join(sorted(lines.splitlines()))).hexdigest()
        return Listing(False, count, version)

    def check_up(self, url: str) -> None:
        """A refusal passes, since the login may be allowed only to write."""
        with suppress(BadFile):
            self._run(url, "lsjson", "--stat", "--files-only", _remote(join(url, ".dispatch")))

    def download_tree(self, url: str, folder: Path, files: int) -> None:
        self._run(url, "copy", _remote(f"{url.removesuffix('/')}/"), str(folder))
        if (found := sum(len(names) for _, _, names in os.walk(folder))) < files:
            raise BadFile(f"only {found:,} of the {files:,} files under {shown(url)} could be had")

    def download(self, places: Mapping[str, Path], scratch: Path | None = None) -> None:
        """From each URL to its place, which must be on the same file system as `scratch`."""
        for root, names in self._grouped(places):
            with TemporaryDirectory(dir=scratch) as temporary:
                listed, folder = Path(temporary, "list"), Path(temporary, "files")
                listed.write_bytes("".join(f"{_encoded(name)}\n" for name in names).encode())
                only = f"--files-from-raw={listed}", "--no-traverse"
                self._run(join(root, names[0]), "copy", *only, _remote(root), str(folder))
                for name in names:
                    if not (folder / name).is_file():  # rclone passes over one that is missing
                        raise BadFile(f"{shown(join(root, name))} does not exist")
                    (folder / name).replace(places[join(root, name)])

    def upload(self, places: Mapping[str, Path], scratch: Path | None = None) -> None:
        """To each URL from its place. A store shows an object only once it is whole."""
        for root, names in self._grouped(places):
            with TemporaryDirectory(dir=scratch) as links:
                for name in names:
                    Path(links, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(links, name).symlink_to(places[join(root, name)])
                always = "--copy-links", "--no-check-dest"
                self._run(join(root, names[0]), "copy", *always, links, _remote(root))

    def delete_tree(self, url: str) -> None:
        self._run(url, "delete", _remote(f"{url}/"))

    @contextmanager
    def reading(self, url: str) -> Iterator[IO[bytes]]:
        with self._piped(url, "cat", _remote(url)) as process:
            assert process.stdout
            yield process.stdout

    @contextmanager
    def writing(self, url: str, size: int) -> Iterator[IO[bytes]]:
        with self._piped(url, "rcat", f"--size={size}", _remote(url)) as process:
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:  # its log says why
                yield process.stdin

    def _grouped(self, urls: Iterable[str]) -> Iterator[tuple[str, Sequence[str]]]:
        """A folder and names in it, for each bucket and login."""
        groups: dict[tuple[str, str], list[str]] = {}
        for url in urls:
            _remote(url)
            groups.setdefault((self._prefix_of(url), url.split("/")[2]), []).append(url)
        for group in groups.values():
            folder = posixpath.commonpath([posixpath.dirname(url[5:]) for url in group])
            root = f"{group[0][:5]}{folder}/"
            yield root, [url[len(root) :] for url in group]

    def _prefix_of(self, url: str) -> str:
        if prefixes := [prefix for prefix in self._logins if covers(prefix, url)]:
            return max(prefixes, key=len)
        raise BadFile(f"{shown(url)} is under no URL of Dispatch.Buckets")

    def _run(self, url: str, *arguments: str) -> bytes:
        for pause in PAUSES:
            with suppress(Unavailable):
                return self._run_once(url, arguments)
            time.sleep(pause)
        return self._run_once(url, arguments)

    def _run_once(self, url: str, arguments: Sequence[str]) -> bytes:
        with TemporaryFile() as out:
            with self._start(url, arguments, subprocess.DEVNULL, out, subprocess.PIPE) as process:
                assert process.stderr
                log = []
                for line in process.stderr:
                    log.append(line)
                    if b'"level":"error"' in line:
                        process.terminate()  # or it would time out on each of its files in turn
                        process.communicate()
                        raise self._failure(url, [line])
            if process.returncode:
                raise self._failure(url, log)
            out.seek(0)
            return out.read()

    @contextmanager
    def _piped(self, url: str, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        with TemporaryFile() as log:
            with self._start(url, arguments, subprocess.PIPE, subprocess.PIPE, log) as process:
                try:
                    yield process
                except BaseException:
                    process.kill()
                    raise
            if process.returncode:
                log.seek(0)
                raise self._failure(url, log.readlines())

    def _start(
        self, url: str, arguments: Sequence[str], *streams: IO[bytes] | int
    ) -> subprocess.Popen[bytes]:
        options = self._logins[self._prefix_of(url)]
        variables = {name: it for name, it in os.environ.items() if _PASSED_ON.fullmatch(name)}
        variables.update({f"RCLONE_CONFIG_R_{name.upper()}": it for name, it in options.items()})
        variables["HOME"] = "/nonexistent"  # so that it finds no login but ours
        if not _ROLE_OPTIONS & options.keys():
            variables["AWS_EC2_METADATA_DISABLED"] = "true"
        stdin, stdout, stderr = streams
        command = ["rclone", *FLAGS, *arguments]
        return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=variables)

    def _failure(self, url: str, log: Sequence[bytes]) -> Exception:
        said = b"".join(log[-20:]).decode(errors="replace")
        with suppress(ValueError, KeyError, IndexError):
            last = json.loads(log[-1])
            said = last["msg"].replace(last.get("object") or "\0", "")
        # A URL may hold a signature, and a name may hold any word.
        said = re.sub(r'"?https?://\S+|(?<= )/\S+', "", said)
        said = " ".join(re.sub(r"(?s)(, request id|-{10}|RequestId).*", "", said).split())
        said = re.sub(r"^[\d/]+ [\d:]+ |Failed to \w+: ", "", said)[:400] or "rclone was killed"
        if _FULL_DISK.search(said):
            return OSError(errno.ENOSPC, "No space left on device")
        if _OUTAGE.search(said) or not log:
            return Unavailable(url, said)
        return BadFile(f"{shown(url)}: {said}")


def _remote(url: str) -> str:
    path = url.partition("://")[2]
    if not stays_inside(path):
        raise BadFile(f"{shown(url)} has an empty, . or .. step")
    if _QUOTE in path:
        raise BadFile(f"{shown(url)}: rclone cannot carry a name that holds {_QUOTE} (U+201B)")
    return f"r:{_encoded(path)}"


def _encoded(path: str) -> str:
    return path.translate(_ENCODING)
