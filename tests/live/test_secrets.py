"""Secrets go only where they are meant to, and users' text stays text."""

import base64
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

import asyncssh
import pytest

from dispatch.model.cloud import SECRET_FILE
from tests.live.site import live, one_type
from tests.runner.registry import LOGIN, registry
from tests.support.loopback import path_on, processes
from tests.support.podman import podman  # noqa: F401
from tests.support.service import MANAGEMENT_TOKEN, ROOT_TOKEN

SECRET = "marked-secret-of-a-container"
SHARED = {"Dispatch": {"Secrets": {"WORD": SECRET}}}
SHOWN = (
    *("/metrics", "/metrics.json", "/_health/ping", "/dashboard/overview"),
    *("/arvados/v1/dispatch/containers", "/arvados/v1/dispatch/instances"),
    *("/arvados/v1/containers", "/dispatch/v1/batches", "/dispatch/v1/cost"),
)


class Onlooker:
    """Gathers all that could be seen by someone who should see no secret."""

    def __init__(self, site):
        self.seen = set()
        self._site = site

    def look(self):
        site = self._site
        for pid in [site.process.pid, site.cloud.server_pid(), *processes(*site.vms())]:
            with suppress(OSError):
                self.seen.add(Path(f"/proc/{pid}/cmdline").read_bytes())
        for path in SHOWN:
            for token in ROOT_TOKEN, MANAGEMENT_TOKEN, SECRET:
                try:
                    self.seen.add(site.request(path, token=token, api_token=token))
                except HTTPError as refusal:
                    self.seen.add(refusal.read())

    def watch(self, condition):
        self._site.until(lambda: self.look() or condition())

    def command(self, *arguments):
        done = self._site.command(*arguments, check=False)
        self.seen.add((done.stdout + done.stderr).encode())

    def found(self, secrets):
        stored = [self._site.log_file, *self._site.state.glob("controller.db*")]
        places = [*self.seen, *(path.read_bytes() for path in stored)]
        return [(it, place[:300]) for it in secrets for place in places if it.encode() in place]


def test_whatever_goes_wrong_no_secret_is_shown_or_stored(tmp_path):
    key = asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode()
    with live(tmp_path, start=False, **one_type(vcpus=8), **SHARED) as site:
        site.configure(SystemLogs={"LogLevel": "debug"}, Containers={"DispatchPrivateKey": key})
        site.set_daemons(logs=site.journal.daemon("logs", "v1") | {"Secrets": ["WORD"]})
        onlooker = Onlooker(site.start())
        asks = {"secret": ["WORD"]}
        holder = site.started(site.run(f"echo $WORD > {tmp_path}/given", gate="work", **asks))
        failures = [
            site.run("exit 1", retries=1, **asks),
            site.doom("kill -SEGV $$", **asks),
            site.doom(gate="never", time_limit="1s", **asks),
            site.doom(vcpus=99, **asks),
            site.doom(env={"LONG": "x" * 200_000}, **asks),
            site.doom(command=["no-such-program"], **asks),
        ]
        onlooker.watch(lambda: site.unfinished() == 1)

        site.set_daemons(logs={"Command": ["no-such-daemon"]})
        site.hang_up()
        onlooker.watch(lambda: site.logged("daemon update halted"))
        site.cloud.cut(holder.instance)
        site.crash(holder.instance)
        onlooker.watch(lambda: len(site.journal.lives(holder.who)) == 2)
        onlooker.command("check-config", "--json")
        onlooker.command("show", failures[0], "--json")
        good = site.config.read_text()
        for number, broken in enumerate([f"[{SECRET}]", f"{SECRET}: *{SECRET}", f"!{SECRET} '"]):
            site.config.write_text(good.replace(SECRET, broken))
            site.hang_up()
            site.until(lambda n=number: len(site.logged("configuration not reloaded")) > n)
        site.config.write_text(good)
        site.settle()

        assert (tmp_path / "given").read_text() == f"{SECRET}\n"
        assert onlooker.found([SECRET, *key.splitlines()[2:-2], *site.secrets()]) == []


