"""BuiltinClient, when the replies are not what they should be."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from dispatch.backends.native.builtin_client import BuiltinClient
from dispatch.backends.native.bundler import Bundler
from dispatch.model.clock import Clock
from dispatch.model.container import Attempt
from dispatch.model.controller import ControllerUnavailable, Progress
from tests.support.settings import make_settings

STATUS = {"uuid": "c", "state": "Locked", "priority": 1}


@asynccontextmanager
async def answering(reply):
    async def answer(request):
        return web.json_response(reply)

    async with (
        RawTestServer(answer) as server,
        BuiltinClient(str(server.make_url("")), "token", make_settings(), Clock()) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "reply",
    [
        {},
        {"items": [None], "cursor": "1"},
        {"items": [STATUS | {"state": "Lost"}], "cursor": "1"},
        {"items": [STATUS | {"uuid": "another", "output_size": 0}]},
        {"items": [STATUS, STATUS]},
    ],
)
async def test_a_malformed_reply_is_no_answer(reply):
    async with answering(reply) as client:
        report = client.report(Progress(Attempt("c", 1)))
        calls = client.changes(""), client.lock("c"), client.job("c"), report
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [ControllerUnavailable] * 4


async def test_an_error_names_the_route_as_the_manual_does():
    async with answering([]) as client:
        with pytest.raises(ControllerUnavailable, match=r"^POST /dispatch/v1/lock: "):
            await client.lock("c")


async def test_calls_made_meanwhile_share_the_next_request_unless_given_up():
    sent, under_way, answer = [], asyncio.Event(), asyncio.Event()

    async def send(questions):
        sent.append(questions)
        under_way.set()
        await answer.wait()
        return [question.upper() for question in questions]

    bundler = Bundler(send)
    first = asyncio.create_task(bundler.call("a"))
    await under_way.wait()
    second, given_up, third = (asyncio.create_task(bundler.call(each)) for each in "bcd")
    await asyncio.sleep(0)
    given_up.cancel()
    answer.set()
    assert await asyncio.gather(first, second, third) == ["A", "B", "D"]
    assert sent == [["a"], ["b", "d"]]
