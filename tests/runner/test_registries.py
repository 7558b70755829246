"""Pulls by both real engines, from a registry on loopback."""

import base64
import json
from contextlib import suppress

import pytest

from dispatch.model.container import Cause, Ending
from dispatch.model.host import Phase
from dispatch.model.resources import Request
from tests.runner.registry import LOGIN
from tests.runner.registry import registry as serve_registry
from tests.support.waiting import eventually

SUCCESS = Ending(Cause.EXIT, 0)
EXPIRED = (403, "DENIED", "Your authorization token has expired. Reauthenticate and try again.")


@pytest.fixture
def registry(engine):
    with serve_registry(engine.layer) as served:
        yield served
    with suppress(AssertionError):  # it may never have been pulled
        engine("rmi", served.image)


@pytest.fixture
def private(registry):
    return Request(image=registry.image)


@pytest.fixture
def auth(registry, tmp_path):
    path = tmp_path / "auth.json"
    path.write_text(json.dumps({"auths": {registry.address: {"auth": LOGIN}}}))
    return path


@pytest.fixture
def make_trusting_vm(engine, make_vm, registry, auth, tmp_path):
    """Docker trusts plain HTTP on loopback by itself."""
    conf = tmp_path / "registries.conf"
    conf.write_text(f'[[registry]]\nlocation = "{registry.address}"\ninsecure = true\n')

    def make(environment=(), **options):
        environment = {
            "CONTAINERS_REGISTRIES_CONF": conf,
            "DOCKER_CONFIG": tmp_path,
            **dict(environment),
        }
        options = {"RegistryAuthFile": auth, **options}
        return make_vm(engine=engine.name, environment=environment, **options)

    return make


@pytest.fixture
def vm(make_trusting_vm):
    return make_trusting_vm()


async def test_a_private_image_needs_the_login_which_does_not_stay(vm, registry, private, auth):
    ending, _ = await vm.run("true", request=Request(image=f"{registry.address}/team/other"))
    assert (ending.cause, "manifest unknown" in ending.detail) == (Cause.BAD_IMAGE, True)

    login = auth.read_text()
    auth.write_text("{}")
    assert (await vm.run("true", request=private))[0].cause is Cause.BAD_IMAGE

    auth.write_text(login)
    assert await vm.run("touch $TMPDIR/x && id -u", request=private) == (SUCCESS, "1234\n")
    assert vm.places_with(LOGIN) == []


async def test_the_entrypoint_runs_only_if_asked_for(vm, private):
    assert (await vm.run(["echo", "own"], request=private))[1] == "own\n"
    assert (await vm.run(["a b"], request=private, use_entrypoint=True))[1] == "first a b\n"
    assert (await vm.run([], request=private, use_entrypoint=True))[1] == "first unasked\n"


async def test_only_pull_always_sees_a_new_push_and_each_has_its_digest(vm, registry, private):
    async def run(**options):
        attempt = await vm.start([], request=private, use_entrypoint=True, **options)
        process = await vm.reaches(attempt, Phase.EXITED)
        return (await vm.output(attempt)).split()[0], process.image_digest

    first = registry.digest
    assert await run() == ("first", first)
    registry.push("second")
    assert await run() == ("first", first)
    assert await run(pull="always") == ("second", registry.digest)


@pytest.mark.parametrize("refusal", [None, (429, "TOOMANYREQUESTS", "slow down")])
async def test_containers_that_start_together_share_pulls(
    make_trusting_vm, registry, private, refusal
):
    registry.refusal = refusal
    await make_trusting_vm().run("true", request=private, pull="always")
    for_one, registry.manifest_requests = registry.manifest_requests, 0

    vm = make_trusting_vm()
    attempts = [await vm.start("true", request=private, pull="always") for _ in range(6)]
    causes = {(await vm.ending(attempt)).cause for attempt in attempts}
    assert causes == {Cause.SERVICE_UNAVAILABLE if refusal else Cause.EXIT}
    assert 0 < registry.manifest_requests < for_one * len(attempts)


