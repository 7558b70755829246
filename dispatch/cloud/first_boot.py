"""What a new VM is told to do at its first boot, and how we learn that it has done it."""

import shlex
from importlib import resources

from dispatch.config.settings import Settings
from dispatch.model.cloud import SECRET_COPY, SECRET_FILE, STATE_DIRECTORY
from dispatch.model.resources import InstanceType

STATUS_FILE = f"{STATE_DIRECTORY}/prepare-image.status"
LOG_FILE = f"{STATE_DIRECTORY}/prepare-image.log"


def user_data(settings: Settings, instance_type: InstanceType, secret: str) -> str:
    init_command = settings.containers.cloud_vms.instance_init_command
    start = ["#!/bin/sh", f"[ -d {STATE_DIRECTORY} ] || mkdir -m 700 {STATE_DIRECTORY}"]
    write_secret = [
        f"umask 0177 && printf %s {secret} >{SECRET_FILE}",
        f"cp {SECRET_FILE} {SECRET_COPY}",
    ]
    if not settings.dispatch.prepare_image:
        return "\n".join([*start, *write_secret, init_command, ""])
    variables = {
        "engine": settings.containers.runtime_engine,
        "gpu_stack": instance_type.gpus.stack if instance_type.gpus.count else "",
        "init_command": init_command,
        "status_file": STATUS_FILE,
        "log_file": LOG_FILE,
    }
    lines = [
        *start,
        # No probe gets in before the secret is first written, so every probe finds this file.
        f"echo 'is still starting' >{STATUS_FILE}",
        *write_secret,
        *(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
        resources.files(__package__).joinpath("prepare_image.sh").read_text(),
    ]
    return "\n".join(lines)


def readiness_command(settings: Settings) -> str:
    """Run as root, it fails and says why until the image is prepared and the engine answers.

    A VM that was bought before PrepareImage was turned on has no status file, and passes.
    """
    script = f"""
        status=$(cat {STATUS_FILE} 2>/dev/null) && case $status in
          "ready $(cat /proc/sys/kernel/random/boot_id)") ;;
          ready*) echo "PrepareImage is still to run after a reboot" >&2; exit 1 ;;
          *) echo "PrepareImage $status" >&2; exit 1 ;;
        esac
    """
    engine = settings.containers.runtime_engine
    script += "true" if engine == "process" else f"{engine} ps >/dev/null"
    return shlex.join(["sh", "-c", script])
