"""A registry on loopback. It has `team/private`, for one login, and never answers for `stalled`."""

import base64
import hashlib
import json
import platform
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

LOGIN = base64.b64encode(b"team:marked-password").decode()
OCI = "application/vnd.oci.image"


def _digest(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


def _documents(layer, version):
    def described(blob, kind):
        return {"mediaType": f"{OCI}.{kind}", "digest": _digest(blob), "size": len(blob)}

    config = json.dumps(
        {
            "os": "linux",
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
            "config": {"Entrypoint": ["echo", version], "Cmd": ["unasked"], "User": "1234"},
        }
    ).encode()
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": described(config, "config.v1+json"),
        "layers": [described(layer, "layer.v1.tar")],
    }
    return {
        "/v2/": b"{}",
        "/v2/team/private/manifests/latest": json.dumps(manifest).encode(),
        **{f"/v2/team/private/blobs/{_digest(blob)}": blob for blob in (config, layer)},
    }


class Registry:
    def __init__(self, layer):
        self.address = ""
        self.login = LOGIN
        self.refusal = None  # (status, code, message), given to every request for a manifest
        self.manifest_requests = 0
        self._layer = layer
        self.push("first")

    def push(self, version):
        """The image's entrypoint prints `version`, and then its arguments."""
        self.documents = _documents(self._layer, version)
        manifest = self.documents["/v2/team/private/manifests/latest"]
        self.digest = _digest(manifest)
        self.documents[f"/v2/team/private/manifests/{self.digest}"] = manifest

    @property
    def image(self):
        return f"{self.address}/team/private"


@contextmanager
def registry(layer):
    served, closing = Registry(layer), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.manifest_requests += "/manifests/" in self.path
            if "stalled" in self.path:
                closing.wait()
            elif self.headers["Authorization"] != f"Basic {served.login}":
                self.refuse(401, "UNAUTHORIZED", "authentication required")
            elif served.refusal and "/manifests/" in self.path:
                self.refuse(*served.refusal)
            elif self.path in served.documents:
                self.answer(200, served.documents[self.path])
            else:
                self.refuse(404, "MANIFEST_UNKNOWN", "manifest unknown")

        do_HEAD = do_GET

        def do_POST(self):
            """As Azure's registry, it gives its password in exchange for an identity's token."""
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            expected = {
                "grant_type": ["access_token"],
                "service": [served.address],
                "access_token": ["identity-token"],
            }
            if (self.path, form) == ("/oauth2/exchange", expected):
                self.answer(200, b'{"refresh_token": "role-token"}')
            else:
                self.refuse(401, "UNAUTHORIZED", "authentication required")

        def refuse(self, status, code, message):
            self.answer(
                status, json.dumps({"errors": [{"code": code, "message": message}]}).encode()
            )

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            kind = f"{OCI}.manifest.v1+json" if status == 200 else "application/json"
            self.send_header("Content-Type", kind)
            self.send_header("Retry-After", "0")  # or podman itself waits for half a minute
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def handle(self):
            # The client tries TLS first, whose greeting need not hold the newline that we await.
            if self.rfile.peek(1).startswith(b"\x16"):
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            served.address = f"127.0.0.1:{server.server_port}"
            yield served
        finally:
            closing.set()
            server.shutdown()
