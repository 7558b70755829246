"""The kinds of fault, and the dice that decide when one strikes."""

from collections import Counter
from random import Random

from tests.faults.mishaps import MISHAPS

PEERS = ("controller", "cloud", "host")
ON_THE_WIRE = (
    "lost request",
    "lost reply",
    "slow request",
    "slow reply",
    "request lands after its timeout",
    "repeated request",
)
CALLS_THAT_RACE = ("waiting", "held", "lock", "unlock", "probe", "start", "stop", "list", "destroy")

# The greatest chance of each, at every call, VM or start that it could strike.
CHANCES = {f"{peer}: {fault}": 0.1 for peer in PEERS for fault in ON_THE_WIRE} | {
    "dispatcher: killed in mid-write": 0.05,
    "dispatcher: cut off from several busy VMs": 0.3,
    "controller: 503": 0.1,
    "controller: short page": 0.7,
    "cloud: rate limit": 0.15,
    "cloud: bad credentials": 0.1,
    "cloud: quota error": 0.1,
    "cloud: no capacity": 0.15,
    "cloud: family quota error": 0.1,
    "cloud: bad request": 0.1,
    "cloud: new VM is not listed": 0.8,
    "cloud: dead VM is still listed": 0.8,
    "cloud: strangers are listed": 0.3,
    "cloud: address comes late": 0.5,
    "cloud: slow destroy": 0.6,
    "vm: never boots": 0.5,
    "vm: fails its boot probe": 0.15,
    "vm: fails every start": 0.3,
    "container: a mishap as it starts": 0.8,
    "user: cancels one that runs": 0.5,
    "cloud: busy VM is not listed": 0.6,
    "container: fails to start": 0.3,
    "container: its registry is down": 0.2,
    "container: will not die": 0.4,
    "crunch-run: crashes": 0.2,
    "crunch-run: daemons cannot be probed": 0.1,
}
# These follow from the others, and are only counted.
POSTHUMOUS = [f"{peer}: request outlives its dispatcher" for peer in PEERS]
FAULTS = sorted([*CHANCES, *POSTHUMOUS, *MISHAPS])


class Dice(Random):
    """Each seed leaves many faults out, so that those it has are not drowned by the rest."""

    def __init__(self, seed, diary):
        super().__init__(f"faults {seed}")
        self.fired = Counter()
        self._diary = diary
        self.unlucky_call = self.choice(CALLS_THAT_RACE)
        self._share = self.choice([0.25, 0.5, 0.8])
        self.chances = {
            fault: CHANCES[fault] * self.uniform(0.2, 1) for fault in self._some_of(CHANCES)
        }
        self.mishaps = self._some_of(MISHAPS)

    def strikes(self, fault, **about):
        luck = 6 if about.get("call") == self.unlucky_call else 1
        if fault in self.chances and self.random() < min(luck * self.chances[fault], 0.7):
            self.count(fault, **about)
            return True
        return False

    def count(self, fault, **about):
        self.fired[fault] += 1
        self._diary.note(f"FAULT {fault}", **about)

    def calm(self):
        self.chances = {}

    def _some_of(self, faults):
        return [fault for fault in faults if self.random() < self._share]
