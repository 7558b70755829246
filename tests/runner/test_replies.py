"""What a VM says is not trusted."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatch.backends.native.runner_messages import MAX_ENTRIES, read_output, read_report
from dispatch.model.host import HostUnreachable
from dispatch.runner.wire import Decoder, encode

PROCESS = {"attempt": ["zzzzz-dz642-1", 1], "phase": "exited", "ending": {"cause": "exit"}}
DAEMON = {"name": "logs", "version": "1", "claim": {}, "ready": True}
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    "change",
    [
        {"attempt": ["../x", 1]},
        {"phase": "sleeping"},
        {"phase": "running"},
        {"ending": None},
        {"ending": {"cause": "exit", "exit_code": 2**70}},
        {"seconds": float("nan")},
        {"seconds": -1},
        {"output_size": 10**400},
        {"claim": {"ram": -1}},
        {"claim": {"ports": [[70000, "tcp"]]}},
    ],
)
def test_a_report_with_an_impossible_process_is_refused(change):
    assert read_report({"processes": [PROCESS]}).processes
    with pytest.raises(HostUnreachable, match="report cannot be read"):
        read_report({"processes": [PROCESS | change]})


@pytest.mark.parametrize(("count", "why"), [(2, "twice"), (MAX_ENTRIES + 1, "more than")])
def test_a_report_with_repeated_or_too_many_entries_is_refused(count, why):
    with pytest.raises(HostUnreachable, match=why):
        read_report({"processes": [PROCESS] * count})


def test_text_in_a_report_is_truncated_and_made_printable():
    words = "\x1b[2J\n\ud800" + "x" * 10**6
    process = PROCESS | {"ending": {"cause": "exit", "detail": words}}
    report = read_report(
        {"processes": [process], "daemons": [DAEMON | {"detail": words}], "broken": words}
    )
    for text in (report.broken, report.processes[0].ending.detail, report.daemons[0].detail):
        assert text.isprintable() and 0 < len(text) < 1100


@given(st.sampled_from([*PROCESS, *DAEMON, "seconds", "output_size", "detail"]), anything)
def test_any_value_is_read_or_refused(key, value):
    for reply in (
        value,
        {"processes": [PROCESS | {key: value}]},
        {"daemons": [DAEMON | {key: value}]},
    ):
        with suppress(HostUnreachable):
            assert all(each.seconds >= 0 for each in read_report(reply).processes)
    with suppress(HostUnreachable):
        assert isinstance(read_output({"data": value, "switches": [value]}).data, bytes)


@given(st.lists(st.dictionaries(st.text(), st.text(), max_size=2), max_size=4), st.integers(1, 9))
def test_messages_are_the_same_however_the_stream_is_cut(messages, size):
    stream, decoder = b"".join(map(encode, messages)), Decoder()
    pieces = [stream[start : start + size] for start in range(0, len(stream), size)]
    assert [message for piece in pieces for message in decoder.feed(piece)] == messages


@pytest.mark.parametrize(
    "script",
    ["echo Welcome", "echo '{\"id\": []}'", "cat /dev/zero", "printf '%100000s\\n' | tr ' ' '['"],
)
async def test_a_session_that_talks_nonsense_is_dropped(vm, script):
    vm.install("python3", f"{script}; exec cat")
    with pytest.raises(HostUnreachable, match="something other than replies"):
        await vm.host.probe()
