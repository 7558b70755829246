"""What a seed picks before anything runs: the mode, the menu, the limits and the work."""

from dataclasses import replace
from itertools import count
from random import Random
from typing import NamedTuple

from dispatch.config.settings import Settings
from dispatch.model.container import Cause, Container, Ending
from dispatch.model.resources import GpuRequest, Port, Request
from dispatch.sim.machine import SUCCESS, Program

GB = 10**9
SECRET = "hush-hush"
TIMEOUT_TERM = 60
LARGE_VCPUS = 8
MENU = {
    "small": {"VCPUs": 2, "RAM": "10GB", "IncludedScratch": "50GB", "Price": 0.1},
    "medium": {"VCPUs": 4, "RAM": "20GB", "IncludedScratch": "100GB", "Price": 0.14},
    "large": {"VCPUs": LARGE_VCPUS, "RAM": "40GB", "IncludedScratch": "100GB", "Price": 0.4},
    "gpu": {
        "VCPUs": 8,
        "RAM": "40GB",
        "IncludedScratch": "100GB",
        "Price": 0.9,
        "GPU": {"Stack": "cuda", "DeviceCount": 3},
    },
}


class Work(NamedTuple):
    container: Container
    program: Program
    priority: int
    retries: int = 0
    secrets: tuple[str, ...] = ()
    is_consumer: bool = False  # it waits for the latest that has a result, and reads that


class Scenario:
    def __init__(self, seed, standalone=False):
        self._rng = rng = Random(f"scenario {seed}")
        self._files = Random(f"files {seed}")
        self._numbers = count(1)
        self.standalone = rng.random() < 0.5 or standalone
        self.storm_seconds = rng.choice([100, 200, 300])
        self.containers = rng.randint(4, 12)
        self.warms_up = rng.random() < 0.6
        self.has_crowd = rng.random() < 0.05
        self.listing_lag = rng.choice([0, 20, 60])
        self.lists_terminated = rng.random() < 0.5
        self.types = {name: it for name, it in MENU.items() if name == "large" or self._maybe(0.4)}
        self.spot = self._maybe(0.2)
        self.daemons = {}
        for name in ["logs", "metrics"][: rng.choice([0, 0, 1, 2])]:
            self.daemons[name] = self.daemon(name)
        self.sections = {"Containers": self._containers(), "Dispatch": self._dispatch()}

    def settings(self):
        """With the daemons as they are now."""
        dispatch = self.sections["Dispatch"] | {"Daemons": self.daemons}
        return Settings.model_validate(
            self.sections | {"InstanceTypes": self.types, "Dispatch": dispatch}
        )

    def daemon(self, name, program="works"):
        return {
            "Command": [program, str(next(self._numbers))],
            "CPU": self._rng.choice([0, 0, 0.25, 1]),
            "RAM": self._rng.choice(["100MB", "1GB"]),
            "Ports": {"TCP": [2000 + len(name)]},
            "Secrets": ["TOKEN"],
            "InstanceTypes": self._rng.choice([[], [], ["large"]]),
        }

    def work(self):
        rng = self._rng
        ending = rng.choice([SUCCESS] * 5 + [Ending(Cause.EXIT, 1)])
        output = rng.randbytes(20) * rng.choice([0, 1, 1, 4000])
        seconds = rng.choice([0.1, 10, 60, 120, 200]) * rng.uniform(0.5, 1)
        program = Program(seconds, ending, output, seconds_to_stop=rng.choice([0, 10, 45, 90]))
        secrets = rng.choice([(), ("TOKEN",)])
        priority, retries = rng.choice([1, 500, 500, 900]), rng.choice([0, 1])
        work = Work(self.container(self._request()), program, priority, retries, secrets)
        if not self.standalone:
            return work
        parcel = self._files.randbytes(20) * self._files.choice([0, 0, 1, 15_000])
        is_consumer = self._files.random() < 0.25
        return work._replace(program=replace(program, parcel=parcel), is_consumer=is_consumer)

    def container(self, request):
        name = f"c{next(self._numbers):03}"
        return Container(name, request, kind=self._rng.choice(["align", "sort"]))

    def _request(self):
        rng = self._rng
        gpus = rng.choice([0, 0, 1, 2]) if any("GPU" in it for it in self.types.values()) else 0
        ports = [Port(8080), Port(53, "udp")] if self.standalone else []
        return Request(
            millicores=rng.choice([0, 1, 1, 1, 1, 2, 2, 3, 4, 6, 8, 64]) * 1000,
            ram=rng.choice([1, 1, 4, 14]) * GB,
            scratch=rng.choice([0, 0, 40]) * GB,
            gpu=GpuRequest("cuda", count=gpus) if gpus else GpuRequest(),
            ports=frozenset(port for port in ports if self._maybe(0.15)),
            preemptible=self.spot and self._maybe(0.5),
            supervisor=not self.standalone and self._maybe(0.1),
            avoid_stopping=self.standalone and self._maybe(0.1),
        )

    def _containers(self):
        rng = self._rng
        return {
            "PreemptiblePriceFactor": 0.3 if self.spot else 0,
            "MaximumPriceFactor": rng.choice([1, 1.5, 10]),
            "StaleLockTimeout": f"{self.listing_lag + 10}s",
            "MaxDispatchAttempts": rng.choice([3, 10]),
            "CloudVMs": {
                "MaxInstances": rng.choice([1, 2] if self.has_crowd else [0, 0, 1, 2, 3, 4]),
                "MaxRunningContainersPerInstance": rng.choice([0, 0, 0, 1, 3]),
                "MaxConcurrentInstanceCreateOps": rng.choice([0, 1]),
                "PollInterval": rng.choice(["10s", "30s", "30s", "45s"]),
                "ProbeInterval": rng.choice(["15s", "30s"]),
                "SyncInterval": rng.choice(["30s", "60s"]),
                "TimeoutIdle": rng.choice(["1s", "20s", "60s"]),
                "TimeoutBooting": "150s",
                "TimeoutProbe": rng.choice(["100s", "150s"]),
                "TimeoutTERM": f"{TIMEOUT_TERM}s",
            },
        }

    def _dispatch(self):
        rng = self._rng
        return {
            "Controller": "builtin" if self.standalone else "arvados",
            "StateDirectory": "/nonexistent",
            "Policy": rng.choice(["pack", "arvados"]),
            "Patience": rng.choice(["0s", "0s", "60s"]),
            "MaxPricePerHour": rng.choice([0, 0, 1.0]),
            "Secrets": {"TOKEN": SECRET, "OTHER": SECRET},
        }

    def _maybe(self, chance):
        return self._rng.random() < chance