@pytest.mark.parametrize(
    "refusal", [(429, "TOOMANYREQUESTS", "slow down"), (503, "UNAVAILABLE", "later"), EXPIRED]
)
async def test_a_registry_in_trouble_is_waited_for(vm, registry, private, refusal):
    async def runs():
        ending, _ = await vm.run("true", request=private)
        return ending == SUCCESS

    registry.refusal = refusal
    ending, _ = await vm.run("true", request=private)
    assert ending.cause is Cause.SERVICE_UNAVAILABLE, ending
    assert ending.detail.startswith(f"cannot pull {registry.image}: ")
    assert (await vm.host.probe()).broken == ""

    registry.refusal = None
    await eventually(runs)


@pytest.mark.parametrize("content", ['{"auths": {"REGISTRY": {"auth": "YTpi"}}}', '{"au', "", None])
async def test_a_stale_or_broken_login_is_waited_for(vm, registry, private, auth, content):
    good = auth.read_text()
    auth.unlink()
    if content is not None:
        auth.write_text(content.replace("REGISTRY", registry.address))
    ending, _ = await vm.run("true", request=private)
    assert ending.cause is Cause.SERVICE_UNAVAILABLE, ending

    auth.write_text(good)
    assert (await vm.run("true", request=private))[0] == SUCCESS


async def test_the_vms_own_credential_helper_is_asked(
    make_trusting_vm, registry, private, tmp_path
):
    vm = make_trusting_vm(RegistryAuthFile="")
    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {registry.address: "own"}}))
    answer = json.dumps({"Username": "team", "Secret": "marked-password"})
    vm.install("docker-credential-own", f"[ $(cat) = {registry.address} ] && echo '{answer}'")

    assert (await vm.run("true", request=private))[0] == SUCCESS


@pytest.fixture
def make_vm_with_role(make_trusting_vm, metadata):
    def make(driver, registries, address=""):
        environment = {**metadata.variables, "DISPATCH_LOOPBACK_ADDRESS": address}
        return make_trusting_vm(environment, cloud={"Driver": driver}, RoleRegistries=registries)

    return make


@pytest.mark.parametrize(
    ("driver", "user"),
    [("gce", "oauth2accesstoken"), ("azure", "00000000-0000-0000-0000-000000000000")],
)
async def test_a_vm_logs_in_with_its_role_and_waits_while_it_has_none(
    make_vm_with_role,
    metadata,
    registry,
    private,
    driver,
    user,
):
    async def runs():
        return (await vm.run("true", request=private))[0] == SUCCESS

    registry.login = base64.b64encode(f"{user}:role-token".encode()).decode()
    vm = make_vm_with_role(driver, registry.address)

    metadata.has_role = False
    ending, _ = await vm.run("true", request=private)
    assert (ending.cause, "has the VM a role" in ending.detail) == (Cause.SERVICE_UNAVAILABLE, True)

    metadata.has_role = True
    await eventually(runs)
    assert vm.places_with("role-token") == []


async def test_a_role_is_never_tried_unless_named_nor_on_loopback(
    make_vm_with_role,
    metadata,
    registry,
    private,
):
    for vm in (
        make_vm_with_role("gce", "another.example"),
        make_vm_with_role("loopback", registry.address),
        make_vm_with_role("gce", registry.address, address="127.0.0.1"),
    ):
        assert (await vm.run("true", request=private, pull="always"))[0] == SUCCESS
    assert metadata.requests == 0


async def test_a_stalled_pull_is_the_registrys_fault(make_trusting_vm, registry):
    vm, image = make_trusting_vm(StartTimeout="1s"), f"{registry.address}/stalled"

    ending, _ = await vm.run("true", request=Request(image=image))
    assert ending == Ending(Cause.SERVICE_UNAVAILABLE, None, f"the pull of {image} stalled")


async def test_a_stop_does_not_wait_for_a_pull(vm, registry):
    stalled = Request(image=f"{registry.address}/stalled")
    attempts = [await vm.start("true", request=stalled) for _ in range(2)]
    await eventually(lambda: registry.manifest_requests)

    for attempt in reversed(attempts):
        await vm.host.stop(attempt)
        assert (await vm.ending(attempt)).cause is Cause.CANCELLED
