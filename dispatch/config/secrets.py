"""Secrets, written out or as file:///path. A file is read only when its secret is used."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from pydantic import SecretStr

from dispatch.config.errors import ConfigError, Key, Locations

MAX_SECRET_SIZE = 64 * 1024


class Secret:
    def __init__(self, written: SecretStr, key: Key, locations: Locations) -> None:
        self.key = key
        self._written = written
        self._locations = locations

    @cached_property
    def value(self) -> str:
        """Read once, so that a daemon's version stays the same until the next reload."""
        text = self._written.get_secret_value()
        if text.startswith("file:///"):
            return self._read(Path(text.removeprefix("file://")))
        if text.startswith("file://"):
            raise ConfigError(self._locations.fault(self.key, "expected file:///an/absolute/path"))
        return text

    def _read(self, path: Path) -> str:
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_SECRET_SIZE + 1)
        except OSError as error:
            problem = f"cannot read {path}: {error.strerror}"
        except UnicodeError:
            problem = f"{path} is not UTF-8 text"
        else:
            if len(text) > MAX_SECRET_SIZE:
                problem = f"{path} is longer than {MAX_SECRET_SIZE:,} characters"
            elif "\0" in text:
                problem = f"{path} holds a NUL character"
            elif not text.strip():
                problem = f"{path} is empty"
            else:
                return text.rstrip("\n")
        raise ConfigError(self._locations.fault(self.key, problem))


class Secrets(Mapping[str, str]):
    """Values by name. Looking one up raises ConfigError if its file cannot be read."""

    def __init__(self, secrets: Mapping[str, Secret]) -> None:
        self._secrets = secrets

    def __getitem__(self, name: str) -> str:
        return self._secrets[name].value

    def __contains__(self, name: object) -> bool:
        return name in self._secrets

    def __iter__(self) -> Iterator[str]:
        return iter(self._secrets)

    def __len__(self) -> int:
        return len(self._secrets)
