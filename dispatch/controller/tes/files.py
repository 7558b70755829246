"""From a task's inputs and outputs to a container's.

Inline content and files of the service's host become uploads, so a VM needs no way to the host.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dispatch.config.settings import Settings
from dispatch.controller.auth import Caller
from dispatch.controller.errors import BadRequest
from dispatch.controller.files import FileStore
from dispatch.controller.records import Record
from dispatch.controller.tes.task import NEXTFLOW_WORKDIR, Task, TaskInput, TaskOutput
from dispatch.controller.tes.translation import has_optional_outputs
from dispatch.model.files import BUCKET_SCHEMES, HOST, HTTP_SCHEMES
from dispatch.runner.file_names import BadFile, shown


@dataclass(frozen=True, slots=True)
class TaskFiles:
    store: FileStore
    settings: Settings
    caller: Caller

    async def fields(self, task: Task) -> Record:
        """The `input` and `output` of a submitted record. Raises BadRequest."""
        optional = has_optional_outputs(task)
        # Nothing below a prefix is made in advance, where a process's own `mkdir` would fail.
        prefix = NEXTFLOW_WORKDIR if task.is_nextflows else ""
        inputs, outputs = [], []
        for number, output in enumerate(task.outputs):
            with _faults_at(f"outputs.{number}.url"):
                outputs.append(await self._output(output, optional, prefix))
        for number, given in enumerate(task.inputs):
            with _faults_at(f"inputs.{number}.{'content' if given.is_inline else 'url'}"):
                inputs.append({"path": _path(given), "source": await self._source(given)})
        return {"input": inputs, "output": outputs}

    async def _source(self, given: TaskInput) -> str:
        team = self.caller.team
        if given.is_inline:
            return await self.store.add_bytes(team, "content", given.content.encode())
        if given.url.lower().startswith(BUCKET_SCHEMES + HTTP_SCHEMES):
            return given.url
        return await self.store.add_path(team, await self._host_path(given.url, "http(s)://, "))

    async def _output(self, given: TaskOutput, optional: bool, prefix: str) -> Record:
        url = given.url
        if not url.lower().startswith(BUCKET_SCHEMES):
            url = HOST + await self._host_path(url) + "/" * url.endswith("/")
        if has_wildcards := given.has_wildcards:
            prefix = given.path_prefix
        return {
            "path": given.path if has_wildcards else _path(given),
            "url": url,
            "prefix": prefix if given.path.startswith(prefix) else "",
            "optional": optional or has_wildcards,
            "on_failure": True,  # engines read a failed step's logs from its outputs
        }

    async def _host_path(self, url: str, other_schemes: str = "") -> str:
        """With its links followed. Raises BadFile."""
        written = url[len(HOST) :] if url.lower().startswith(HOST) else url
        if not written.startswith("/"):
            raise BadFile(f"expected s3://, gs://, az://, {other_schemes}file:/// or a path from /")
        return await asyncio.to_thread(self._allowed, written)

    def _allowed(self, written: str) -> str:
        dispatch, grants, path = self.settings.dispatch, self.caller.grants, _real(written)
        lists = {"Dispatch.TES.LocalPaths": dispatch.tes.local_paths}
        if grants:
            lists[f"Dispatch.Teams.{self.caller.team}.LocalPaths"] = grants.local_paths
        for key, directories in lists.items():
            if not any(path.is_relative_to(_real(it)) for it in directories):
                raise BadFile(f"{shown(written)} is not under {key}")
        state = _real(dispatch.state_directory)  # it has the tokens, and every team's files
        if path.is_relative_to(state) or state.is_relative_to(path):
            raise BadFile(f"{shown(written)} overlaps Dispatch.StateDirectory")
        return str(path)


def _path(given: TaskInput | TaskOutput) -> str:
    return given.path.rstrip("/") + "/" if given.type == "DIRECTORY" else given.path


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def _faults_at(place: str) -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        raise BadRequest(f"{place}: {error}") from None
