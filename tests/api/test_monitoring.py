"""The files in monitoring/, with promtool and a real Prometheus."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.support.programs import free_port, require
from tests.support.service import MANAGEMENT_TOKEN

MONITORING = Path(__file__).parents[2] / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "grafana.json").read_text())["panels"]
SELECTOR = re.compile(r"\b(?:up\b|(?:arvados_dispatchcloud|dispatch)_\w+)(?:\{[^}]*\})?")


@pytest.fixture
def prometheus(tmp_path):
    """`prometheus(service)` scrapes it by the example config, and returns a query function."""
    program, processes = require("prometheus", "prometheus"), []

    def start(service):
        directory = shutil.copytree(MONITORING, tmp_path / "monitoring")
        (directory / "dispatch-management-token").write_text(f"{MANAGEMENT_TOKEN}\n")
        config, address = directory / "prometheus.yml", f"127.0.0.1:{free_port()}"
        text = config.read_text().replace("127.0.0.1:9006", service.url.removeprefix("http://"))
        config.write_text(text.replace("15s", "2s"))
        command = [program, f"--config.file={config}", f"--web.listen-address={address}"]
        processes.append(subprocess.Popen([*command, f"--storage.tsdb.path={tmp_path}/data"]))

        def query(expression):
            url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
            with suppress(URLError), build_opener(ProxyHandler({})).open(url) as reply:
                return json.load(reply)["data"]["result"]
            return []

        return query

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_every_alert_fires_when_it_should_and_not_before():
    cases = MONITORING / "alerts.test.yml"
    subprocess.run([require("promtool", "prometheus"), "test", "rules", cases], check=True)

    tests = yaml.safe_load(cases.read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    covered = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert covered == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


def test_prometheus_scrapes_the_service_and_has_data_for_every_panel_and_rule(serve, prometheus):
    service = serve(
        InstanceTypes={"small": {"VCPUs": 2, "RAM": "8GB", "Price": 0.1}},
        Containers={"CloudVMs": {"MaxInstances": 1}},
        Dispatch={
            "Daemons": {"logs": {"Command": ["sleep", "600"]}},
            "Teams": {"lab": {"MonthlyBudget": 1}},
        },
    )
    query = prometheus(service)
    service.command("deploy", "-", input="{name: web, command: [sleep, 600], replicas: 0}")
    service.submit(*[{"command": ["sleep", "600"], "vcpus": 2}] * 3)

    def queue():
        series = query('arvados_dispatchcloud_queue_entries{instance_type="small"} > 0')
        return {it["metric"]["state"]: it["value"][1] for it in series}

    service.until(lambda: queue() == {"Running": "1", "Queued": "2"})
    service.until(lambda: query("increase(dispatch_spent_dollars_total[1h]) > 0"))

    for target in (target for panel in PANELS for target in panel["targets"]):
        series = query(target["expr"].replace("$job", "dispatch").replace("$__range", "1h"))
        assert series, target["expr"]
        for label in re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")):
            assert label in series[0]["metric"], target
    for rule in RULES:
        selectors = SELECTOR.findall(rule["expr"])
        assert selectors and all(map(query, selectors)), rule["alert"]
