"""Issuing and revoking tokens. Only a token's hash is stored."""

import secrets
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, select

from dispatch.config.fields import matching
from dispatch.controller import schema
from dispatch.controller.auth import MANAGEMENT, ROOT, Caller, Role, digest
from dispatch.controller.database import Database, Transaction
from dispatch.controller.errors import BadRequest, NotFound
from dispatch.controller.http import Call, Route, reply
from dispatch.model.controller import ControllerRefused

BASE = "/dispatch/v1/tokens"
PREFIX = "dsp_"  # so that a scanner can recognise one that has leaked

_t = schema.tokens.c


class NewToken(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[
        str,
        matching(
            r"[A-Za-z0-9][A-Za-z0-9_.@+-]{0,99}",
            "up to 100 letters, digits and any of _.@+- that begin with a letter or digit",
        ),
    ]
    team: str = ""
    role: Literal["user", "viewer", "admin"] = "user"


class Tokens:
    """Only this process writes to the database, so `issued` is never out of date."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.issued: dict[str, Caller] = {}

    async def load(self) -> None:
        query = select(_t.digest, _t.name, _t.role, _t.team)
        rows = await self._database.read(lambda sql: sql.execute(query).all())
        self.issued.update((key, Caller(name, Role(role), team)) for key, name, role, team in rows)

    def routes(self) -> list[Route]:
        return [
            Route("GET", BASE, self._list),
            Route("POST", BASE, self._create),
            Route("DELETE", f"{BASE}/{{name}}", self._revoke),
        ]

    async def _list(self, call: Call) -> web.Response:
        def read(sql: Connection) -> list[dict[str, Any]]:
            query = select(*_t["name", "team", "role", "created_at", "created_by"])
            return [dict(row) for row in sql.execute(query.order_by(_t.name)).mappings()]

        return reply({"items": await self._database.read(read)})

    async def _create(self, call: Call) -> web.Response:
        new = NewToken.model_validate_json(await call.request.read())
        call.note(TokenName=new.name, ForTeam=new.team[:100], WithRole=new.role)
        if not new.team and new.role != "admin":
            raise BadRequest(f"team: a {new.role} needs one")
        if new.team and new.team not in call.settings.dispatch.teams:
            raise BadRequest(f"team: Dispatch.Teams has no {new.team[:100]!r}")
        token = PREFIX + secrets.token_hex(24)

        def insert(tx: Transaction) -> None:
            taken = tx.sql.scalar(select(_t.name).where(_t.name == new.name))
            if taken or new.name in (ROOT.name, MANAGEMENT.name):
                raise ControllerRefused(f"there is already a token named {new.name}")
            made = {"digest": digest(token), "created_at": tx.now, "created_by": call.caller.name}
            tx.sql.execute(schema.tokens.insert(), new.model_dump() | made)

        await self._database.write(insert)
        self.issued[digest(token)] = Caller(new.name, Role(new.role), new.team)
        return reply(new.model_dump() | {"token": token})

    async def _revoke(self, call: Call) -> web.Response:
        name = call.request.match_info["name"]
        delete = schema.tokens.delete().where(_t.name == name).returning(_t.digest)
        if not (key := await self._database.write(lambda tx: tx.sql.scalar(delete))):
            raise NotFound(name, "token")
        self.issued.pop(key, None)
        return reply({"name": name})
