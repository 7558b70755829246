"""A live `dispatch serve`, driven as its users drive it: by commands, HTTP and signals."""

import json
import signal
import subprocess
import sys
import urllib.request
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forked import Forked, run_forked
from tests.support.loopback import Loopback
from tests.support.programs import free_port
from tests.support.settings import config_text
from tests.support.waiting import source, until

DISPATCH = [sys.executable, "-m", "dispatch"]
ROOT_TOKEN = "root-token-of-the-tests-0123456789abcdef"
MANAGEMENT_TOKEN = "management-token-of-the-tests-0123456789"
QUICK = {
    "Driver": "loopback",
    "PollInterval": "500ms",
    "ProbeInterval": "500ms",
    "SyncInterval": "1s",
    "TimeoutIdle": "2s",
    "TimeoutSignal": "500ms",
    "MaxProbesPerSecond": 1000,
}
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def patched(code):
    """The `dispatch` program, with this Python code run first."""
    return [sys.executable, "-c", f"{code}\nfrom dispatch.cli.main import main\nmain()"]


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


class Service:
    """`sections` are merged into a standalone loopback config with short timers."""

    def __init__(self, directory, **sections):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.state = directory / "state"
        self.config = directory / "config.yml"
        self.config_options = ["--config", self.config]
        self.log_file = directory / "serve.log"
        self.url = f"http://127.0.0.1:{free_port()}"
        self.cloud = Loopback(self.state)
        self.process = None
        self.program = None  # what `start` runs, where a fork of the command will not do
        self.sections = {
            "SystemRootToken": ROOT_TOKEN,
            "ManagementToken": MANAGEMENT_TOKEN,
            "Services": {"DispatchCloud": {"InternalURLs": {self.url: {}}}},
            "Containers": {"CloudVMs": QUICK},
            "Dispatch": {"StateDirectory": str(self.state)},
        }
        self.configure(**sections)

    def configure(self, **sections):
        self.sections = merged(self.sections, sections)
        self.config.write_text(config_text(**self.sections))

    def start(self, wait=True, **popen):
        listened = len(self.logged("listening"))
        words = ["serve", *self.config_options]
        with self.log_file.open("ab") as log:
            if self.program or popen:
                line = [*(self.program or DISPATCH), *words]
                self.process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stderr=log, **popen)
            else:
                self.process = Forked(words, stderr=self.log_file)
        if wait:
            self.until(lambda: len(self.logged("listening")) > listened)
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        if self.process and self.process.poll() is None:
            self.kill()
        self.cloud.destroy_all()

    def until(self, condition, what="", timeout=90):
        """As waiting.until, but fails at once if the service dies."""

        def holds():
            assert self.process.poll() is None, (
                f"serve exited:\n{self.log_file.read_text()[-3000:]}"
            )
            return condition()

        return until(holds, what or source(condition), timeout)

    def logged(self, message=None):
        """The log's records, or those with this message."""
        text = self.log_file.read_text() if self.log_file.exists() else ""
        lines = text[: text.rfind("\n") + 1].splitlines()
        records = [json.loads(line) for line in lines if line.startswith("{")]
        return [record for record in records if message in (None, record["msg"])]

    def command(self, name, *arguments, check=True, **options):
        words = [name, *self.config_options, *map(str, arguments)]
        if options.keys() - {"input"}:
            line = [*DISPATCH, *words]
            done = subprocess.run(line, capture_output=True, text=True, timeout=180, **options)
        else:
            done = run_forked(words, timeout=180, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def submit(self, *records, batch=None):
        """Their UUIDs."""
        lines = "".join(json.dumps(record, default=str) + "\n" for record in records)
        options = ["--batch", batch] if batch else []
        return self.command("submit", "-", *options, input=lines).stdout.split()

    def request(self, path, method="GET", token=MANAGEMENT_TOKEN, **params):
        url = f"{self.url}{path}?{urlencode(params)}"
        headers = {"Authorization": f"Bearer {token}"}
        with _HTTP.open(urllib.request.Request(url, method=method, headers=headers)) as reply:
            return reply.read()

    def record(self, uuid):
        """The built-in controller's."""
        return json.loads(self.request(f"/arvados/v1/containers/{uuid}", token=ROOT_TOKEN))

    def finished(self, uuid):
        """Its record, once it is final."""
        self.until(lambda: self.record(uuid)["state"] in ("Complete", "Cancelled"))
        return self.record(uuid)

    def containers(self):
        """The management API's entries, by UUID."""
        items = json.loads(self.request("/arvados/v1/dispatch/containers"))["items"]
        return {item["container"]["uuid"]: item for item in items}

    def instances(self):
        return json.loads(self.request("/arvados/v1/dispatch/instances"))["items"]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels. The common prefix may be left out."""
        short = name.removeprefix("arvados_dispatchcloud_")
        families = text_string_to_metric_families(self.request("/metrics").decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            # The parser adds _total to a counter that lacks it.
            if sample.name.removeprefix("arvados_dispatchcloud_") in (short, f"{short}_total")
            and labels.items() <= sample.labels.items()
        )


@pytest.fixture
def serve(tmp_path):
    """`serve(InstanceTypes={...})` starts one. Its VMs are destroyed after the test."""
    services = []

    def start(start=True, **sections):
        services.append(Service(tmp_path / f"service{len(services)}", **sections))
        return services[-1].start() if start else services[-1]

    yield start
    for service in services:
        service.close()
