import asyncio
import random
import ssl
import subprocess

import pytest
from aiohttp import web

from dispatch.backends.arvados import transport
from dispatch.backends.arvados.client import ArvadosClient
from dispatch.config import tls
from dispatch.model.clock import Clock
from dispatch.model.container import State, Status
from dispatch.model.controller import ControllerRefused, ControllerUnavailable
from tests.support.fake_arvados import THEM, TOKEN, US, FakeArvados, uuid_for
from tests.support.programs import free_port, require
from tests.support.settings import make_settings
from tests.support.waiting import eventually

BAD_MOUNTS = {"/tmp": {"kind": "tmp", "capacity": "lots"}}
# What Arvados makes of a request with priority 500: that, shifted, less its time in milliseconds.
REAL_PRIORITY = (500 << 50) - 1_735_787_045_123


def connect(url, token=TOKEN, **sections):
    settings = make_settings(Services={"Controller": {"ExternalURL": url}}, **sections)
    return ArvadosClient(url, token, settings, Clock())


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(transport, "MIN_PAUSE", 0.01)


@pytest.fixture
async def client(arvados):
    async with connect(arvados.url) as connected:
        yield connected


def in_turn(*troubles):
    left = list(troubles)
    return lambda call: left.pop(0) if left else None


async def all_waiting(client):
    seen = []
    while page := await client.waiting(seen[-1] if seen else None):
        seen += page
    return [status.uuid for status in seen]


async def test_held_pages_through_our_own_locks_alone(arvados, client):
    ours = [arvados.add(state=state) for state in ("Locked", "Running", "Locked")]
    arvados.add(state="Running", by=THEM)
    arvados.add()
    arvados.page_size = 2

    assert [status.uuid for status in await client.held("")] == ours[:2]
    assert await client.held(ours[1]) == [Status(ours[2], State.LOCKED, 1, US, 1)]
    assert await client.held(ours[2]) == []


async def test_waiting_goes_by_priority_then_uuid_and_reads_no_record_twice(arvados, client):
    priorities = {arvados.add(priority=priority): priority for priority in [1, 5, 5, 5, 9, 1, 5, 2]}
    arvados.add(priority=0)
    arvados.add(priority=7, state="Locked")
    arvados.page_size = 3

    assert await all_waiting(client) == sorted(priorities, key=lambda uuid: -priorities[uuid])
    assert sum(call.items for call in arvados.calls) == len(priorities)
    for call in arvados.calls:
        assert call.params["count"] == "none"
        assert "offset" not in call.params
        assert set(call.params["select"]) == set(ArvadosClient.status_fields)


async def test_containers_that_leave_between_pages_hide_no_others(arvados, client):
    uuids = [arvados.add() for _ in range(6)]
    arvados.page_size = 3
    first = await client.waiting(None)
    for status in first:
        arvados.move(status.uuid, "Locked")

    assert [status.uuid for status in await client.waiting(first[-1])] == uuids[3:]


@pytest.mark.parametrize("page_size", [1, 3, 7])
async def test_priorities_too_close_for_a_float_keep_their_order(arvados, client, page_size):
    priorities = random.Random(page_size).choices(range(REAL_PRIORITY, REAL_PRIORITY + 9), k=40)
    by_uuid = {arvados.add(priority=priority): priority for priority in priorities}
    arvados.page_size = page_size

    assert await all_waiting(client) == sorted(by_uuid, key=lambda uuid: -by_uuid[uuid])


async def test_one_workflows_many_steps_are_each_read_once(arvados, client):
    uuids = [arvados.add(priority=REAL_PRIORITY) for _ in range(2500)]

    assert await all_waiting(client) == uuids
    assert sum(call.items for call in arvados.calls) == len(uuids)


async def test_a_controller_that_ignores_the_filter_cannot_keep_us_paging(arvados, client):
    await client.identity()
    item = {"uuid": uuid_for(1), "state": "Locked", "priority": 1}
    arvados.interfere = lambda call: web.json_response({"items": [item]})

    with pytest.raises(ControllerUnavailable, match="paging would not end"):
        await client.held(uuid_for(1))


async def test_a_long_get_goes_as_a_post(arvados, client):
    uuids = [arvados.add() for _ in range(50)]

    assert len(await client.statuses(uuids[:2])) == 2
    assert len(await client.statuses(uuids)) == 50
    assert [(call.method, call.verb) for call in arvados.calls] == [("GET", "GET"), ("POST", "GET")]


