"""Every registered route of a running service, with every role."""

import json
import re
from importlib.resources import files
from urllib.parse import quote

import pytest

from tests.live.site import live, one_type
from tests.live.test_access import LIST_ROUTES, exchange, request
from tests.support.service import MANAGEMENT_TOKEN, ROOT_TOKEN, patched
from tests.teams.routes import ANYONE, ROUTES

pytestmark = pytest.mark.xdist_group("every route")

MARK = "classified"  # in all that the team `theirs` has
NAME, BATCH = f"{MARK}-name", f"{MARK}-batch"
PAGE = {
    "GET /" if it.name == "index.html" else f"GET /dashboard/{it.name}"
    for it in (files("dispatch.api") / "page").iterdir()
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The team `theirs` has a running container. The tokens are those of the team `ours`."""
    directory = tmp_path_factory.mktemp("routes")
    teams = {"Teams": {"ours": {}, "theirs": {}}}
    with live(directory, start=False, Dispatch=teams, **one_type()) as site:
        site.program = patched(LIST_ROUTES.format(path=str(directory / "routes")))
        site.start()
        site.tokens = {"root": ROOT_TOKEN, "management": MANAGEMENT_TOKEN}
        for role in "viewer", "user", "admin":
            new = {"name": role, "team": "ours", "role": role}
            site.tokens[role] = site.post("tokens", json.dumps(new))["token"]
        fields = {"name": NAME, "batch": BATCH, "env": {"A": MARK}, "label": {MARK: MARK}}
        spec = site.spec(f"echo {MARK}; gate work", array="0-0", **fields)
        site.journal.shut("work")
        [site.uuid] = site.post(f"submit?team=theirs&batch={BATCH}&budget=99", json.dumps(spec))[
            "uuids"
        ]
        site.deeds.specs[site.uuid] = spec
        site.until(lambda: MARK in site.output(site.uuid))
        site.until(lambda: site.get("/dispatch/v1/cost")["by_batch"])
        yield site


def send(site, route, token, **names):
    """The status, and the reply without what the request itself said."""
    method, path = route.replace("* ", "GET ").split()
    probe, used = ROUTES[route], []

    def fill(text):
        def value(match):
            used.append(names.get(match[1], "x"))
            return used[-1]

        return re.sub(r"\{(\w+)\}", value, text)

    target = f"{fill(path)}?{quote(fill(probe.query), safe='=&')}"
    raw = request(
        method, target, token, fill(probe.body).encode(), **{"X-Http-Method-Override": "GET"}
    )
    status, _, body = exchange(site, raw)
    text = body.decode(errors="replace")
    for name in used if status >= 400 else ():
        text = text.replace(name, "")
    return status, text


def test_no_route_is_unknown_to_this_test(site):
    listed = json.loads((site.directory / "routes").read_text())
    registered = {f"{method} {path}" for method, path in listed if method != "HEAD"}

    assert registered - PAGE == set(ROUTES)


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_is_open_to_its_roles_and_no_others(site, route):
    roles = ROUTES[route].roles
    for role, token in {**site.tokens, "none": None, "wrong": "dsp_wrong"}.items():
        status, reply = send(site, route, token, action="hold")

        assert status < 500, (role, reply)
        assert (status not in (401, 403)) == (roles is ANYONE or role in roles), (role, reply)


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_neither_shows_nor_changes_another_teams_work(site, route):
    [instance] = site.vm_ids()
    names = {"uuid": site.uuid, "name": NAME, "batch": BATCH, "instance": instance}
    for role in "viewer", "user":
        status, reply = send(site, route, site.tokens[role], action="kill", **names)

        assert MARK not in reply
        assert site.uuid not in reply
        assert status in (403, 404) or "{uuid}" not in route
    assert [it["budget"] for it in site.get("/dispatch/v1/budgets")["items"]] == [99]
    assert site.record(site.uuid)["priority"] > 0
    assert site.containers()[site.uuid]["phase"] == "running"
    assert site.instance(instance)["worker_state"] == "running"
