"""Inputs from HTTP servers. rclone would need the URL, with any signature, on its command line."""

from __future__ import annotations

import shutil
import socket
import ssl
import time
import urllib.error
import urllib.request
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse, InvalidURL
from pathlib import Path
from urllib.parse import quote

from .file_names import BadFile, Unavailable, shown
from .input_cache import Cached
from .parcels import PIECE
from .rclone import PAUSES

TIMEOUT = 60.0
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}


def refresh(cached: Cached, url: str, submission: str, accepted: float) -> None:
    """If the server gives no way to tell whether it has changed, one submission shares a copy."""
    if cached.version == submission or cached.about.get("checked", 0) > accepted:
        return None
    for pause in PAUSES:
        with suppress(Unavailable):
            return _get(cached, url, submission)
        time.sleep(pause)
    return _get(cached, url, submission)


def _get(cached: Cached, url: str, submission: str) -> None:
    began = time.monotonic()
    try:
        address = quote(url, safe="%/:?=&~#+!$,;'@()*[]")
        request = urllib.request.Request(address, headers=cached.about.get("conditions", {}))
        with urllib.request.urlopen(request, timeout=TIMEOUT) as reply:
            given = {it: reply.headers[name] for name, it in _VALIDATORS.items()}
            conditions = {name: value for name, value in given.items() if value}
            cached.fill("" if conditions else submission, partial(_save, reply))
            cached.note(conditions=conditions)
    except urllib.error.HTTPError as error:
        if error.code >= 500 or error.code in (408, 429):
            raise Unavailable(url, f"HTTP {error.code}") from None
        if error.code != HTTPStatus.NOT_MODIFIED or cached.version is None:
            raise BadFile(f"{shown(url)}: HTTP {error.code} {error.reason[:100]}") from None
    except urllib.error.URLError as error:
        is_untrusted = isinstance(error.reason, ssl.SSLCertVerificationError)
        if getattr(error.reason, "errno", None) == socket.EAI_NONAME or is_untrusted:
            raise BadFile(f"{shown(url)}: {error.reason}") from None
        raise Unavailable(url, str(error.reason)) from None
    except (ValueError, InvalidURL):
        raise BadFile(f"{shown(url)}: it is not a URL, or redirects to one that is not") from None
    except (HTTPException, ConnectionError, socket.timeout, ssl.SSLError) as error:
        raise Unavailable(url, f"the transfer broke off ({type(error).__name__})") from None
    cached.note(checked=began)


def _save(reply: HTTPResponse, place: Path) -> None:
    with place.open("wb") as file:
        shutil.copyfileobj(reply, file, PIECE)
    if reply.length:  # what Content-Length promised, less what came
        raise ConnectionError
