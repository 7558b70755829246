"""What crunch-run needs from the dispatcher's own machine: its binary, and the whole config."""

import json
import shutil
import subprocess
from pathlib import Path

import yaml

from dispatch.backends.arvados.crunch_run_program import Deployed, Installed, LeftBehind, Program
from dispatch.config.errors import ConfigError
from dispatch.config.settings import Settings

ARVADOS_ITSELF = "/proc/self/exe"
# Two packages of one binary, which goes by the name that it is run under.
BINARIES = ("arvados-server", "arvados-dispatch-cloud")
DUMP_TIMEOUT = 60
BINARY_KEY = ("Containers", "CloudVMs", "DeployRunnerBinary")
KEEPSTORE_KEY = ("Containers", "LocalKeepBlobBuffersPerVCPU")


def choose_program(settings: Settings, read_only: bool) -> Program:
    cloud_vms = settings.containers.cloud_vms
    source = cloud_vms.deploy_runner_binary
    if not source:
        return Installed(settings.containers.crunch_run_command or "crunch-run")
    if read_only:
        return LeftBehind(cloud_vms.deploy_runner_directory)
    if source == ARVADOS_ITSELF:
        source = _arvados_binary(settings, BINARY_KEY, 'name a crunch-run binary, or "" for none')
    try:
        return Deployed(cloud_vms.deploy_runner_directory, Path(source).read_bytes())
    except OSError as error:
        raise _fault(settings, BINARY_KEY, f"cannot read {source}: {error.strerror}") from None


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
    return ConfigError(settings.places.fault(key, problem))
