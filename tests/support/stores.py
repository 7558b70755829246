"""Real MinIO, and emulators of the other two stores, each with one bucket. And a web server."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.programs import free_port, require
from tests.support.settings import make_settings
from tests.support.waiting import until

TOOLS = Path(__file__).parents[2] / "build/tools"  # where .ci/run puts what Debian lacks
BUCKET = "data"
SECRET = "secret-key-of-the-tests"
# Azurite's one account, as its documentation gives it.
AZURITE_ACCOUNT = "devstoreaccount1"
AZURITE_KEY = (
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
)


class Store:
    """`entry` is for Dispatch.Buckets."""

    def __init__(self, scheme, directory):
        require("rclone", "rclone")
        self.url, self.directory, self._port = f"{scheme}://{BUCKET}", directory, free_port()
        self._variables = {}
        self._command, login = getattr(self, f"_{scheme}")()
        self.entry = {"URL": self.url, "Endpoint": f"http://127.0.0.1:{self._port}", **login}

    def _s3(self):
        (self.directory / BUCKET).mkdir(parents=True)
        self._variables = {
            "MINIO_ROOT_USER": "tester",
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        program = require("minio", "minio-server, of conda-forge", TOOLS / "minio/bin")
        command = [program, "server", "--address", f"127.0.0.1:{self._port}", self.directory]
        return command, {"AccessKeyID": "tester", "SecretAccessKey": SECRET}

    def _gs(self):
        options = ["--host=127.0.0.1", f"--port={self._port}", f"--default-bucket={BUCKET}"]
        return [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", *options], {}

    def _az(self):
        program = require("azurite-blob", "azurite, of npm", TOOLS / "node_modules/.bin")
        options = ["--inMemoryPersistence", "--disableTelemetry", "--silent"]
        endpoint = f"http://127.0.0.1:{self._port}/{AZURITE_ACCOUNT}"
        login = {"Endpoint": endpoint, "Account": AZURITE_ACCOUNT, "AccountKey": AZURITE_KEY}
        return [program, "--blobHost=127.0.0.1", f"--blobPort={self._port}", *options], login

    def start(self):
        self._process = subprocess.Popen(
            self._command,
            env=os.environ | self._variables,
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        until(self._listens)
        if self.url.startswith("az"):
            self.rclone("mkdir", f"r:{BUCKET}")
        until(lambda: self.rclone("lsf", f"r:{BUCKET}", check=False).returncode == 0)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _listens(self):
        assert self._process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
            return True

    def rclone(self, *arguments, check=True, **options):
        """The store is the remote `r:`."""
        [bucket] = make_settings(Dispatch={"Buckets": {"it": self.entry}}).buckets
        remote = {f"RCLONE_CONFIG_R_{k.upper()}": v for k, v in bucket.rclone_options().items()}
        variables = {"PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true", **remote}
        command = ["rclone", "--config=/dev/null", *map(str, arguments)]
        done = subprocess.run(command, env=variables, capture_output=True, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def put(self, key, content):
        self.rclone("rcat", f"--size={len(content)}", f"r:{BUCKET}/{key}", input=content)

    def get(self, key):
        return self.rclone("cat", f"r:{BUCKET}/{key}").stdout

    def keys(self, folder):
        listed = self.rclone("lsf", "-R", "--files-only", f"r:{BUCKET}/{folder}")
        return sorted(listed.stdout.decode().splitlines())


@contextmanager
def running_store(scheme, directory):
    store = Store(scheme, directory)
    try:
        store.start()
        yield store
    finally:
        store.stop()


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.server.down:
            self.send_error(503)
        else:
            super().do_GET()

    def copyfile(self, source, target):
        self.server.sent.append(self.path)
        if self.server.cuts:
            self.server.cuts -= 1
            target.write(source.read(1))
        else:
            super().copyfile(source, target)

    def log_message(self, *_):
        pass


@contextmanager
def web_server(directory):
    """`sent` lists the bodies that it sent. Set `down`, or `cuts` to cut that many short."""
    handler = partial(_Handler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.sent, server.down, server.cuts = [], False, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
