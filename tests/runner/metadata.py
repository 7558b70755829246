"""The three clouds' metadata services, and ECR's API, as one fake on loopback."""

import base64
import json
import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.session import get_session

KEYS = {"AccessKeyId": "role-key", "SecretAccessKey": "role-secret", "Token": "role-session"}
ROLES = "/latest/meta-data/iam/security-credentials/"
REGION = "eu-west-1"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, headers = urlsplit(self.path), self.headers
        in_session = headers["X-aws-ec2-metadata-token"] == "imds-session"
        if url.path == ROLES and in_session:
            self.answer("worker")
        elif url.path == f"{ROLES}worker" and in_session:
            self.answer(json.dumps(KEYS))
        elif url.path == "/computeMetadata/v1/instance/service-accounts/default/token":
            self.answer(headers["Metadata-Flavor"] == "Google" and '{"access_token": "role-token"}')
        elif url.path == "/metadata/identity/oauth2/token":
            asked = headers["Metadata"] == "true" and {"api-version", "resource"} <= {
                *parse_qs(url.query)
            }
            self.answer(asked and '{"access_token": "identity-token"}')
        elif url.path == "/latest/meta-data/spot/instance-action" and in_session:
            when = f"{datetime.now(UTC) + timedelta(minutes=2):%Y-%m-%dT%H:%M:%SZ}"
            self.answer(self.take_notice() and json.dumps({"action": "terminate", "time": when}))
        elif url.path == "/computeMetadata/v1/instance/preempted":
            asked = headers["Metadata-Flavor"] == "Google"
            self.answer(asked and ("TRUE" if self.take_notice() else "FALSE"))
        elif url.path == "/metadata/scheduledevents" and "api-version" in parse_qs(url.query):
            when = format_datetime(datetime.now(UTC) + timedelta(seconds=30), usegmt=True)
            events = [
                {"EventType": "Preempt", "Resources": [name], "NotBefore": when}
                for name in ("a-neighbour", self.take_notice())
                if name
            ]
            self.answer(headers["Metadata"] == "true" and json.dumps({"Events": events}))
        else:
            self.answer(None)

    def take_notice(self):
        """Only one VM is told, since all the VMs of a test share this server."""
        return self.server.spot_notices and self.server.spot_notices.pop()

    def do_PUT(self):
        asked = self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(self.path == "/latest/api/token" and asked and "imds-session")

    def do_POST(self):
        """It takes only what botocore would have named and signed the same way."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        signed = {
            name: value
            for name, value in self.headers.items()
            if name.lower().startswith(("x-amz-", "content-type"))
        }
        request = AWSRequest("POST", f"http://{self.headers['Host']}{self.path}", signed, body)
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        signer = SigV4Auth(Credentials(*KEYS.values()), "ecr", REGION)
        text = signer.string_to_sign(request, signer.canonical_request(request))
        signer._inject_signature_to_request(request, signer.signature(text, request))
        prefix = get_session().get_service_model("ecr").metadata["targetPrefix"]
        expected = [
            request.headers["Authorization"],
            f"{prefix}.GetAuthorizationToken",
            KEYS["Token"],
        ]
        sent = [
            self.headers[it] for it in ("Authorization", "X-Amz-Target", "X-Amz-Security-Token")
        ]
        token = {"authorizationToken": base64.b64encode(b"AWS:role-token").decode()}
        self.answer(sent == expected and json.dumps({"authorizationData": [token]}))

    def answer(self, text):
        self.server.requests += 1
        self.send_response(200 if text and self.server.has_role else 404)
        self.end_headers()
        self.wfile.write((text or "").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata(monkeypatch):
    """Its `variables` point every cloud at it. They are set for this process too."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        server.has_role, server.requests = True, 0
        server.spot_notices = []  # the ids of VMs
        server.variables = {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{host}",
            "AWS_ENDPOINT_URL_ECR": f"http://{host}",
            "AZURE_POD_IDENTITY_AUTHORITY_HOST": f"http://{host}",
            "GCE_METADATA_HOST": host,
        }
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()
