"""Images made from this machine's own programs, so that none is downloaded."""

import hashlib
import json
import os
import re
import secrets
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

UNNEEDED = re.compile(
    r"/(python3\.\d+/(test|idlelib|lib2to3|ensurepip|config-.*)|.*\.opt-\d\.pyc"
    r"|setuptools|pulp/solverdir|botocore/data/(?!s3$|sts$)[^./]+)$"
)


def _modules(path, skip):
    for directory, inner, names in os.walk(path):
        inner[:] = [it for it in inner if f"{directory}/{it}" not in skip]
        yield from (f"{directory}/{it}" for it in names if it.endswith(".so"))


def _load(name, layer, variables):
    """Not by `podman import`, which spends most of its time compressing."""
    with layer.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
    documents = {
        "config.json": {"os": "linux", "config": {"Env": variables}, "rootfs": rootfs},
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": [layer.name]}],
    }
    with tarfile.open(saved := layer.with_name("image.tar"), "w") as archive:
        archive.add(layer, layer.name)
        for file_name, document in documents.items():
            layer.with_name(file_name).write_text(json.dumps(document))
            archive.add(layer.with_name(file_name), file_name)
    layer.unlink()
    subprocess.run(["podman", "pull", "--quiet", f"docker-archive:{saved}"], check=True)
    saved.unlink()


@contextmanager
def image_with(podman, directory, paths, skip=(), variables=()):
    """Has busybox, bash, and `paths` with the libraries that they need. Yields its name."""
    name, layer = f"localhost/dispatch-test-{secrets.token_hex(6)}:latest", directory / "layer.tar"
    paths = [Path("/bin/bash"), *map(Path, paths)]
    modules = [it for path in paths for it in _modules(path, skip)]
    linked = subprocess.run(["ldd", *paths, *modules], capture_output=True, text=True).stdout
    libraries = map(Path, set(re.findall(r"(/\S+) \(0x", linked)))

    def wanted(member):
        return None if UNNEEDED.search(member.name) or f"/{member.name}" in skip else member

    layer.write_bytes(podman.layer)
    with tarfile.open(layer, "a", dereference=True) as archive:
        for path in (*paths, *libraries):
            if not any(above in paths for above in path.parents):
                archive.add(path, filter=wanted)
    _load(name, layer, variables)
    try:
        yield name
    finally:
        podman("rmi", "--force", name)
