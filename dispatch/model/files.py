"""A container's inputs and outputs, as its owner writes them."""

import posixpath
import re
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import urlsplit

from dispatch.runner.file_names import MAX_NAME, is_glob, shown, stays_inside

BUCKET_SCHEMES = ("s3://", "gs://", "az://")
HTTP_SCHEMES = ("http://", "https://")
FROM = "from:"
UPLOAD = "upload:"  # a client turns a path of its own machine into upload:DIGEST/NAME
HOST = "file://"  # a path of the service's host
INDEX = "{index}"
MAX_URL = 8000

_SCHEME = r"(?:[A-Za-z][A-Za-z0-9]+://|from:|upload:)"
_BUCKET_URL = re.compile(r"(?:s3|gs|az)://[A-Za-z0-9{][\w.{}-]*(?:/(.*))?", re.ASCII | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Input:
    path: str  # blank for standard input
    source: str

    @classmethod
    def parse(cls, written: object) -> Self:
        """From PATH=SOURCE, or a mapping of its fields. Raises ValueError."""
        path, source = split_input(written)
        source = checked_source(source)
        if path.endswith("/") and source.startswith(HTTP_SCHEMES):
            raise ValueError("HTTP cannot list a directory: name one file, with no / after PATH")
        return cls(_checked_path(path), source)

    def of_member(self, index: int) -> Self:
        return replace(self, path=_fill(self.path, index), source=_fill(self.source, index))

    @property
    def upload(self) -> str:
        """The DIGEST of upload:DIGEST/NAME; blank for any other source."""
        return (
            self.source[len(UPLOAD) :].partition("/")[0] if self.source.startswith(UPLOAD) else ""
        )

    @property
    def producer(self) -> str:
        """The NAME of from:NAME/PATH; blank for any other source."""
        is_output = self.source.startswith(FROM)
        return self.source.removeprefix(FROM).partition("/")[0] if is_output else ""


@dataclass(frozen=True, slots=True)
class Output:
    path: str
    url: str = ""  # blank: the service keeps it
    optional: bool = False  # it need not exist
    on_failure: bool = False  # if it exists, it is also stored after a non-zero exit
    prefix: str = ""  # left out of the URLs of a glob's matches, in place of the glob's directory

    @classmethod
    def parse(cls, written: object) -> Self:
        """From PATH[=URL], or a mapping of its fields. Raises ValueError."""
        if isinstance(written, str):
            path, *rest = re.split(f"=(?={_SCHEME}|[./~])", written, maxsplit=1)
            written = {"path": path, "url": "".join(rest)}
        fields = _fields(written, cls("", ""), "PATH or PATH=URL")
        output = replace(cls(**fields), path=_checked_path(fields["path"]))
        if not output.url:
            return output
        url = _lower_scheme(output.url)
        if not url.startswith((*BUCKET_SCHEMES, f"{HOST}/")):
            raise ValueError(
                "expected s3://, gs:// or az:// after the =. With no URL the service keeps it, "
                "for `dispatch get`"
            )
        return replace(output, url=url if url.startswith(HOST) else _checked_bucket_url(url))

    def of_member(self, index: int) -> Self:
        return replace(self, path=_fill(self.path, index), url=_fill(self.url, index))

    @property
    def may_be_many(self) -> bool:
        return self.path.endswith("/") or is_glob(self.path)


@dataclass(frozen=True, slots=True)
class StoredFile:
    path: str  # in its container. That of an empty directory ends in /
    size: int
    url: str  # blank: the service keeps it


def outputs_folder(storage: str, uuid: str) -> str:
    """Each attempt has a folder in it. It is blank without Dispatch.Storage."""
    return storage and f"{storage}/outputs/{uuid}"


def split_input(written: object) -> tuple[str, str]:
    """Its path and source, not yet checked."""
    if isinstance(written, str):
        # Before a URL, the path may itself hold a =.
        match = re.fullmatch(f"(.*?)=({_SCHEME}.*)", written, re.DOTALL)
        path, source = match.groups() if match else written.partition("=")[::2]
        written = {"path": path, "source": source}
    fields = _fields(written, Input("", ""), "PATH=SOURCE")
    if not fields.get("source"):
        raise ValueError("expected PATH=SOURCE, such as reads.txt=./reads.txt")
    return fields["path"], fields["source"]


def is_local(source: str) -> bool:
    """Whether it is a path of the submitter's machine."""
    return not re.match(_SCHEME, source)


def checked_source(source: str) -> str:
    source = _lower_scheme(source)
    if source.startswith(BUCKET_SCHEMES):
        return _checked_bucket_url(source)
    if source.startswith(HTTP_SCHEMES):
        return _checked_http_url(source)
    if match := re.fullmatch(r"(from:[^/]+|upload:[0-9a-f]{64})/+(.*)", source, re.DOTALL):
        return f"{match[1]}/{_checked_path(match[2] or './').removeprefix('./')}"
    if source.startswith(FROM):
        raise ValueError("expected from:NAME/PATH")
    if is_local(source):
        raise ValueError(
            f"{shown(source)} is a path of your machine, which the commands and the Python client "
            "upload first"
        )
    raise ValueError("expected s3://, gs://, az://, http(s)://, from:NAME/PATH or a path")


def _fields(written: object, example: Input | Output, form: str) -> dict[str, Any]:
    if not isinstance(written, dict) or "path" not in written:
        raise ValueError(f"expected {form}")
    fields = {}
    for name, value in written.items():
        if name not in example.__slots__:
            raise ValueError(f"expected only {', '.join(example.__slots__)}")
        if (expected := type(getattr(example, name))) is bool:  # YAML comes as text
            value = {"true": True, "false": False}.get(str(value).lower())
        fields[name] = value
        if type(value) is not expected:
            raise ValueError(f"{name}: expected {'text' if expected is str else 'true or false'}")
        if isinstance(value, str) and ("\0" in value or len(value) > MAX_URL):
            raise ValueError(f"{name}: expected at most {MAX_URL} characters, and no NUL")
    return fields


def _checked_path(path: str) -> str:
    """In its shortest form, which ends in / if it was written as a directory."""
    if ".." in path.split("/"):
        raise ValueError(f"{shown(path)} must not hold ..")
    if not path.strip("/") or len(path.encode()) > MAX_NAME:
        raise ValueError(f"expected a path of 1 to {MAX_NAME} bytes, other than /")
    shortest = posixpath.normpath(path).replace("//", "/")
    return f"{shortest}/" if path.endswith("/") or shortest == "." else shortest


def _lower_scheme(url: str) -> str:
    return re.sub(r"^\w+://", lambda match: match[0].lower(), url)


def _checked_bucket_url(url: str) -> str:
    match = _BUCKET_URL.fullmatch(url)
    if not match or (match[1] and not stays_inside(match[1])):
        raise ValueError("expected a URL such as s3://bucket/key, with no empty, . or .. step")
    return url


def _checked_http_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        raise ValueError("expected a URL such as https://host/path, with no user or password")
    return url


def _fill(text: str, index: int) -> str:
    return text.replace(INDEX, str(index))
