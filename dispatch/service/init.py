"""The steps of `dispatch init`: read the account, ask, create what is missing, write the file."""

import asyncio
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from ipaddress import IPv4Network
from pathlib import Path
from typing import NoReturn

from dispatch.cloud.drivers import open_account
from dispatch.cloud.setup import config_file
from dispatch.cloud.setup.account import Account, Network, Plan
from dispatch.cloud.setup.menu import Menu, choose_menu
from dispatch.config.driver_parameters import DriverParameters
from dispatch.config.errors import ConfigError, Fault, Location
from dispatch.config.load import load_settings, parse_settings

DEFAULT_MAX_PRICE = 5.0


class InitError(Exception):
    """The account cannot give a config that works."""


@dataclass(frozen=True, slots=True)
class Initializer:
    """Raises ConfigError, CloudError or InitError, and then leaves the file as it was."""

    path: Path
    ssh_from: Sequence[IPv4Network]
    gpus: bool | None  # None: as the menu is now
    confirm: Callable[[list[str]], None]  # raises to refuse the changes
    note: Callable[[str], None]

    def create(self, driver: str, parameters: DriverParameters, max_price: float) -> Menu:
        if os.path.lexists(self.path):
            self._refuse("exists: update its menu with --refresh, or name another with --config")
        if not os.access(self.path.absolute().parent, os.W_OK):
            self._refuse("cannot be written: its directory is missing or read-only")
        with closing(open_account(driver, parameters)) as account:
            menu = self._menu(account, max_price, bool(self.gpus))
            network = self._set_up(account)
        keys = {"Endpoint": parameters.endpoint} if parameters.endpoint else {}
        text = config_file.new_config(
            driver, account.image, {**network.parameters, **keys}, max_price
        )
        self._write(config_file.with_menu(text, menu.offerings, account.gpu_image))
        return menu

    def refresh(self) -> Menu:
        before, text = load_settings([self.path]), self._read()
        cloud_vms = before.containers.cloud_vms
        if not (lines := config_file.menu_lines(text)) or cloud_vms.driver == "loopback":
            marks = f"'{config_file.BEGIN}' and '{config_file.END}'"
            self._refuse(f"has no cloud's menu to refresh, between the lines {marks}")
        ours = {
            name: entry.named(name)
            for name, entry in before.type_entries.items()
            if before.locations.written["InstanceTypes", name].line in lines
        }
        users_own = before.type_entries.keys() - ours.keys()
        gpus = any(it.gpus.count for it in ours.values()) if self.gpus is None else self.gpus
        with closing(open_account(cloud_vms.driver, cloud_vms.driver_parameters)) as account:
            menu = self._menu(account, before.dispatch.max_price_per_hour, gpus)
            if self.ssh_from:
                self._set_up(account)
        offerings = [it for it in menu.offerings if it.type.name not in users_own]
        self._write(config_file.with_menu(text, offerings, account.gpu_image))
        if gone := ours.keys() - {it.type.name for it in offerings}:
            self.note(f"no longer on the menu: {', '.join(sorted(gone))}")
        return replace(menu, offerings=offerings)

    def _menu(self, account: Account, max_price: float, gpus: bool) -> Menu:
        self.note("reading the region's types, prices and quotas")
        catalog = asyncio.run(account.catalog())
        menu = choose_menu(catalog, max_price, gpus)
        if not menu.offerings:
            limits = "; ".join(menu.left_out)
            raise InitError(
                f"every type is ruled out, by {limits}"
                if limits
                else "the cloud lists no type with a price in this region: check its name"
            )
        if not catalog.quotas:
            self.note("cannot read the quotas, so some of these types may be refused")
        if gpus and not any(offering.type.gpus.count for offering in menu.offerings):
            self.note("no GPU type can be had")
        return menu

    def _set_up(self, account: Account) -> Network:
        network = asyncio.run(account.set_up(self.ssh_from, plan := Plan()))
        if plan.waiting:
            self.confirm(plan.waiting)
            network = asyncio.run(
                account.set_up(self.ssh_from, plan := Plan(approved=plan.waiting))
            )
        if plan.waiting:
            raise InitError(f"the account has changed, and lacks {plan.waiting[0]}: try again")
        if not network.admits_ssh:
            self.note(
                "no firewall rule lets dispatch reach its VMs yet: add one with "
                "`dispatch init --refresh --ssh-from CIDR`, for this machine's public address"
            )
        return network

    def _read(self) -> str:
        try:
            return self.path.read_bytes().decode()
        except UnicodeError:
            self._refuse("must be saved as UTF-8 to be refreshed")

    def _write(self, text: str) -> None:
        try:
            parse_settings(text)
        except ConfigError as error:  # such as a daemon that names a type which has gone
            faults = "; ".join(str(replace(fault, location=None)) for fault in error.faults)
            self._refuse(f"is unchanged, since with the new menu it would have a fault: {faults}")
        try:
            _replace_file(self.path.resolve(), text)
        except OSError as error:
            self._refuse(f"cannot be written: {error.strerror}")

    def _refuse(self, problem: str) -> NoReturn:
        raise ConfigError(Fault(problem, location=Location(str(self.path))))


def _replace_file(path: Path, text: str) -> None:
    """Whole or not at all. It keeps its owner and mode, by which the service may read it."""
    if not path.exists():
        path.write_bytes(text.encode())
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(text.encode())
        os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
