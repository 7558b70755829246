"""The `dispatch` command."""

from importlib import import_module
from typing import Any

import click

from dispatch.client.connection import ServiceError
from dispatch.client.discovery import BadSetup

# Each command and the module of this package that defines it, in the order of --help.
COMMANDS: dict[str, str] = {
    "demo": "demo",
    "init": "init",
    "serve": "serve",
    "run": "run",
    "submit": "submit",
    "containers": "containers",
    "show": "show",
    "logs": "logs",
    "get": "get",
    "exec": "terminal",
    "wait": "batches",
    "cancel": "batches",
    "retry": "batches",
    "deploy": "services",
    "services": "services",
    "undeploy": "services",
    "cost": "cost",
    "budget": "teams",
    "token": "teams",
    "sizes": "sizes",
    "instances": "instances",
    "ssh": "terminal",
    "hold": "instances",
    "drain": "instances",
    "resume": "instances",
    "backup": "backup",
    "restore": "backup",
    "simulate": "simulate",
    "choose": "choose",
    "destroy": "destroy",
    "cloudtest": "cloudtest",
    "check-config": "check_config",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"dispatch.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ServiceError as error:
            click.echo(f"Error: {error}", err=True)
            raise SystemExit(2 if isinstance(error, BadSetup) else 1) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dispatch-cloud")
def main() -> None:
    """Run queued containers on cloud VMs. To see it work: dispatch demo"""
