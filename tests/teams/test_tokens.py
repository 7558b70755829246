"""Tokens, what their teams are granted, and the audit log."""

import json
import re
import signal
import subprocess
from functools import partial

import pytest
from structlog.testing import capture_logs

from tests.support.controller import TRUE
from tests.support.service import DISPATCH

LAB = {"Secrets": ["OURS"], "Mounts": ["/reference:ro", "/scratch/lab"]}
SECTION = {"Secrets": {"OURS": "1", "THEIRS": "2"}, "Teams": {"lab": LAB, "ops": {}}}


@pytest.fixture
async def controller(open_controller):
    async with open_controller(Dispatch=SECTION) as served:
        yield served


async def status_with(controller, token):
    return (await controller.send("GET", "/dispatch/v1/batches", token))[0]


async def test_a_token_is_stored_hashed_and_works_until_it_is_revoked(open_controller, tmp_path):
    async with open_controller(Dispatch=SECTION) as controller:
        token, other = await controller.token("lab"), await controller.token("ops")
        assert token not in json.dumps(await controller.get("/dispatch/v1/tokens"))
    assert not any(token.encode() in it.read_bytes() for it in tmp_path.glob("controller.db*"))
    async with open_controller(Dispatch=SECTION) as controller:
        assert await status_with(controller, token) == 200
        await controller.send("DELETE", "/dispatch/v1/tokens/lab-user")
        assert [await status_with(controller, it) for it in (token, other)] == [403, 200]
    async with open_controller(Dispatch={"Teams": {"lab": {}}}) as controller:
        assert [await status_with(controller, it) for it in (token, other)] == [403, 403]


async def test_a_container_gets_only_what_its_team_is_granted(controller):
    token = await controller.token("lab")
    allowed = [
        "/reference:/r:ro",
        "/reference/hg38:/r:ro",
        "/scratch/lab/:/s",
        "/scratch/lab:/s:ro",
    ]
    await controller.submit(TRUE | {"secret": "OURS", "mount": allowed}, token=token)

    mounts = ["/:/r:ro", "/reference:/r", "/reference2:/r:ro", "/reference/../etc:/r:ro"]
    # The team can write in /scratch/lab, so anything in there may be a link to elsewhere.
    mounts += ["/scratch/lab/link:/s", "/scratch/lab/link:/s:ro"]
    for fields in [{"secret": "THEIRS"}, {"secret": "NONE"}, *({"mount": it} for it in mounts)]:
        status, reply = await controller.try_submit(TRUE | fields, token=token)
        assert status == 400
        assert "Dispatch.Teams.lab" in reply["errors"][0]


@pytest.mark.parametrize("by_batch", [False, True])
@pytest.mark.parametrize("granted", [{"secret": "OURS"}, {"mount": "/scratch/lab:/s"}])
async def test_a_retry_does_not_bring_back_a_withdrawn_grant(open_controller, granted, by_batch):
    async with open_controller(Dispatch=SECTION) as controller:
        token, specs = await controller.token("lab"), [{"name": "a"}, granted | {"after": "a"}]
        first, dependent = await controller.submit(
            *(TRUE | it for it in specs), token=token, params={"batch": "b"}
        )
        await controller.run(first, exit_code=1)
    retry = {"batch": "b"} if by_batch else {"uuids": [first]}

    async with open_controller(Dispatch=SECTION | {"Teams": {"lab": {}}}) as controller:
        status, reply = await controller.send("POST", "/dispatch/v1/retry", token, json=retry)
        assert status == 400
        assert re.match(f"{dependent}: .*Dispatch.Teams.lab", reply["errors"][0])
        assert await controller.uuids(["state", "=", "Queued"]) == []
    async with open_controller(Dispatch=SECTION) as controller:
        reply = await controller.send("POST", "/dispatch/v1/retry", token, json=retry)
        assert reply == (200, {"changed": 2})


async def test_a_task_is_not_retried_into_a_withdrawn_directory(open_controller, tmp_path_factory):
    shared = str(tmp_path_factory.mktemp("shared"))
    task = {
        "executors": [{"image": "busybox", "command": ["true"]}],
        "outputs": [{"path": "/out/result", "url": f"{shared}/result"}],
    }

    def serve(*paths):
        section = {"TES": {"LocalPaths": [shared]}, "Teams": {"lab": {"LocalPaths": list(paths)}}}
        return open_controller(Dispatch=section, Containers={"RuntimeEngine": "docker"})

    async with serve(shared) as controller:
        token = await controller.token("lab")
        _, created = await controller.send("POST", "/v1/tasks", token, json=task)
        await controller.post("cancel", **(which := {"uuids": [created["id"]]}))
    for paths, status in ((), 400), ([shared], 200):
        async with serve(*paths) as controller:
            reply = await controller.send("POST", "/dispatch/v1/retry", token, json=which)
            assert reply[0] == status, reply


