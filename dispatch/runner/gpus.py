"""The VM's GPUs: how many work, and their device nodes."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .files import read

ROOT = Path("/")
QUERY_TIMEOUT = 30
_AMD = b"0x1002"
_NVIDIA_SHARED = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


def count(stack: str) -> int:
    if stack == "rocm":
        return len(_amd_render_nodes())
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=QUERY_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines())


def amd_nodes(gpus: Sequence[int]) -> list[str]:
    own = [node for device, node in enumerate(_amd_render_nodes()) if device in gpus]
    return ["/dev/kfd", *own]


def _amd_render_nodes() -> list[str]:
    nodes = sorted((ROOT / "sys/class/drm").glob("renderD*"))
    return [f"/dev/dri/{it.name}" for it in nodes if read(it / "device/vendor").strip() == _AMD]


def nvidia_nodes(gpus: Sequence[int]) -> list[str]:
    """GPUs are numbered in PCI order, which need not be the order of /dev/nvidiaN."""
    cards = sorted((ROOT / "proc/driver/nvidia/gpus").glob("*/information"))
    described = b"".join(read(card) for device, card in enumerate(cards) if device in gpus)
    own = [f"nvidia{int(minor)}" for minor in re.findall(rb"Device Minor:\s*(\d+)", described)]
    return [f"/dev/{name}" for name in (*own, *_NVIDIA_SHARED) if (ROOT / "dev" / name).exists()]
