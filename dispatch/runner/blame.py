"""Whose fault a failed start is. Engines pass on registries' and runtimes' errors only as text.

The container's: `bad_image` or `unsatisfiable`, and it ends at once.
The VM's: `start_failed`, and it runs on another.
A registry's: `service_unavailable`, and it waits.
"""

from __future__ import annotations

import re
from http import HTTPStatus

from .workload import NotStarted

SHOWN = 500


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_DISK = _any_of(
    "no space left on device",
    "disk quota exceeded",
    "read-only file system",
    "input/output error",
    "structure needs cleaning",
    "cannot allocate memory",
    "too many open files",
    r"/var/lib/(docker|container)\S*: (no such file|permission denied)",
)
_OVERLOADED = _any_of(
    "toomanyrequests", "too many requests", r"(status|code)\D{0,30} (429|5\d\d)\b"
)
_BAD_LOGIN = _any_of(
    "expired",
    "unauthorized",
    "authentication (required|failed)",
    "invalid username/password",
    "denied: denied",
    r"403 \(?forbidden",
)
# What Docker Hub and Quay tell a good login about a repository that does not exist.
_NO_SUCH_REPOSITORY = _any_of("access to the (requested )?resource is (denied|not authorized)")
_DENIED = _any_of(
    _BAD_LOGIN.pattern.removeprefix("expired|"),
    _NO_SUCH_REPOSITORY.pattern,
    "access denied",
    "denied:",
    "no basic auth credentials",
)
_BAD_IMAGE = _any_of(
    "manifest unknown",
    "name unknown",
    "manifest for .* not found",
    ": not found",
    r"404 \(?not found",
    "HTTP 404",
    "no such host",
    "invalid reference format",
    "invalid repository name",
    "invalid checksum digest",
    "must be lowercase",
    "did not resolve to an alias",
    "short-name resolution enforced",
    "no matching manifest",
    "no image found in (manifest list|image index)",
    "cannot be used on this platform",
    "unsupported (media ?type|manifest|image-specific operation)",
    "invalid tar header",
    "max depth exceeded",
)
_IMAGE_CANNOT_RUN = _any_of(
    "unable to find (user|group)",
    "no matching entries in (passwd|group) file",
    "no command (or entrypoint )?(specified|provided)",
)
_REQUEST_CANNOT_RUN = _any_of(
    "not a directory",
    "is a directory",
    "chdir to",
    "workdir",
    "argument list too long",
    "invalid mount",
    "duplicate mount",
    "inside /proc",
    "create mountpoint|mkdir.*read-only file system|mounting.*read-only file system",
    "memory limit too low",
    "OOM-killed",
)


def pull_failure(image: str, message: str, has_login: bool, login_problem: str) -> NotStarted:
    """`login_problem` says why there is no login where there should be one."""
    detail = f"cannot pull {image}: {message[-SHOWN:]}"
    # The message quotes the image's name and URL, which may hold any word.
    path = re.sub(r"[:@][^/]*$", "", image.partition("/")[2] or image)
    said = re.sub(rf"(?<=/){re.escape(path)}\b|{re.escape(image)}(?=[:,/\"@])", "", message)
    if _DISK.search(said):
        return NotStarted("start_failed", detail)
    if _OVERLOADED.search(said):
        return NotStarted("service_unavailable", detail)
    if login_problem and _DENIED.search(said):
        return NotStarted("service_unavailable", f"no login to pull {image}: {login_problem}")
    if has_login and _BAD_LOGIN.search(said) and not _NO_SUCH_REPOSITORY.search(said):
        return NotStarted("service_unavailable", detail)
    if _DENIED.search(said) or _BAD_IMAGE.search(said):
        return NotStarted("bad_image", detail)
    # Waiting harms neither the container nor the VM, so it is the answer to all that is unknown.
    return NotStarted("service_unavailable", detail)


def start_failure(engine: str, message: str, status: int) -> NotStarted:
    detail = f"{engine} could not start it: {message[-SHOWN:]}"
    if _IMAGE_CANNOT_RUN.search(message):
        return NotStarted("bad_image", detail)
    if _REQUEST_CANNOT_RUN.search(message) or status == HTTPStatus.BAD_REQUEST:
        return NotStarted("unsatisfiable", detail)
    return NotStarted("start_failed", detail)
