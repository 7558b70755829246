"""The service as its operator and systemd see it."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.live.site import live, one_type
from tests.support.loopback import Loopback
from tests.support.programs import free_port, require
from tests.support.service import DISPATCH, patched

HEAVY = {"aiohttp", "asyncssh", "botocore", "libcloud", "psycopg", "pydantic", "rich", "structlog"}


def dispatch(*arguments, **options):
    line = [*DISPATCH, *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=180, **options)


def test_systemd_hears_ready_once_requests_are_answered_and_a_second_serve_is_refused(serve):
    service, name = serve(start=False), f"dispatch-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(90)
        service.start(wait=False, env=os.environ | {"NOTIFY_SOCKET": f"@{name}"})

        assert systemd.recv(100) == b"READY=1"
        assert service.instances() == []

    second = service.command("serve", check=False)

    assert second.returncode == 1
    assert "dispatch.lock" in json.loads(second.stderr)["error"]
    assert service.instances() == []


def test_sigterm_leaves_containers_running_and_a_restart_adopts_them(tmp_path):
    with live(tmp_path, **one_type()) as site:
        life = site.started(site.run("echo done", gate="work"))

        assert site.stop() == 0
        assert site.vm_ids() == [life.instance]
        site.start()

        site.until(lambda: site.containers().get(life.who, {}).get("instance") == life.instance)
        assert site.started(site.run()).instance == life.instance
        site.settle()
        assert site.output(life.who) == "done\n"


def test_no_config_at_all_is_needed(serve):
    service = serve(start=False)
    state = service.directory / "dispatch"
    service.cloud = Loopback(state)
    bare = {
        "PATH": os.environ["PATH"],
        "XDG_STATE_HOME": str(service.directory),
        "ARVADOS_SERVICE_INTERNAL_URL": service.url,
    }
    with service.log_file.open("wb") as log:
        service.process = subprocess.Popen([*DISPATCH, "serve"], stderr=log, env=bare)
    service.until(lambda: service.logged("listening"))

    done = dispatch("run", "--", "sh", "-c", "echo hello; exit 4", env=bare)

    assert (done.returncode, done.stdout) == (4, "hello\n")
    assert (state / "credentials.json").stat().st_mode & 0o777 == 0o600


def test_it_listens_on_https_and_commands_check_its_certificate(serve, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl = [require("openssl", "openssl"), *request.split()]
    subprocess.run([*openssl, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    service = serve(start=False)
    del service.sections["Services"]
    service.configure(
        Services={"DispatchCloud": {"InternalURLs": {f"https://127.0.0.1:{free_port()}": {}}}},
        TLS={"Certificate": certificate, "Key": key},
    )
    service.start()

    trusting = os.environ | {"SSL_CERT_FILE": str(certificate)}
    assert service.command("run", "--", "echo", "hello", env=trusting).stdout == "hello\n"
    assert "CERTIFICATE_VERIFY_FAILED" in service.command("instances", check=False).stderr


def test_a_port_that_is_in_use_is_named(serve):
    service = serve(start=False)
    address = service.url.removeprefix("http://")
    with socket.create_server(("127.0.0.1", int(address.partition(":")[2]))):
        refused = service.command("serve", check=False)

    assert refused.returncode == 1
    error = json.loads(refused.stderr.splitlines()[-1])["error"]
    assert f"cannot listen on {address}" in error
    assert "in use" in error


def test_hold_resume_drain_and_destroy(tmp_path):
    with live(tmp_path, **one_type(most=1)) as site:
        first = site.started(site.run(gate="first"))
        site.command("hold", first.instance)
        site.journal.open("first")
        site.finished(first.who)
        second = site.run(gate="second")
        site.waits(second, "MaxInstances")

        site.command("resume", first.instance)
        assert site.started(second).instance == first.instance

        site.command("drain", first.instance)
        third = site.run(gate="third")
        site.waits(third, "MaxInstances")
        site.journal.open("second")
        replacement = site.started(third).instance
        assert site.vm_ids() == [replacement] != [first.instance]

        site.deeds.lost.add(replacement)
        site.command("destroy", replacement)
        assert site.started(third, times=2).instance != replacement


@pytest.mark.parametrize("task", ["backends.native.accounts.Accounts", "api.pulse.Pulse"])
def test_a_task_that_dies_stops_the_service(serve, tmp_path, task):
    module, _, name = task.rpartition(".")
    service, trigger = serve(start=False), tmp_path / "trigger"
    service.program = patched(
        f"import asyncio, os\nfrom dispatch.{module} import {name}\n"
        "async def run(self):\n"
        f"    while not os.path.exists('{trigger}'): await asyncio.sleep(0.05)\n"
        "    raise RuntimeError('a planted bug')\n"
        f"{name}.run = run"
    )
    service.start()

    trigger.touch()

    assert service.process.wait(60) == 1
    assert "a planted bug" in service.logged("exiting after an internal error")[0]["exception"]


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", *DISPATCH[1:], "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "demo" in done.stdout
    assert "click" in imported
    assert imported & HEAVY == set()