async def test_names_batches_and_keys_are_a_teams_own(controller):
    lab, ops = await controller.token("lab"), await controller.token("ops")
    spec, key = TRUE | {"batch": "b", "name": "first"}, {"Idempotency-Key": "same"}
    [ours], [theirs] = [await controller.submit(spec, token=it, headers=key) for it in (lab, ops)]

    _, reply = await controller.send("POST", "/dispatch/v1/cancel", json={"batch": "b"})
    assert "choose with --team" in reply["errors"][0]
    await controller.send("POST", "/dispatch/v1/cancel", lab, json={"batch": "b"})
    assert [(await controller.record(it))["state"] for it in (ours, theirs)] == [
        "Cancelled",
        "Queued",
    ]
    after = TRUE | {"batch": "b", "after": "first"}
    [follower] = await controller.submit(after, token=ops)
    assert (await controller.record(follower))["state"] == "Queued"


async def test_the_log_says_who_changed_what_and_who_was_refused(controller):
    with capture_logs() as lines:
        user, viewer = await controller.token("lab"), await controller.token("lab", "viewer")
        [uuid] = await controller.submit(TRUE, token=user)
        await status_with(controller, viewer)
        for token in viewer, user:
            await controller.send("POST", "/dispatch/v1/cancel", token, json={"uuids": [uuid]})

    audit = [it for it in lines if it["event"] == "audit"]
    assert [(it["Caller"], it["Request"], it["Status"]) for it in audit] == [
        *[("SystemRootToken", "POST /dispatch/v1/tokens", 200)] * 2,
        ("lab-user", "POST /dispatch/v1/submit", 200),
        ("lab-viewer", "POST /dispatch/v1/cancel", 403),
        ("lab-user", "POST /dispatch/v1/cancel", 200),
    ]
    assert (audit[0]["TokenName"], audit[2]["First"], audit[4]["UUIDs"]) == (
        "lab-user",
        uuid,
        [uuid],
    )
    assert user not in str(lines)


def test_revoking_a_token_closes_its_terminal(serve):
    service = serve(Dispatch={"Teams": {"lab": {}}})

    def token(*words):
        command = [*DISPATCH, "token", *words, *service.config_options]
        return subprocess.check_output(command, text=True).strip()

    ada = {"DISPATCH_URL": service.url, "DISPATCH_TOKEN": token("create", "ada", "--team", "lab")}
    uuid = service.command("run", "--detach", "sleep", "600", env=ada).stdout.strip()
    service.until(lambda: service.record(uuid)["state"] == "Running")
    command = [*DISPATCH, "exec", uuid, "--", "sh", "-c", "echo in; exec sleep 600"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=ada, **pipes) as terminal:
        assert terminal.stdout.readline() == b"in\n"
        token("revoke", "ada")
        assert b"revoked" in terminal.communicate(timeout=60)[1]
    assert "ada" not in token("list")


async def test_an_admin_can_look_at_a_removed_team_but_not_at_a_mistyped_one(open_controller):
    async with open_controller(Dispatch=SECTION) as controller:
        await controller.submit(TRUE, params={"team": "lab"})
    async with open_controller() as controller:
        assert (await controller.get("/dispatch/v1/batches", team="lab"))["items"]
        refusal = await controller.send("GET", "/dispatch/v1/cost?team=lba")
        assert refusal == (404, {"errors": ["there is no team 'lba'"]})


def test_an_admin_can_undeploy_a_removed_teams_service_but_not_deploy_one(serve):
    service = serve(Dispatch={"Teams": {"lab": {}}})
    file = json.dumps({"name": "web", "command": ["sleep", "600"]})
    deploy = partial(service.command, "deploy", "-", "--team", "lab", input=file)
    deploy()
    service.until(service.containers)
    service.configure(Dispatch={"Teams": None})
    service.process.send_signal(signal.SIGHUP)
    service.until(lambda: service.logged("configuration reloaded"))

    assert "Dispatch.Teams has no 'lab'" in deploy(check=False).stderr
    assert service.command("undeploy", "web", "--team", "lab").stdout == "web: stopping\n"
