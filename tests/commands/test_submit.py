import asyncio
import json

import pytest

from tests.support.programs import free_port

LINES = '{"command": ["sleep", "1.10"], "env": {"V": "no"}}\n{"command": ["é"], "vcpus": 2}\n'
YAML = "# two\n- command: [sleep, 1.10]\n  env: {V: no}\n- command: [é]\n  vcpus: 2\n"


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        f"# two\n{LINES}  # {LINES.splitlines()[0]}",
        "\ufeff" + LINES.replace("\n", "\r\n"),
        "\n " + LINES.replace("\n", "\r\r").rstrip(),
        f"[{LINES.replace(chr(10), ',', 1)}]",
        f"// two\n{LINES}",
        LINES.replace('"1.10"', "1.10"),
        LINES.replace(", ", ",\n  ").replace("{", "{\n"),
        json.dumps([*map(json.loads, LINES.splitlines())], indent="\t"),
        "[{command: [sleep, 1.10], env: {V: no}}, {command: [é], vcpus: 2}]",
        YAML,
        "\ufeff" + YAML.replace("\n", "\r\n"),
    ],
)
async def test_a_file_reads_the_same_however_it_was_saved(user, controller, text):
    result = await user("submit", "-", "--batch", "a&b", input=text.encode())
    first, second = [await controller.record(uuid) for uuid in result.stdout.splitlines()]
    assert (first["command"], first["environment"]) == (["sleep", "1.10"], {"V": "no"})
    assert (second["command"], second["runtime_constraints"]["vcpus"]) == (["é"], 2)
    assert first["batch"] == second["batch"] == "a&b"


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (LINES + '\n{"command": ["x"], "ram": "big"}', "line 4: ram: expected a size"),
        (LINES + '{"command": ', "line 3: not valid JSON"),
        (LINES + '{"ram": "9GB", "command": ["x"], "ram": "1GB"}', "line 3: ram: written twice"),
        ('{"command": ["x"], "env": {"V": "a", "V": "b"}}', "line 1: env.V: written twice"),
        ('[{"command": ["x"]},\n {"command": ["x"],\n  "ram": "big"}]', "line 3: ram: expected"),
        ('{\n "command": ["x"]\n "ram": "1GB"\n}', "line 3: not valid JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("[]", "there is no container in it"),
        (YAML + "  ram: big", "line 6: ram: expected a size"),
        (YAML + "- name: x", "line 6: command: is required"),
        (YAML + "  vcpus: 3", "written twice"),
        (YAML + "- [", "not valid YAML"),
        ("command: [ls]", "expected JSON Lines, or a YAML list"),
        ("", "there is no container in it"),
        (LINES.encode("latin-1"), "line 2: not UTF-8"),
    ],
)
async def test_a_bad_file_is_refused_whole_with_the_place(user, controller, content, fault):
    path = user.directory / "jobs"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    result = await user("submit", path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert str(path) in result.stderr
    assert fault in result.stderr
    assert await controller.uuids() == []


async def test_values_are_taken_as_people_write_them(user, controller):
    text = (
        r"""[{"command": ["\ud83d\ude80"], "env": {"A": true, "B": 0.001}, "time_limit": "2d1h"}]"""
    )
    record = await controller.record((await user("submit", "-", input=text)).stdout.strip())
    assert (record["command"], record["environment"]) == (
        ["\N{ROCKET}"],
        {"A": "true", "B": "0.001"},
    )
    assert record["time_limit"] == 49 * 3600


async def test_a_fault_early_in_a_large_file_is_still_told(user, controller):
    result = await user("submit", "-", input=b'{"command": "true"}\n' * 1_000_000)
    assert result.exit_code == 2
    assert "line 1: command: expected a list" in result.stderr


async def test_a_submission_whose_reply_is_lost_is_sent_again_and_taken_once(user, controller):
    service_port, user.port = user.port, free_port()
    user.configure()
    replies = []

    async def lose_the_first_reply(reader, writer):
        from_service, to_service = await asyncio.open_connection("127.0.0.1", service_port)
        to_service.write(await reader.readuntil(LINES.encode()))
        replies.append(await from_service.readuntil(b"]}"))
        if len(replies) > 1:
            writer.write(replies[-1])
        writer.close()
        to_service.close()

    async with await asyncio.start_server(lose_the_first_reply, "127.0.0.1", user.port):
        result = await user("submit", "-", input=LINES.encode())
    assert len(replies) == 2
    assert result.stdout.split() == await controller.uuids()


async def test_what_cannot_run_is_warned_of_at_once(user):
    gpu = {"Stack": "cuda", "DeviceCount": 1}
    types = {
        "small": {"VCPUs": 2, "RAM": "8GiB", "Price": 0.1},
        "large": {"VCPUs": 8, "RAM": "8GiB", "Price": 3},
        "gpu": {"VCPUs": 64, "RAM": "8GiB", "Price": 9, "GPU": gpu},
    }
    lines = "".join(f'{{"command": ["true"], "vcpus": {it}}}\n' for it in (1, 8, 9))
    async with user.serve(InstanceTypes=types, Dispatch={"MaxPricePerHour": 2}):
        submitted = await user("submit", "-", input=lines)
        detached = await user("run", "--detach", "--vcpus", 9, "true")

    dear, unfit = submitted.stderr.splitlines()
    assert (submitted.exit_code, len(submitted.stdout.split())) == (0, 3)
    assert "line 2: the cheapest type that fits, large, costs $3" in dear
    assert "line 3: no instance type fits 9 vCPUs" in unfit
    assert "gpu is large enough, but is for cuda work only" in unfit
    assert "warning: no instance type fits" in detached.stderr
