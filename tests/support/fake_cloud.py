"""What the HTTP fakes of EC2, Azure and GCE share: a server, VMs, and faults to stage.

A fake checks every request against its cloud's published schema. Leaving `with fake:` fails the
test if any request broke it.
"""

import itertools
import json
import secrets
import threading
import time
import traceback
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.programs import free_port

LOSE_REQUEST = "lose the request"
LOSE_REPLY = "do it, and lose the reply"
THROTTLE = "throttle"
HANG = "never answer"


@dataclass
class Call:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes
    at: float = field(default_factory=time.monotonic)
    name: str = ""  # "create", "list", "set_tags", "destroy", or one of the cloud's own

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def form(self):
        return dict(parse_qsl(self.body.decode(), keep_blank_values=True))


@dataclass
class Answer(Exception):
    """Returned, or raised to refuse."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


@dataclass
class FakeVm:
    id: str
    type: str
    location: str  # its subnet or zone
    tags: dict
    user_data: str
    key: str
    spot: bool = False
    image: str = ""
    root_gib: int = 0  # 0: the image's own size
    scratch_gib: int = 0
    identity: str = ""
    public: bool = False
    request: object = None  # as it was asked for, in the cloud's terms
    state: str = "running"  # or in the cloud's terms, once it is not
    state_reason: str = ""
    private_address: str = ""
    public_address: str = ""
    backing: str = ""
    unlisted_for: int = 0
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))


class FakeCloud:
    """With `loopback` (a tests.support.loopback.Loopback), its VMs are real SSH endpoints."""

    driver: str
    image: str
    small: str  # two types, in different quota groups
    large: str
    identity: dict  # the DriverParameters that give a VM a role

    def __init__(self, loopback=None):
        self.vms = {}
        self.images = {self.image}
        self.calls = []
        self.created = []  # what has been added to the account, other than VMs
        self.page_size = 50
        self.lag = 0  # so many listings leave a new VM out, and one more shows it with no address
        self.quota = None  # of VMs
        self.group_quota_reached = set()  # types
        self.sold_out = set()  # types, and (type, location) pairs
        self.tokens = set()
        self.token_lifetime = 3600
        self.violations = []
        self.lock = threading.RLock()
        self.numbers = itertools.count(1)
        self._loopback = loopback
        self.ssh_port = free_port()
        self._script = defaultdict(deque)
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(64)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.violations, "\n".join(self.violations)

    def cloud_vms(self, DriverParameters=(), **keys):
        """The config's CloudVMs section."""
        parameters = {"Endpoint": self.url, **self.parameters(), **dict(DriverParameters)}
        return {
            "Driver": self.driver,
            "ImageID": self.image,
            "SSHPort": self.ssh_port,
            "MaxCloudOpsPerSecond": 0,
            "DriverParameters": parameters,
            **keys,
        }

    def upon(self, name, *faults):
        """What happens to the next calls of that name: a fault above, an Answer, a function to run
        first, or None."""
        self._script[name].extend(faults)

    def faults_to_come(self):
        return [fault for faults in self._script.values() for fault in faults]

    def count(self, name):
        return sum(call.name == name for call in self.calls)

    def resources(self):
        """The names of all that is billed or counts against a quota."""
        with self.lock:
            return sorted(self.vms)

    # For each cloud's fake:

    def parameters(self):
        raise NotImplementedError

    def route(self, call):
        """Checks the call, and returns its name and the function that answers it."""
        raise NotImplementedError

    def throttled(self):
        raise NotImplementedError

    def shortage(self, vm):
        if self.quota is not None and len(self.vms) >= self.quota:
            return "quota"
        if vm.type in self.group_quota_reached:
            return "group"
        return "capacity" if self.sold_out & {vm.type, (vm.type, vm.location)} else None

    def boot(self, vm):
        number = next(self.numbers)
        vm.private_address = f"10.0.{number // 250}.{number % 250 + 4}"
        vm.public_address = f"203.0.113.{number % 250}" if vm.public else ""
        vm.unlisted_for = self.lag and self.lag + 2
        if self._loopback:
            machine = self._loopback.create(
                token=secrets.token_hex(16),
                provider_type=vm.type,
                tags={},
                user_data=vm.user_data,
                public_key=vm.key,
                port=self.ssh_port,
            )
            vm.backing, vm.private_address = machine.id, machine.address
            vm.public_address = machine.address if vm.public else ""
        self.vms[vm.id] = vm

    def halt(self, vm, state):
        vm.state = state
        if vm.backing:
            self._loopback.crash(vm.backing)
            vm.backing = ""

    def listed(self, first_page):
        for vm in self.vms.values() if first_page else ():
            vm.unlisted_for = max(vm.unlisted_for - 1, 0)
        return [vm for vm in self.vms.values() if vm.unlisted_for <= 1]

    def page(self, items, cursor):
        """The items from `cursor`, and the next cursor, which needs escaping as real ones do."""
        start = int(cursor.removesuffix("+/=") or 0)
        end = start + self.page_size
        return items[start:end], f"{end}+/=" if end < len(items) else ""

    def grant(self):
        token = f"token-{secrets.token_hex(8)}"
        self.tokens.add(token)
        return token

    def is_logged_in(self, call):
        return call.headers.get("Authorization", "").removeprefix("Bearer ") in self.tokens

    def serve(self, call):
        """An Answer, or None to hang up."""
        fault = None
        try:
            with self.lock:
                self.calls.append(call)
                call.name, answer = self.route(call)
                fault = self._script[call.name].popleft() if self._script[call.name] else None
            if callable(fault):
                fault()
            if fault == HANG:
                self._closing.wait()
            if fault in (HANG, LOSE_REQUEST):
                return None
            if fault == THROTTLE or isinstance(fault, Answer):
                return self.throttled() if fault == THROTTLE else fault
            with self.lock:
                reply = answer()
        except Answer as refusal:
            reply = refusal
        except Exception:
            self.violations.append(f"{call.method} {call.path}\n{traceback.format_exc()}")
            reply = Answer(400, "the fake found this request wrong")
        return None if fault == LOSE_REPLY else reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _answer(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
        if not (answer := self.server.fake.serve(call)):
            self.close_connection = True
            return
        text = answer.body if isinstance(answer.body, str) else json.dumps(answer.body)
        content_type = "text/xml" if isinstance(answer.body, str) else "application/json"
        self.send_response(answer.status)
        sized = {
            "Content-Type": content_type,
            "Content-Length": len(text.encode()),
            **answer.headers,
        }
        for name, value in sized.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = _answer

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass
