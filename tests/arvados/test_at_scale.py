"""A live `dispatch serve` on a busy cluster."""

import random
from collections import Counter

import pytest

from tests.arvados.site import TYPES

PRIORITY = (500 << 50) - 1_735_787_045_123
ENDINGS = {
    "true": "Complete",
    "crash-early": "Complete",
    "give-up": "Complete",
    "crash": "Cancelled",
}


class Weather:
    """Faults at a steady rate, by the number of the call, so that each is sure to happen."""

    def __init__(self):
        self.calls, self.faults = Counter(), Counter()

    def __call__(self, call):
        kind = "crunch-run" if call.agent == "crunch-run" else call.path.rpartition("/")[2]
        self.calls[kind] += 1
        fault = None
        match kind, self.calls[kind] % 200:
            case ("crunch-run", 7 | 107) | ("lock", 150):
                fault = 503
            # Only just after another, since each 503 caps the containers at those then running.
            case "containers", _ if self.faults["containers", 503] < self.faults["lock", 503]:
                fault = 503
            case ("lock", 50) | ("containers", 100):
                fault = "lose the reply"
            case "unlock", 3:
                fault = "hang up"
        self.faults[kind, fault] += 1
        return fault


@pytest.mark.timeout(900)
def test_a_thousand_containers_reach_their_ends_through_faults(site, arvados, installed, release):
    chance = random.Random(4)
    commands = chance.choices(list(ENDINGS), [94, 2, 2, 2], k=977)
    expected = {}
    for command in commands:
        # Crashes come first: after the restart, their cancels would wait out EC2's listing lag.
        priority = PRIORITY + (5000 if command == "crash" else chance.randrange(5000))
        expected[arvados.add(command, priority=priority)] = ENDINGS[command]
    stopped, deleted, *survivors = [
        arvados.add(f"wait:{release}", priority=2**62) for _ in range(3)
    ]
    unwanted = [arvados.add(priority=2) for _ in range(18)]
    too_large, malformed = arvados.add(vcpus=99), arvados.add(mounts={"/tmp": "tmp"})
    arvados.page_size = 300
    arvados.interfere = weather = Weather()
    service = site.serve(
        InstanceTypes={"small": TYPES["large"]},
        CloudVMs={
            "MaxInstances": 3,
            "InitialQuotaEstimate": 48,
            "PollInterval": "1s",
            "TimeoutTERM": "15s",
        },
    )

    def completed(count):
        service.until(lambda: len(arvados.in_state("Complete")) >= count, timeout=600)

    completed(50)
    service.until(lambda: arvados.in_state("Running") >= {stopped, deleted, *survivors})
    for uuid in [stopped, *unwanted[:6]]:
        arvados.set_priority(uuid, 0)
    for uuid in [deleted, *unwanted[6:12]]:
        arvados.delete(uuid)
    for uuid in unwanted[12:]:
        arvados.set_priority(uuid, 2**62)
    completed(400)
    service.until(
        lambda: all(arvados.state(u) == end for u, end in expected.items() if end == "Cancelled")
    )
    service.kill()
    service.start()
    completed(700)
    for vm in site.ec2.resources():
        site.server(vm).cut()
    service.until(lambda: len(installed.events("terminated")) == 2)
    release.touch()
    service.until(
        lambda: arvados.in_state("Queued", "Locked", "Running") == set(unwanted[:6]), timeout=600
    )
    service.until(lambda: not site.ec2.resources())

    expected |= dict.fromkeys([*survivors, *unwanted[12:]], "Complete") | {stopped: "Cancelled"}
    assert {uuid: arvados.state(uuid) for uuid in expected} == expected
    assert installed.runs() == Counter([*expected, deleted])
    assert "no instance type fits" in arvados.containers[too_large]["runtime_status"]["error"]
    assert "mounts" in arvados.containers[malformed]["runtime_status"]["error"]
    assert arvados.in_state("Cancelled") >= {too_large, malformed}
    assert len([fault for _, fault in weather.faults if fault]) == 6
    assert not [record for record in service.logged() if record["level"] == "error"]


def test_a_queue_of_100_000_costs_a_page_a_poll_and_delays_no_news(
    site, arvados, installed, release
):
    vm = site.upstream_buys()
    running = site.upstream_starts(vm, installed, f"wait:{release}", vcpus=2)
    for _ in range(100_000):
        arvados.add(priority=PRIORITY)
    service = site.serve(CloudVMs={"MaxInstances": 1, "TimeoutIdle": "1h"})

    def heads():
        return [n for n, call in enumerate(arvados.calls) if _reads_head(call)]

    service.until(lambda: len(heads()) >= 4)
    third, fourth = heads()[2:4]
    assert sum(call.items for call in arvados.calls if call.reads_mounts) == 1001
    one_poll = [call for call in arvados.calls[third:fourth] if _reads_queue(call)]
    assert [call.items for call in one_poll] == [1000]

    arvados.interfere = lambda call: "stall" if _reads_queue(call) else None
    arvados.set_priority(running, 0)
    service.until(lambda: arvados.state(running) == "Cancelled", timeout=50)


def _reads_queue(call):
    return ["state", "=", "Queued"] in call.params.get("filters", [])


def _reads_head(call):
    return _reads_queue(call) and call.params["order"] == ["priority desc", "uuid"]