def first_ending(site, uuid):
    return next((attempt["ending"] for attempt in site.record(uuid)["attempts"]), None)


@pytest.mark.xdist_group("podman")
def test_nor_under_podman_with_a_registry_login(tmp_path, podman):  # noqa: F811
    with (
        registry(podman.layer) as served,
        live(tmp_path, start=False, **one_type(engine="podman"), **SHARED) as site,
    ):
        address = served.address
        (tmp_path / "auth.json").write_text(json.dumps({"auths": {address: {"auth": LOGIN}}}))
        site.configure(
            Dispatch={"RegistryAuthFile": tmp_path / "auth.json"},
        )
        onlooker, journal = Onlooker(site.start()), site.journal.directory
        given = {"secret": ["WORD"], "image": podman.image, "mount": [f"{journal}:{journal}"]}
        holder = site.run('echo "${#WORD}"; sleep 1000 & wait', **given)
        untrusted = site.doom(image=f"{address}/team/private")

        onlooker.watch(lambda: site.output(holder) and first_ending(site, untrusted))

        assert site.output(holder) == f"{len(SECRET)}\n"
        assert address in first_ending(site, untrusted)["detail"]
        password = base64.b64decode(LOGIN).decode().partition(":")[2]
        assert onlooker.found([SECRET, LOGIN, password, *site.secrets()]) == []
        site.cancel(holder)
        site.cancel(untrusted)


def test_a_host_without_the_instance_secret_gets_nothing(tmp_path):
    probes = tmp_path / "probes"
    with live(tmp_path, **one_type(most=1, BootProbeCommand=f"echo >> {probes}"), **SHARED) as site:
        site.started(site.run(gate="work"))
        (vm,) = site.vms()
        site.stop()
        proof, session = path_on(vm, SECRET_FILE), path_on(vm, "/var/lib/dispatch-runner/session")
        real, before = proof.read_text(), (probes.read_text(), session.read_text())
        proof.write_text("a guess")

        site.start()
        waiting = site.run(secret=["WORD"])

        site.until(lambda: "wrong instance secret" in str(site.instances()))
        site.until(lambda: site.containers().get(waiting))
        assert (probes.read_text(), session.read_text()) == before
        assert not site.journal.lives(waiting)
        proof.write_text(real)
        assert site.started(waiting).instance == vm.id


def test_a_container_gets_its_words_as_text_and_nothing_of_the_dispatchers(serve, tmp_path):
    trap = tmp_path / "ran"
    text = f"'\"; touch {trap}; $(touch {trap}) `touch {trap}` \\ * ~ $HOME %s {{0}}\n-x \x1b[2J é"
    service = serve(start=False, Dispatch={"Secrets": {"WORD": SECRET, "TEXT": text}})
    service.start(env=os.environ | {"OF_THE_DISPATCHER": "private"})
    shared = {"name": text, "batch": text, "env": {"VALUE": text, f"$(touch {trap})": "name"}}

    arguments, variables, program = service.submit(
        {"command": ["printf", "%s|", text, "", SECRET_FILE], **shared},
        {"command": ["env", "-0"], "secret": ["TEXT"], **shared},
        {"command": [f"touch {trap}"], **shared},
    )

    def output(uuid):
        service.finished(uuid)
        return service.request(f"/dispatch/v1/containers/{uuid}/output").decode()

    assert output(arguments) == f"{text}||{SECRET_FILE}|"
    environment = dict(pair.split("=", 1) for pair in output(variables).split("\0")[:-1])
    usual = re.compile(r"PATH|HOME|LANG|TMPDIR|DISPATCH_\w+|\w+_VISIBLE_DEVICES")
    own = {name: value for name, value in environment.items() if not usual.fullmatch(name)}
    assert own == shared["env"] | {"TEXT": text}
    assert service.finished(program)["exit_code"] == 127
    assert (service.record(program)["name"], service.record(program)["batch"]) == (text, text)
    assert "\x1b" not in service.command("containers", "--all").stdout
    assert not trap.exists()
