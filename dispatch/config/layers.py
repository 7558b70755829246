"""Lays the files over one another, and over the standalone defaults, as one untyped tree."""

import re
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from dispatch.config.document import Document, Tree
from dispatch.config.errors import MAX_SHOWN, Fault, Key, Location
from dispatch.config.fields import Section
from dispatch.config.settings import Settings

TEMPLATE_ID = "xxxxx"  # in Arvados's file of defaults, this stands for any cluster
TEMPLATE_KEY = "SAMPLE"  # and this for any entry of a mapping

# The defaults that differ from Arvados's.
STANDALONE: Tree = {
    "Containers": {
        "ReserveExtraRAM": "0",
        "LocalKeepBlobBuffersPerVCPU": "0",
        "CloudVMs": {"Driver": "loopback"},
    },
    "Dispatch": {"Controller": "builtin", "Policy": "pack"},
}
LISTENER: Tree = {"Services": {"DispatchCloud": {"InternalURLs": {"http://127.0.0.1:9006": {}}}}}
LOOPBACK: Tree = {
    "Containers": {
        "RuntimeEngine": "process",
        "CloudVMs": {"BootProbeCommand": "true", "DriverParameters": {"AdminUsername": "root"}},
    }
}
# PrepareImage has its own probe. Arvados's fails for good once any systemd unit has failed.
PREPARED_IMAGE: Tree = {"Containers": {"CloudVMs": {"BootProbeCommand": "true"}}}


def _menu_type(vcpus: int, price: str, gpus: int = 0) -> Tree:
    devices = {"Stack": "cuda", "DriverVersion": "12.4", "HardwareTarget": "8.6", "VRAM": "24GiB"}
    return {
        "VCPUs": str(vcpus),
        "RAM": f"{vcpus * 4}GiB",
        "IncludedScratch": f"{vcpus * 50}GB",
        "Price": price,
        "GPU": devices | {"DeviceCount": str(gpus)} if gpus else {},
    }


MENU: Tree = {
    "Containers": {"CloudVMs": {"MaxInstances": "8"}},
    "InstanceTypes": {
        "small": _menu_type(2, "0.10"),
        "medium": _menu_type(4, "0.20"),
        "large": _menu_type(8, "0.40"),
        "xlarge": _menu_type(16, "0.80"),
        "gpu1": _menu_type(4, "1.00", gpus=1),
        "gpu4": _menu_type(16, "4.00", gpus=4),
    },
}


def is_standalone(tree: Tree) -> bool:
    cluster_url = lookup(tree, "Services", "Controller", "ExternalURL")
    controller = lookup(tree, "Dispatch", "Controller")
    return controller == "builtin" or not (controller == "arvados" or cluster_url)


def with_defaults(tree: Tree) -> Tree:
    if not is_standalone(tree):
        return tree
    tree = merge(STANDALONE, tree)
    if not lookup(tree, "Services", "DispatchCloud", "InternalURLs"):
        tree = merge(LISTENER, tree)
    if lookup(tree, "Containers", "CloudVMs", "Driver") == "loopback":
        tree = merge(LOOPBACK, tree)
        if not tree.get("InstanceTypes"):
            tree = merge(MENU, tree)
    with suppress(ValidationError):  # reported later, with the other faults
        if TypeAdapter(bool).validate_python(lookup(tree, "Dispatch", "PrepareImage") or False):
            tree = merge(PREPARED_IMAGE, tree)
    return tree


def merge(lower: Tree, upper: Tree) -> Tree:
    """Mappings merge, all else replaces, and null takes a value back to its default."""
    merged = dict(lower)
    for name, value in upper.items():
        below = merged.get(name)
        if isinstance(value, dict):
            merged[name] = merge(below if isinstance(below, dict) else {}, value)
        elif value is not None:
            merged[name] = value
        elif not isinstance(below, dict):  # a heading with nothing under it must not wipe a section
            merged.pop(name, None)
    return merged


def lookup(tree: object, *key: str) -> object:
    for name in key:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def subtree(tree: object, *key: str) -> Tree:
    found = lookup(tree, *key)
    return found if isinstance(found, dict) else {}


