"""Who may ask the service what, and what it does with requests that make no sense."""

import gzip
import json
import re
import socket
from collections import defaultdict
from contextlib import suppress
from importlib.resources import files
from pathlib import PurePath
from urllib.parse import quote, urlsplit

import pytest

from tests.live.site import live, one_type
from tests.support.service import MANAGEMENT_TOKEN, ROOT_TOKEN, patched

LIST_ROUTES = """\
import json, pathlib
from aiohttp import web
setup = web.AppRunner.setup
async def listing(self):
    routes = [(it.method, it.resource.canonical) for it in self.app.router.routes()]
    pathlib.Path({path!r}).write_text(json.dumps(routes))
    await setup(self)
web.AppRunner.setup = listing
"""
# The management token is for whoever watches and stops things. It must never run a command.
ROOT_ONLY = re.compile(r"/(submit|retry|lock|unlock|current|exec|ssh)$")
DEEP = b"[" * 100_000


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """With a container, `site.uuid`, which no request may disturb."""
    directory = tmp_path_factory.mktemp("access")
    with live(directory, start=False, **one_type()) as site:
        site.program = patched(LIST_ROUTES.format(path=str(directory / "routes")))
        site.start()
        site.uuid = site.started(site.run(gate="work")).who
        yield site


pytestmark = pytest.mark.xdist_group("access")


def routes(site):
    """Every method and path that the running application has."""
    values = {"uuid": site.uuid, "action": "kill", "rest": "instances"}
    listed = json.loads((site.directory / "routes").read_text())
    return [
        (method.replace("*", "GET"), path.format_map(defaultdict(lambda: "x", values)))
        for method, path in listed
    ]


def request(method, target, token=None, body=b"", **headers):
    headers = {"Host": "test", "Connection": "close", "Content-Length": len(body)} | headers
    if token is not None:
        headers["Authorization"] = f"Bearer {token}"
    lines = [f"{name}: {value}" for name, value in headers.items() if value is not None]
    return "\r\n".join([f"{method} {target} HTTP/1.1", *lines, "", ""]).encode() + body


def exchange(site, raw):
    """The reply's status, head and body. The status is None if it hung up without one."""
    reply = b""
    with socket.create_connection(("127.0.0.1", urlsplit(site.url).port), 60) as connection:
        with suppress(ConnectionError):
            connection.sendall(raw)
        with suppress(ConnectionError):
            while piece := connection.recv(2**16):
                reply += piece
    head, _, body = reply.partition(b"\r\n\r\n")
    return int(head.split()[1]) if head else None, head, body


def test_every_route_needs_its_token(site):
    static = {file.read_bytes() for file in (files("dispatch.api") / "page").iterdir()}
    query = f"?container_uuid={site.uuid}&instance_id={site.vm_ids()[0]}"
    wrong = [None, "", "wrong", ROOT_TOKEN[:-1], f"{MANAGEMENT_TOKEN}0", "\N{SNOWMAN}"]
    guarded = set()
    for method, path in routes(site):
        status, head, body = exchange(site, request(method.replace("HEAD", "GET"), path))
        if status == 200:
            assert method in ("GET", "HEAD")
            assert body in static, path
        elif status == 307:
            assert f"Location: {path[1:]}\r\n".encode() in head
        else:
            guarded.add(path)
            tokens = [*wrong, MANAGEMENT_TOKEN] if ROOT_ONLY.search(path) else wrong
            for token in tokens:
                status, _, _ = exchange(site, request(method, path + query, token))
                assert status in (401, 403), (method, path, token)
    assert {"/metrics", "/_health/ping", "/dispatch/v1/submit"} <= guarded


def malformed(token):
    path, chunked = "/dispatch/v1/submit", {"Transfer-Encoding": "chunked", "Content-Length": None}
    return {
        "no HTTP": b"\x16\x03\x01\x02\x00\xff" * 20 + b"\r\n\r\n",
        "no version": f"GET /metrics?api_token={token} HTTP/9\r\n\r\n".encode(),
        "a long line": request("GET", f"/metrics?api_token={token}&{'x' * 100_000}"),
        "a long header": request("GET", "/metrics", token + "x" * 100_000),
        "many headers": request("GET", "/metrics", token, **{f"X{n}": n for n in range(5000)}),
        "a NUL in a header": request("GET", "/metrics", token + "\0"),
        "a bad length": request("POST", path, token, **{"Content-Length": -1}),
        "a bad chunk": request("POST", path, token, b"zz\r\n{}\r\n", **chunked),
        "a bad URL": request("GET", "http://[/", token),
        "a bad port": request("GET", "http://test:port/", token),
        "a path upwards": request("GET", "/dashboard/../../../etc/passwd"),
    }


