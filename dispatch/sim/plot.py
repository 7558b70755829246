"""A schedule as an SVG picture: VMs, waiting containers and spend, over one axis of time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import floor, log10

from dispatch.model.units import format_duration
from dispatch.sim.schedule import Schedule

WIDTH, LEFT, TOP = 860, 70, 80  # of a panel, in pixels
HEIGHT, GAP = 150, 50
_TIME_STEPS = (10, 30, 60, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)
_TICKS = 8

Steps = list[tuple[int, float]]  # (second, the level from then on)


def plot(schedule: Schedule) -> str:
    rentals, rows = schedule.rentals, schedule.rows
    begin = min((it.ordered for it in rentals), default=0)
    begin = min([begin, *(rows[it.row].submit_s for it in schedule.placements)])
    end = max((it.ordered + it.billed_seconds for it in rentals), default=begin + 60)
    moments = [begin + (end - begin) * x / WIDTH for x in range(WIDTH + 1)]
    vms = _steps((it.ordered, it.destroyed, 1) for it in rentals)
    waiting = _steps((rows[it.row].submit_s, it.start, 1) for it in schedule.first_attempts)
    rate = _steps((it.ordered, it.ordered + it.billed_seconds, it.type.price) for it in rentals)
    panels = [
        ("VMs", "#2a6fb0", _peaks(vms, moments)),
        ("Containers waiting", "#c9622b", _peaks(waiting, moments)),
        ("Dollars spent", "#2e8455", [total / 3600 for total in _integral(rate, moments)]),
    ]
    waits = schedule.waits
    title = (
        f"Simulated under {schedule.policy}: {len(schedule.first_attempts):,} containers, "
        f"${schedule.bill:,.2f}, mean wait {waits.mean:.1f} s, p95 {waits.p95} s"
    )
    size = f'width="{LEFT + WIDTH + 30}" height="{TOP + len(panels) * (HEIGHT + GAP)}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<title>{title}</title><rect {size} fill="white"/>',
        f'<text x="{LEFT}" y="32" font-size="17">{title}</text>',
    ]
    for number, (name, colour, values) in enumerate(panels):
        parts.append(f'<g transform="translate({LEFT} {TOP + number * (HEIGHT + GAP)})">')
        parts += [*_panel(name, colour, values), *_time_axis(end - begin), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _steps(spans: Iterable[tuple[int, int, float]]) -> Steps:
    """A step function: the sum of amounts that each apply over an interval."""
    changes: defaultdict[int, float] = defaultdict(float)
    for since, until, amount in spans:
        changes[since] += amount
        changes[until] -= amount
    level = 0.0
    return [(second, level := level + changes[second]) for second in sorted(changes)]


def _peaks(steps: Steps, moments: list[float]) -> list[float]:
    """The maximum between each sample and the previous one, so that short bursts still show."""
    peaks, level, ahead = [], 0.0, steps[::-1]
    for moment in moments:
        peak = level
        while ahead and ahead[-1][0] <= moment:
            level = ahead.pop()[1]
            peak = max(peak, level)
        peaks.append(peak)
    return peaks


def _integral(steps: Steps, moments: list[float]) -> Iterator[float]:
    total, level, since, ahead = 0.0, 0.0, 0, steps[::-1]
    for moment in moments:
        while ahead and ahead[-1][0] <= moment:
            total += level * (ahead[-1][0] - since)
            since, level = ahead.pop()
        yield total + level * (moment - since)


def _panel(name: str, colour: str, values: list[float]) -> Iterator[str]:
    highest = max(values) or 1
    unit = 10.0 ** floor(log10(highest))
    top = next(unit * factor for factor in (1, 2, 4, 6, 8, 10, 20) if unit * factor >= highest)
    yield f'<text y="-10" font-weight="bold" fill="{colour}">{name}</text>'
    for level in (0, top / 2, top):
        y = HEIGHT * (1 - level / top)
        yield f'<path d="M0 {y:g}H{WIDTH}" stroke="#ddd"/>'
        yield f'<text x="-8" y="{y + 4:g}" text-anchor="end">{level:,g}</text>'
    points = " ".join(f"{x},{HEIGHT * (1 - value / top):.1f}" for x, value in enumerate(values))
    yield f'<polygon points="0,{HEIGHT} {points} {WIDTH},{HEIGHT}" fill="{colour}" opacity=".2"/>'
    yield f'<polyline points="{points}" fill="none" stroke="{colour}"/>'


def _time_axis(seconds: int) -> Iterator[str]:
    days = (seconds // _TICKS // 86400 + 1) * 86400
    step = next((step for step in _TIME_STEPS if step * _TICKS >= seconds), days)
    for second in range(0, seconds + 1, step):
        x, label = WIDTH * second / seconds, format_duration(second)
        yield f'<path d="M{x:.1f} {HEIGHT}v4" stroke="#888"/>'
        yield f'<text x="{x:.1f}" y="{HEIGHT + 17}" text-anchor="middle">{label}</text>'
