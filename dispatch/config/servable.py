"""What the service needs, and the other commands can do without."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from dispatch.config.addresses import service_urls
from dispatch.config.credentials import private_key, tokens
from dispatch.config.errors import ConfigError, Fault, Key, Problems
from dispatch.config.secrets import Secret
from dispatch.config.settings import Settings

ENGINE = ("Containers", "RuntimeEngine")
DRIVER_PARAMETERS = ("Containers", "CloudVMs", "DriverParameters")
# Those that no variable of the environment can supply.
DRIVER_NEEDS = {"azure": ("ResourceGroup", "Network", "Subnet"), "gce": ("Project", "Zone")}


def check_servable(settings: Settings) -> None:
    """Raises ConfigError, with every fault. Reads all secrets, so no later use of one fails."""
    checks = (_missing, _wrong_engine, _unusable_storage, _unreadable_files)
    faults = [settings.locations.fault(*problem) for check in checks for problem in check(settings)]
    faults += _unusable_secrets(settings)
    try:
        if settings.database_url and not settings.standalone:
            problem = "is for the built-in controller, and Arvados keeps this queue"
            faults.append(settings.locations.fault(("Dispatch", "Database"), problem))
    except ConfigError as error:
        faults += error.faults
    if faults:
        raise ConfigError(*faults)


def _missing(settings: Settings) -> Problems:
    cloud, services = settings.containers.cloud_vms, settings.services
    if not settings.instance_types:
        yield ("InstanceTypes",), "needs at least one type"
    images = [it.image for it in settings.instance_types.values()]
    if cloud.driver != "loopback" and not cloud.image_id and not (images and all(images)):
        yield ("Containers", "CloudVMs", "ImageID"), f"is required with Driver {cloud.driver}"
    given = cloud.driver_parameters.model_dump(by_alias=True)
    for name in DRIVER_NEEDS.get(cloud.driver, ()):
        if not given[name]:
            yield (*DRIVER_PARAMETERS, name), f"is required with Driver {cloud.driver}"
    if cloud.driver == "ec2" and not cloud.driver_parameters.ec2_region:
        problem = "is required with Driver ec2, or else AWS_REGION or an AWS profile with a region"
        yield (*DRIVER_PARAMETERS, "Region"), problem
    if settings.standalone:
        return
    if settings.dispatch.prepare_image:
        yield ("Dispatch", "PrepareImage"), "cannot prepare an image for Arvados's crunch-run"
    needed: dict[Key, object] = {
        ("SystemRootToken",): settings.system_root_token,
        ("Containers", "DispatchPrivateKey"): settings.containers.dispatch_private_key,
        ("Services", "Controller", "ExternalURL"): services.controller.external_url,
        ("Services", "DispatchCloud", "InternalURLs"): service_urls(settings),
    }
    yield from ((key, "is required with Arvados") for key, value in needed.items() if not value)


def _wrong_engine(settings: Settings) -> Problems:
    engine = settings.containers.runtime_engine
    on_loopback = settings.containers.cloud_vms.driver == "loopback"
    if engine == "singularity" and settings.standalone:
        yield ENGINE, "singularity needs Arvados; use docker, podman or process"
    elif engine == "singularity" and settings.daemons:
        yield ENGINE, "daemons cannot run under singularity"
    elif engine in ("podman", "process") and not (settings.standalone or on_loopback):
        yield ENGINE, f"crunch-run cannot use {engine}; use docker or singularity"
    else:
        for daemon in settings.daemons:
            key, value = (
                ("Command", daemon.command) if engine == "process" else ("Image", daemon.image)
            )
            if not value:
                yield ("Dispatch", "Daemons", daemon.name, key), f"is required by {engine}"


def _unusable_storage(settings: Settings) -> Problems:
    if not (url := settings.dispatch.storage):
        return
    if url.endswith("//") or not settings.buckets.find(url):
        yield ("Dispatch", "Storage"), "expected a bucket that is under a URL of Dispatch.Buckets"
    elif not shutil.which("rclone"):
        yield ("Dispatch", "Storage"), "needs rclone on this machine too"


def _unreadable_files(settings: Settings) -> Problems:
    files: dict[Key, str] = {}
    if settings.dispatch.registry_auth_file:
        files["Dispatch", "RegistryAuthFile"] = settings.dispatch.registry_auth_file
    if any(url.lower().startswith("https:") for url in service_urls(settings).values()):
        files["TLS", "Certificate"], files["TLS", "Key"] = (
            settings.tls.certificate,
            settings.tls.key,
        )
    for key, path in files.items():
        if not path:
            yield key, "is required to listen on https"
            continue
        try:
            Path(path).open("rb").close()
        except OSError as error:
            yield key, f"cannot read that file: {error.strerror}"


def _unusable_secrets(settings: Settings) -> Iterator[Fault]:
    checks = [
        *((token, _token_problem) for token in tokens(settings)),
        (private_key(settings), _key_problem),
        *((secret, None) for secret in settings.secret_sources.values()),
        *((secret, None) for bucket in settings.buckets for secret in bucket.secrets.values()),
    ]
    for secret, problem_of in checks:
        try:
            if secret.value and problem_of and (problem := problem_of(secret)):
                yield settings.locations.fault(secret.key, problem)
        except ConfigError as error:
            yield from error.faults


def _token_problem(token: Secret) -> str:
    fits_a_header = re.fullmatch(r"[!-~]+", token.value)
    return "" if fits_a_header else "expected ASCII text with no space or line break"


def _key_problem(key: Secret) -> str:
    import asyncssh  # slow to import

    try:
        asyncssh.import_private_key(key.value)
    except ValueError:
        return "expected an SSH private key with no passphrase, or file:///path of one"
    return ""