class Layers:
    """Keeps the keys that we read, and reports those that we do not know."""

    def __init__(self) -> None:
        self.tree: Tree = {}
        self.cluster_id = ""
        self.locations: dict[Key, Location] = {}
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []
        self.repeats: list[Fault] = []
        self._guesses = 0

    def add(self, document: Document) -> None:
        self.repeats += [
            Fault(repeat.problem, repeat.key[2:] or repeat.key, repeat.location)
            for repeat in document.repeats
        ]
        for cluster_id, cluster in self._clusters(document).items():
            written = ("Clusters", cluster_id)
            if problem := self._cluster_problem(cluster_id, cluster):
                self.faults.append(Fault(problem, written, document.locations[written]))
                continue
            if self.cluster_id in ("", TEMPLATE_ID):
                self.cluster_id = cluster_id
            self.locations[()] = document.locations[written]
            self.tree = merge(
                self.tree, self._known_part(Settings, cluster or {}, (), written, document)
            )

    def _clusters(self, document: Document) -> Tree:
        root = document.root
        if root is None:
            self.warnings.append(Fault("holds no settings", location=document.locations[()]))
            return {}
        if not isinstance(root, dict) or not isinstance(root.get("Clusters"), dict):
            problem = (
                "expected 'Clusters:', then a cluster id under it, then the settings under that"
            )
            self.faults.append(Fault(problem, location=Location(document.file, 1)))
            return {}
        for name in root.keys() & _keys(Settings).keys():
            problem = "belongs under Clusters.<id>: indent it"
            self._report_unknown(Fault(problem, (name,), document.locations[name,]))
        return dict(root["Clusters"])

    def _cluster_problem(self, cluster_id: str, cluster: object) -> str:
        if not re.fullmatch(r"[a-z0-9]{5}", cluster_id):
            return "expected a cluster id of five lower-case letters or digits, such as local"
        if cluster_id != TEMPLATE_ID and self.cluster_id not in ("", TEMPLATE_ID, cluster_id):
            return f"a second cluster: all files must describe {self.cluster_id}"
        if not isinstance(cluster, dict | None):
            return "expected keys with values"
        return ""

    def _known_part(
        self, annotation: Any, value: Any, key: Key, written: Key, document: Document
    ) -> Any:
        """`value` without its unknown keys. `written` is its key as the file spells it."""
        if isinstance(value, list):
            self.locations |= {
                (*key, n): document.locations[*written, n] for n in range(len(value))
            }
        if not isinstance(value, dict):
            return value
        kept = {}
        for spelling, item in value.items():
            if spelling == TEMPLATE_KEY and not _is_ours(key):
                continue
            location = document.locations[*written, spelling]
            if _is_section(annotation):
                name = self._known_name(annotation, spelling, item, key, location)
                item_type = _keys(annotation).get(name or "")
                if item == "" and get_origin(item_type) is Literal:
                    item = None  # as in Arvados, a blank choice means the default
            else:
                item_type = get_args(annotation)[1] if get_origin(annotation) is dict else None
                item = {} if item is None and _is_section(item_type) else item
                name = self._entry_name(spelling, item, key, location)
            if name is not None:
                self.locations[*key, name] = location
                kept[name] = self._known_part(
                    item_type, item, (*key, name), (*written, spelling), document
                )
        return kept

    def _known_name(
        self, section: type[Section], spelling: str, value: object, key: Key, location: Location
    ) -> str | None:
        if spelling in _keys(section):
            return spelling
        if spelling in (section.others or "").split():
            return None
        names = {name.lower(): name for name in _keys(section)}
        if name := names.get(spelling.lower()):
            # Arvados ignores letter case, and we must read the same values as it does.
            self._report_unknown(
                Fault(f"wrong capitals; did you mean {name}?", (*key, spelling), location)
            )
            return name
        guess = self._guess(spelling, names, cutoff=0.85 if section.others is None else 0.7)
        is_word = re.fullmatch(r"\w+", spelling)
        if guess or section.others is not None or not is_word:
            # A typo such as {Password:hunter2} turns a secret into a key with no value.
            safe = is_word and (guess or value is not None)
            problem = f"unknown key; did you mean {guess}?" if guess else "unknown key"
            self._report_unknown(Fault(problem, (*key, spelling if safe else "…"), location))
        return None

    def _entry_name(self, spelling: str, value: object, key: Key, location: Location) -> str | None:
        if value is None and re.search("[:=]", spelling):
            self._report_unknown(
                Fault("expected 'name: value', with a space after the colon", key, location)
            )
            return None
        return spelling

    def _guess(self, spelling: str, names: dict[str, str], cutoff: float) -> str:
        self._guesses += 1
        if self._guesses > 10 * MAX_SHOWN:  # guessing is slow, and nobody would see these
            return ""
        close = get_close_matches(spelling[:100].lower(), names, n=1, cutoff=cutoff)
        return names[close[0]] if close else ""

    def _report_unknown(self, fault: Fault) -> None:
        """Only a warning in Arvados's sections, to which a new release may add keys."""
        (self.faults if _is_ours(fault.key) else self.warnings).append(fault)


def _is_ours(key: Key) -> bool:
    return key[:1] == ("Dispatch",)


def _is_section(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


@cache
def _keys(section: type[Section]) -> dict[str, Any]:
    """The type of each of a section's keys."""
    fields = section.model_fields.values()
    return {str(field.alias): field.annotation for field in fields if not field.exclude}
