"""HTTP over a container engine's Unix socket, and the calls that Docker and podman share."""

from __future__ import annotations

import json
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, NamedTuple
from urllib.parse import urlencode

from .container_options import Options
from .event_loop import after
from .files import write_atomically
from .logins import Login
from .vm import Vm
from .wire import Json

GiveUp = Callable[[], bool]


class EngineError(Exception):
    """The engine answered with a failure."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class EngineDown(Exception):
    """No whole answer came, so the request may or may not have taken effect."""


class EngineTimeout(EngineDown):
    """We gave up waiting for the answer."""


class State(NamedTuple):
    """Of a container, as its engine reports it."""

    status: str  # the engine's own word, or "absent"
    id: str = ""
    pid: int = 0
    exit_code: int = 0
    out_of_memory: bool = False

    @property
    def unstarted(self) -> bool:
        return self.status in ("absent", "created", "configured", "initialized")

    @property
    def ended(self) -> bool:
        return self.status in ("exited", "stopped", "dead", "removing")


def _until_readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


class _Socket(socket.socket):
    """Calls `before_read` before each read, so that a supervisor keeps working while it waits."""

    before_read: Callable[[int], None]

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        self.before_read(self.fileno())
        return super().recv_into(*arguments, **options)


class Engine(ABC):
    prefix = ""  # of every path
    # If so, an exit status that we did not see happen may be a reply to the engine's own TERM.
    stops_containers_on_restart = False

    def __init__(self, vm: Vm) -> None:
        self.vm = vm
        self.wait: Callable[[int, float], bool] = _until_readable

    @abstractmethod
    def connect(self, connection: socket.socket) -> None: ...

    @abstractmethod
    def create(self, name: str, options: Options) -> str:
        """Returns the container's id."""

    @abstractmethod
    def pull(self, image: str, login: Login | None, give_up: GiveUp) -> None: ...

    @abstractmethod
    def pull_progress(self) -> int:
        """A number that changes as long as a pull is moving."""

    @abstractmethod
    def follow(self, container: str) -> tuple[list[HTTPResponse], Iterator[Json]]:
        """Returns the streams to keep open, and the facts to read once the output has ended.

        The facts are `signalled`, `out_of_memory` and, last, `exit_code`.
        """

    def block_on_reads(self) -> None:
        """For the relay, whose streams may be silent for as long as the container runs."""
        self.wait = lambda descriptor, _: _until_readable(descriptor, -1)

    def close(self) -> None:  # noqa: B027
        """Ends whatever was started in order to reach the engine."""

    def image(self, name: str) -> Json | None:
        with suppress(EngineError):  # for a malformed name too, which a pull explains better
            return self.call("GET", f"/images/{name}/json")
        return None

    def attach(self, container: str) -> HTTPResponse:
        query = {"stream": "true", "stdout": "true", "stderr": "true"}
        return self.open("POST", f"/containers/{container}/attach", query)

    def attach_stdin(self, container: str) -> HTTPResponse:
        """Apart from the output, which podman would cut short if some input were left unread."""
        query = {"stream": "true", "stdin": "true", "stdout": "false", "stderr": "false"}
        return self.open("POST", f"/containers/{container}/attach", query)

    def start(self, container: str) -> None:
        self.call("POST", f"/containers/{container}/start")

    def inspect(self, container: str) -> State:
        try:
            found = self.call("GET", f"/containers/{container}/json")
        except EngineError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return State("absent")
            raise
        state = found["State"]
        return State(
            state["Status"], found["Id"], state["Pid"], state["ExitCode"], state["OOMKilled"]
        )

    def kill(self, container: str, signal_name: str) -> None:
        self.call("POST", f"/containers/{container}/kill", {"signal": signal_name})

    def remove(self, container: str) -> None:
        self.call("DELETE", f"/containers/{container}", {"force": "true", "v": "true"})

    def call(
        self, method: str, path: str, query: Json | None = None, body: Json | None = None
    ) -> Json:
        with self.open(method, path, query, body) as response, self.reading():
            answer = json.loads(response.read() or "{}")
        return answer if isinstance(answer, dict) else {}

    def open(
        self,
        method: str,
        path: str,
        query: Json | None = None,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        give_up: GiveUp | None = None,
    ) -> HTTPResponse:
        """Returns once the reply's headers have come. By default it waits for `engine_timeout`."""
        target = f"{self.prefix}{path}?{urlencode(query or {})}"
        give_up = give_up or self._hang_detector(f"{method} {path}")
        with _Socket(socket.AF_UNIX) as connection, self.reading():
            connection.before_read = lambda descriptor: self._await(descriptor, give_up)
            connection.settimeout(self.vm.engine_timeout)
            self.connect(connection)
            client = HTTPConnection("engine")
            client.sock = connection
            client.request(
                method,
                target,
                json.dumps(body) if body else None,
                {"Content-Type": "application/json", **(headers or {})},
            )
            response = client.getresponse()
            client.sock = None  # or the client would close the response along with itself
            if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                with response:
                    raise EngineError(_message(response.read()), response.status)
            return response

    def stream(self, response: HTTPResponse) -> Iterator[Json]:
        with response, self.reading():
            for line in response:
                if line.strip():
                    yield json.loads(line)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException, ValueError) as error:
            why = getattr(error, "strerror", None) or "its answer was cut short"
            raise EngineDown(f"{self.vm.engine} does not answer: {why}") from None

    def _await(self, descriptor: int, give_up: GiveUp) -> None:
        while not self.wait(descriptor, 0.2):
            if give_up():
                raise EngineTimeout(f"{self.vm.engine} gave no answer in time")

    def _hang_detector(self, call: str) -> GiveUp:
        late = after(self.vm.engine_timeout)

        def give_up() -> bool:
            if late():
                raise EngineTimeout(self.note_hang(call))
            return False

        return give_up

    def note_hang(self, call: str) -> str:
        """Marks the VM as broken, and returns why."""
        fault = f"{self.vm.engine} hangs: `{call}` gave no answer in {self.vm.engine_timeout:g}s"
        with suppress(OSError):
            write_atomically(self.vm.engine_fault, fault.encode())
        return fault


def _message(body: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])
    return body.decode(errors="replace").strip()
