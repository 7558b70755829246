"""Nextflow traces, and sizing in a simulation."""

import json
from contextlib import suppress

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from dispatch.cli.simulate import simulate
from dispatch.sim.workload import Row, WorkloadError, parse_workload

GIB = 2**30
RAW = """\
task_id,name,status,cpus,memory,submit,realtime,%cpu,peak_rss
1,QC:TRIM (a),CACHED,1,1073741824,1600000000000,5000,50.0,1024
2,QC:TRIM (b, 2),COMPLETED,2,6442450944,1704067201900,3723000,98.5,3670016
3,ALIGN,FAILED,4,1073741824,1704067200000,-,-,-
4,ALIGN,COMPLETED,4,1073741824,1704067200950,0,-,-
"""
HUMAN = """\
task_id|name|status|cpus|memory|submit|realtime|%cpu|peak_rss
1|QC:TRIM (a)|CACHED|1|1 GB|2020-09-13 12:26:40.000|5s|50.0%|1 KB
2|QC:TRIM (b, 2)|COMPLETED|2|6 GB|2024-01-01 00:00:01.900|1h 2m 3s|98.5%|3.5 MB
3|ALIGN|FAILED|4|1 GB|2024-01-01 00:00:00.000|-|-|-
4|ALIGN|COMPLETED|4|1 GB|2024-01-01 00:00:00.950|12ms|-|-
""".replace("|", "\t")
ROWS = [
    Row(0, 3723, 2, 6 * GIB, kind="QC:TRIM", peak_ram=3670016, cpu_seconds=3667.155),
    Row(0, 1, 4, GIB, kind="ALIGN"),
]


def run(*arguments):
    return CliRunner().invoke(simulate, list(map(str, arguments)))


def trace(path, *tasks):
    """Each task is (second of submission, %cpu, GiB used). It asks for 4 vCPUs and 16GiB."""
    lines = [f"X,4,16 GB,{at * 1000},600000,{cpu},{peak} GB\n" for at, cpu, peak in tasks]
    path.write_text("process,cpus,memory,submit,realtime,%cpu,peak_rss\n" + "".join(lines))
    return path


@pytest.mark.parametrize(
    "text",
    [
        RAW,
        HUMAN,
        HUMAN.replace("98.5", "98,5").replace("3.5 MB", "3,5\xa0MB").replace("\n", "\r\n\r\n"),
        HUMAN.replace("\t", ";").replace("COMPLETED", "Completed").replace("status", "Status"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(text):
    notes = ["only completed tasks count, which leaves out 1 cached, 1 failed"]

    assert parse_workload(text) == (ROWS, True, notes)


def test_with_the_default_columns_a_task_asks_for_what_it_used():
    rows, _, notes = parse_workload(
        "task_id\thash\tnative_id\tname\tstatus\texit\tsubmit\tduration\trealtime\t%cpu\tpeak_rss"
        "\tpeak_vmem\trchar\twchar\n1\tab/cd\t7\tSORT (1)\tCOMPLETED\t0\t2024-01-01 00:00:00.000"
        "\t2d\t1d 1.6s\t210.0%\t3.1 MB\t9 MB\t0\t0\n"
    )

    assert rows[0][:8] == (0, 86402, 3, 4 << 20, 0, 0, 500, "SORT")
    assert "trace.fields" in notes[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3.5 MB", "3.5 XB", "line 3: peak_rss is '3.5 XB'"),
        ("1h 2m 3s", "1:02:03", "line 3: realtime is '1:02:03'"),
        ("2024-01-01 00:00:01.900", "1/1/24 0:00", "line 3: submit is '1/1/24 0:00'"),
        ("2024-01-01 00:00:01.900", "2044-01-01", "row 1 is submitted over"),
        ("FAILED", "DONE", "line 4: status is 'DONE'"),
        ("\t12ms\t-\t-", "", "line 5: 6 cells, where the header has 9"),
        ("realtime", "time", "no column named realtime or duration"),
        ("COMPLETED", "CACHED", "no task in it is COMPLETED: it has 3 cached, 1 failed"),
    ],
)
def test_a_fault_in_a_trace_is_named(old, new, message):
    with pytest.raises(WorkloadError, match=message):
        parse_workload(HUMAN.replace(old, new))


@given(st.integers(0, 8), st.text("019.,- msGB%:e\u0663", max_size=12))
def test_any_cell_of_a_trace_is_read_or_refused(column, cell):
    header, _, line, *_ = HUMAN.splitlines()
    cells = line.split("\t")
    cells[column] = cell
    with suppress(WorkloadError):
        rows = parse_workload(header + "\n" + "\t".join(cells)).rows
        assert all(min(row[1:4]) > 0 for row in rows)


def test_our_own_csv_takes_unix_times_fractions_and_few_columns():
    rows, _, notes = parse_workload(
        "submit_s,runtime_s,vcpus,ram_bytes,kind\n"
        "1704067210.75,0.2,1,1024,bwa mem\n1704067200.5,89.600,1,1024,bwa\xa0mem\u200b\n"
    )

    assert rows == [Row(10, 1, 1, 1024, kind="bwa mem"), Row(0, 90, 1, 1024, kind="bwa mem")]
    assert "there is no column named gpus, so it is 0 in every row" in notes


def test_too_few_vcpus_slow_a_task_and_too_little_ram_runs_it_twice(tmp_path):
    lessons = trace(tmp_path / "lessons.txt", *[(0, 100, 1)] * 5)
    work = trace(tmp_path / "work.txt", (0, 150, 1), (0, 100, 9))
    options = ["--learn-from", lessons, "--boot-time", "2m", "--schedule", tmp_path / "out"]

    figures = json.loads(run(work, "--json", *options).stdout)

    lines = map(json.loads, (tmp_path / "out").read_text().splitlines())
    attempts = sorted(
        (it["row"], it["vcpus"], it["ram"], it["seconds"]) for it in lines if "row" in it
    )
    assert attempts == [(0, 1, 2 * GIB, 900), (1, 1, 2 * GIB, 600), (1, 4, 16 * GIB, 600)]
    assert (figures["run_seconds"], figures["wait"]["max"]) == (2100, 120)


def test_with_no_config_a_trace_is_priced_on_a_real_menu_in_three_ways(tmp_path):
    result = run(trace(tmp_path / "trace.txt", *[(900 * n, 90, 1) for n in range(9)]))

    *_, baseline, pack, sized = (line.partition("$") for line in result.stdout.splitlines())
    assert [it[0].strip() for it in (baseline, pack, sized)] == [
        "arvados",
        "pack",
        "pack with RightSize",
    ]
    assert float(sized[2].split()[0]) < 0.7 * float(pack[2].split()[0])
    assert "r6i_xlarge" in result.stdout
