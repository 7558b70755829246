"""From YAML files to Settings."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from dispatch.config.document import MAX_BYTES, Document
from dispatch.config.errors import (
    ConfigError,
    Fault,
    Location,
    Locations,
    Problems,
    in_file_order,
    in_words,
)
from dispatch.config.layers import Layers, is_standalone, with_defaults
from dispatch.config.settings import Settings
from dispatch.config.tree_checks import daemon_problems, tolerate_as_arvados_does, warm_problems

__all__ = ["ConfigError", "default_paths", "load_settings", "parse_settings"]

ARVADOS_FILE = Path("/etc/arvados/config.yml")


def default_paths() -> list[Path]:
    if named := os.environ.get("DISPATCH_CONFIG") or os.environ.get("ARVADOS_CONFIG"):
        return [Path(named)]
    try:
        return [ARVADOS_FILE] if ARVADOS_FILE.exists() else []
    except PermissionError:
        return [ARVADOS_FILE]  # loading it says why; quietly running standalone would mislead


def load_settings(paths: Sequence[Path]) -> Settings:
    """Later files override earlier ones. Raises ConfigError, with every fault."""
    sources = tuple(path.absolute() for path in paths)
    return _load([partial(_read, path) for path in paths], sources)


def parse_settings(*texts: str) -> Settings:
    documents = (partial(Document, text.encode(), f"<text {n}>") for n, text in enumerate(texts, 1))
    return _load(documents, sources=())


def _read(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            return Document(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
        raise ConfigError(Fault(problem, location=Location(str(path)))) from None


def _load(documents: Iterable[Callable[[], Document]], sources: tuple[Path, ...]) -> Settings:
    layers = _layer(documents)
    locations, tree = Locations(layers.locations), with_defaults(layers.tree)
    faults, warnings = layers.faults, layers.warnings
    for repeat in layers.repeats:
        # Arvados takes the later one, and a file that runs its dispatcher must run ours.
        tolerated = not is_standalone(tree) and repeat.key[0] != "Dispatch"
        (warnings if tolerated else faults).append(repeat)
    if not is_standalone(tree):
        warnings += [locations.fault(*problem) for problem in tolerate_as_arvados_does(tree)]
    faults += [
        locations.fault(*problem) for problem in (*daemon_problems(tree), *warm_problems(tree))
    ]
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        faults += [locations.fault(*problem) for problem in _problems(error)]
    else:
        if settings.dispatch.right_size and not settings.standalone:
            problem = "has no effect with Arvados, whose containers get what they ask for"
            warnings.append(locations.fault(("Dispatch", "RightSize"), problem))
    if faults:
        # A misspelt key is often why a required one is missing.
        raise ConfigError(*faults, *map(Fault.as_warning, warnings))
    return settings.model_copy(
        update={
            "cluster_id": layers.cluster_id or settings.cluster_id,
            "sources": sources,
            "warnings": in_file_order(warnings),
            "locations": locations,
        }
    )


def _layer(documents: Iterable[Callable[[], Document]]) -> Layers:
    layers = Layers()
    unreadable: list[Fault] = []
    for read in documents:
        try:
            layers.add(read())
        except ConfigError as error:
            unreadable += error.faults
    if unreadable:  # values cannot be judged while a file that may override them is missing
        raise ConfigError(*unreadable, *layers.faults)
    return layers


def _problems(error: ValidationError) -> Problems:
    for detail in error.errors(include_input=False, include_url=False):
        yield in_words(detail)
