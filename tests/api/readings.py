"""Metrics as a scraper reads them."""

import re

from dispatch.api.arvados_metrics import arvados_metrics
from dispatch.api.exposition import as_text
from dispatch.api.own_metrics import own_metrics
from dispatch.pool.stats import Durations

PREFIX = "arvados_dispatchcloud_"


async def exposition(world):
    dispatcher = world.dispatcher
    families = [*await arvados_metrics(dispatcher), *await own_metrics(dispatcher, Durations())]
    return as_text(families).decode()


async def readings(world):
    """Each value by its series as it is written, less PREFIX."""
    lines = (await exposition(world)).splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {series.removeprefix(PREFIX): float(value) for series, value in samples}


def types_in(text):
    return dict(re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE))
