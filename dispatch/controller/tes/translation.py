"""From a task to the spec of a container."""

import re
from collections.abc import Iterator, Mapping

from dispatch.config.settings import Settings
from dispatch.controller.admission import parse_spec
from dispatch.controller.auth import Caller
from dispatch.controller.errors import BadRequest
from dispatch.controller.spec import OPTIONS, Spec
from dispatch.controller.tes.task import Task, TaskExecutor
from dispatch.model.container import Executor

GIGABYTE = 2**30  # as Cromwell and Nextflow count
_GPU_OPTIONS = ("gpus", "vram", "gpu_stack")
_OTHER_OPTIONS = (
    *("batch", "kind", "priority", "retries", "retry_delay", "time_limit", "stop_timeout"),
    *("max_ram", "shm", "spot_fallback", "pull", "user", "secret"),
)
_OPTIONAL = "optional_outputs"
BACKEND_PARAMETERS = [
    *(it.written for it in OPTIONS if it.written in _GPU_OPTIONS + _OTHER_OPTIONS),
    _OPTIONAL,
]
_TAG_PARAMETERS = (*_GPU_OPTIONS, "batch", _OPTIONAL)
_SPELLINGS = {
    **{name.replace("_", ""): name for name in BACKEND_PARAMETERS},
    "gpu": "gpus",
    "gpucount": "gpus",
}
_BATCH_TAGS = ("root_workflow_id", "workflow_id")  # Cromwell's
_TASK_FIELDS = {
    "vcpus": "resources.cpu_cores",
    "ram": "resources.ram_gb",
    "scratch": "resources.disk_gb",
    "input": "inputs",
    "output": "outputs",
    **{name: f"resources.backend_parameters.{name}" for name in BACKEND_PARAMETERS},
}


def drop_unsupported(task: Task) -> list[str]:
    """Removes the backend parameters that mean nothing here, and returns the task's warnings."""
    resources = task.resources
    unsupported = [key for key in resources.backend_parameters if not _option_named(key)]
    warnings = [f"resources.backend_parameters.{key[:100]}: not supported" for key in unsupported]
    if warnings and resources.backend_parameters_strict:
        raise BadRequest(*warnings)
    for key in unsupported:
        del resources.backend_parameters[key]
    if resources.zones:
        warnings.append("resources.zones: not supported")
    return [f"{warning}, so it was ignored" for warning in warnings]


def has_optional_outputs(task: Task) -> bool:
    """Nextflow does not say which of its outputs are optional, and looks for the others itself."""
    given = _parameters(task).get(_OPTIONAL, "").lower()
    if given not in ("", "true", "false"):
        raise BadRequest(f"{_TASK_FIELDS[_OPTIONAL]}: expected true or false")
    return given == "true" if given else task.is_nextflows


def spec_of(task: Task, files: Mapping[str, object], settings: Settings, caller: Caller) -> Spec:
    """Raises BadRequest, naming the task's field in each fault."""
    try:
        spec = parse_spec({**_record(task), **files}, settings, caller, local_paths=True)
    except BadRequest as error:
        raise BadRequest(*map(_in_task_terms, error.args)) from None
    if settings.containers.runtime_engine == "process" and (fields := list(_with_paths(task))):
        raise BadRequest(*(f"{it}: needs RuntimeEngine docker or podman" for it in fields))
    spec.executors = tuple(map(_executor, task.executors))
    spec.volumes = tuple(task.volumes)
    return spec


def _with_paths(task: Task) -> Iterator[str]:
    """The fields that name paths in a container."""
    if task.volumes:
        yield "volumes"
    for number, executor in enumerate(task.executors):
        for stream in ("stdin", "stdout", "stderr"):
            if getattr(executor, stream):
                yield f"executors.{number}.{stream}"


def _record(task: Task) -> dict[str, object]:
    """What `dispatch submit` would send for its first executor."""
    resources, first = task.resources, task.executors[0]
    options = {name: value for name, value in _parameters(task).items() if name != _OPTIONAL}
    return {
        "batch": next(filter(None, map(task.tags.get, _BATCH_TAGS)), None),
        **options,
        "secret": re.findall(r"[^,\s]+", options.get("secret") or ""),
        "name": task.name,
        "image": first.image,
        "command": first.command,
        "vcpus": resources.cpu_cores or None,
        "ram": round(resources.ram_gb * GIGABYTE) or None,
        "scratch": round(resources.disk_gb * GIGABYTE),
        "preemptible": resources.preemptible,
    }


def _parameters(task: Task) -> dict[str, str]:
    """Some may be tags, since not every engine can send backend parameters."""
    tags = {name: value for name, value in _options(task.tags) if name in _TAG_PARAMETERS}
    return tags | dict(_options(task.resources.backend_parameters))


def _executor(given: TaskExecutor) -> Executor:
    return Executor(environment=given.env, **given.model_dump(exclude={"env"}))


def _in_task_terms(fault: str) -> str:
    return re.sub(r"^\w+(?=[.:])", lambda field: _TASK_FIELDS.get(field[0], field[0]), fault)


def _options(parameters: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key, value in parameters.items():
        if value and (name := _option_named(key)):
            yield name, value


def _option_named(key: str) -> str | None:
    return _SPELLINGS.get(re.sub(r"[_-]", "", key.lower()))
