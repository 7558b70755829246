"""The model's records as the runner is told of them, and its reports, which are not trusted."""

import base64
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import PurePosixPath

from pydantic import TypeAdapter, ValidationError

from dispatch.backends.native.runner_package import DIRECTORY
from dispatch.config.settings import Settings
from dispatch.model.container import MAX_EXECUTORS, Attempt, ExecutorRun, Job
from dispatch.model.files import Input, outputs_folder
from dispatch.model.host import (
    Daemon,
    DaemonStatus,
    HostUnreachable,
    Launch,
    Phase,
    Process,
    Report,
)
from dispatch.model.printed import Printed
from dispatch.model.resources import Claim
from dispatch.model.text import printable
from dispatch.runner.file_names import KEPT, service_of
from dispatch.runner.logins import registry_of
from dispatch.runner.vm import ATTEMPT_NAME, DAEMON_NAME
from dispatch.runner.wire import ENGINE_TIMEOUT, OUTPUT_PIECE, Json

MAX_ENTRIES = 20_000
MAX_TEXT = 1000
YEAR_3000 = 32_503_680_000

_REPORT = TypeAdapter(Report)
_DIGEST = re.compile(r"[\w:+.-]{0,200}", re.ASCII)
_CLAIM = TypeAdapter(Claim)


def name_of(attempt: Attempt) -> str:
    return f"{attempt.uuid}.{attempt.number}"


def engine_of(settings: Settings) -> str:
    """Singularity is crunch-run's alone; beside it, daemons are plain processes."""
    engine = settings.containers.runtime_engine
    return "process" if engine == "singularity" else engine


def container_spec(launch: Launch, job: Job, settings: Settings) -> Json:
    own = {
        "DISPATCH_CONTAINER_UUID": launch.attempt.uuid,
        "DISPATCH_ATTEMPT": str(launch.attempt.number),
    }
    environment = {**job.environment, **launch.secrets, **own}
    stop_timeout = settings.dispatch.stop_timeout if job.stop_timeout is None else job.stop_timeout
    return {
        **_spec(job.command, environment, job.mounts, launch.claim),
        "engine": engine_of(settings),
        "image": launch.request.image,
        "role": _role_for(launch.request.image, settings),
        "millicores": launch.request.millicores,
        "ram": launch.request.ram,
        "read_only_mounts": _mounts(job.read_only_mounts),
        "workdir": job.workdir,
        "user": job.user,
        "labels": dict(job.labels),
        "use_entrypoint": job.use_entrypoint,
        "shm": job.shm,
        "pull": job.pull,
        "executors": [asdict(it) | {"role": _role_for(it.image, settings)} for it in job.executors],
        "health_check": job.health_check
        and asdict(job.health_check) | {"workdir": job.workdir, "user": job.user},
        "secret_names": list(launch.secrets),
        "volumes": job.volumes,
        "files": _files(job, settings) if job.inputs or job.outputs else None,
        "time_limit": job.time_limit,
        "start_timeout": settings.dispatch.start_timeout,
        "stop_timeout": stop_timeout,
    }


def _files(job: Job, settings: Settings) -> Json:
    storage, (uuid, number) = settings.dispatch.storage, job.attempt
    urls = [*(it.source for it in job.inputs), *(it.url for it in job.outputs), *job.producer_urls]
    if any(service_of(url) == KEPT for url in urls):
        urls.append(storage)
    return {
        "inputs": [asdict(it) | {"key": _cache_key(job, it)} for it in job.inputs],
        "outputs": [asdict(it) for it in job.outputs],
        "logins": settings.buckets.logins(urls),
        "storage_root": storage,
        "storage": storage and f"{outputs_folder(storage, uuid)}/{number}",
        "submission": job.submitted_at,
    }


def _cache_key(job: Job, given: Input) -> str:
    identity = job.team, given.source, job.producers.get(given.producer)
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


def daemon_spec(daemon: Daemon, settings: Settings) -> Json:
    environment = {**daemon.environment, **daemon.secrets}
    return {
        **_spec(daemon.command, environment, daemon.mounts, daemon.claim),
        "engine": engine_of(settings) if daemon.image else "process",
        "image": daemon.image,
        "role": _role_for(daemon.image, settings),
        "millicores": daemon.claim.millicores,
        "ram": daemon.claim.ram,
        "version": daemon.version,
        "ready_command": daemon.ready_command,
        "secret_names": list(daemon.secrets),
        "engine_timeout": ENGINE_TIMEOUT,  # for a supervisor of release 0.1 that is still running
        "start_timeout": settings.containers.cloud_vms.timeout_booting,
        "stop_timeout": settings.dispatch.stop_timeout,
    }


