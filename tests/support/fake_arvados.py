"""An Arvados controller's containers API, with its traps. It shares no code with dispatch.

The controller passes these requests straight to Rails, so records come back as they were stored.
It serves from a thread of its own, so both async tests and a live `dispatch serve` can use it.
"""

import asyncio
import heapq
import json
import operator
import threading
from collections import defaultdict
from dataclasses import dataclass

from aiohttp import web

TOKEN = "systemroottoken0123456789abcdefghijklmnopqrstuvwxyz"
OTHER_TOKEN = "anotherdispatchers0123456789abcdefghijklmnopqrstuvw"
US = "zzzzz-gj3su-000000000000000"
THEM = "zzzzz-gj3su-111111111111111"
MAX_DISPATCH_ATTEMPTS = 10

MOVES = {
    "Queued": {"Locked", "Cancelled"},
    "Locked": {"Queued", "Running", "Cancelled"},
    "Running": {"Complete", "Cancelled"},
    "Complete": {"Cancelled"},
    "Cancelled": set(),
}
ZERO_VALUES = {
    "uuid": "",
    "state": "",
    "priority": 0,
    "auth_uuid": None,
    "locked_by_uuid": None,
    "lock_count": 0,
    "created_at": None,
    "modified_at": None,
    "command": None,
    "container_image": "",
    "exit_code": 0,
    "mounts": None,
    "runtime_constraints": {"ram": 0, "vcpus": 0},
    "runtime_status": None,
    "scheduling_parameters": {"preemptible": False, "supervisor": False},
}
LOCK_REPLY = ("uuid", "state", "priority", "auth_uuid", "locked_by_uuid")
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, choices: value in choices,
}


def uuid_for(number):
    return f"zzzzz-dz642-{number:015d}"


class Refusal(Exception):
    def __init__(self, status, text):
        self.status, self.text = status, text


@dataclass
class Call:
    method: str  # as sent
    verb: str  # as meant, after any override
    path: str
    params: dict
    agent: str
    at: float
    status: int = 0
    items: int = 0

    @property
    def reads_mounts(self):
        is_list = self.verb == "GET" and self.path == "containers"
        return is_list and "mounts" in self.params.get("select", ["mounts"])


