"""python -m tests.faults --seeds N [--first S] [--jobs J]"""

import gc
import signal
import sys
import time
from collections import Counter
from multiprocessing import Pool

import click

from tests.faults.dice import FAULTS
from tests.faults.seeds import ENOUGH_FOR_EVERY_FAULT, run_seed

MAX_CPU_SECONDS = 20


def without_diary(seed):
    """A loop that never yields is interrupted, and so shows as a crash."""
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
    return run_seed(seed)._replace(diary=None)


def _interrupt(number, frame):
    raise RuntimeError(f"this seed has run for {MAX_CPU_SECONDS} s")


@click.command()
@click.option("--seeds", type=click.IntRange(1), required=True, help="1 also prints its log.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="How many processes to use.")
def main(seeds, first, jobs):
    """Runs the dispatcher through seeded faults, and checks its promises."""
    if seeds == 1:
        outcome = run_seed(first)
        print(*outcome.diary.lines(), sep="\n")
        sys.exit(bool(outcome.broken))
    fired, failures, began = Counter(), 0, time.monotonic()
    gc.freeze()  # or each collection would walk every module
    with Pool(jobs) as pool:
        for outcome in pool.imap(without_diary, range(first, first + seeds), chunksize=10):
            fired += outcome.fired
            if outcome.broken:
                failures += 1
                print(f"seed {outcome.seed} breaks {outcome.broken}", flush=True)
    for fault in FAULTS:
        print(f"{fired[fault]:9,} {fault}")
    print(f"{seeds:,} seeds, {fired.total():,} faults, {time.monotonic() - began:.0f} s: ", end="")
    print(f"{failures} failed. To replay one: --seeds 1 --first SEED" if failures else "all passed")
    if seeds >= ENOUGH_FOR_EVERY_FAULT and (idle := [it for it in FAULTS if not fired[it]]):
        sys.exit(f"These never fired: {', '.join(idle)}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
