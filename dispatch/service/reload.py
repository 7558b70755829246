"""What SIGHUP changes: the daemons and the secrets."""

import structlog

from dispatch.config.errors import ConfigError
from dispatch.config.load import load_settings
from dispatch.config.servable import check_servable
from dispatch.config.settings import Settings

log = structlog.get_logger()

RELOADED = {"daemons", "secrets"}


def reloaded(current: Settings) -> Settings | None:
    """`current`, with those two as its files now have them; None if the files have faults."""
    try:
        written = load_settings(current.sources)
        settings = _with_reloaded_keys(current, written)
        check_servable(settings)
    except ConfigError as error:
        log.error("configuration not reloaded", Faults=[str(fault) for fault in error.faults])
        return None
    if written.model_dump() != settings.model_dump():
        log.warning("only Dispatch.Daemons and Dispatch.Secrets are reloaded: restart for the rest")
    return settings


def _with_reloaded_keys(current: Settings, written: Settings) -> Settings:
    changes = {name: getattr(written.dispatch, name) for name in RELOADED}
    fields = {name: getattr(current, name) for name in Settings.model_fields}
    fields |= {
        "dispatch": current.dispatch.model_copy(update=changes),
        "locations": written.locations,
    }
    # Not model_copy, which would also copy what was derived from the old values.
    return Settings.model_construct(**fields)