def _spec(
    command: Sequence[str],
    environment: Mapping[str, str],
    mounts: Sequence[tuple[str, str]],
    claim: Claim,
) -> Json:
    return {
        "command": command,
        "environment": environment,
        "mounts": _mounts(mounts),
        "claim": _CLAIM.dump_python(claim, mode="json"),
    }


def _role_for(image: str, settings: Settings) -> str:
    """The cloud whose metadata service gives the login for that image; blank if none does."""
    cloud = settings.containers.cloud_vms.driver
    named = registry_of(image) in settings.dispatch.role_registries
    return cloud if named and cloud != "loopback" else ""


def _mounts(mounts: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(_mount_source(source), path) for source, path in mounts]


def _mount_source(source: str) -> str:
    """The runner's own directories are named relative to it, as loopback moves it."""
    path = PurePosixPath("/", source)
    return str(path.relative_to(DIRECTORY) if path.is_relative_to(DIRECTORY) else path)


def read_output(result: object) -> Printed:
    match result:
        case {"data": encoded, "switches": list(switches)} if len(switches) <= 2 * OUTPUT_PIECE:
            data = read_bytes(encoded)
            if all(type(it) is int and 0 <= it <= len(data) for it in switches):
                return Printed(data, tuple(sorted(switches)))
    raise HostUnreachable("the runner sent output that cannot be read")


def read_bytes(result: object) -> bytes:
    try:
        if isinstance(result, str) and len(result) <= 2 * OUTPUT_PIECE:
            return base64.b64decode(result, validate=True)
    except ValueError:
        pass
    raise HostUnreachable("the runner sent output that cannot be read")


def read_report(result: object) -> Report:
    if isinstance(result, dict) and any(
        isinstance(part, list) and len(part) > MAX_ENTRIES for part in result.values()
    ):
        raise _unreadable(f"it lists more than {MAX_ENTRIES} entries")
    try:
        report = _REPORT.validate_python(result)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise _unreadable(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if len({process.attempt for process in report.processes}) < len(report.processes):
        raise _unreadable("it lists an attempt twice")
    return Report(
        tuple(map(_checked_process, report.processes)),
        tuple(map(_checked_daemon, report.daemons)),
        _text(report.broken),
        _text(report.boot_id),
        reclaimed=report.reclaimed,
    )


def _checked_process(process: Process) -> Process:
    ending, transfer, name = process.ending, process.transfer, name_of(process.attempt)
    if not (
        ATTEMPT_NAME.fullmatch(name)
        and (process.phase is Phase.EXITED) == (ending is not None)
        and math.isfinite(process.seconds)
        and _in_range(process.seconds, process.output_size)
        and _in_range(transfer.parcel_size, *transfer.awaited)
        and _in_range(*(it for it in process.use if it is not None))
        and _DIGEST.fullmatch(process.image_digest)
        and len(process.executors) <= MAX_EXECUTORS
        and all(map(_is_possible, process.executors))
        and (process.claim is None or _is_valid(process.claim))
        and (ending is None or 0 <= (ending.exit_code or 0) <= 255)
    ):
        raise _unreadable(f"attempt {name} has impossible values")
    if process.health_detail:
        process = replace(process, health_detail=_text(process.health_detail))
    if transfer.step:
        words = replace(transfer, step=_text(transfer.step), detail=_text(transfer.detail))
        process = replace(process, transfer=words)
    if ending and ending.detail:
        return replace(process, ending=replace(ending, detail=_text(ending.detail)))
    return process


def _checked_daemon(daemon: DaemonStatus) -> DaemonStatus:
    if not (DAEMON_NAME.fullmatch(daemon.name) and _is_valid(daemon.claim)):
        raise _unreadable(f"daemon {daemon.name} has impossible values")
    return replace(
        daemon,
        version=_text(daemon.version),
        rejected_version=_text(daemon.rejected_version),
        detail=_text(daemon.detail),
    )


def _is_possible(run: ExecutorRun) -> bool:
    has_dates = all(0 <= time < YEAR_3000 for time in (run.started_at, run.finished_at))
    return has_dates and 0 <= run.exit_code <= 255 and _in_range(run.offset, run.end_offset)


def _is_valid(claim: Claim) -> bool:
    return _in_range(claim.millicores, claim.ram, claim.scratch, *claim.gpus) and all(
        0 < port.number < 2**16 for port in claim.ports
    )


def _in_range(*numbers: float) -> bool:
    return all(0 <= number < 2**63 for number in numbers)


def _text(text: str) -> str:
    return printable(text[:MAX_TEXT])


def _unreadable(why: str) -> HostUnreachable:
    return HostUnreachable(f"the runner's report cannot be read: {_text(why)}")
