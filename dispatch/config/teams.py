"""Dispatch.Teams: each team's share, its budget, and what its containers may use."""

import posixpath
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import BeforeValidator, Field

from dispatch.config.fields import Names, Number, Section, matching

MAX_TEAMS = 1000


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str) and value else value or []


MountGrant = Annotated[
    str, matching(r"/[^:\n]*(:r[ow])?", "an absolute path of the VM, as PATH or PATH:ro")
]
AbsolutePath = Annotated[str, matching(r"/.*", "an absolute path")]
AbsolutePaths = Annotated[tuple[AbsolutePath, ...], BeforeValidator(_one_or_more)]


class Team(Section):
    share: Annotated[Number, Field(gt=0)] = 1.0
    monthly_budget: Number = 0.0  # in dollars; 0 is none
    secrets: Names = ()
    mounts: Annotated[tuple[MountGrant, ...], BeforeValidator(_one_or_more)] = ()
    buckets: Names = ()
    local_paths: AbsolutePaths = ()

    def mountable(self, *, read_only: bool) -> list[PurePosixPath]:
        grants = (it for it in self.mounts if read_only or not it.endswith(":ro"))
        return [PurePosixPath(posixpath.normpath(it.partition(":")[0])) for it in grants]

    def may_mount(self, path: str, teams: Iterable["Team"], *, read_only: bool) -> bool:
        """Inside a directory where one of `teams` may write, a path may be a link to anywhere."""
        given, granted = PurePosixPath(path), self.mountable(read_only=read_only)
        writable = (it for team in teams for it in team.mountable(read_only=False))
        return given in granted or (
            _is_under(path, map(str, granted)) and not any(it in given.parents for it in writable)
        )


def _is_under(path: str, directories: Iterable[str]) -> bool:
    given = PurePosixPath(path)
    # Where ".." leads depends on symbolic links, which cannot be seen from here.
    return ".." not in given.parts and any(
        given.is_relative_to(posixpath.normpath(it)) for it in directories
    )
