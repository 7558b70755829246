"""A live service whose containers keep a journal, and which is held to the promises at the end."""

import json
import signal
import urllib.request
from contextlib import contextmanager

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from dispatch.cloud.loopback.processes import ID_MARK, ProcessTable
from dispatch.config.load import load_settings
from tests.live.journal import Journal
from tests.live.promises import Deeds, Evidence, breaches
from tests.support.service import MANAGEMENT_TOKEN, ROOT_TOKEN, Service

PROMPT = {"TimeoutIdle": "300ms", "SyncInterval": "300ms"}
CUDA = {"Stack": "cuda", "DriverVersion": "12.4", "HardwareTarget": "8.6", "VRAM": "24GiB"}
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def one_type(vcpus=4, ram="16GB", gpus=0, most=0, engine="process", **cloud_vms):
    """The sections for a pool of at most `most` VMs, all alike."""
    kind = {"VCPUs": vcpus, "RAM": ram, "IncludedScratch": "100GB", "Price": 0.36}
    return {
        "InstanceTypes": {"only": kind | ({"GPU": CUDA | {"DeviceCount": gpus}} if gpus else {})},
        "Containers": {"RuntimeEngine": engine, "CloudVMs": {"MaxInstances": most, **cloud_vms}},
    }


class Site(Service):
    def __init__(self, directory, **sections):
        super().__init__(directory, Containers={"CloudVMs": PROMPT})
        self.journal = Journal(directory / "journal")
        self.deeds = Deeds()
        self.configure(Containers={"CloudVMs": {"InstanceInitCommand": self.journal.init_command}})
        self.configure(**sections)
        key = Ed25519PrivateKey.generate().public_key()
        self._stranger = self.cloud.create(
            token="stranger",
            provider_type="stranger",
            tags={"ArvadosInstanceSetID": "another set", "ArvadosInstanceType": "only"},
            user_data="",
            public_key=key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode(),
        )

    def spec(self, script=":", gate=None, **fields):
        """A container that waits at its gate, if it has one, and then runs the script."""
        if gate:
            self.journal.shut(gate)
            script = f"gate {gate}; {script}"
        return {"command": self.journal.container(script), **fields}

    def queue(self, *specs, key=""):
        """Their UUIDs. Quicker than the command."""
        lines = "".join(json.dumps(spec) + "\n" for spec in specs)
        uuids = self.post("submit", lines, **{"Idempotency-Key": key})["uuids"]
        self.deeds.specs.update(zip(uuids, specs, strict=True))
        return uuids

    def run(self, script=":", **fields):
        return self.queue(self.spec(script, **fields))[0]

    def doom(self, script=":", **fields):
        """Queues a container that is not meant to run to its end."""
        uuid = self.run(script, **fields)
        self.deeds.doomed.add(uuid)
        return uuid

    def cancel(self, *uuids):
        self.deeds.doomed.update(uuids)
        self.post("cancel", json.dumps({"uuids": uuids}))

    def crash(self, vm_id):
        self.deeds.lost.add(vm_id)
        self.cloud.crash(vm_id)

    def set_daemons(self, **daemons):
        self.configure(Dispatch={"Daemons": daemons})

    def hang_up(self):
        self.process.send_signal(signal.SIGHUP)

    def post(self, route, body, **headers):
        headers["Authorization"] = f"Bearer {ROOT_TOKEN}"
        request = urllib.request.Request(f"{self.url}/dispatch/v1/{route}", body.encode(), headers)
        with _HTTP.open(request) as reply:
            return json.load(reply)

    def get(self, path, **params):
        return json.loads(self.request(path, token=ROOT_TOKEN, **params))

    def output(self, uuid):
        whole, path = b"", f"/dispatch/v1/containers/{uuid}/output"
        while piece := self.request(path, offset=len(whole)):
            whole += piece
        return whole.decode()

    def records(self):
        found, after = {}, ""
        while page := self.get(
            "/arvados/v1/containers", filters=json.dumps([["uuid", ">", after]]), limit=1000
        )["items"]:
            found.update((record["uuid"], record) for record in page)
            after = page[-1]["uuid"]
        return found

    def unfinished(self):
        batches = self.get("/dispatch/v1/batches")["items"]
        return sum(it["total"] - it["complete"] - it["cancelled"] for it in batches)

    def vms(self):
        return [vm for vm in self.cloud.list() if vm.id != self._stranger.id]

    def vm_ids(self):
        return [vm.id for vm in self.vms()]

    def instance(self, vm_id):
        return next(entry for entry in self.instances() if entry["instance"] == vm_id)

    def started(self, uuid, times=1):
        """The life of its process, once there is one."""
        return self.until(lambda: self.journal.lives(uuid)[times - 1 :], f"{uuid} to start")[0]

    def wrote(self, what, uuid):
        return any(line.who == uuid for line in self.journal.lines(what))

    def waits(self, uuid, words):
        """Returns once a pass has decided that it must wait, for a reason with these words."""

        def reason():
            return self.containers().get(uuid, {}).get("scheduling_status", "")

        self.until(lambda: words in reason(), f"{uuid} to wait for {words!r}")
        assert not self.journal.lives(uuid)

    def settle(self, timeout=90):
        """Opens the gates. Then all must end, and the pool must shrink to nothing."""
        self.journal.open_all()
        self.until(lambda: not self.unfinished(), timeout=timeout)
        self.until(lambda: not self.vms() and not self.instances())

    def evidence(self):
        settings = load_settings([self.config])
        types = {
            vm_id: settings.instance_types[tags["ArvadosInstanceType"]]
            for vm_id, tags in self.journal.vms().items()
        }
        return Evidence(
            self.deeds,
            self.journal.lines(),
            self.journal.lives(),
            types,
            settings.daemons,
            settings.containers.cloud_vms.max_instances,
            self.records(),
        )

    def secrets(self):
        instances = [tags["ArvadosInstanceSecret"] for tags in self.journal.vms().values()]
        return [ROOT_TOKEN, MANAGEMENT_TOKEN, *instances]

    def leftovers(self):
        """The processes of VMs that have gone."""
        census = ProcessTable()
        return [it for vm_id in self.journal.vms() for it in census.find({ID_MARK: vm_id})]

    def check(self):
        assert breaches(self.evidence()) == []
        assert self.cloud.list() == [self._stranger]
        assert self.leftovers() == []
        log = self.log_file.read_text()
        assert [secret for secret in self.secrets() if secret in log] == []
        assert [line for line in log.splitlines() if "Traceback" in line] == []
        cost = self.get("/dispatch/v1/cost")
        parts = [cost["containers"], cost["boot"], cost["idle"]]
        assert min(parts) >= 0
        assert sum(parts) == pytest.approx(cost["total"], abs=1e-8)
        assert sum(cost["by_batch"].values()) == pytest.approx(cost["containers"], abs=1e-8)

    def close(self):
        super().close()
        self.journal.close()


@contextmanager
def live(directory, start=True, **sections):
    """If the body succeeds, the site settles and is checked."""
    site = Site(directory, **sections)
    try:
        yield site.start() if start else site
        site.settle()
        site.check()
    finally:
        site.close()