def test_malformed_requests_are_refused_and_their_tokens_not_repeated(site):
    for name, raw in malformed(MANAGEMENT_TOKEN).items():
        status, _, _ = exchange(site, raw)

        assert status is None or 400 <= status < 500, name
        assert MANAGEMENT_TOKEN not in site.log_file.read_text(), name
        assert "Traceback" not in site.log_file.read_text(), name


FORM, JSON = "application/x-www-form-urlencoded", "application/json"
PARAMETERS = (
    "filters select order limit offset container cursor wait attempt page instance_id "
    "container_uuid"
)
BODIES = {
    "deep": (DEEP, JSON, None),
    "deep objects": (b'{"command":' * 50_000, JSON, None),
    "not UTF-8": (b'{"batch": "\xff\xfe"', JSON, None),
    "a long number": (b"9" * 100_000, JSON, None),
    "a bomb": (gzip.compress(b"x" * (32 << 20)), FORM, "gzip"),
    "not gzip": (b"not gzip", FORM, "gzip"),
    "no such charset": (b"a=b", f"{FORM}; charset=nonsense", None),
    "no parts": (b"--x\r\nnonsense", "multipart/form-data; boundary=x", None),
    "a nameless part": (b"--x\r\n\r\nvalue\r\n--x--\r\n", "multipart/form-data; boundary=x", None),
    "a long part": (b"--x\r\n" + b"h" * 300_000, "multipart/form-data; boundary=x", None),
    "a deep form": (b"&".join(n.encode() + b"=" + DEEP for n in PARAMETERS.split()), FORM, None),
}


def token_for(path):
    is_controllers = re.match("/(dispatch/v1|arvados/v1/(?!dispatch))", path)
    return ROOT_TOKEN if is_controllers else MANAGEMENT_TOKEN


@pytest.mark.parametrize("name", BODIES)
def test_every_route_refuses_a_senseless_body(site, name):
    body, kind, encoding = BODIES[name]
    headers = {"Content-Type": kind, "Content-Encoding": encoding}
    for method, path in routes(site):
        if method in ("POST", "PUT"):
            target = path.replace(site.uuid, "zzzzz-dz642-nosuchcontainer")
            raw = request(method, target, token_for(path), body, **headers)
            status, _, _ = exchange(site, raw)

            assert status is None or 400 <= status < 500, path
    assert "Traceback" not in site.log_file.read_text()


@pytest.mark.parametrize("path", ["/dispatch/v1/cancel", "/arvados/v1/dispatch/instances/hold"])
def test_a_body_past_the_limit_is_refused(site, path):
    raw = request("POST", path, MANAGEMENT_TOKEN, b"x" * (17 << 20), **{"Content-Type": FORM})

    assert exchange(site, raw)[0] == 413


def test_a_body_that_turns_to_nonsense_after_its_refusal(site):
    chunked = {"Transfer-Encoding": "chunked", "Content-Length": None}
    with socket.create_connection(("127.0.0.1", urlsplit(site.url).port), 60) as connection:
        connection.sendall(request("POST", "/dispatch/v1/submit", None, b"1\r\n{\r\n", **chunked))
        assert b" 401 " in connection.recv(2**16)

        connection.sendall(b"zz\r\n")
        connection.shutdown(socket.SHUT_WR)
        connection.makefile("rb").read()
    assert "Traceback" not in site.log_file.read_text()


@pytest.mark.parametrize(
    "value",
    ["%5B" * 2000, "9" * 5000, "-1", "1e999", "%ff%00", quote('[["uuid","in",[[]]]]')],
    ids=lambda value: value[:9],
)
def test_no_parameter_brings_about_an_internal_error(site, value):
    for method, path in routes(site):
        takes_any = method == "GET" and not PurePath(path).suffix
        for name in [*PARAMETERS.split(), "batch", "q"] if takes_any else ():
            status, _, _ = exchange(site, request("GET", f"{path}?{name}={value}", token_for(path)))

            assert status < 500, (path, name)
    assert "Traceback" not in site.log_file.read_text()
