"""python -m tests.faults --seeds N [--first S] [--jobs J] [--services]"""

import gc
import signal
import sys
import time
from collections import Counter
from functools import partial
from multiprocessing import Pool

import click

from tests.faults import services
from tests.faults.dice import FAULTS
from tests.faults.seeds import ENOUGH_FOR_EVERY_FAULT, run_seed

MAX_CPU_SECONDS = 20


def without_diary(run, seed):
    """A loop that never yields is interrupted, and so shows as a crash."""
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
    return run(seed)._replace(diary=None)


def _interrupt(number, frame):
    raise RuntimeError(f"this seed has run for {MAX_CPU_SECONDS} s")


@click.command()
@click.option("--seeds", type=click.IntRange(1), required=True, help="1 also prints its log.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="How many processes to use.")
@click.option("--services", "with_services", is_flag=True, help="Deploy services as well.")
def main(seeds, first, jobs, with_services):
    """Runs the dispatcher through seeded faults, and checks its promises."""
    run = services.run_seed if with_services else run_seed
    if seeds == 1:
        outcome = run(first)
        print(*outcome.diary.lines(), sep="\n")
        sys.exit(bool(outcome.broken))
    fired, failures, began = Counter(), 0, time.monotonic()
    gc.freeze()  # or each collection would walk every module
    with Pool(jobs) as pool:
        for outcome in pool.imap(
            partial(without_diary, run), range(first, first + seeds), chunksize=10
        ):
            fired += outcome.fired
            if outcome.broken:
                failures += 1
                print(f"seed {outcome.seed} breaks {outcome.broken}", flush=True)
    for fault in sorted({*FAULTS, *fired}):
        print(f"{fired[fault]:9,} {fault}")
    print(f"{seeds:,} seeds, {fired.total():,} faults, {time.monotonic() - began:.0f} s: ", end="")
    print(f"{failures} failed. To replay one: --seeds 1 --first SEED" if failures else "all passed")
    is_enough = seeds >= ENOUGH_FOR_EVERY_FAULT and not with_services  # those have no Arvados
    if is_enough and (idle := [it for it in FAULTS if not fired[it]]):
        sys.exit(f"These never fired: {', '.join(idle)}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
