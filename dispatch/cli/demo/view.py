"""What the demo shows while it runs."""

from collections import Counter

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dispatch.cli.display import counted, dollars, plain
from dispatch.cli.progress import Counts
from dispatch.pool.instance import Instance
from dispatch.scheduler.dispatcher import Dispatcher

BAR = 16
COLOURS = {"train": "magenta", "compress": "cyan", "primes": "green"}


def summary(dispatcher: Dispatcher, counts: Counts) -> str:
    return (
        f"{counts.waiting} waiting, {counts.running} running, {counts.ended} done; "
        f"{counted(len(dispatcher.pool.instances), 'VM')}, {dollars(dispatcher.pool.spent())} spent"
    )


def picture(dispatcher: Dispatcher, counts: Counts) -> RenderableType:
    table = Table("VM", "TYPE", "STATE", "vCPUs", "GPUs", "CONTAINERS", box=None, pad_edge=False)
    for instance in dispatcher.pool.instances.values():
        gpus = instance.type.gpus.count
        table.add_row(
            instance.id or "(ordered)",
            Text(plain(instance.type.name)),
            instance.worker_state.value,
            _bar(dispatcher, instance),
            f"{gpus - len(instance.free_gpus)}/{gpus}" if gpus else "",
            str(len(instance.live_runs)),
        )
    scheduler = dispatcher.scheduler
    waiting = (uuid for uuid in dispatcher.mirror.entries if scheduler.phase(uuid) == "waiting")
    reasons = Counter(filter(None, map(scheduler.explain, waiting)))
    lines = [Text(f"{count:3}  {plain(why)}", "dim") for why, count in reasons.most_common(3)]
    return Group(table, "", Text(summary(dispatcher, counts), "bold"), *lines)


def _bar(dispatcher: Dispatcher, instance: Instance) -> Text:
    bar, used, whole = Text(), 0, instance.type.vcpus * 1000
    for run in instance.live_runs:
        entry = dispatcher.mirror.entries.get(run.uuid)
        used += run.process.claim.millicores if run.process.claim else 0
        colour = COLOURS.get(entry.container.batch if entry else "", "yellow")
        bar.append("█" * (BAR * used // whole - len(bar)), colour)
    bar.append("·" * (BAR - len(bar)), "dim")
    return bar.append(f" {used // 1000}/{whole // 1000}")