class FakeArvados:
    """`interfere(call)` may return what to do in place of a proper answer:

    an HTTP status, a web.Response, "hang up", "lose the reply" (it is applied first), or "stall".
    """

    def __init__(self, tls=None):
        self.containers = {}
        self.history = defaultdict(list)  # each container's states, after Queued
        self.calls = []
        self.interfere = lambda call: None
        self.page_size = 1000
        self.page_bytes = 128 << 20
        self.capacity = 64
        self.gate = threading.Event()  # while it is clear, requests wait
        self.gate.set()
        self.in_flight = self.most_in_flight = 0
        self._tls = tls
        self._added = 0
        self._books = threading.RLock()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fake-arvados")
        self._thread.start()
        port = asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{port}"
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def add(self, *command, state="Queued", priority=1, vcpus=1, ram=2**28, by=US, **fields):
        with self._books:
            self._added += 1
            uuid = fields.pop("uuid", uuid_for(self._added))
            held = state in ("Locked", "Running")
            self.containers[uuid] = {
                **ZERO_VALUES,
                "uuid": uuid,
                "state": state,
                "priority": priority,
                "locked_by_uuid": by if held else None,
                "lock_count": int(state != "Queued"),
                "created_at": "2025-01-02T03:04:05.123456000Z",
                "modified_at": "2025-01-02T03:04:05.123456000Z",
                "command": list(command or ["true"]),
                "container_image": "d41d8cd98f00b204e9800998ecf8427e+0",
                "mounts": {"/out": {"kind": "tmp", "capacity": 1000}},
                "runtime_constraints": {"vcpus": vcpus, "ram": ram},
                "runtime_status": {},
                **fields,
            }
            return uuid

    def set_priority(self, uuid, priority):
        """As in Arvados, `modified_at` stays as it was."""
        with self._books:
            self.containers[uuid]["priority"] = priority

    def delete(self, uuid):
        with self._books:
            del self.containers[uuid]

    def state(self, uuid):
        return self.containers[uuid]["state"]

    def in_state(self, *states):
        with self._books:
            return {uuid for uuid, record in self.containers.items() if record["state"] in states}

    def move(self, uuid, state, by=US):
        with self._books:
            self._move(self.containers[uuid], state, by)

    def writes(self):
        """Those of dispatchers: crunch-run's are left out."""
        return [call for call in self.calls if call.verb != "GET" and call.agent != "crunch-run"]

    async def _listen(self):
        server = web.Server(self._serve, access_log=None, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        return self._runner.addresses[0][1]

    async def _serve(self, request):
        fields = {**request.query, **await request.post()}
        override = request.method == "POST" and request.headers.get("X-Http-Method-Override")
        call = Call(
            request.method,
            override or request.method,
            request.path.removeprefix("/arvados/v1/"),
            {key: json.loads(text) if text[:1] in "[{" else text for key, text in fields.items()},
            request.headers.get("User-Agent", ""),
            self._loop.time(),
        )
        self.calls.append(call)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            response = await self._disturb(request, call)
            call.status = response.status
            return response
        finally:
            self.in_flight -= 1

    async def _disturb(self, request, call):
        trouble = 503 if self.in_flight > self.capacity else self.interfere(call)
        while trouble == "stall" or not self.gate.is_set():
            await asyncio.sleep(0.01)
        if isinstance(trouble, web.Response):
            return trouble
        if trouble == 503:
            return web.Response(status=503)
        if isinstance(trouble, int):
            return web.json_response({"errors": ["#<ActiveRecord::Deadlocked>"]}, status=trouble)
        response = web.Response() if trouble == "hang up" else self._answer(request, call)
        if trouble:
            request.transport.abort()
        return response

    def _answer(self, request, call):
        try:
            if len(request.rel_url.raw_query_string) > 1024:
                raise Refusal(414, "request URI too long")
            tokens = {f"Bearer {TOKEN}": US, f"Bearer {OTHER_TOKEN}": THEM}
            if (caller := tokens.get(request.headers.get("Authorization"))) is None:
                raise Refusal(401, f"Not logged in: {request.headers.get('Authorization')}")
            with self._books:
                return web.json_response(self._route(call, caller))
        except Refusal as refusal:
            return web.json_response({"errors": [refusal.text]}, status=refusal.status)

    def _route(self, call, caller):
        select = call.params.get("select", list(ZERO_VALUES))
        if unknown := set(select) - set(ZERO_VALUES):
            raise Refusal(422, f"Invalid attribute(s) in select parameter: {sorted(unknown)}")
        match call.verb, *call.path.split("/"):
            case "GET", "api_client_authorizations", "current":
                return {"uuid": caller}
            case "GET", "containers":
                return self._list(call, select)
            case "GET", "containers", uuid:
                return self._shown(self._find(uuid), select)
            case "POST", "containers", uuid, "lock":
                return self._change_lock(self._find(uuid), "Queued", "Locked", caller)
            case "POST", "containers", uuid, "unlock":
                return self._change_lock(self._find(uuid), "Locked", "Queued", caller)
            case "PUT", "containers", uuid:
                self._update(self._find(uuid), call.params["container"], caller)
                return self._shown(self._find(uuid), select)
        raise Refusal(404, "Path not found")

    def _find(self, uuid):
        if uuid not in self.containers:
            raise Refusal(404, "Path not found")
        return self.containers[uuid]

    def _list(self, call, select):
        found = self._matching(call.params.get("filters", []))
        limit = min(int(call.params.get("limit", 100)), self.page_size)
        offset = int(call.params.get("offset", 0))
        order = call.params.get("order", ["modified_at desc", "uuid"])
        items, size = [], 0
        for record in _first(found, order, offset + limit)[offset:]:
            size += len(json.dumps(record["mounts"])) if "mounts" in select else 0
            if items and size >= self.page_bytes:
                break
            items.append(self._shown(record, select))
        call.items = len(items)
        counted = {} if call.params.get("count") == "none" else {"items_available": len(found)}
        return {"kind": "arvados#containerList", "items": items, **counted}

    def _matching(self, filters):
        found = self.containers.values()
        for column, comparison, operand in filters:
            if column not in ZERO_VALUES or comparison not in COMPARISONS:
                raise Refusal(422, f"Invalid filter on '{column}'")
            if (column, comparison) == ("uuid", "in") and len(filters) == 1:
                return [self.containers[uuid] for uuid in set(operand) if uuid in self.containers]
            holds = COMPARISONS[comparison]
            found = [record for record in found if holds(record[column], operand)]
        return list(found)

    def _shown(self, record, select):
        return {"kind": "arvados#container", **{key: record[key] for key in select}}

    def _change_lock(self, record, before, after, caller):
        if record["state"] != before:
            raise Refusal(422, f"cannot change the lock when {record['state']}")
        self._move(record, after, caller)
        return self._shown(record, LOCK_REPLY)

    def _update(self, record, changes, caller):
        state = changes.get("state", record["state"])
        if set(changes) - {"state", "runtime_status", "exit_code"}:
            raise Refusal(422, "unknown attribute")
        if "runtime_status" in changes and (
            state == "Queued" or record["locked_by_uuid"] not in (None, caller)
        ):
            raise Refusal(422, f"Runtime status cannot be modified in state '{state}'")
        if state != record["state"]:
            self._move(record, state, caller)
        record.update({key: value for key, value in changes.items() if key != "state"})

    def _move(self, record, state, caller):
        if state not in MOVES[record["state"]]:
            raise Refusal(422, f"State cannot change from {record['state']} to {state}")
        if state == "Locked":
            if record["priority"] <= 0:
                raise Refusal(422, "cannot lock when priority<=0")
            record["lock_count"] += 1
            record["locked_by_uuid"] = caller
        elif state == "Queued":
            if record["locked_by_uuid"] != caller:
                raise Refusal(403, "locked by a different token")
            record["runtime_status"] = {}
            if record["lock_count"] >= MAX_DISPATCH_ATTEMPTS:
                state = "Cancelled"
                record["runtime_status"] = {"error": "exceeded Containers.MaxDispatchAttempts"}
        if state not in ("Locked", "Running"):
            record["locked_by_uuid"] = None
        record["state"] = state
        self.history[record["uuid"]].append(state)


def _first(records, order, count):
    terms = order.split(",") if isinstance(order, str) else order
    if terms == ["uuid"]:
        return heapq.nsmallest(count, records, key=operator.itemgetter("uuid"))
    for column, *direction in map(str.split, reversed(terms)):
        records = sorted(records, key=operator.itemgetter(column), reverse=direction == ["desc"])
    return records[:count]
