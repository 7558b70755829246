"""What lies between one dispatcher and a controller, cloud or host."""

import asyncio
from contextlib import suppress
from functools import partial

from dispatch.model.cloud import BadCredentials, CloudError, RateLimited
from dispatch.model.controller import ControllerError, ControllerUnavailable
from dispatch.model.host import HostError, HostUnreachable
from tests.faults.diary import now

LONGEST_DELAY = 40  # less than TimeoutTERM, after which crunch-run's start is given up for lost
FAILURES = (ControllerError, CloudError, HostError)


class Wire:
    """Stands in for `target`. `sent` and `answered` map a method's name to who is told of it."""

    peer: str
    silence: type[Exception]
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    def __init__(self, target, simulation, sent=(), answered=()):
        self._target = target
        self._simulation = simulation
        self._dice = simulation.dice
        self._sent, self._answered = dict(sent), dict(answered)
        for name in self.reads + self.writes:
            setattr(self, name, partial(self._call, name))

    def __getattr__(self, name):
        return getattr(self._target, name)

    def turn_away(self, name):
        """Raises what the peer answers in place of doing as it is asked, if anything."""

    async def _call(self, name, *args):
        if name in self._sent:
            self._sent[name](*args)
        request = partial(getattr(self._target, name), *args)
        if now() < self._simulation.down_until[self.peer] or self._strikes("lost request", name):
            await self._time_out()
        self.turn_away(name)
        try:
            reply = await (self._write if name in self.writes else self._read)(name, request)
        except HostUnreachable:
            await self._time_out()
        if self._strikes("lost reply", name):
            await self._time_out()
        if delay := self._delay("slow reply", name):
            await asyncio.sleep(delay)
        if name in self._answered:
            self._answered[name](reply)
        return reply

    async def _read(self, name, request):
        if self._strikes("slow request", name):
            await asyncio.sleep(self._dice.uniform(1, LONGEST_DELAY))
        return await request()

    async def _write(self, name, request):
        """A write travels in a task of the world's, so it lands whatever becomes of its sender."""
        simulation = self._simulation
        if self._strikes("request lands after its timeout", name):
            delay = self._dice.uniform(2, LONGEST_DELAY)
            simulation.carry(self._deliver(name, request, delay))
            await self._time_out(delay / 4)
        delivery = simulation.carry(self._deliver(name, request, self._delay("slow request", name)))
        if self._dice.strikes("dispatcher: killed in mid-write", call=name):
            simulation.kill_soon()
        reply = await asyncio.shield(delivery)
        if isinstance(reply, FAILURES):
            raise reply
        return reply

    async def _deliver(self, name, request, delay):
        sender = self._simulation.dispatcher
        await asyncio.sleep(delay)
        if self._simulation.dispatcher is not sender:
            self._dice.count(f"{self.peer}: request outlives its dispatcher", call=name)
        if self._strikes("repeated request", name):
            with suppress(*FAILURES):
                await request()
        try:
            return await request()
        except FAILURES as error:
            return error

    async def _time_out(self, longest=20):
        await asyncio.sleep(self._dice.uniform(0, longest))
        raise self.silence("no answer") from None

    def _delay(self, fault, name):
        if self._strikes(fault, name):
            return self._dice.uniform(1, LONGEST_DELAY)
        return max(self._dice.uniform(-0.5, 0.3), 0)  # mostly none, which keeps a seed cheap

    def _strikes(self, fault, name):
        return self._dice.chances and self._dice.strikes(f"{self.peer}: {fault}", call=name)


class ControllerWire(Wire):
    peer, silence = "controller", ControllerUnavailable
    reads = ("identity", "held", "waiting", "statuses", "describe", "changes", "job")
    writes = ("lock", "unlock", "cancel", "set_error", "report")
    overloaded_at = None

    def turn_away(self, name):
        if self._strikes("503", name):
            self.overloaded_at = now()
            raise ControllerUnavailable("503")

    async def _call(self, name, *args):
        reply = await super()._call(name, *args)
        is_page = name in ("held", "waiting", "statuses", "describe")
        if is_page and len(reply) > 1 and self._strikes("short page", name):
            return reply[: self._dice.randrange(1, len(reply))]
        return reply


class CloudWire(Wire):
    peer, silence = "cloud", CloudError
    reads = ("list",)
    writes = ("create", "set_tags", "destroy")

    def turn_away(self, name):
        if self._strikes("rate limit", name):
            raise RateLimited("slow down", self._dice.choice([None, 15]))
        if self._strikes("bad credentials", name):
            raise BadCredentials("the token has expired")


class HostWire(Wire):
    peer, silence = "host", HostUnreachable
    # A piece of an input cannot land late: the session that it was sent to would have been ended.
    reads = ("boot", "probe", "output", "parcel", "send_input")
    writes = ("start", "stop", "collect", "run_daemon", "stop_daemon")
