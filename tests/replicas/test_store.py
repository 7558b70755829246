"""Service files, and services in both kinds of database."""

from dataclasses import replace

import pytest

from dispatch.config.teams import Team
from dispatch.controller.auth import ROOT, Caller, Role
from dispatch.controller.errors import BadRequest
from dispatch.controller.services import rules
from dispatch.controller.services.admission import parse_service
from dispatch.controller.services.store import StoredServices
from dispatch.model.container import HealthCheck
from dispatch.model.controller import ControllerRefused
from dispatch.model.replicas import Outcome, Service, Stage
from tests.support.controller import serve_controller
from tests.support.settings import make_settings

WEB = {"name": "web", "command": ["serve"], "port": [8080, 80]}


def version(caller=ROOT, **fields):
    return parse_service(WEB | fields, make_settings(), caller)[1]


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"name": None}, "name: expected 1 to 63"),
        ({"name": "a/b"}, "name: expected 1 to 63"),
        ({"command": None}, "command: is required"),
        ({"replicas": -1}, "replicas: "),
        ({"replicas": 1001}, "replicas: "),
        ({"replicas": True}, "replicas: expected a number"),
        ({"max_surge": 0}, "max_surge: it or max_unavailable"),
        ({"max_surge": "25%"}, "max_surge: "),
        ({"ready_timeout": "0s"}, "ready_timeout: expected more"),
        ({"ready_timeout": "-5s"}, "ready_timeout: "),
        ({"health": "/healthz"}, "health: "),
        ({"health": {}}, "health: expected either"),
        ({"health": {"http": "/", "command": ["true"]}}, "health: expected either"),
        ({"health": {"command": "test -e x"}}, "health.command: expected a list"),
        ({"health": {"http": "/a\r\nX: y"}}, "health.http: expected a path"),
        ({"health": {"http": "/"}, "port": "53/udp"}, "health.http: needs a port"),
        ({"health": {"http": "/", "interval": "0s"}}, "health.interval: expected at least"),
        ({"health": {"htp": "/"}}, "health.htp: unknown field; did you mean health.http?"),
        ({"array": "0-2"}, "array: not for a service"),
        ({"retries": 3}, "retries: not for a service"),
    ],
)
def test_a_fault_is_named(fields, fault):
    with pytest.raises(BadRequest) as refusal:
        version(**fields)

    assert refusal.value.args[0].startswith(fault)


def test_a_team_deploys_only_what_it_may_submit():
    with pytest.raises(BadRequest, match="Mounts does not allow"):
        version(Caller("ann", Role.USER, "lab", "lab", Team()), mount="/etc:/etc")


def test_only_a_change_to_the_container_or_its_check_makes_a_new_version():
    service = rules.deploy(Service("", "web"), version())

    def number(restart=False, **fields):
        return rules.deploy(service, version(**fields), restart=restart).current.number

    assert number() == number(replicas="7", ram="256MiB", ready_timeout="1m") == 1
    assert number(env={"A": "b"}) == number(health={"http": "/"}) == number(restart=True) == 2


async def test_replicas_are_containers_of_the_services_team(tmp_path, database):
    async with serve_controller(tmp_path, database=database) as served:
        store = StoredServices(served.store.database)
        new = rules.deploy(Service("lab", "web"), version(replicas=2, health={"http": "/up"}))
        service = await store.save(rules.advance(new, {}, 0))
        first, second = (it.uuid for it in service.replicas)

        record = await served.record(first)
        assert (record["team"], record["batch"]) == ("lab", "service:web")
        assert record["replica"] == {"service": "web", "version": 1}
        assert (await served.store.describe([first]))[0].request.service == "lab/web"
        attempt = await served.store.lock(second) and (await served.store.job(second))
        assert attempt.health_check == HealthCheck([], "/up", 8080)
        await served.end(attempt.attempt, exit_code=3, seconds=10)
        [(uuid, outcome)] = (await store.outcomes([first, second])).items()
        assert (uuid, outcome.ending.exit_code, outcome.cost) == (second, 3, 0.01)
        assert await store.outcomes(["pruned"]) == {"pruned": Outcome()}
        assert await served.post("retry", batch="service:web") == {"changed": 0}
        assert (await served.try_submit(WEB | {"replica": record["replica"]}))[0] == 400

        stopping = replace(service, replicas=(replace(service.replicas[0], stage=Stage.STOPPING),))
        saved = await store.save(stopping)
        assert (await served.record(first))["state"] == "Cancelled"
        with pytest.raises(ControllerRefused, match="has changed meanwhile"):
            await store.save(service)

    async with serve_controller(tmp_path, database=database) as served:
        assert await StoredServices(served.store.database).load() == [saved]
