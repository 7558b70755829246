"""dispatch simulate, and the workloads that it reads."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from dispatch.cli.containers import WORKLOAD_COLUMNS
from dispatch.cli.simulate import simulate
from dispatch.sim.workload import Row, WorkloadError, parse_workload, read_workload
from tests.sim.test_simulate import EXAMPLES

MENU = EXAMPLES / "aws-menu.yml"
HEADER = ",".join(WORKLOAD_COLUMNS)
CLEAN = f"{HEADER}\n0,30,1,1073741824,0,0,500,align\n5,9,2,1024,0,1,7,\n"
ROWS = [Row(0, 30, 1, 2**30, 0, 0, 500, "align"), Row(5, 9, 2, 1024, 0, 1, 7, "")]


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "work.csv"
    path.write_text(CLEAN)
    return path


def run(*arguments):
    return CliRunner().invoke(simulate, [*map(str, arguments), "--config", MENU])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("30", "30,00") + ";;;;;;;\n\n",
        "March\n\n" + CLEAN.replace(",", "\t").replace("submit_s", " Submit S "),
        CLEAN.replace("1073741824", '"1,073,741,824"').replace("7,\n", "7"),
        "\n".join(",".join(line.split(",")[::-1]) + ",note" for line in CLEAN.splitlines()),
    ],
)
def test_a_spreadsheet_s_copy_reads_the_same(workload, text):
    workload.write_bytes(text.encode())

    assert read_workload(workload) == ROWS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1073741824", "1.07E+09", "line 2: ram_bytes is '1.07E+09'"),
        ("1024", "1.000", "line 3: ram_bytes is '1.000'"),
        ("5,9", "-5,9", "line 3: submit_s is '-5'"),
        ("5,9", "5,9999999999", "line 3: runtime_s is 9999999999: expected at most"),
        ("align", "align,sort", "line 2: 9 cells, where the header has 8"),
        ("align", '"align', "line 2: unexpected end of data"),
        ("vcpus", "cores", "line 1: the header has no column named vcpus"),
        ("5,9", '5,"9,500"', "line 3: runtime_s is '9,500'"),
        ("5,9", "1704067200000,9", "line 3: submit_s is 1704067200000: expected at most"),
        (HEADER, "", "expected a header"),
    ],
)
def test_a_bad_row_is_named(workload, old, new, message):
    workload.write_text(CLEAN.replace(old, new))

    result = run(workload)

    assert result.exit_code == 2
    assert f"{workload}: {message}" in result.stderr


@given(st.sampled_from(["", HEADER + "\n"]), st.text("019,;.\"' \t\r\n\0-\u0663\xb2", max_size=60))
def test_any_text_is_read_or_refused(header, text):
    with suppress(WorkloadError):
        assert all(min(row[:7]) >= 0 for row in parse_workload(header + text).rows)


def test_the_table_and_the_plot(workload, tmp_path):
    result = run(workload, "--plot", tmp_path / "plot.svg", "--policy", "arvados")

    assert "Bill           $0.0224" in result.stdout
    assert "g4dn_xlarge" in result.stdout
    texts = set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {"VMs", "Containers waiting", "Dollars spent"} <= texts


def test_a_workload_with_no_rows_costs_nothing(workload, tmp_path):
    workload.write_text(HEADER)

    figures = json.loads(run(workload, "--json", "--plot", tmp_path / "plot.svg").stdout)

    assert (figures["containers"], figures["bill"], figures["wait"]["p95"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("plot.PNG", "SVG only"), ("work.csv", "overwritten"), ("no/plot.svg", "no such directory")],
)
def test_an_output_that_would_mislead_or_do_harm_is_refused(workload, name, message):
    result = run(workload, "--plot", workload.parent / name)

    assert (result.exit_code, workload.read_text()) == (2, CLEAN)
    assert message in result.stderr


def test_an_arvados_config_with_daemons_needs_no_cluster_and_no_secret(workload, tmp_path):
    cluster = {
        "Services": {"Controller": {"ExternalURL": "https://127.0.0.1:1"}},
        "Containers": {"CloudVMs": {"TimeoutBooting": "10s"}},
        "Dispatch": {
            "Secrets": {"KEY": f"file://{tmp_path}/absent"},
            "Daemons": {"logs": {"Image": "logs", "Command": ["logs"], "Secrets": ["KEY"]}},
        },
    }
    (tmp_path / "site.yml").write_text(json.dumps({"Clusters": {"zzzzz": cluster}}))

    result = run(workload, "--json", "--config", tmp_path / "site.yml")

    figures = json.loads(result.stdout)
    assert (figures["policy"], figures["wait"]["max"]) == ("arvados", 60)


def test_it_repeats_exactly_whatever_the_hash_seed(workload, tmp_path):
    workload.write_text("\n".join((EXAMPLES / "pipelines.csv").read_text().splitlines()[:200]))

    def outputs(seed):
        schedule = tmp_path / f"{seed}.jsonl"
        command = [sys.executable, "-m", "dispatch", "simulate", workload, "--config", MENU]
        figures = subprocess.check_output(
            [*command, "--json", "--schedule", schedule], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        return json.loads(figures), schedule.read_text()

    figures, schedule = outputs("1")

    assert (figures, schedule) == outputs("2")
    assert len(schedule.splitlines()) == 199 + figures["instances"]


def test_a_live_service_s_history_is_a_workload_for_its_own_config(serve, workload):
    service = serve()
    service.submit(
        {"command": ["sleep", "1.6"], "name": "train-1", "gpus": 1, "scratch": "1GB"},
        {"command": ["false"], "name": 'prüfen; "a", b', "vcpus": 0.25, "priority": 7},
        {"command": ["true"], "name": "never-fits", "vcpus": 1000},
        batch="history",
    )
    service.command("wait", "--batch", "history", check=False)

    workload.write_text(service.command("containers", "--all", "--csv").stdout)
    figures = json.loads(service.command("simulate", workload, "--json").stdout)

    train, check = read_workload(workload)
    assert train[2:8] == (1, 256 << 20, 10**9, 1, 500, "train-")
    assert check[2:8] == (1, 256 << 20, 0, 0, 7, 'prüfen; "a", b')
    assert train.submit_s == 0 < train.peak_ram
    assert train.runtime_s >= 2
    assert (figures["containers"], figures["unsatisfiable"], figures["instances"]) == (2, 0, 2)
    assert figures["makespan"] == 60 + max(train.runtime_s, check.runtime_s)
