"""The instance set id, the tokens and the SSH key: from the settings, or made once and kept."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from dispatch.config.errors import ConfigError, Fault, Location
from dispatch.config.secrets import Secret
from dispatch.config.settings import Settings

FILE_NAME = "credentials.json"
VERSION = 1

Filled = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True, slots=True)
class Credentials:
    set_id: str
    root_token: str = field(repr=False)
    management_token: str = field(repr=False)  # with Arvados, blank closes the management API
    private_key: str = field(repr=False)


class NoCredentials(ConfigError):
    """No standalone service has ever run with this StateDirectory."""


class _Versioned(BaseModel):
    version: int


class _Stored(_Versioned):
    set_id: Filled
    root_token: Filled
    management_token: Filled
    private_key: Filled


def ensure_credentials(settings: Settings) -> Credentials:
    """For the service. Standalone, what the settings leave out is generated on first use."""
    path = settings.dispatch.state_directory / FILE_NAME
    if settings.standalone and not os.path.lexists(path):
        _generate(path)
    key = private_key(settings).value
    return Credentials(
        read_set_id(settings),
        read_root_token(settings),
        read_management_token(settings),
        key or (_stored(settings).private_key if settings.standalone else ""),
    )


# These three create nothing and read only what they need: a client may see less than the service.


def read_set_id(settings: Settings) -> str:
    if settings.standalone:
        return _stored(settings).set_id
    if token := read_root_token(settings):
        return hashlib.md5(token.encode(), usedforsecurity=False).hexdigest()
    problem = "is required, since the instance set id is made from it"
    raise ConfigError(settings.locations.fault(("SystemRootToken",), problem))


def read_root_token(settings: Settings) -> str:
    written, _ = tokens(settings)
    return written.value or (_stored(settings).root_token if settings.standalone else "")


def read_management_token(settings: Settings) -> str:
    _, written = tokens(settings)
    return written.value or (_stored(settings).management_token if settings.standalone else "")


def read_file(settings: Settings) -> str | None:
    """The text of credentials.json, if there is one."""
    try:
        return (settings.dispatch.state_directory / FILE_NAME).read_text("utf-8", "replace")
    except FileNotFoundError:
        return None


def private_key(settings: Settings) -> Secret:
    written = settings.containers.dispatch_private_key
    return Secret(written, ("Containers", "DispatchPrivateKey"), settings.locations)


def tokens(settings: Settings) -> tuple[Secret, Secret]:
    return (
        Secret(settings.system_root_token, ("SystemRootToken",), settings.locations),
        Secret(settings.management_token, ("ManagementToken",), settings.locations),
    )


def _stored(settings: Settings) -> _Stored:
    path = settings.dispatch.state_directory / FILE_NAME
    location = Location(str(path))
    try:
        content = path.read_bytes()
        if (version := _Versioned.model_validate_json(content).version) > VERSION:
            problem = f"has version {version}, and this dispatch reads {VERSION}: upgrade dispatch"
            raise ConfigError(Fault(problem, location=location))
        return _Stored.model_validate_json(content)
    except FileNotFoundError:
        problem = "no service has run with this StateDirectory; start one with `dispatch serve`"
        raise NoCredentials(Fault(problem, location=location)) from None
    except OSError as error:
        raise ConfigError(Fault(f"cannot be read: {error.strerror}", location=location)) from None
    except ValidationError:
        # Making new ones would orphan every instance that carries the old set id.
        problem = "damaged: restore it, or destroy this pool's instances and then delete it"
        raise ConfigError(Fault(problem, location=location)) from None


def _generate(path: Path) -> None:
    import asyncssh  # slow to import, and clients never get here

    stored = _Stored(
        version=VERSION,
        set_id=secrets.token_hex(16),
        root_token=secrets.token_hex(32),
        management_token=secrets.token_hex(32),
        private_key=asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode(),
    )
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        create_whole(path, stored.model_dump_json(indent=2) + "\n")
    except OSError as error:
        problem = f"cannot be written: {error.strerror}"
        raise ConfigError(Fault(problem, location=Location(str(path)))) from None


def create_whole(path: Path, text: str) -> None:
    """Writes the file durably, with mode 0600. If two processes race, the first one wins."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(text)
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            path.hardlink_to(draft.name)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
