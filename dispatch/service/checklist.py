"""The steps of cloudtest as its user sees them: a line each, and what to check after a failure."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple, TypeVar

from dispatch.model.clock import Clock
from dispatch.model.cloud import (
    BadCredentials,
    BadRequest,
    CloudError,
    NoCapacity,
    QuotaExceeded,
    RateLimited,
)
from dispatch.model.host import HostError
from dispatch.model.text import printable
from dispatch.model.units import format_duration

T = TypeVar("T")

FIRST_PAUSE, MAX_PAUSE = 0.05, 5.0
EXPLAIN_AFTER = 3.0  # a shorter wait needs no explaining


class Step(StrEnum):
    LIST = "credentials and list"
    CREATE = "create"
    LISTED = "listed with tags"
    SET_TAGS = "set tags"
    ADDRESS = "address"
    SSH = "SSH and instance secret"
    BOOT = "boot probe"
    RUNNER = "runner"
    CRUNCH_RUN = "crunch-run"
    CONTAINER = "container"
    GPU = "GPU container"
    DESTROY = "destroy"


STEP_HINTS = {
    Step.LIST: "the account and region in DriverParameters, and that this machine reaches the API",
    Step.CREATE: "ImageID, the type's ProviderType, and the network in DriverParameters",
    Step.LISTED: "that the account may tag a VM as it creates it, and that no policy stops the VM",
    Step.SET_TAGS: "that the account may change a VM's tags",
    Step.ADDRESS: "that the subnet has free addresses, and DriverParameters.PublicIP",
    Step.SSH: (
        "that this machine may reach the VM's SSHPort (from outside its network, set "
        "DriverParameters.PublicIP); that AdminUsername has the public half of DispatchPrivateKey, "
        "and sudo with no password; and that the image runs user data"
    ),
    Step.BOOT: (
        "BootProbeCommand and InstanceInitCommand; `systemctl is-system-running` fails for good "
        "once any unit has failed"
    ),
    Step.RUNNER: "that the image has python3 (3.9 or later), free disk space, and any GPU drivers",
    Step.CRUNCH_RUN: "DeployRunnerBinary, DeployRunnerDirectory and CrunchRunCommand",
    Step.CONTAINER: "that the VM can pull --image, and that the RuntimeEngine works there",
    Step.GPU: (
        "that the type's ImageID has the GPU's driver and container toolkit, and that the VM can "
        "pull --image, which needs glibc"
    ),
    Step.DESTROY: "the cloud's console, and delete there any VM that has the set id above",
}
ERROR_HINTS = {
    BadCredentials: "the credentials in DriverParameters, and that their permissions cover this",
    QuotaExceeded: "the account's quotas in this region",
    NoCapacity: "the type's quota and zones, or try another with --type",
    RateLimited: "what else uses this account's API, and try again",
}
# For what a VM says, whichever step it comes up in. The first pattern that matches counts.
MESSAGE_HINTS = {
    r"PrepareImage failed while running InstanceInitCommand": "InstanceInitCommand",
    r"PrepareImage failed": (
        "that the ImageID is Debian or Ubuntu, with GPU drivers for a GPU type, and that the VM "
        "can reach their package mirrors"
    ),
    r"PrepareImage is still|: (initializing|starting)$": (
        "TimeoutBooting, which may be too short: the VM was still starting up"
    ),
    r"cannot read the instance secret: .*No such file": (
        "TimeoutBooting, which may be too short: the user data had not begun. If it never does, "
        "the image needs cloud-init"
    ),
    r"(?i)(docker|podman)\b.*not (installed|found|running|answer)|connect to .*(docker|podman)": (
        "that the image has the RuntimeEngine and starts it, or set Dispatch.PrepareImage to "
        "have it installed"
    ),
}


class Failed(Exception):
    """A step failed, and trying again will not help."""


class Timeout(NamedTuple):
    key: str  # in the configuration
    seconds: float


class NotYet(Exception):
    """A step may still succeed."""


class Checklist:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.detail = ""  # shown beside the current step if it passes
        self._say = say
        self._now = Clock().now
        self._failed: list[Step] = []

    @contextmanager
    def doing(self, step: Step, detail: str = "") -> Iterator[None]:
        """Reports how the body went. Any fault of the cloud or the VM comes out as Failed."""
        self.detail = detail
        self._step, self._started = step, self._now()
        self._ran_out_of: Timeout | None = None
        try:
            yield
        except (CloudError, HostError, Failed, NotYet) as error:
            self._failed.append(step)
            self._line("FAILED", f"{step}: {error}")
            self._line("", f"Check {_hint(step, error)}.")
            if timeout := self._ran_out_of:
                self._line("", f"Gave up after {timeout.key}, {format_duration(timeout.seconds)}.")
            raise Failed from error
        seconds = f"({self._now() - self._started:.1f}s)"
        self._line("ok", f"{step}: {self.detail} {seconds}" if self.detail else f"{step} {seconds}")

    def note(self, text: str) -> None:
        self._line("", text)

    async def retry(self, attempt: Callable[[], Awaitable[T]], timeout: Timeout) -> T:
        """Until it works, or the step has taken as long as `timeout`. Tells each new obstacle."""
        pause, told = FIRST_PAUSE, ""
        while True:
            try:
                return await attempt()
            except (BadCredentials, BadRequest):
                raise
            except (CloudError, HostError, NotYet) as error:
                waited = self._now() - self._started
                if waited >= timeout.seconds:
                    self._ran_out_of = timeout
                    raise
                if waited >= EXPLAIN_AFTER and str(error) != told:
                    told = str(error)
                    self._line("wait", f"{self._step}: {error}")
                asked = error.retry_after if isinstance(error, RateLimited) else None
            await asyncio.sleep(min(max(pause, asked or 0), timeout.seconds - waited))
            pause = min(pause * 2, MAX_PAUSE)

    def conclude(self) -> bool:
        failed = ", ".join(self._failed)
        self._say(f"Failed at: {failed}." if failed else "Every step passed.")
        return not failed

    def _line(self, verdict: str, text: str) -> None:
        self._say(f"{verdict:7}{printable(text)}")


def _hint(step: Step, error: Exception) -> str:
    by_type = (hint for error_type, hint in ERROR_HINTS.items() if isinstance(error, error_type))
    by_message = (hint for words, hint in MESSAGE_HINTS.items() if re.search(words, str(error)))
    return next(by_type, None) or next(by_message, STEP_HINTS[step])
