"""Who is calling, and what they may do. Every route that has data asks this module."""

import hashlib
import hmac
from base64 import b64decode
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum

import structlog
from aiohttp import web

from dispatch.config.settings import Settings
from dispatch.config.teams import Team
from dispatch.controller.errors import BadRequest, Forbidden

log = structlog.get_logger()

AUDIT = web.RequestKey[dict[str, object]]("audit")


class Role(StrEnum):
    VIEWER = "viewer"
    USER = "user"
    ADMIN = "admin"  # SystemRootToken has this role
    MANAGEMENT = "management"  # only ManagementToken has this one


class Access(Enum):
    """The roles that a route is open to."""

    READ = frozenset(Role)
    CANCEL = frozenset({Role.USER, Role.MANAGEMENT, Role.ADMIN})
    WRITE = frozenset({Role.USER, Role.ADMIN})  # running a command, or seeing its variables
    OPERATE = frozenset({Role.MANAGEMENT, Role.ADMIN})  # the pool as a whole
    ADMIN = frozenset({Role.ADMIN})


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    role: Role
    team: str = ""  # owns what it creates; blank for no team
    scope: str | None = None  # the one team whose things it sees; None for every team
    grants: Team | None = None  # what its containers may use; None for anything

    def may(self, access: Access) -> bool:
        return self.role in access.value

    def sees(self, team: str) -> bool:
        return self.scope in (None, team)


ROOT = Caller("SystemRootToken", Role.ADMIN)
MANAGEMENT = Caller("ManagementToken", Role.MANAGEMENT)


@dataclass(frozen=True, slots=True)
class Authenticator:
    """A blank token is not in use."""

    management_token: str = field(repr=False)
    root_token: str = field(default="", repr=False)
    issued: Mapping[str, Caller] = field(default_factory=dict, repr=False)  # by `digest`
    settings: Callable[[], Settings] | None = None  # those in force, since a reload changes teams

    def authorize(self, request: web.Request, token: str, access: Access) -> Caller:
        """Raises Forbidden, or BadRequest."""
        caller = self._identify(token)
        request[AUDIT] = dict[str, object](
            Caller=caller.name, Role=caller.role.value, Team=caller.team
        )
        if not caller.may(access):
            raise Forbidden(f"a token with the role {caller.role} may not do that")
        teams = self.settings().dispatch.teams if self.settings else {}
        named = request.query.get("team")
        if caller.may(Access.OPERATE):
            if named is None:
                return caller
            # What a removed team has left can still be looked at and stopped, but not added to.
            adds = access is Access.WRITE and request.method == "POST"
            if adds and named and named not in teams:
                raise BadRequest(f"team: Dispatch.Teams has no {named[:100]!r}")
            return replace(caller, team=named, scope=named)
        if caller.team not in teams:
            raise Forbidden(f"this token's team, {caller.team}, is no longer in Dispatch.Teams")
        if named not in (None, caller.team):
            raise Forbidden(f"this token is only for the team {caller.team}")
        return replace(caller, scope=caller.team, grants=teams[caller.team])

    def _identify(self, token: str) -> Caller:
        given = digest(token)
        for known, caller in (self.root_token, ROOT), (self.management_token, MANAGEMENT):
            if known and hmac.compare_digest(given, digest(known)):
                return caller
        if given not in self.issued:
            raise Forbidden("the token is wrong, or has been revoked")
        return self.issued[given]


def digest(token: str) -> str:
    """An issued token is long and random, so a slow or salted hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def token_in_header(request: web.Request, *, basic: bool) -> str:
    """With `basic`, it may also be the password of a Basic login."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if basic and scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(value).decode().partition(":")[2].strip()
    return value.strip() if scheme.lower() in ("bearer", "oauth2") else ""


def audit(request: web.Request, access: Access, status: int) -> None:
    """Logs what a known caller changed or entered, and all that it was forbidden."""
    reads = access is Access.READ or (request.method in ("GET", "HEAD") and status != 101)
    if AUDIT in request and (status == 403 or not reads):
        log.info(
            "audit", **request[AUDIT], Request=f"{request.method} {request.path}", Status=status
        )
