"""Faults in a spec's inputs and outputs that can be found before it is queued."""

import posixpath
from collections import Counter
from collections.abc import Iterator

from dispatch.config.settings import Settings
from dispatch.config.teams import Team
from dispatch.controller.spec import Spec
from dispatch.model.files import BUCKET_SCHEMES, INDEX
from dispatch.runner.container_options import SCRATCH
from dispatch.runner.file_names import covers, shown, split_glob


def file_faults(spec: Spec, settings: Settings) -> Iterator[str]:
    if not (spec.inputs or spec.outputs):
        return
    has_image = settings.containers.runtime_engine != "process"
    for field, path, address in _files(spec):
        if path.startswith("/") and not has_image:
            yield f"{field}: {shown(path)}: an absolute path needs RuntimeEngine docker or podman"
        inside = posixpath.join(spec.workdir or SCRATCH, path)
        if has_image and any(covers(it.split(":")[1], inside) for it in spec.mounts):
            yield f"{field}: {shown(path)} is under one of its mounts"
        if address.startswith(BUCKET_SCHEMES) and not settings.buckets.find(address):
            yield f"{field}: {shown(address)} is under no URL of Dispatch.Buckets"
    for path, count in Counter(it.path for it in spec.inputs).items():
        if count > 1 and not path.endswith("/"):
            yield f"input: {shown(path)} is written twice"
    for output in spec.outputs:
        if split_glob(posixpath.join(spec.workdir, output.path))[0] == "/":
            yield f"output: {shown(output.path)}: its directory is mounted, so it cannot be /"
        is_shared = len(spec.indexes or ()) > 1 and INDEX not in output.url
        if output.url and is_shared and not (output.may_be_many or output.url.endswith("/")):
            yield f"output: every member would write {shown(output.url)}: put {INDEX} in it"


def buckets_not_granted(spec: Spec, settings: Settings, grants: Team) -> Iterator[tuple[str, str]]:
    """Each field and URL. No team may reach into Dispatch.Storage, which has every team's files."""
    storage = settings.dispatch.storage
    for field, _, url in _files(spec):
        if url.startswith(BUCKET_SCHEMES):
            bucket = settings.buckets.find(url)
            is_granted = bucket and bucket.name in grants.buckets
            if not is_granted or (storage and _overlaps(url, f"{storage}/")):
                yield field, url


def _overlaps(url: str, folder: str) -> bool:
    start = f"{url.removesuffix('/')}/".partition(INDEX)[0]
    return start.startswith(folder) or folder.startswith(start)


def _files(spec: Spec) -> Iterator[tuple[str, str, str]]:
    yield from (("input", it.path, it.source) for it in spec.inputs)
    yield from (("output", it.path, it.url) for it in spec.outputs)
