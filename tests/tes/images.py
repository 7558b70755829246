"""Images made from this machine's own programs, so that none is downloaded."""

import os
import re
import secrets
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

UNNEEDED = re.compile(r"/(python3\.\d+/(test|idlelib|config-.*)|pulp/solverdir|.*\.opt-\d\.pyc)$")


def _modules(path, skip):
    for directory, inner, names in os.walk(path):
        inner[:] = [it for it in inner if f"{directory}/{it}" not in skip]
        yield from (f"{directory}/{it}" for it in names if it.endswith(".so"))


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
    podman("import", *(f"--change=ENV {it}" for it in variables), str(layer), name)
    layer.unlink()
    try:
        yield name
    finally:
        podman("rmi", "--force", name)
