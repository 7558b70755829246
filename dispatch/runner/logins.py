"""Finding the login for an image's registry, in a file of the form of Docker's config.json."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from .files import read
from .wire import Json

Login = dict[str, str]  # `username` and `password`, or `identitytoken`

DOCKER_HUB = "docker.io"
HELPER_TIMEOUT = 30


class LoginError(Exception):
    """There should be a login, and it cannot be had. Its text holds no secret."""


def names_registry(image: str) -> bool:
    first, slash, _ = image.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def registry_of(image: str) -> str:
    return _normalize(image.partition("/")[0]) if names_registry(image) else DOCKER_HUB


def as_header(value: Mapping[str, object]) -> dict[str, str]:
    return {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(value).encode()).decode()}


def find_login(image: str, auth_file: str) -> Login | None:
    """`auth_file` is the text of RegistryAuthFile. Without one, the VM's own files count."""
    files = {"RegistryAuthFile": auth_file.encode()} if auth_file else _files_of_the_vm()
    for name, text in files.items():
        try:
            if login := _look_up(json.loads(text), image):
                return login
        except (ValueError, TypeError, AttributeError, KeyError):
            raise LoginError(f"{name} is not in the form of Docker's config.json") from None
    return None


def _files_of_the_vm() -> dict[str, bytes]:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    paths = [
        Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json"),
        Path(f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}", "auth.json"),
    ]
    return {f"the VM's {path}": text for path in paths if (text := read(path))}


def _look_up(config: Json, image: str) -> Login | None:
    registry = registry_of(image)
    helpers = {_normalize(key): name for key, name in (config.get("credHelpers") or {}).items()}
    if registry in helpers:
        return _ask_helper(helpers[registry], registry)
    entries = {_normalize(key): entry for key, entry in (config.get("auths") or {}).items()}
    # Podman's files may have a login for a part of a registry, such as quay.io/team.
    scope = f"{registry}/{image.partition('/')[2] if names_registry(image) else image}"
    scope = re.sub(r"[:@][^/]*$", "", scope)
    while scope:
        if login := _login_in(entries.get(scope, {})):
            return login
        scope = scope.rpartition("/")[0]
    return _ask_helper(config["credsStore"], registry) if config.get("credsStore") else None


def _login_in(entry: Json) -> Login:
    keys = ("username", "password", "identitytoken", "registrytoken")
    login = {key: entry[key] for key in keys if entry.get(key)}
    if entry.get("auth"):
        login["username"], login["password"] = (
            base64.b64decode(entry["auth"]).decode().split(":", 1)
        )
    return login


def _normalize(address: str) -> str:
    bare = re.sub(r"^https?://|(/v[12])?/?$", "", address.lower())
    return re.sub(r"^(index|registry-1)\.docker\.io", DOCKER_HUB, bare)


def _ask_helper(name: str, registry: str) -> Login | None:
    helper = f"docker-credential-{name}"
    server = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry
    try:
        done = subprocess.run(
            [helper, "get"], input=server.encode(), capture_output=True, timeout=HELPER_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        raise LoginError(f"{helper} is not on the VM, or does not answer") from None
    if done.returncode and b"credentials not found" in done.stdout:
        return None
    if done.returncode:
        raise LoginError(f"{helper} failed on the VM, with status {done.returncode}")
    answer = json.loads(done.stdout)
    if answer["Username"] == "<token>":
        return {"identitytoken": answer["Secret"]}
    return {"username": answer["Username"], "password": answer["Secret"]}
