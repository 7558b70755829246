"""Metric families in Prometheus's text form, and in the JSON form of its protobuf."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from math import ceil
from typing import Any, Literal, NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from dispatch.model.turns import in_turns
from dispatch.pool.stats import Durations

QUANTILES = (0.5, 0.9, 0.95, 0.99)


class Family(NamedTuple):
    kind: Literal["gauge", "counter", "summary"]
    name: str
    help: str
    values: float | Durations | Mapping[Any, float | Durations]  # by one label's value, or a tuple
    labels: tuple[str, ...] = ()

    def series(self) -> Iterator[tuple[dict[str, str], float | Durations]]:
        values = self.values if isinstance(self.values, Mapping) else {(): self.values}
        for key, value in values.items():
            texts = map(str, key if isinstance(key, tuple) else (key,))
            yield dict(sorted(zip(self.labels, texts, strict=True))), value


async def gather_families(prefix: str, *groups: Iterable[Family]) -> list[Family]:
    """Other tasks run between the families, since computing one may take a scan of the pool."""
    turns = in_turns(chain(*groups), at_once=1)
    return [family._replace(name=f"{prefix}_{family.name}") async for [family] in turns]


@dataclass
class _Collected(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def as_text(families: Iterable[Family]) -> bytes:
    # The library adds _total to a counter's name, and most of Arvados's counters have none.
    text = generate_latest(_Collected([*map(_sampled, families)]))
    return text.replace(b" untyped\n", b" counter\n")


def _sampled(family: Family) -> Metric:
    name = family.name
    metric = Metric(name, family.help, "unknown" if family.kind == "counter" else family.kind)
    for labels, value in family.series():
        if isinstance(value, Durations):
            for quantile, seconds in _quantiles(value):
                metric.add_sample(name, labels | {"quantile": str(quantile)}, float(seconds))
            metric.add_sample(f"{name}_sum", labels, value.total)
            metric.add_sample(f"{name}_count", labels, value.count)
        else:
            metric.add_sample(name, labels, value)
    return metric


def as_json(families: Iterable[Family]) -> list[dict[str, Any]]:
    return [
        {
            "name": family.name,
            "help": family.help,
            "type": family.kind.upper(),
            "metric": [_metric(family.kind, *series) for series in family.series()],
        }
        for family in families
    ]


def _metric(kind: str, labels: Mapping[str, str], value: float | Durations) -> dict[str, Any]:
    pairs = [{"name": name, "value": text} for name, text in labels.items()]
    body: dict[str, Any] = {"value": value}
    if isinstance(value, Durations):
        body = {
            "sampleCount": str(value.count),  # protobuf writes 64-bit integers as strings
            "sampleSum": value.total,
            "quantile": [{"quantile": at, "value": seconds} for at, seconds in _quantiles(value)],
        }
    return ({"label": pairs} if pairs else {}) | {kind: body}


def _quantiles(durations: Durations) -> list[tuple[float, float | str]]:
    ordered = sorted(durations.recent)
    return [(at, ordered[ceil(at * len(ordered)) - 1] if ordered else "NaN") for at in QUANTILES]
