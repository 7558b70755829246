"""The VM's GPUs: how many work, how much they are used, and their device nodes."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .event_loop import EventLoop, after
from .files import read

ROOT = Path("/")
QUERY_TIMEOUT = 30
MEASURE_TIMEOUT = 5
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


def measure(stack: str, devices: Sequence[int], loop: EventLoop) -> list[tuple[int, float]] | None:
    """For each device that tells: its memory in use, and its load from 0 to 1. None on a hang."""
    if stack == "rocm":
        cards = [ROOT / "sys/class/drm" / Path(it).name / "device" for it in amd_nodes(devices)[1:]]
        pairs = [(read(it / "mem_info_vram_used"), read(it / "gpu_busy_percent")) for it in cards]
        return [(int(vram), int(load) / 100) for vram, load in pairs if vram and load]
    query = ["--query-gpu=memory.used,utilization.gpu", "--format=csv,noheader,nounits"]
    command = ["nvidia-smi", *query, f"--id={','.join(map(str, devices))}"]
    try:
        status, text = loop.run(command, os.environ, after(MEASURE_TIMEOUT))
    except OSError:
        return []
    found = re.findall(r"^(\d+), *(\d+)$", text, re.MULTILINE)
    return None if status is None else [(int(mib) << 20, int(load) / 100) for mib, load in found]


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
