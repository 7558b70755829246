"""A raw, comma-separated Nextflow trace as a workload for `dispatch simulate`.

python -m benchmarks.nextflow TRACE.csv > WORKLOAD.csv
"""

import csv
import sys

import click

from benchmarks.workloads import write
from dispatch.sim.workload import Row


@click.command()
@click.argument("trace", type=click.File())
def main(trace) -> None:
    tasks = [task for task in csv.DictReader(trace) if task["status"] == "COMPLETED"]
    first = min(int(task["submit"]) for task in tasks)
    rows = [
        Row(
            submit_s=(int(task["submit"]) - first) // 1000,
            runtime_s=max(round(int(task["realtime"]) / 1000), 1),
            vcpus=int(task["cpus"]),
            ram_bytes=int(task["memory"]),
            scratch_bytes=0,
            gpus=0,
            priority=500,
            kind=task["process"],
        )
        for task in tasks
    ]
    write(rows, sys.stdout)


if __name__ == "__main__":
    main()