async def test_describe_sums_the_tmp_mounts_and_takes_a_short_page(arvados, client):
    mounts = {
        "/a": {"kind": "tmp", "capacity": 5},
        "/b": {"kind": "tmp", "capacity": 7},
        "/c": {"kind": "json", "capacity": 100, "content": "x" * 2000},
    }
    uuids = [arvados.add(mounts=mounts) for _ in range(3)]
    arvados.page_bytes = 5000

    described = await client.describe(uuids)

    assert [(c.uuid, c.request.scratch) for c in described] == [(uuids[0], 12), (uuids[1], 12)]


async def test_describe_asks_for_few_records_at_once(arvados, client):
    uuids = [arvados.add() for _ in range(30)]

    assert [container.uuid for container in await client.describe(uuids)] == uuids[:20]


async def test_malformed_records_spoil_no_others_and_can_be_cancelled(arvados, client):
    uuids = [arvados.add(**{"mounts": BAD_MOUNTS} if n in (0, 6) else {}) for n in range(9)]

    described = await client.describe(uuids)

    assert [container.uuid for container in described] == uuids
    assert [n for n, container in enumerate(described) if container.fault] == [0, 6]
    assert "mounts" in described[0].fault
    await client.lock(uuids[0])
    await client.set_error(uuids[0], described[0].fault)
    assert (await client.cancel(uuids[0])).state == State.CANCELLED
    assert arvados.containers[uuids[0]]["runtime_status"] == {"error": described[0].fault}


@pytest.mark.parametrize("status", [422, 500])
async def test_a_record_that_alone_keeps_failing_is_isolated(arvados, client, status):
    good, bad = arvados.add(), arvados.add()
    arvados.interfere = lambda call: status if _names(call, bad) else None

    assert [bool(c.fault) for c in await client.describe([good, bad])] == [False, True]


def _names(call, uuid):
    return any(op == "in" and uuid in operand for _, op, operand in call.params["filters"])


@pytest.mark.parametrize("trouble", [401, 422, 500, 502, 503, "hang up"])
@pytest.mark.parametrize("count", [1, 4])
async def test_an_outage_is_never_taken_for_a_malformed_record(arvados, client, trouble, count):
    uuids = [arvados.add() for _ in range(count)]
    arvados.interfere = lambda call: trouble if call.reads_mounts else None

    with pytest.raises((ControllerRefused, ControllerUnavailable)):
        await client.describe(uuids)


async def test_an_outage_that_ends_midway_blames_no_record(arvados, client):
    uuid, _ = arvados.add(), arvados.add()
    arvados.interfere = in_turn(*[500] * transport.READ_ATTEMPTS)

    assert [container.fault for container in await client.describe([uuid])] == [""]


async def test_a_lock_reply_gives_only_what_is_news(arvados, client):
    uuid = arvados.add(priority=4)

    assert await client.lock(uuid) == Status(uuid, State.LOCKED, 4, US, None)
    assert await client.unlock(uuid) == Status(uuid, State.QUEUED, 4, None, None)


async def test_the_last_unlock_says_cancelled(arvados, client):
    uuid = arvados.add(state="Locked", lock_count=10)

    assert (await client.unlock(uuid)).state == State.CANCELLED


async def test_refusals_come_in_the_controllers_words(arvados, client):
    with pytest.raises(ControllerRefused, match="HTTP 422: cannot lock when priority<=0"):
        await client.lock(arvados.add(priority=0))
    with pytest.raises(ControllerRefused, match="HTTP 403: locked by a different token"):
        await client.unlock(arvados.add(state="Locked", by=THEM))
    with pytest.raises(ControllerRefused, match="HTTP 404"):
        await client.cancel(uuid_for(99))


@pytest.mark.parametrize("trouble", [500, 503, "hang up", "lose the reply"])
@pytest.mark.parametrize("write", ["lock", "cancel"])
async def test_a_write_is_sent_once(arvados, client, write, trouble):
    uuid = arvados.add()
    await client.identity()
    arvados.interfere = lambda call: trouble if call.verb != "GET" else None

    with pytest.raises(ControllerUnavailable):
        await getattr(client, write)(uuid)
    assert len(arvados.writes()) == 1


async def test_a_read_is_tried_again(arvados, client):
    arvados.interfere = in_turn("hang up", 502)

    assert await client.identity() == US


