"""The runner as one file, and the shell commands that put it on a VM and run it there."""

import hashlib
import io
import shlex
import zipfile
from collections.abc import Sequence
from functools import cache
from importlib import resources

from dispatch.runner.vm import FORMAT

DIRECTORY = "/var/lib/dispatch-runner"
ABSENT = 44  # the exit status of a command that does not find this runner
_PYTHON = "python3 -I -S -B"


@cache
def zipapp() -> bytes:
    """The same bytes for the same source, whatever the date or the build of zlib."""
    files = {
        f"runner/{source.name}": source.read_bytes()
        for source in resources.files("dispatch.runner").iterdir()
        if source.name.endswith(".py")
    }
    files["__main__.py"] = b"from runner.main import main\nmain()\n"
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content)
    return packed.getvalue()


@cache
def _digest() -> str:
    return hashlib.sha256(zipapp()).hexdigest()[:16]


def _path() -> str:
    return f"{DIRECTORY}/runner-{_digest()}.pyz"


def _is_whole(path: str) -> str:
    # A crash can leave a file that has the right name and is empty.
    return f"sha256sum {path} 2>/dev/null | grep -q ^{_digest()}"


def _shell(*lines: str, arguments: Sequence[str] = ()) -> str:
    return shlex.join(["sh", "-c", "; ".join(lines), "runner", *arguments])


def runner_command(action: str, flags: Sequence[str]) -> str:
    return _shell(
        f"{_is_whole(_path())} || exit {ABSENT}",
        f'exec {_PYTHON} {_path()} {action} --state {DIRECTORY} "$@"',
        arguments=flags,
    )


def deploy_command() -> str:
    """Takes the zipapp on its standard input. Older runners have loaded all that they need."""
    newer = f"{DIRECTORY} has format $found and this release knows only {FORMAT}"
    draft = f"{DIRECTORY}/.runner.$$"
    return _shell(
        f"found=$(cat {DIRECTORY}/version 2>/dev/null)",
        f'if [ "$found" -gt {FORMAT} ] 2>/dev/null; then echo "{newer}" >&2; exit 1; fi',
        f"mkdir -p {DIRECTORY} && chmod 700 {DIRECTORY} || exit",
        f"trap 'rm -f {draft}' EXIT",
        f"cat > {draft} && {_is_whole(draft)} && mv {draft} {_path()} || exit",
        f'for old in {DIRECTORY}/runner-*.pyz; do [ "$old" = {_path()} ] || rm -f "$old"; done',
    )


def report_command() -> str:
    """Asks whichever runner is there, and changes nothing."""
    return _shell(
        f"for any in {DIRECTORY}/runner-*.pyz",
        f'do [ -s "$any" ] && exec {_PYTHON} "$any" report --state {DIRECTORY}',
        "done",
        "echo {}",
    )
