"""The settings in force: the YAML under Clusters.<id>, typed, and what follows from it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, InstanceOf, SecretStr

from dispatch.config.arvados_sections import (
    Api,
    Containers,
    PostgreSql,
    Services,
    SystemLogs,
    Tls,
    TypeEntry,
)
from dispatch.config.buckets import Buckets
from dispatch.config.dispatch_section import Dispatch
from dispatch.config.errors import ConfigError, Fault, Locations
from dispatch.config.fields import Section
from dispatch.config.secrets import Secret, Secrets
from dispatch.model.host import Daemon
from dispatch.model.resources import InstanceType, Port

SPOT_SUFFIX = ".preemptible"


class Settings(Section):
    others = None

    system_root_token: SecretStr = SecretStr("")
    management_token: SecretStr = SecretStr("")
    services: Services = Services()
    api: Api = Field(Api(), alias="API")
    tls: Tls = Field(Tls(), alias="TLS")
    system_logs: SystemLogs = SystemLogs()
    postgresql: PostgreSql = Field(PostgreSql(), alias="PostgreSQL")
    containers: Containers = Containers()
    type_entries: dict[str, TypeEntry] = Field({}, alias="InstanceTypes")
    dispatch: Dispatch = Field(default_factory=Dispatch)

    # These are not keys: the loader and the service fill them in.
    cluster_id: str = Field("local", exclude=True)
    spot_prices: dict[str, float] = Field({}, exclude=True)  # today's, by provider type
    sources: tuple[Path, ...] = Field((), exclude=True)
    warnings: tuple[InstanceOf[Fault], ...] = Field((), exclude=True)
    locations: InstanceOf[Locations] = Field(default_factory=Locations, exclude=True, repr=False)

    @property
    def standalone(self) -> bool:
        return self.dispatch.controller == "builtin"

    def changed(self, **fields: Any) -> "Settings":
        """Unlike model_copy, this leaves behind what was derived from the old values."""
        kept = {name: getattr(self, name) for name in Settings.model_fields}
        return Settings.model_construct(**kept | fields)

    def with_dispatch(self, **keys: Any) -> "Settings":
        return self.changed(dispatch=self.dispatch.model_copy(update=keys))

    def with_spot_prices(self, prices: dict[str, float]) -> "Settings":
        """Keeps the secrets that have been read, since only a reload may change those."""
        copy = self.model_copy(update={"spot_prices": prices})
        vars(copy).pop("instance_types", None)
        return copy

    @cached_property
    def instance_types(self) -> Mapping[str, InstanceType]:
        written = {name: entry.named(name) for name, entry in self.type_entries.items()}
        factor = self.containers.preemptible_price_factor
        variants = [
            replace(base, name=name + SPOT_SUFFIX, price=base.price * factor, preemptible=True)
            for name, base in written.items()
            if factor and not base.preemptible and name + SPOT_SUFFIX not in written
        ]
        return {it.name: self._at_spot_price(it) for it in (*written.values(), *variants)}

    def _at_spot_price(self, configured: InstanceType) -> InstanceType:
        price = configured.preemptible and self.spot_prices.get(configured.provider_type)
        return replace(configured, price=price, bid=configured.price) if price else configured

    @cached_property
    def reserved_ports(self) -> frozenset[Port]:
        return self.dispatch.reserved_ports.all

    @cached_property
    def database_url(self) -> str:
        """Blank for SQLite. Raises ConfigError, which never quotes it: it may hold a password."""
        key = ("Dispatch", "Database")
        if not (url := Secret(self.dispatch.database, key, self.locations).value.strip()):
            return ""
        import psycopg  # slow to import

        with suppress(psycopg.Error):
            if url.startswith(("postgresql://", "postgres://")):
                # libpq would take the rest of a password with an @ or / for the host, and log it.
                parts = psycopg.conninfo.conninfo_to_dict(url)
                if "@" not in f"{parts.get('host')}{parts.get('port')}{parts.get('dbname')}":
                    return url
        problem = (
            "expected a URL such as postgresql://USER:PASSWORD@HOST/NAME, with special characters "
            "percent-encoded, or file:///path of one"
        )
        raise ConfigError(self.locations.fault(key, problem))

    @cached_property
    def secrets(self) -> Mapping[str, str]:
        return Secrets(self.secret_sources)

    @cached_property
    def buckets(self) -> Buckets:
        # On loopback, the metadata service would be that of the user's own machine.
        roles = self.containers.cloud_vms.driver != "loopback"
        return Buckets(self.dispatch.buckets, self.locations, roles=roles)

    @cached_property
    def daemons(self) -> tuple[Daemon, ...]:
        return tuple(
            entry.named(
                name,
                secrets=Secrets({secret: self.secret_sources[secret] for secret in entry.secrets}),
                types=self._with_spot_variants(entry.instance_types),
            )
            for name, entry in self.dispatch.daemons.items()
        )

    def _with_spot_variants(self, names: tuple[str, ...]) -> frozenset[str]:
        """A type's spot variant is the same machine, so it needs the same daemons."""
        variants = {name + SPOT_SUFFIX for name in names} & self.instance_types.keys()
        return frozenset({*names, *variants})

    @cached_property
    def secret_sources(self) -> Mapping[str, Secret]:
        return {
            name: Secret(written, ("Dispatch", "Secrets", name), self.locations)
            for name, written in self.dispatch.secrets.items()
        }
