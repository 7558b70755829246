"""Calls that share a request, since a request costs far more CPU than one more call in it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from dispatch.backends.arvados.transport import TIMEOUT
from dispatch.model.controller import ControllerUnavailable
from dispatch.model.turns import in_turns

MAX_CALLS = 100
MAX_BYTES = 4 * 2**20
WOKEN_AT_ONCE = 25  # callers, who all do their next step in one turn of the loop

Send = Callable[[list[Any]], Awaitable[list[Any]]]  # gives one answer for each question


class _Call(NamedTuple):
    question: object
    size: int
    answer: asyncio.Future[Any]

    def settle(self, answer: object) -> None:
        if self.answer.done():
            return
        if isinstance(answer, Exception):
            self.answer.set_exception(answer)
        else:
            self.answer.set_result(answer)


class Bundler:
    """One request is under way at a time, and the calls made meanwhile go in the next.

    So a lone call waits for nothing, and bundles grow with the load.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._waiting: deque[_Call] = deque()
        self._sender: asyncio.Task[None] | None = None

    async def call(self, question: object, size: int = 0) -> Any:
        call = _Call(question, size, asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send_waiting(), name="controller-calls")
        try:
            async with asyncio.timeout(TIMEOUT):
                return await call.answer
        except TimeoutError:
            raise ControllerUnavailable(f"no answer in {TIMEOUT:g}s") from None

    async def close(self) -> None:
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])

    async def _send_waiting(self) -> None:
        while bundle := self._next_bundle():
            try:
                answers = await self._send([call.question for call in bundle])
            except Exception as error:
                answers = [error] * len(bundle)
            async for piece in in_turns(zip(bundle, answers, strict=True), WOKEN_AT_ONCE):
                for call, answer in piece:
                    call.settle(answer)

    def _next_bundle(self) -> list[_Call]:
        bundle: list[_Call] = []
        size = 0
        while self._waiting and len(bundle) < MAX_CALLS and size < MAX_BYTES:
            call = self._waiting.popleft()
            if not call.answer.done():  # else its caller has given up
                bundle.append(call)
                size += call.size
        return bundle
