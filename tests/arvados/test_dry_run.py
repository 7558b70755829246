"""`dispatch serve --dry-run`, beside a running dispatcher and in place of a stopped one."""

import re
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.service import DISPATCH, MANAGEMENT_TOKEN
from tests.support.waiting import until


@contextmanager
def dry_run(service):
    """Gives a function that waits for a line that matches a pattern."""
    path = service.directory / "dry-run.txt"
    command = [*DISPATCH, "serve", "--dry-run", "--config", service.config]
    with path.open("w") as output, subprocess.Popen(command, stdout=output) as process:

        def says(pattern):
            def said():
                assert process.poll() is None, path.read_text()
                return re.search(f"^{pattern}", path.read_text(), re.MULTILINE)

            return until(said, pattern)

        try:
            yield says
        finally:
            print(path.read_text())
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def files_under(directory):
    """But for what a running container's supervisor keeps writing of its use."""
    paths = (path for path in directory.rglob("*") if not path.name.strip(".").startswith("use"))
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


def test_beside_upstream_it_tells_all_and_changes_nothing(
    site, arvados, installed, release, postgres
):
    busy, idle, outdated = site.upstream_buys(), site.upstream_buys("gpu"), site.upstream_buys("x")
    site.upstream_buys(set_id="another-clusters")
    unwanted = site.upstream_starts(busy, installed, f"wait:{release}")
    arvados.set_priority(unwanted, 0)
    fits, too_large = arvados.add(), arvados.add(vcpus=99)
    arvados.add(vcpus=16)
    locked = arvados.add(state="Locked")
    service = site.serve(start=False, PostgreSQL={"Connection": postgres.connection})
    upstreams_port = socket.create_server(("127.0.0.1", urlsplit(service.url).port))

    with upstreams_port, dry_run(service) as says:
        says(f"sees instance {busy}: type small, running, idle behavior run, 1 container")
        says(f"sees container {fits}: Queued, priority 1, fits small")
        says(f"would start container {fits} on instance {busy}")
        says("would create 1 instance of type large")
        says(f"would stop container {unwanted}")
        says(f"would unlock container {locked}")
        says(f"would cancel container {too_large}: no instance type fits")
        says(f"would destroy instance {idle}")
        says(f"would destroy instance {outdated}")
        says("would leave alone 1 VM with another set id")
        url = says(r"dry run: .* (http://\S+)")[1]
        headers = {"Authorization": f"Bearer {MANAGEMENT_TOKEN}"}
        hold = f"{url}/arvados/v1/dispatch/instances/hold?instance_id={busy}"
        urllib.request.urlopen(urllib.request.Request(hold, b"", headers)).close()
        says(f"would tag instance {busy} with ArvadosIdleBehavior=hold")
        assert postgres.lock_holder() is None

    assert arvados.writes() == []
    assert {call.name for call in site.ec2.calls} == {"list"}
    commands = [command for vm in (busy, idle, outdated) for command in site.server(vm).commands()]
    reads = r"true|cat /var/run/arvados-instance-secret|md5sum \S+|\S+ --list"
    assert [command for command in commands if not re.fullmatch(reads, command)] == []
    assert not service.state.exists()


def test_it_says_what_would_keep_the_service_from_working(site, arvados, installed):
    installed.server.unlink()
    arvados.interfere = lambda call: 401

    with dry_run(site.serve(start=False)) as says:
        says("would refuse to start: .*needs arvados-server")
        says("cannot see the queue: .*HTTP 401")


def test_standalone_beside_the_service_and_then_without_it(serve):
    service = serve(Containers={"CloudVMs": {"MaxInstances": 1}})
    [running] = service.submit({"command": ["sleep", "600"], "vcpus": 2})
    service.until(lambda: service.record(running)["state"] == "Running")
    [waiting] = service.submit({"command": ["true"], "vcpus": 4})
    [vm] = service.cloud.ids()

    with dry_run(service) as says:
        says(rf"sees container {running}: Running, .*\(running on instance {vm}\)")
        says(f"sees container {waiting}: Queued")
    service.kill()
    service.configure(Containers={"CloudVMs": {"MaxInstances": 2}})
    before = files_under(service.state)
    with dry_run(service) as says:
        says(rf"sees container {running}: Running, .*\(running on instance {vm}\)")
        says("would create 1 instance of type medium")

    assert files_under(service.state) == before
    assert service.cloud.ids() == [vm]


def test_standalone_before_any_service_it_makes_no_state(serve):
    service = serve(start=False)

    with dry_run(service) as says:
        says("sees 0 instances")
        says("sees 0 containers")

    assert not service.state.exists()
