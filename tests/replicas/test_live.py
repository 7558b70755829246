"""Services as their users run them: commands, Docker, HAProxy and Prometheus."""

import http.client
import json
import os
import subprocess
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.docker import running_docker
from tests.support.programs import free_port, require
from tests.support.service import MANAGEMENT_TOKEN, ROOT_TOKEN
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
TYPES = {"small": {"VCPUs": 2, "RAM": "8GB", "Price": 0.1}}


def deploy(service, *options, check=True, **fields):
    record = json.dumps({"name": "web", "deregistration_delay": "0s"} | fields)
    return service.command("deploy", "-", *options, input=record, check=check)


def web(service):
    return json.loads(service.request("/dispatch/v1/services/web"))


def get(port, path="/"):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode().strip()
    except (OSError, http.client.HTTPException) as error:
        return 0, repr(error)


@contextmanager
def program(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def calling(port):
    """Counts the answers of a client that calls without pause."""
    answers, done = Counter(), threading.Event()

    def call():
        while not done.is_set():
            answers[get(port)] += 1

    thread = threading.Thread(target=call)
    thread.start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


@pytest.fixture
def docker():
    with running_docker() as engine:
        yield engine


@pytest.mark.xdist_group("docker")
def test_no_request_fails_through_a_deploy_a_broken_one_a_drain_and_a_kill(docker, serve, tmp_path):
    haproxy, front = require("haproxy", "haproxy"), free_port()
    service, port = serve(InstanceTypes=TYPES, Containers={"RuntimeEngine": "docker"}), free_port()
    fields = {"image": docker.image, "port": port, "replicas": 2, "health": {"http": "/"}}
    fields |= {"deregistration_delay": "3s", "stop_timeout": "1s"}

    def serving(text):
        script = f"mkdir /www; echo {text} > /www/index.html; exec busybox httpd -fp {port} -h /www"
        return fields | {"command": ["sh", "-c", script]}

    def is_settled():
        return (it := web(service))["state"] == "running" and not it["stopping"]

    deploy(service, "--wait", **serving("one"))
    # With no retries, a request that is sent to a replica that has gone cannot be hidden.
    config = (ROOT / "examples/haproxy/haproxy.cfg").read_text()
    (tmp_path / "haproxy.cfg").write_text(config.replace("retries 3", "retries 0"))
    variables = {"DISPATCH_URL": service.url, "DISPATCH_TOKEN": MANAGEMENT_TOKEN, "SERVICE": "web"}
    variables |= {"LISTEN": f"127.0.0.1:{front}", "PATH": os.environ["PATH"]}
    with program(
        haproxy, "-f", tmp_path / "haproxy.cfg", cwd=ROOT / "examples/haproxy", env=variables
    ):
        service.until(lambda: get(front) == (200, "one"))
        with calling(front) as answers:
            deploy(service, "--wait", **serving("two"))
            assert get(front) == (200, "two")

            crash = ["sh", "-c", "echo no such table; exit 3"]
            broken = deploy(service, "--wait", check=False, **fields, command=crash)
            assert broken.returncode == 1
            assert "no such table" in broken.stderr and "exit code 3" in broken.stderr

            drained = web(service)["replicas"][0]["instance"]
            service.command("drain", drained)
            service.until(lambda: drained not in {it["instance"] for it in service.instances()})

            deploy(service, **serving("three"))
            service.until(lambda: web(service)["stopping"])
            service.kill()
            before = answers.total()
            until(lambda: answers.total() > before + 1, "answers while the service is down")
            service.start()
            service.until(is_settled)
            service.until(lambda: (200, "three") in answers)

    assert set(answers) == {(200, "one"), (200, "two"), (200, "three")}, answers
    assert [it["version"] for it in web(service)["replicas"]] == [4, 4]


def test_the_example_is_found_by_prometheus_and_by_the_commands(serve, tmp_path):
    prometheus, port, listen = require("prometheus", "prometheus"), free_port(), free_port()
    service = serve(InstanceTypes=TYPES)
    example = (ROOT / "examples/service.yml").read_text().replace("8080", str(port))
    service.command("deploy", "-", "--wait", input=f"{example}deregistration_delay: 0s\n")
    [item] = json.loads(service.command("services", "--json").stdout)["items"]
    addresses = {it["address"] for it in item["replicas"]}
    assert addresses == {f"{it['address']}:{port}" for it in service.instances()}
    assert len(addresses) == service.metric("dispatch_service_replicas_ready", service="web") == 3
    first = item["replicas"][0]
    assert first["address"] in service.command("services").stdout
    assert first["address"] in service.command("show", first["uuid"]).stdout

    config = (ROOT / "docs/services.md").read_text().split("```yaml\n")[2].partition("```")[0]
    config = config.replace("http://127.0.0.1:9006", service.url).replace("5s", "500ms")
    (tmp_path / "prometheus.yml").write_text(config.replace("/etc/prometheus", str(tmp_path)))
    (tmp_path / "dispatch-token").write_text(MANAGEMENT_TOKEN)

    def targets():
        with suppress(ValueError):
            active = json.loads(get(listen, "/api/v1/targets")[1])["data"]["activeTargets"]
            return {it["labels"]["instance"] for it in active if it["labels"]["service"] == "web"}

    # Debian's build would otherwise take the machine's own configuration and data.
    paths = f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"
    with program(prometheus, *paths, f"--web.listen-address=127.0.0.1:{listen}"):
        service.until(lambda: targets() == addresses)
        assert web(service)["cost"] > 0 < web(service)["cost_per_hour"]
        service.command("undeploy", "web")
        service.until(lambda: targets() == set())

    service.until(lambda: json.loads(service.request("/dispatch/v1/services")) == {"items": []})
    service.command("retry", first["uuid"], check=False)
    assert service.record(first["uuid"])["state"] == "Cancelled"
    assert "service:web" in service.command("cost").stdout


def test_a_small_replica_leaves_a_large_vm_and_a_deploy_with_no_room_says_why(serve):
    types = TYPES | {"huge": {"VCPUs": 32, "RAM": "128GB", "Price": 1.6}}
    service = serve(InstanceTypes=types, Containers={"CloudVMs": {"MaxInstances": 2}})
    [batch] = service.submit({"command": ["sleep", "600"], "vcpus": 30})
    service.until(lambda: service.record(batch)["state"] == "Running")
    fields = {"command": ["sleep", "600"], "health": {"command": ["true"]}, "port": free_port()}
    deploy(service, "--wait", **fields)
    assert [it["arvados_instance_type"] for it in service.instances()] == ["huge"]

    service.command("cancel", batch)

    service.until(lambda: [it["arvados_instance_type"] for it in service.instances()] == ["small"])
    assert web(service)["ready"] == 1

    stuck = deploy(service, "--wait", check=False, **fields, replicas=3, ready_timeout="4s")
    assert stuck.returncode == 1 and "MaxInstances" in stuck.stderr.splitlines()[-1]


def test_a_faulty_file_is_refused_with_the_line_of_each_fault(serve):
    text = (
        "\ufeffname: web\r\ncommand: [x]\r\nreplica: 3\r\nhealth:\r\n  http: /\r\n  interval: x\r\n"
    )

    service = serve()
    done = service.command("deploy", "-", input=text, check=False)

    assert done.returncode == 2
    assert "line 3: replica: unknown field; did you mean replicas?" in done.stderr
    assert "line 6: health.interval: " in done.stderr

    words = ["true", "\N{GRINNING FACE}", r"\ud83d\ude00"]  # JSON escapes these, as YAML does not
    deploy(service, command=words)
    assert (
        service.record(service.until(lambda: web(service)["replicas"])[0]["uuid"])["command"]
        == words
    )


def test_each_team_has_its_own_services(serve):
    service = serve(Dispatch={"Teams": {"ours": {}, "theirs": {}}})

    def send(method, path, token, body=None):
        with closing(http.client.HTTPConnection(service.url.removeprefix("http://"))) as connection:
            headers = {"Authorization": f"Bearer {token}"}
            connection.request(method, f"/dispatch/v1/{path}", body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    ours, theirs = (
        send("POST", "tokens", ROOT_TOKEN, {"name": team, "team": team, "role": "user"})[1]["token"]
        for team in ("ours", "theirs")
    )
    file = {"name": "web", "command": ["sleep", "600"], "health": {"command": ["true"]}}
    send("POST", "services", theirs, file)
    service.until(lambda: send("GET", "discovery", theirs)[1])

    assert send("GET", "services", ours) == (200, {"items": []})
    assert send("GET", "discovery", ours) == (200, [])
    assert send("GET", "discovery?service=web", ours)[0] == 404
    assert send("GET", "services/web", ours)[0] == send("DELETE", "services/web", ours)[0] == 404

    assert send("POST", "services", ours, file | {"replicas": 0})[1]["team"] == "ours"
    assert send("DELETE", "services/web", ROOT_TOKEN)[0] == 400
    assert send("GET", "services/web?team=theirs", ROOT_TOKEN)[1]["ready"] == 1


def test_a_change_to_an_input_is_a_new_version(serve, tmp_path):
    service, file = serve(), tmp_path / "web.yml"
    file.write_text(
        "{name: web, command: [sleep, 600], input: [conf=./conf], deregistration_delay: 0s,"
        " health: {command: [grep, good, conf]}, ready_timeout: 1m}"
    )
    assert "line 1: input: " in service.command("deploy", file, check=False).stderr

    for text, version in ("good", 1), ("good", 1), ("very good", 2):
        (tmp_path / "conf").write_text(text)
        assert service.command("deploy", file, "--wait").stdout == f"web: version {version}\n"