async def test_each_503_in_a_row_doubles_the_pause_before_any_request(arvados, client):
    uuid = arvados.add()
    arvados.interfere = in_turn(*[503] * 5)
    assert client.overloaded_at is None

    for _ in range(5):
        with pytest.raises(ControllerUnavailable, match="HTTP 503"):
            await client.lock(uuid)
    await client.lock(uuid)

    times = [call.at for call in arvados.calls]
    assert all(times[n + 1] - times[n] >= 0.009 * 2**n for n in range(5))
    assert times[4] <= client.overloaded_at <= times[5]


async def test_a_quarter_of_the_controllers_limit_is_in_flight(arvados):
    uuids = [arvados.add() for _ in range(20)]
    arvados.gate.clear()
    async with connect(arvados.url, API={"MaxConcurrentRequests": 12}) as client:
        locks = asyncio.gather(*map(client.lock, uuids))
        await eventually(lambda: arvados.in_flight >= 3)
        arvados.gate.set()
        await locks

    assert arvados.most_in_flight == 3


async def test_a_silent_controller_ends_in_an_error(arvados, client):
    arvados.interfere = lambda call: "stall"

    with pytest.raises(ControllerUnavailable, match=r"no answer in 0\.1s"):
        await client.request("GET", "containers", timeout=0.1)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"<html>Welcome to nginx</html>", "not a JSON object"),
        (b'{"items": [\xff', "not a JSON object"),
        (b"[" * 100_000, "not a JSON object"),
        (b"{}", "no list"),
        (b'{"items": null}', "no list"),
        (b'{"items": [7]}', "uuid"),
        (b'{"items": [{"uuid": "../users", "state": "Queued", "priority": 1}]}', "uuid"),
        (b'{"items": [{"uuid": "a", "state": "Paused", "priority": 1}]}', "state"),
        (b'{"items": [{"uuid": "a", "state": "Running"}]}', "priority"),
        (b" " * (transport.MAX_REPLY + 1), "larger than 32MiB"),
    ],
    ids=lambda value: str(value[:20]),
)
async def test_a_garbled_reply_is_no_answer_and_not_an_empty_page(arvados, client, body, complaint):
    arvados.interfere = lambda call: web.Response(body=body)

    with pytest.raises(ControllerUnavailable, match=complaint):
        await client.statuses([uuid_for(1)])


async def test_the_token_follows_no_redirect(arvados, client):
    with FakeArvados() as elsewhere:
        arvados.interfere = lambda _: web.Response(status=302, headers={"Location": elsewhere.url})

        with pytest.raises(ControllerUnavailable, match="HTTP 302"):
            await client.identity()
        assert elsewhere.calls == []


async def test_no_error_holds_the_token_even_if_the_controller_quotes_it(arvados):
    async with connect(arvados.url, token="wrongsecret") as client:
        with pytest.raises(ControllerRefused, match="SystemRootToken") as refused:
            await client.identity()
    async with connect(f"http://127.0.0.1:{free_port()}", token="wrongsecret") as client:
        with pytest.raises(ControllerUnavailable, match="Cannot connect") as unavailable:
            await client.identity()

    assert "wrongsecret" not in repr([refused.value, unavailable.value])


async def test_a_certificate_must_be_trusted_unless_tls_is_insecure(tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    for request in (
        "-subj /CN=site -keyout site.pem -out site.pem",
        "-subj /CN=z -keyout z.pem -out z.pem -CA site.pem -addext subjectAltName=IP:127.0.0.1",
    ):
        arguments = f"req -x509 -newkey ed25519 -nodes {request}".split()
        subprocess.run([require("openssl", "openssl"), *arguments], cwd=tmp_path, check=True)
    server, default_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context
    server.load_cert_chain(tmp_path / "z.pem")

    def as_in_python_3_13():
        context = default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)

    with FakeArvados(server) as arvados:
        async with connect(arvados.url) as client:
            with pytest.raises(ControllerUnavailable, match="certificate verify failed"):
                await client.identity()
        assert arvados.calls == []
        async with connect(arvados.url, TLS={"Insecure": True}) as client:
            assert await client.identity() == US
        monkeypatch.setattr(tls, "CLUSTER_AUTHORITIES", tmp_path / "site.pem")
        async with connect(arvados.url) as client:
            assert await client.identity() == US
