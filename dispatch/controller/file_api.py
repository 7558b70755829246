"""The routes by which files reach the service, and kept outputs leave it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from aiohttp import web

from dispatch.controller import file_streams
from dispatch.controller.auth import Access
from dispatch.controller.errors import BadRequest, StorageError
from dispatch.controller.files import FileStore
from dispatch.controller.http import Call, Route, reply
from dispatch.controller.user_api import BASE
from dispatch.model.controller import ControllerRefused
from dispatch.runner.file_names import BadFile, Unavailable, kept_name
from dispatch.runner.parcels import MAX_KEPT, PIECE


class FileApi:
    def __init__(self, files: FileStore) -> None:
        self._files = files

    def routes(self) -> list[Route]:
        return [
            Route("GET", f"{BASE}/uploads/{{digest}}", self.find_upload, Access.WRITE),
            Route("POST", f"{BASE}/uploads", self.upload, Access.WRITE),
            Route("GET", f"{BASE}/containers/{{uuid}}/files", self.list_outputs, Access.READ),
            Route("GET", f"{BASE}/containers/{{uuid}}/download", self.download, Access.READ),
        ]

    async def find_upload(self, call: Call) -> web.Response:
        exists = await self._files.has_upload(call.caller.team, call.request.match_info["digest"])
        max_size = None if call.settings.dispatch.storage else MAX_KEPT
        return reply({"exists": exists, "max_size": max_size})

    async def upload(self, call: Call) -> web.Response:
        with as_refusals():
            parcel = call.request.content.iter_chunked(PIECE)
            try:
                digest = await self._files.add_upload(call.caller.team, parcel)
            except (BadFile, Unavailable, StorageError):
                async for _ in parcel:  # a client that is still sending would not hear why
                    pass
                raise
        call.note(Digest=digest)
        return reply({"digest": digest})

    async def list_outputs(self, call: Call) -> web.Response:
        return reply({"items": [asdict(it) for it in await self._files.outputs(call.uuid)]})

    async def download(self, call: Call) -> web.StreamResponse:
        files = await self._files.kept_outputs(call.uuid, kept_name(call.params.get("path", "")))
        response = web.StreamResponse(
            headers={
                "Content-Type": "application/octet-stream",
                "X-Content-Type-Options": "nosniff",
            }
        )
        await response.prepare(call.request)
        # It is too late for a status. The client finds that the stream has no end.
        with suppress(StorageError, OSError):
            async for piece in file_streams.packed(files, PIECE):
                await response.write(piece)
        return response


@contextmanager
def as_refusals() -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        raise BadRequest(str(error)) from None
    except Unavailable as error:
        raise ControllerRefused(f"{error}; try again later") from None
    except ConnectionError:
        raise
    except OSError as error:
        raise StorageError(f"cannot pass it on to Dispatch.Storage: {error.strerror}") from None
