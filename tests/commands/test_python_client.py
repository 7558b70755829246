"""from dispatch import Client, and the two variables that it shares with the commands."""

import asyncio
import subprocess
import sys
from datetime import timedelta

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from dispatch import Client, Refused, ServiceError, Unreachable
from dispatch.cli.main import main
from tests.support.controller import ROOT, TRUE
from tests.support.programs import free_port

call = asyncio.to_thread


async def test_it_submits_waits_and_reads_the_output_of_every_attempt(controller, tmp_path):
    client = Client(controller.url, ROOT)
    first = await call(client.submit, command=["cat", tmp_path], retries=1)
    second = await call(client.submit, command=["true"], after=[first])
    with pytest.raises(TimeoutError):
        await call(first.wait, timeout=0.01)

    waiting = asyncio.create_task(call(first.wait))
    await controller.run(first.uuid, exit_code=1, output=b"\xff")
    await controller.run(first.uuid, output=b"two")

    record = await waiting
    assert (record["exit_code"], record["command"]) == (0, ["cat", str(tmp_path)])
    assert await call(client.container(first.uuid).logs) == b"\xfftwo"
    await call(second.cancel)
    assert (await call(second.wait))["ending"]["cause"] == "cancelled"
    await call(second.retry)
    assert (await call(second.record))["state"] == "Queued"


async def test_many_are_taken_whole_or_refused_by_field(controller):
    client = Client(controller.url, ROOT)
    with pytest.raises(Refused, match="line 2: ram: expected a size"):
        await call(client.submit_many, [TRUE, TRUE | {"ram": "lots"}])
    with pytest.raises(ValueError, match="use submit_many"):
        client.submit(**TRUE, array="0-2")
    handles = await call(client.submit_many, [TRUE | {"array": "0-2"}], batch="b")
    assert [it.uuid for it in handles] == await controller.uuids(["batch", "=", "b"])
    assert len(handles) == 3
    assert ROOT not in repr(handles)


async def test_pythons_own_values_stand_for_their_text(controller, tmp_path):
    client = Client(controller.url, ROOT)
    first = await call(client.submit, **TRUE, output=["out"], time_limit=timedelta(days=2))
    assert (await call(first.record))["time_limit"] == 2 * 86400

    for index in 1, 2:
        (tmp_path / f"{index}.txt").touch()
    inputs = [f"a=from:{first}/out", f"b={tmp_path}/{{index}}.txt"]
    members = await call(client.submit_many, [TRUE | {"array": range(1, 3), "input": inputs}])
    assert len(members) == 2
    assert (await call(members[1].record))["inputs"][0]["source"] == f"from:{first.uuid}/out"


async def test_a_proxy_may_serve_it_under_a_path(controller):
    async def forward(request):
        path, body = request.raw_path.removeprefix("/tools/dispatch"), await request.read()
        async with session.request(request.method, path, headers=request.headers, data=body) as it:
            return web.Response(status=it.status, body=await it.read())

    app = web.Application()
    app.router.add_route("*", "/tools/dispatch/{rest:.*}", forward)
    async with ClientSession(controller.url) as session, TestServer(app) as proxy:
        client = Client(str(proxy.make_url("/tools/dispatch/")), ROOT)
        handle = await call(client.submit, **TRUE)
    assert await controller.uuids() == [handle.uuid]


async def test_a_path_in_the_configured_url_is_ignored(user, controller):
    result = await user("cost", env={"ARVADOS_SERVICE_INTERNAL_URL": f"{controller.url}/path"})
    assert result.exit_code == 0, result.output


async def test_it_finds_the_service_as_the_commands_do(user, controller, monkeypatch):
    monkeypatch.setenv("DISPATCH_CONFIG", str(user.directory / "config.yml"))
    handle = await call(Client().submit, **TRUE)
    assert await controller.uuids() == [handle.uuid]

    elsewhere = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(ServiceError, match="a token is needed for"):
        Client(elsewhere)
    with pytest.raises(Unreachable):
        Client(elsewhere, ROOT).submit(**TRUE)


async def test_two_variables_are_all_that_another_machine_needs(controller, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "none"))
    monkeypatch.setenv("DISPATCH_URL", f"http://127.0.0.1:{free_port()}, {controller.url}/")
    monkeypatch.setenv("DISPATCH_TOKEN", f"{ROOT}\r\n")
    handle = await call(Client().submit, **TRUE)

    for words in ["containers"], ["show", handle.uuid]:
        result = await call(CliRunner().invoke, main, words)
        assert (result.exit_code, handle.uuid in result.stdout) == (0, True), result.output


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"DISPATCH_URL": "127.0.0.1:9006"}, "$DISPATCH_URL: expected a URL"),
        ({"DISPATCH_TOKEN": "marked\nvalue"}, "the token must be ASCII text"),
    ],
)
async def test_a_bad_variable_is_named(user, variables, words):
    result = await user("cost", env=variables)
    assert (result.exit_code, words in result.stderr) == (2, True)
    assert "marked" not in result.output


def test_importing_it_loads_no_other_library():
    code = "import sys; before = set(sys.modules); from dispatch import Client; "
    code += "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(loaded) - sys.stdlib_module_names == {"dispatch"}
