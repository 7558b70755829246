"""The public Python client, which users import from `dispatch` itself."""

import json
import os
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Literal

from dispatch.client import files, routes
from dispatch.client.connection import Connection, Refused, ServiceError, Unreachable
from dispatch.client.discovery import BadSetup, find_service
from dispatch.runner.file_names import BadFile

__all__ = ["Client", "Container", "Refused", "ServiceError", "Unreachable"]


@dataclass(frozen=True)
class Container:
    """A handle on one container. It keeps no state: each method asks the service."""

    uuid: str
    _connection: Connection = field(repr=False, compare=False)

    def __str__(self) -> str:
        """Its UUID, so that f"from:{container}/out" names it."""
        return self.uuid

    def record(self) -> dict[str, Any]:
        """Its record, as it is now."""
        return routes.record(self._connection, self.uuid)

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns its record once it has ended, however it ended.

        After `timeout` seconds it raises TimeoutError, and the container goes on.
        """
        deadline = time.monotonic() + (inf if timeout is None else timeout)
        while not routes.has_ended(self._connection, self.uuid, deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{self.uuid} has not ended after {timeout:g}s")
        return self.record()

    def logs(self, stream: Literal["stdout", "stderr"] | None = None) -> bytes:
        """Its output so far, from each attempt in turn: one stream, or else both merged."""
        chunks = routes.output(self._connection, self.uuid, follow=False, streams=[stream])
        return b"".join(chunk for _, chunk in chunks)

    def get(self, directory: str | os.PathLike[str] = ".", path: str = "") -> list[Path]:
        """Downloads its kept outputs, or those at `path`, and returns the files that it wrote."""
        if self.record()["state"] not in routes.FINAL:
            raise ServiceError(f"{self.uuid} has not ended: wait for it first")
        return files.download(self._connection, self.uuid, Path(directory), path)

    def cancel(self) -> None:
        """Does nothing if it has ended. One that runs is sent TERM, and later KILL."""
        routes.change(self._connection, "cancel", [self.uuid])

    def retry(self) -> None:
        """Queues it again if it failed or was cancelled, with those that failed because of it."""
        routes.change(self._connection, "retry", [self.uuid])


class Client:
    """Submits containers to a standalone service. Threads may share one.

    What is not given comes from $DISPATCH_URL and $DISPATCH_TOKEN, or else from the service's
    configuration. `url` may be several URLs with commas between them, for a standby.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        from dispatch.config.errors import ConfigError  # slow to import

        try:
            self._connection = find_service(url=url, token=token, patient=True)
        except ConfigError as error:
            raise BadSetup(str(error)) from None

    def submit(self, **record: Any) -> Container:
        """Queues one container. The keywords are the fields of a submit file's record."""
        if record.get("array") is not None:
            raise ValueError("an array is many containers: use submit_many")
        return self.submit_many([record])[0]

    def submit_many(
        self,
        records: Iterable[Mapping[str, Any]],
        batch: str | None = None,
        budget: float | None = None,
    ) -> list[Container]:
        """Queues all or none. Returns a handle for each, and for each member of an array.

        Inputs that are paths are uploaded first. One that cannot be read raises ValueError.
        """
        uploader = files.Uploader(self._connection)
        lines = "\n".join(_encoded(record, uploader) for record in records).encode()
        uuids = routes.submit(
            self._connection,
            lines,
            routes.new_key(),
            batch,
            budget,
            partial(warnings.warn, stacklevel=3),
        )
        return [self.container(uuid) for uuid in uuids]

    def container(self, uuid: str) -> Container:
        """A handle on one that was submitted earlier."""
        return Container(uuid, self._connection)


def _encoded(record: Mapping[str, Any], uploader: files.Uploader) -> str:
    if isinstance(record, Mapping) and record.get("input"):
        fields = [record["input"], record.get("array")]
        written, array = json.loads(json.dumps(fields, default=_plain))
        try:
            record = {**record, "input": uploader.with_uploads(written, array)}
        except BadFile as error:
            raise ValueError(f"input: {error}") from None
    return json.dumps(record, default=_plain)


def _plain(value: object) -> object:
    match value:
        case Container():
            return value.uuid
        case os.PathLike():
            return os.fsdecode(value)
        case timedelta():
            return f"{value.total_seconds():f}s"
        case range(step=1):
            return f"{value.start}-{value.stop - 1}"
        case Mapping():
            return dict(value)
    raise TypeError(f"a record cannot hold a value of type {type(value).__name__}")
