"""A task as its client writes it. The names are those of the TES specification."""

import posixpath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from dispatch.controller.errors import BadRequest, faults_of
from dispatch.controller.spec import MAX_FILES, MAX_WORDS, Image, Name, Real, Text, Variable, Whole
from dispatch.model.container import MAX_EXECUTORS
from dispatch.runner.file_names import is_glob, split_glob

MAX_TAGS = 200
MAX_TAG_KEY = 500  # so that PostgreSQL can index it
MAX_VOLUMES = 100
NEXTFLOW_WORKDIR = "/work/"
_SET_BY_SERVER = ("id", "state", "logs", "creation_time")


def _absolute(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/"):
        raise ValueError("expected an absolute path, without ..")
    return path


def _below_root(path: str) -> str:
    if not posixpath.normpath(_absolute(path)).strip("/"):
        raise ValueError("expected a path below /")
    return path


Directory = Annotated[Name, AfterValidator(lambda path: path and _absolute(path))]  # or blank
Path = Annotated[Name, AfterValidator(_below_root)]
Stream = Annotated[Name, AfterValidator(lambda path: path and _below_root(path))]  # or blank
FileType = Literal["FILE", "DIRECTORY"]
Gigabytes = Annotated[Real, Field(ge=0, le=10**6)]
TagKey = Annotated[Text, Field(max_length=MAX_TAG_KEY)]
TagValue = Annotated[Text, BeforeValidator(lambda value: "" if value is None else value)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        ignored = _SET_BY_SERVER if cls is Task else ()
        return {name: it for name, it in given.items() if it is not None and name not in ignored}


class TaskInput(_Part):
    name: Text = ""
    description: Text = ""
    url: Text = ""
    path: Path
    type: FileType = "FILE"
    content: str = Field("", repr=False)
    streamable: bool = False

    @property
    def is_inline(self) -> bool:
        return bool(self.content) or not self.url

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.url and "content" not in self.model_fields_set:
            raise ValueError("expected url or content")
        if self.is_inline and (self.type == "DIRECTORY" or self.path.endswith("/")):
            raise ValueError("content makes a file, not a directory")
        return self


class TaskOutput(_Part):
    name: Text = ""
    description: Text = ""
    url: Text = Field(min_length=1)
    path: Path
    path_prefix: Text = ""
    type: FileType = "FILE"

    @property
    def has_wildcards(self) -> bool:
        return bool(self.path_prefix) and is_glob(self.path)

    @model_validator(mode="after")
    def _check(self) -> Self:
        prefix = self.path_prefix.removesuffix("/") + "/"
        if self.has_wildcards and not split_glob(self.path)[0].startswith(prefix):
            raise ValueError("expected a path_prefix that is a directory before the first wildcard")
        return self


class TaskExecutor(_Part):
    image: Image = Field(min_length=1)
    command: list[Text] = Field(min_length=1, max_length=MAX_WORDS)
    workdir: Directory = ""
    stdin: Stream = ""
    stdout: Stream = ""
    stderr: Stream = ""
    env: dict[Variable, Text] = Field({}, repr=False)
    ignore_error: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.command[0]:
            raise ValueError("command: the program's name is empty")
        return self


class Resources(_Part):
    """Zero means the default, since some clients cannot leave a number out."""

    cpu_cores: Whole = Field(0, ge=0)
    ram_gb: Gigabytes = 0
    disk_gb: Gigabytes = 0
    preemptible: bool = False
    zones: list[Text] = []
    backend_parameters: dict[TagKey, TagValue] = Field({}, max_length=MAX_TAGS)
    backend_parameters_strict: bool = False


class Task(_Part):
    name: Name = ""
    description: Text = ""
    inputs: list[TaskInput] = Field([], max_length=MAX_FILES)
    outputs: list[TaskOutput] = Field([], max_length=MAX_FILES)
    resources: Resources = Field(default_factory=Resources)
    executors: list[TaskExecutor] = Field(min_length=1, max_length=MAX_EXECUTORS)
    volumes: list[Path] = Field([], max_length=MAX_VOLUMES)
    tags: dict[TagKey, TagValue] = Field({}, max_length=MAX_TAGS)

    @property
    def is_nextflows(self) -> bool:
        return any(it.path == f"{NEXTFLOW_WORKDIR}.command.run" for it in self.inputs)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Raises BadRequest, naming the field of each fault."""
        try:
            return cls.model_validate_json(body.decode("utf-8-sig"))
        except ValidationError as error:
            raise BadRequest(*faults_of(error, cls.model_fields)) from None
