"""The two streams of an attempt, and what is kept of long output."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatch.model.printed import Printed
from dispatch.runner import output
from dispatch.runner.output import CappedOutput, read_switches

SCRIPT = "echo out; echo err >&2; echo more > /dev/stdout"


class Kept:
    """A CappedOutput with small limits, on a clock of its own."""

    def __init__(self, directory, monkeypatch):
        self.now = 0.0
        for name, value in {
            "HEAD": 10,
            "TAIL": 2000,
            "LIVE_GROWTH": 100,
            "MIN_LIVE_PART": 100,
        }.items():
            monkeypatch.setattr(output, name, value)
        monkeypatch.setattr(output, "time", self)
        self._files = directory / "log", directory / "switches"
        self.output = CappedOutput(*self._files)

    def monotonic(self):
        return self.now

    def print(self, data, seconds=0, stderr=False):
        self.output.write(data, stderr)
        self.now += seconds
        self.output.catch_up()

    def read(self, stream=None):
        data = self._files[0].read_bytes()
        return Printed(data, read_switches(self._files[1], 0, len(data))).only(stream)


@pytest.fixture
def kept(tmp_path, monkeypatch):
    return Kept(tmp_path, monkeypatch)


def test_past_the_head_slow_output_stays_live_and_whole(kept):
    for number in range(100):
        kept.print(b"%d\n" % number, seconds=2, stderr=number % 2 == 1)
        assert kept.read().endswith(b"%d\n" % number)
    kept.output.finish()

    assert kept.read("stderr").split() == [b"%d" % it for it in range(1, 100, 2)]
    assert not kept.output.was_cut


def test_a_flood_stays_live_at_a_bounded_cost_and_every_byte_is_accounted_for(kept):
    for _ in range(10_000):
        kept.print(b"x" * 5000, seconds=1)
    kept.print(b"latest", seconds=300)
    assert kept.read().endswith(b"latest")
    kept.print(b"x" * 5000)
    kept.output.finish()

    left_out = sum(map(int, re.findall(rb"(\d+) bytes left out", kept.read("stderr"))))
    assert left_out + len(kept.read("stdout")) == 10_001 * 5000 + len("latest")
    assert len(kept.read()) < 10 + 2 * 2000 + 100 * 102 + 100
    assert kept.output.was_cut


def test_the_end_is_kept_whole_though_the_live_tail_left_some_of_it_out(kept):
    kept.print(b"a" * 3000, seconds=2)
    kept.print(b"b" * 3000, seconds=100)
    kept.output.finish()

    assert kept.read().endswith(b"with nothing left out]\n" + b"b" * 2000)


@given(st.lists(st.lists(st.text("oe", max_size=3))), st.integers(0, 9), st.integers(0, 9))
def test_each_byte_keeps_its_stream_however_it_is_joined_and_cut(chunks, start, size):
    def printed(runs):
        data = "".join(runs)
        changes = (at for at, it in enumerate(data) if it != f"o{data}"[at])
        return Printed(data.encode(), tuple(changes))

    part = Printed.joined(map(printed, chunks)).cut(start, start + size)

    assert part.only("stdout") == part.data.replace(b"e", b"")
    assert part.only("stderr") == part.data.replace(b"o", b"")


async def test_a_container_engine_keeps_the_streams_apart(make_vm, engine, small):
    vm = make_vm(engine=engine.name)
    attempt = await vm.start(SCRIPT, request=small)
    await vm.ending(attempt)

    printed = await vm.host.output(attempt, 0)

    assert (printed.only("stdout"), printed.only("stderr")) == (b"out\nmore\n", b"err\n")
