"""What crunch-run needs from the dispatcher's machine: its binary, and the whole config."""

import asyncio
import hashlib
import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import asyncssh
import yaml

from dispatch.backends.ssh import COMMAND_TIMEOUT, Channel, Ssh
from dispatch.config.errors import ConfigError
from dispatch.config.settings import Settings
from dispatch.model.host import HostRefused, HostUnreachable

ARVADOS_ITSELF = "/proc/self/exe"
# Both packages hold the same binary, which acts as the program whose name it is run under.
BINARIES = ("arvados-server", "arvados-dispatch-cloud")
DEPLOYED_NAME = "crunch-run~"  # followed by its MD5
UPLOAD_CHUNK = 256 << 10
DUMP_TIMEOUT = 60
BINARY_KEY = ("Containers", "CloudVMs", "DeployRunnerBinary")
KEEPSTORE_KEY = ("Containers", "LocalKeepBlobBuffersPerVCPU")
_INTACT = re.compile(rf"^([0-9a-f]{{32}})  .*/{DEPLOYED_NAME}\1$", re.MULTILINE)

# Makes sure that a VM has crunch-run, and returns the shell text that runs it. In a dry run it
# returns "" for a VM that has never had it.
Deploy = Callable[[Ssh], Awaitable[str]]


def deployer(settings: Settings, read_only: bool) -> Deploy:
    cloud_vms = settings.containers.cloud_vms
    source, directory = cloud_vms.deploy_runner_binary, cloud_vms.deploy_runner_directory
    if not source:
        return partial(_on_the_image, settings.containers.crunch_run_command or "crunch-run")
    if read_only:
        return partial(_any_deployed_copy, directory)
    if source == ARVADOS_ITSELF:
        source = _arvados_binary(settings, BINARY_KEY, 'name a crunch-run binary, or "" for none')
    try:
        binary = Path(source).read_bytes()
    except OSError as error:
        raise _fault(settings, BINARY_KEY, f"cannot read {source}: {error.strerror}") from None
    return partial(
        _deploy, directory, binary, hashlib.md5(binary, usedforsecurity=False).hexdigest()
    )


async def _on_the_image(command: str, ssh: Ssh) -> str:
    return command


async def _any_deployed_copy(directory: str, ssh: Ssh) -> str:
    intact = await _intact_copies(ssh, _path(directory, "*"))
    return _path(directory, intact[0]) if intact else ""


async def _deploy(directory: str, binary: bytes, md5: str, ssh: Ssh) -> str:
    path, directory = _path(directory, md5), shlex.quote(directory)
    if md5 not in await _intact_copies(ssh, path):
        # Written under another name: an upload whose connection was lost may hold its file open
        # for hours, and Linux runs no file that is open for writing.
        script = (
            f"draft={directory}/.upload.$$; trap 'rm -f \"$draft\"' EXIT;"
            f' mkdir -p {directory} && cat >"$draft" && md5sum <"$draft" | grep -q ^{md5}'
            f' && chmod 755 {directory} "$draft" && mv "$draft" {path}'
        )
        await _upload(ssh, script, binary)
    return path


def _path(directory: str, md5: str) -> str:
    return f"{shlex.quote(directory)}/{DEPLOYED_NAME}{md5}"


async def _intact_copies(ssh: Ssh, pattern: str) -> list[str]:
    """The hashes of the matching files whose content has the hash in their name."""
    try:
        output = await ssh.run(f"md5sum {pattern}", as_root=False)
    except HostRefused:
        return []
    return _INTACT.findall(output.decode(errors="replace"))


async def _upload(ssh: Ssh, script: str, binary: bytes) -> None:
    channel = await ssh.open(f"sh -c {shlex.quote(script)}")
    try:
        with suppress(BrokenPipeError):  # the script has failed, and its stderr says why
            await _send(channel, binary)
        async with asyncio.timeout(COMMAND_TIMEOUT):
            stderr = await channel.stderr.read(1000)
            await channel.wait_closed()
    except (OSError, asyncssh.Error):
        ssh.close()
        raise HostUnreachable("the upload of crunch-run stalled or was cut") from None
    finally:
        channel.close()
    if channel.returncode is None:
        raise HostUnreachable("the upload of crunch-run was cut")
    if channel.returncode != 0:
        raise HostRefused(f"cannot deploy crunch-run: {stderr.decode(errors='replace')!a}")


async def _send(channel: Channel, binary: bytes) -> None:
    """In chunks, or asyncssh would buffer all 100 MB for each VM."""
    for start in range(0, len(binary), UPLOAD_CHUNK):
        channel.stdin.write(binary[start : start + UPLOAD_CHUNK])
        async with asyncio.timeout(COMMAND_TIMEOUT):
            await channel.stdin.drain()
        await asyncio.sleep(0)  # a drain that need not wait does not yield
    channel.stdin.write_eof()


def complete_cluster(settings: Settings) -> object:
    """The cluster's section with all of Arvados's defaults, if a local keepstore needs it."""
    if not settings.containers.local_keep_blob_buffers_per_vcpu:
        return None
    binary = _arvados_binary(settings, KEEPSTORE_KEY, "set this to 0 to run no local keepstore")
    # Later files are ours alone: Arvados would not know their keys.
    options = [f"-config={path.absolute()}" for path in settings.sources[:1]]
    command = [BINARIES[0], "config-dump", *options]
    try:
        dump = subprocess.run(
            command,
            executable=binary,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=DUMP_TIMEOUT,
            check=True,
        ).stdout
        return _section(dump, settings.cluster_id)
    except subprocess.CalledProcessError as error:
        problem = f"exited with status {error.returncode}: run it to see why"
    except subprocess.TimeoutExpired:
        problem = f"did not end in {DUMP_TIMEOUT}s"
    except OSError as error:
        problem = f"cannot be run: {error.strerror}"
    except (yaml.YAMLError, LookupError, TypeError, RecursionError):
        problem = f"printed no Clusters.{settings.cluster_id}"
    # Its own words are left out, since they may quote a secret.
    raise _fault(settings, KEEPSTORE_KEY, f"`{' '.join(command)}` {problem}")


def _section(dump: bytes, cluster_id: str) -> object:
    document = _as_json(yaml.compose(dump, yaml.SafeLoader))
    if not isinstance(document, dict):
        raise TypeError
    return {**document["Clusters"][cluster_id]}


def _as_json(node: yaml.Node | None) -> object:
    """The dump is JSON written as YAML. PyYAML's own types differ: it reads 1e-05 as text."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _as_json(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(item) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        return None
    try:
        return node.value if node.style else json.loads(node.value, parse_constant=str)
    except ValueError:
        return node.value


def _arvados_binary(settings: Settings, key: tuple[str, ...], alternative: str) -> str:
    if path := next(filter(None, map(shutil.which, BINARIES)), None):
        return path
    problem = f"needs arvados-server, which is not on PATH: install it, or {alternative}"
    raise _fault(settings, key, problem)


def _fault(settings: Settings, key: tuple[str, ...], problem: str) -> ConfigError:
    return ConfigError(settings.locations.fault(key, problem))
