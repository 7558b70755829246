"""An operator's slips, and a host that misbehaves, cost no container without a word."""

import json
import os
import resource
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from urllib.error import URLError
from urllib.parse import urlsplit

from dispatch.config.credentials import FILE_NAME
from tests.live.site import live, one_type
from tests.support.service import DISPATCH


def health(service):
    with suppress(URLError):
        return json.loads(service.request("/_health/ping"))
    return {}


def test_a_restart_with_a_mistyped_menu_or_engine_can_be_undone(tmp_path):
    right = one_type(vcpus=2, most=1)
    with live(tmp_path, **right) as site:
        site.started(site.run(gate="first", vcpus=2))
        queued = site.run(vcpus=2)
        slips = {
            "no instance type fits": one_type(vcpus=1, most=1),
            "image: needed": one_type(vcpus=2, most=1, engine="docker"),
        }
        for words, sections in slips.items():
            site.stop()
            site.configure(**sections)
            site.start().waits(queued, f"unless the configuration changes: {words}")
        assert sum("will be cancelled" in it["msg"] for it in site.logged()) == 2
        site.stop()
        site.configure(**right)
        site.start().journal.open_all()
        assert site.finished(queued)["exit_code"] == 0


def test_a_container_that_an_older_backup_lacks_is_named_and_can_be_saved(tmp_path):
    with live(tmp_path, **one_type()) as site:
        site.command("backup", tmp_path / "old")
        site.started(uuid := site.run(gate="work"))
        site.stop()
        site.command("backup", tmp_path / "new")
        site.command("restore", tmp_path / "old")
        site.start()
        [line] = site.until(lambda: [it for it in site.logged() if "does not know" in it["msg"]])
        assert line["ContainerUUID"] == uuid
        site.stop()
        site.command("restore", tmp_path / "new")
        site.start().journal.open_all()
        assert site.finished(uuid)["exit_code"] == 0


def test_two_services_on_copies_of_one_state_both_say_so(serve):
    first, second = serve(), serve(start=False)
    [uuid] = first.submit({"command": ["sleep", "600"]})
    first.until(lambda: first.record(uuid)["state"] == "Running")
    second.state.mkdir()
    shutil.copy(first.state / FILE_NAME, second.state)
    (second.state / "loopback").symlink_to(first.state / "loopback")  # the same cloud
    second.start()

    for one, other in (first, second), (second, first):
        [line] = one.until(lambda one=one: one.logged("another service is using our instances"))
        assert f"process {other.process.pid} " in line["Reason"]
        assert "another service" in health(one)["error"]
    second.stop()
    assert first.record(uuid)["state"] == "Running"


def test_it_works_on_while_nobody_reads_its_log(serve):
    service = serve(start=False)
    command = [*DISPATCH, "serve", *service.config_options]
    service.process = subprocess.Popen(command, stderr=subprocess.PIPE)
    with service.process.stderr as log:
        service.until(lambda: health(service))
        # Each is cancelled, with a line in the log.
        service.submit({"command": ["true"], "vcpus": 999, "array": "1-400"}, batch="b")
        assert service.command("wait", "--batch", "b", check=False).returncode == 1
        assert service.command("run", "echo", "alive").stdout == "alive\n"

        os.read(log.fileno(), 2**20)
        service.process.terminate()
        assert b"log lines were lost" in log.read()


def test_it_works_on_and_says_little_when_connections_take_every_descriptor(serve):
    service = serve()
    resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE, (100, 100))
    with ExitStack() as stack:
        for _ in range(200):
            address = "127.0.0.1", urlsplit(service.url).port
            stack.enter_context(socket.create_connection(address))
        assert service.command("run", "echo", "alive").stdout == "alive\n"
    assert 1 <= service.log_file.read_text().count("Too many open files") <= 3


def test_while_the_database_cannot_be_written_it_says_so_and_loses_no_result(tmp_path):
    def limit_files(size):
        resource.prlimit(site.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with live(tmp_path, **one_type()) as site:
        uuid = site.run(gate="work")
        site.until(lambda: site.record(uuid)["state"] == "Running")
        limit_files(1)
        site.journal.open_all()
        site.until(lambda: "it has ended, but" in site.containers()[uuid]["scheduling_status"])
        site.until(lambda: "cannot write to" in health(site).get("error", ""))
        assert site.metric("dispatch_view_stale", source="queue") == 1
        limit_files(resource.RLIM_INFINITY)
        assert site.finished(uuid)["exit_code"] == 0
