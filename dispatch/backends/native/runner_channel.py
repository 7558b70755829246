"""The one SSH channel to a runner's session, on which any number of requests may be under way."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress

import asyncssh

from dispatch.backends.native.runner_package import ABSENT
from dispatch.backends.ssh import SHOWN_STDERR, Channel
from dispatch.model.host import HostRefused, HostUnreachable
from dispatch.model.text import printable
from dispatch.runner.wire import MAX_MESSAGE, Decoder, Json, encode

READ_SIZE = 2**18


class RunnerAbsent(HostRefused):
    """This release's runner is not on the VM."""


class RunnerChannel:
    """`on_news` is called when the session has news, and when the channel breaks."""

    def __init__(self, channel: Channel, on_news: Callable[[], None]) -> None:
        self.sequence = 0  # of the latest news
        self.closed = False
        self._channel = channel
        self._on_news = on_news
        self._numbers = itertools.count(1)
        self._greeting: asyncio.Future[Json | None] = asyncio.get_running_loop().create_future()
        self._waiting = {0: self._greeting}
        self._failure = "the connection was lost"
        self._stderr = b""
        self._listener = asyncio.create_task(self._listen(), name="runner channel")

    async def greeted(self) -> str:
        """Returns once the session has ended every earlier one, with whose the last one was."""
        if greeting := await self._greeting:
            return printable(str(greeting.get("result") or "")[:100])
        status = self._channel.returncode
        if status == ABSENT:
            raise RunnerAbsent("the runner is not on the VM")
        if status is not None and status > 0:
            raise HostRefused(f"the runner does not start: {self._why()}")
        raise HostUnreachable(f"the runner did not answer: {self._why()}")

    async def ask(self, request: Json) -> object:
        number = next(self._numbers)
        line = encode({"id": number, **request})
        if len(line) > MAX_MESSAGE // 2:
            raise HostRefused(f"the request is larger than {MAX_MESSAGE // 2**21}MiB")
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            with suppress(OSError):  # the listener is about to find it broken
                self._channel.stdin.write(line)
            reply = None if self.closed else await answer
        finally:
            del self._waiting[number]
        if reply is None:
            raise HostUnreachable(f"the runner's session ended: {self._why()}")
        if "error" in reply:
            raise HostRefused(printable(str(reply["error"])[:SHOWN_STDERR]))
        return reply.get("result")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._listener.cancel()
        self._channel.close()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(None)
        self._on_news()

    def _why(self) -> str:
        return printable(self._stderr.decode(errors="replace").strip()) or self._failure

    async def _listen(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._read_stderr())
                await self._read_messages()
                await self._channel.wait_closed()
        except* ValueError as errors:
            self._failure = f"it sent something other than replies ({errors.exceptions[0]})"
        except* (OSError, asyncssh.Error):
            pass
        finally:
            self.close()

    async def _read_stderr(self) -> None:
        while piece := await self._channel.stderr.read(READ_SIZE):
            self._stderr = (self._stderr + piece)[-SHOWN_STDERR:]

    async def _read_messages(self) -> None:
        decoder = Decoder()
        while piece := await self._channel.stdout.read(READ_SIZE):
            for message in decoder.feed(piece):
                self._deliver(message)

    def _deliver(self, message: Json) -> None:
        if isinstance(sequence := message.get("news"), int):
            self.sequence = sequence
            self._on_news()
        elif not isinstance(number := message.get("id"), int):
            raise ValueError("a message has no number")
        elif (answer := self._waiting.get(number)) and not answer.done():
            answer.set_result(message)
