"""Real podman, with an image made here from busybox, so that nothing is downloaded."""

import io
import json
import os
import secrets
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.programs import require

# The default ulimits fail where limits may not be raised, and crun refuses hybrid cgroups.
CONTAINERS_CONF = """\
containers.default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
engine.runtime = "runc"
"""


class Podman:
    """`image` has busybox and nothing else. `layer` is its file system, as a tar."""

    name = "podman"

    def __init__(self):
        self.image = f"localhost/dispatch-test-{secrets.token_hex(6)}:latest"
        self.layer = busybox_tar(self.image)
        self("import", "-", self.image, stdin=self.layer)

    def __call__(self, *arguments, stdin=b""):
        done = subprocess.run(["podman", *arguments], input=stdin, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def containers(self):
        """The names of those made from `image`, running or not."""
        listed = json.loads(self("ps", "--all", "--format=json"))
        return [each["Names"][0] for each in listed if each["Image"] == self.image]


def busybox_tar(stamp):
    busybox = require("busybox", "busybox-static")
    if b"ld-linux" in Path(busybox).read_bytes()[:4096]:
        pytest.skip("needs a static busybox (Debian package busybox-static)")
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
        archive.add(busybox, "bin/busybox")
        for applet in sorted(applets):
            link = tarfile.TarInfo(f"bin/{applet}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(link)
        # The stamp keeps this image's layer apart from those of tests that run beside it.
        for name in ("tmp", f"tmp/{stamp.split('/')[1]}"):
            directory = tarfile.TarInfo(name)
            directory.type, directory.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(directory)
    return packed.getvalue()


@contextmanager
def running_podman(directory):
    """Sets CONTAINERS_CONF, which VMs made after this pass on to the runner."""
    for program in ("podman", "runc", "catatonit"):
        require(program, program)
    if os.geteuid() != 0:
        pytest.skip("needs root, for podman's limits and ports")
    conf = directory / "containers.conf"
    conf.write_text(CONTAINERS_CONF)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(conf))
        engine = Podman()
        yield engine
        engine("rmi", "--force", engine.image)


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    with running_podman(tmp_path_factory.mktemp("podman")) as engine:
        yield engine
