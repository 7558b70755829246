"""Checks that run before the values are typed, so that a bad value cannot hide their faults."""

import re
from contextlib import suppress
from itertools import islice

from pydantic import ValidationError

from dispatch.config.arvados_sections import Api, CloudVms, Containers, TypeEntry
from dispatch.config.dispatch_section import MAX_DAEMONS, DaemonEntry, ReservedPorts
from dispatch.config.document import Tree
from dispatch.config.driver_parameters import DriverParameters
from dispatch.config.errors import Problems
from dispatch.config.fields import Section
from dispatch.config.layers import lookup, subtree
from dispatch.config.settings import SPOT_SUFFIX
from dispatch.model.resources import Port

_NUMERIC_SECTIONS: dict[tuple[str, ...], type[Section]] = {
    ("API",): Api,
    ("Containers",): Containers,
    ("Containers", "CloudVMs"): CloudVms,
    ("Containers", "CloudVMs", "DriverParameters"): DriverParameters,
}


def tolerate_as_arvados_does(tree: Tree) -> Problems:
    """Edits out the values that Arvados loads and we would refuse, and yields a warning for each.

    A file that runs arvados-dispatch-cloud has to run us too.
    """
    types = subtree(tree, "InstanceTypes")
    sections = _NUMERIC_SECTIONS | {("InstanceTypes", name): TypeEntry for name in types}
    for path, section in sections.items():
        values = subtree(tree, *path)
        for field in section.model_fields.values():
            key = str(field.alias)
            if field.annotation in (int, float) and re.match(r"-[\d.]", str(values.get(key))):
                values[key] = "0"
                yield (*path, key), "is negative, and counts as 0"
    for name in list(types):
        if reason := _why_unusable(types[name]):
            del types[name]
            yield ("InstanceTypes", name), f"is left out, since {reason}"


def _why_unusable(entry: object) -> str:
    for key in ("VCPUs", "RAM"):
        if isinstance(entry, dict) and re.fullmatch(r"[0.]+ *[A-Za-z]*", str(entry.get(key, 0))):
            return f"it has no {key}"
    known_stack = lookup(entry, "GPU", "Stack") in (None, "", "cuda", "rocm")
    return "" if known_stack else "its GPU.Stack is neither cuda nor rocm"


def daemon_problems(tree: Tree) -> Problems:
    daemons = {}
    for name, entry in islice(subtree(tree, "Dispatch", "Daemons").items(), MAX_DAEMONS):
        with suppress(ValidationError):
            daemons[name] = DaemonEntry.model_validate(entry)
    reserved: frozenset[Port] = frozenset()
    with suppress(ValidationError):
        reserved = ReservedPorts.model_validate(subtree(tree, "Dispatch", "ReservedPorts")).all

    earlier: dict[str, DaemonEntry] = {}
    for name, daemon in daemons.items():
        for key, problem in (*_unknown_names(daemon, tree), *_clashes(daemon, reserved, earlier)):
            yield ("Dispatch", "Daemons", name, *key), problem
        earlier[name] = daemon


def _unknown_names(daemon: DaemonEntry, tree: Tree) -> Problems:
    if not (daemon.command or daemon.image):
        yield (), "needs a Command or an Image"
    for index, secret in enumerate(daemon.secrets):
        # Not quoted: it may be a secret's value, written where its name belongs.
        if secret not in subtree(tree, "Dispatch", "Secrets"):
            yield ("Secrets", index), "not the name of any of Dispatch.Secrets"
    for index, name in enumerate(daemon.instance_types):
        if name not in subtree(tree, "InstanceTypes") and not _is_spot_variant(name, tree):
            yield ("InstanceTypes", index), f"{name} is not one of InstanceTypes"


def warm_problems(tree: Tree) -> Problems:
    for name in subtree(tree, "Dispatch", "WarmInstances"):
        if name not in subtree(tree, "InstanceTypes") and not _is_spot_variant(name, tree):
            yield ("Dispatch", "WarmInstances", name), "is not one of InstanceTypes"


def _is_spot_variant(name: str, tree: Tree) -> bool:
    factor = str(lookup(tree, "Containers", "PreemptiblePriceFactor") or "0")
    generated = bool(factor.strip("0."))
    return generated and name.removesuffix(SPOT_SUFFIX) in subtree(tree, "InstanceTypes")


def _clashes(
    daemon: DaemonEntry, reserved: frozenset[Port], earlier: dict[str, DaemonEntry]
) -> Problems:
    ports = daemon.ports.all
    if taken := ports & reserved:
        yield ("Ports",), f"{min(taken)} is in Dispatch.ReservedPorts"
    for name, other in earlier.items():
        if (taken := ports & other.ports.all) and _share_a_type(daemon, other):
            yield ("Ports",), f"{min(taken)} is also taken by daemon {name}"


def _share_a_type(*daemons: DaemonEntry) -> bool:
    one, other = ({name.removesuffix(SPOT_SUFFIX) for name in d.instance_types} for d in daemons)
    return not one or not other or bool(one & other)
