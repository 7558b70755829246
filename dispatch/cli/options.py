"""What several commands take: --config, and amounts of money."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click


class Dollars(click.ParamType[float]):
    name = "dollars"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        amount = 0.0
        with suppress(ValueError):
            amount = float(str(value).strip().removeprefix("$"))
        if not 0 < amount <= 10**9:
            self.fail("expected dollars above 0, such as 25 or 0.50", param, ctx)
        return amount


def with_given_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    """As with_settings, for a command that must not pick up a site's configuration unasked."""
    return with_settings(command, search=False)


def with_settings(command: Callable[..., Any], search: bool = True) -> Callable[..., Any]:
    """Passes `settings`. A ConfigError, from loading or from the command, exits with status 2."""

    @click.option(
        "--config",
        "-config",
        "config_files",
        metavar="FILE",
        multiple=True,
        type=click.Path(path_type=Path, readable=False),
        help="A configuration file. If repeated, later files override earlier ones.",
    )
    @wraps(command)
    def run(*args: Any, config_files: tuple[Path, ...], **kwargs: Any) -> Any:
        from dispatch.config.load import ConfigError, default_paths, load_settings

        # Importing asyncssh would print these, about a key type that we never make.
        warnings.filterwarnings("ignore", message="DSA is deprecated")
        try:
            paths = config_files or (default_paths() if search else [])
            return command(*args, settings=load_settings(paths), **kwargs)
        except ConfigError as error:
            click.echo(error, err=True)
            raise SystemExit(2) from None

    return run
