"""`dispatch exec` and `dispatch ssh`, from a client that has only the service's URL and a token."""

import fcntl
import os
import struct
import subprocess
import termios
from contextlib import contextmanager, nullcontext

import pytest

from dispatch.runner.processes import identify
from tests.support.docker import running_docker
from tests.support.podman import running_podman
from tests.support.service import DISPATCH, MANAGEMENT_TOKEN, ROOT_TOKEN, Service
from tests.support.waiting import until

ENGINES = ("process", "docker", "podman")


class Site(Service):
    image = None

    def start_container(self):
        script = "echo mine > $TMPDIR/file; echo up; exec sleep 1000"
        record = {"command": ["sh", "-c", script], "image": self.image, "env": {"WORD": "own"}}
        (uuid,) = self.submit(record)
        self.until(lambda: self.record(uuid)["state"] == "Running")
        self.until(lambda: self.request(f"/dispatch/v1/containers/{uuid}/output"))
        return uuid

    def client(self, *arguments, token=ROOT_TOKEN, **options):
        variables = {"DISPATCH_URL": self.url, "DISPATCH_TOKEN": token, "TERM": "vt100"}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([*DISPATCH, *arguments], env=variables, **{**pipes, **options})

    def outcome(self, *arguments, stdin=b"", **options):
        with self.client(*arguments, **options) as client:
            stdout, stderr = client.communicate(stdin, timeout=90)
        return client.returncode, stdout, stderr


@contextmanager
def running_site(directory, name):
    engines = {"docker": running_docker, "podman": lambda: running_podman(directory)}
    with engines.get(name, nullcontext)() as engine:
        site = Site(directory, Containers={"RuntimeEngine": name})
        site.image = engine and engine.image
        try:
            site.uuid = site.start().start_container()
            site.vm_id = site.instances()[0]["instance"]
            yield site
        finally:
            site.close()


@pytest.fixture(
    scope="module", params=[pytest.param(it, marks=pytest.mark.xdist_group(it)) for it in ENGINES]
)
def site(request, tmp_path_factory):
    with running_site(tmp_path_factory.mktemp(request.param), request.param) as site:
        yield site


only_once = pytest.mark.parametrize(
    "site", [pytest.param("process", marks=pytest.mark.xdist_group("process"))], indirect=True
)


def test_exec_sees_the_container_and_keeps_words_streams_and_status_apart(site):
    script = 'cat $TMPDIR/file; echo "$WORD $0"; cat >&2; exit 7'
    outcome = site.outcome("exec", site.uuid, "--", "sh", "-c", script, "$(a) 'b'", stdin=b"given")
    assert outcome == (7, b"mine\nown $(a) 'b'\n", b"given")


def test_megabytes_pass_both_ways_unchanged(site):
    data = os.urandom(3 * 2**20)
    assert site.outcome("exec", site.uuid, "--", "cat", stdin=data) == (0, data, b"")


def test_from_a_terminal_it_gets_one_that_follows_its_size_and_takes_ctrl_c(site):
    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def await_text(text):
        shown = b""
        while text not in shown:
            shown += os.read(ours, 1000)

    ours, theirs = os.openpty()
    resize(11, 77)
    before = termios.tcgetattr(ours)
    script = "trap 'exit 9' INT; while :; do echo $TERM $(stty size); sleep 0.1; done"
    with site.client(
        *("exec", site.uuid, "--", "sh", "-c", script),
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
    ) as client:
        try:
            await_text(b"vt100 11 77")
            resize(22, 88)
            await_text(b"vt100 22 88")
            os.write(ours, b"\x03")
            assert client.wait(60) == 9
        finally:
            client.kill()
    assert termios.tcgetattr(ours) == before
    os.close(ours)
    os.close(theirs)


def test_a_command_ends_with_its_container(site):
    uuid = site.start_container()
    with site.client("exec", uuid, "--", "sh", "-c", "echo in; exec sleep 1000") as client:
        assert client.stdout.readline() == b"in\n"
        site.command("cancel", uuid)
        assert client.wait(60) != 0

    site.finished(uuid)
    status, _, said = site.outcome("exec", uuid, "--", "true")
    assert (status, said) == (255, b"Error: the container is not running\n")


@only_once
def test_ssh_runs_a_script_words_or_a_shell_on_the_vm(site):
    script = "echo $DISPATCH_INSTANCE_ID | cat"
    assert site.outcome("ssh", site.vm_id, script) == (0, f"{site.vm_id}\n".encode(), b"")
    assert site.outcome("ssh", site.vm_id, "--", "echo", "$a; b")[:2] == (0, b"$a; b\n")
    assert site.outcome("ssh", site.vm_id, stdin=b"exit 3\n")[0] == 3
    assert site.outcome("ssh", site.vm_id, "--", "no-such", "program")[0] == 127


@only_once
def test_a_client_that_is_killed_hangs_up_on_its_command(site):
    with site.client("ssh", site.vm_id, "echo $$; exec sleep 1000") as client:
        command = identify(int(client.stdout.readline()))
        client.kill()
    until(lambda: not command.alive())


@only_once
def test_a_reader_that_leaves_early_causes_no_traceback(site):
    with site.client("ssh", site.vm_id, "yes") as client:
        client.stdout.close()
        assert (client.wait(60), client.stderr.read()) == (141, b"")


@only_once
def test_refusals_say_why(site):
    for arguments, options, why in [
        (["ssh", "i-none"], {}, b"no such instance"),
        (["exec", "no/such?uuid", "true"], {}, b"not running"),
        (["ssh", site.vm_id, "true"], {"token": MANAGEMENT_TOKEN}, b"refused the token"),
        (["exec", site.uuid, "true"], {"token": MANAGEMENT_TOKEN}, b"refused the token"),
    ]:
        status, _, said = site.outcome(*arguments, **options)
        assert (status, why in said, said.count(b"\n")) == (255, True, 1), said
    assert "Traceback" not in site.log_file.read_text()


def test_the_service_stops_although_a_terminal_is_open(tmp_path):
    with (
        running_site(tmp_path, "process") as site,
        site.client("ssh", site.vm_id, "echo in; exec sleep 1000") as client,
    ):
        assert client.stdout.readline() == b"in\n"
        assert site.stop() == 0
        assert (client.wait(60), b"connection was lost" in client.stderr.read()) == (255, True)
        assert "Traceback" not in site.log_file.read_text()
