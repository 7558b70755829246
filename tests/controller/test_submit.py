import asyncio
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatch.controller import admission, auth
from dispatch.controller.errors import BadRequest
from dispatch.controller.spec import OPTIONS
from tests.support.controller import TRUE
from tests.support.settings import make_settings

SUBMIT = "/dispatch/v1/submit"


async def test_a_bare_command_gets_the_defaults(controller):
    record = await controller.record(await controller.submit_one(image=None))
    assert record["runtime_constraints"] == {"vcpus": 1, "ram": 256 * 2**20}
    assert (record["state"], record["priority"], record["retries"]) == ("Queued", 500, 0)


async def test_100000_at_once_get_uuids_in_order(controller):
    first = await controller.submit_one()
    lines = io.BytesIO(b"".join(b'{"command": ["echo", %d]}\n' % n for n in range(100_000)))
    _, reply = await controller.send("POST", SUBMIT, data=lines)
    uuids = [first, *reply["uuids"]]
    assert len(uuids) == 100_001
    assert uuids == sorted(set(uuids))
    assert (await controller.record(uuids[-1]))["command"] == ["echo", "99999"]


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"command": None}, "command: is required"),
        ({"command": "echo hello"}, "command: expected a list of words"),
        ({"command": [""]}, "command: the program's name is empty"),
        ({"command": ["a\0b"]}, "command.0: must not hold a NUL"),
        ({"vcpu": 2}, "vcpu: unknown field; did you mean vcpus?"),
        ({"vcpus": True}, "vcpus: expected a number"),
        ({"vcpus": 0}, "vcpus: expected at least 0.001"),
        ({"vcpus": float("nan")}, "vcpus: expected a finite number"),
        ({"ram": "lots"}, "ram: expected a size"),
        ({"ram": 512}, "ram: expected at least 1MB"),
        ({"priority": 0}, "priority: expected at least 1"),
        ({"priority": 2**63}, "priority: expected less than"),
        ({"gpus": "two"}, "gpus: expected a whole number"),
        ({"port": [70000]}, "port.0: expected a port"),
        ({"env": {"A=B": "x"}}, "env.A=B: expected a variable's name"),
        ({"env": {"V": [1]}}, "env.V: expected text"),
        ({"secret": ["NOPE"]}, "secret: Dispatch.Secrets has no 'NOPE'"),
        ({"mount": ["data:/in"]}, "mount.0: expected two absolute paths"),
        ({"vram": "8GiB"}, "vram: needs gpus"),
        ({"image": "--privileged"}, "image: must not begin with -"),
        ({"time_limit": 30}, "time_limit: expected a duration with its unit"),
        ({"mount": ["/a:/b:z"]}, "mount.0: expected two absolute paths"),
        ({"workdir": "here"}, "workdir: expected an absolute path"),
        ({"user": "--root"}, "user: expected numbers"),
        ({"label": ["K"]}, "label: expected NAME=VALUE"),
        ({"label": {"": "V"}}, "label.: expected a label's name"),
        ({"labels": {"K": "V"}}, "labels: unknown field; did you mean label?"),
        ({"shm": 64}, "shm: expected at least 1MB"),
        ({"pull": "never"}, "pull: expected 'missing' or 'always'"),
        ({"use_entrypoint": True}, "use_entrypoint: RuntimeEngine is process"),
        ({"name": "x" * 2**21}, "longer than 1MiB"),
    ],
)
async def test_one_bad_record_refuses_all_with_its_line_and_field(controller, fields, fault):
    status, reply = await controller.try_submit(TRUE, TRUE | fields, TRUE)
    assert status == 400
    assert reply["errors"][0].startswith(f"line 2: {fault}")
    assert await controller.uuids() == []


@pytest.mark.parametrize("body", [b"", b"\n \n", b"[" * 100_000, b"\xff\xfe", b"{", b"7"])
async def test_what_is_no_list_of_records_is_refused(controller, body):
    assert (await controller.send("POST", SUBMIT, data=body))[0] == 400


@pytest.mark.parametrize(
    ("limit", "words"), [("MAX_CONTAINERS", "containers"), ("MAX_BYTES", "MiB")]
)
async def test_a_submission_past_a_limit_is_refused(controller, monkeypatch, limit, words):
    monkeypatch.setattr(admission, limit, 100)
    _, reply = await controller.try_submit(*[TRUE] * 101)
    assert words in reply["errors"][0]


async def test_a_submission_sent_again_with_its_key_is_taken_once(open_controller):
    keyed = {"headers": {"Idempotency-Key": "k"}}
    async with open_controller() as controller:
        first, second = await asyncio.gather(
            *(controller.submit(TRUE, TRUE, **keyed) for _ in "12")
        )
    async with open_controller() as controller:
        assert await controller.submit(TRUE, TRUE, **keyed) == first == second
        assert (await controller.try_submit(TRUE, **keyed))[0] == 422
        assert await controller.uuids() == first


async def test_an_image_is_needed_where_the_engine_needs_one(open_controller):
    async with open_controller(Containers={"RuntimeEngine": "podman"}) as controller:
        _, reply = await controller.try_submit(TRUE | {"image": "busybox"}, TRUE)
    assert reply["errors"] == ["line 2: image: needed, since RuntimeEngine is podman"]


async def test_a_secret_added_while_it_runs_may_be_asked_for(open_controller):
    settings = make_settings()
    async with open_controller(reloaded=lambda: settings) as controller:
        assert (await controller.try_submit(TRUE | {"secret": "NEW"}))[0] == 400
        settings = make_settings(Dispatch={"Secrets": {"NEW": "hush"}})
        assert (await controller.try_submit(TRUE | {"secret": "NEW"}))[0] == 200


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("1GiB"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


FIELDS = ["command", *(option.written for option in OPTIONS)]
SETTINGS = make_settings()


@given(st.dictionaries(st.sampled_from(FIELDS), ANY_JSON, max_size=2))
def test_any_record_is_either_understood_or_refused_by_field(fields):
    try:
        spec = admission.parse_spec(TRUE | fields, SETTINGS, auth.ROOT)
    except BadRequest as error:
        assert all(fault.startswith(tuple(fields)) for fault in error.args)
    else:
        assert spec.record()["runtime_constraints"]["vcpus"] > 0
