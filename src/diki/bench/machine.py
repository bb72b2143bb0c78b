"""The hardware that a result was measured on."""

import platform
import sys
from pathlib import Path
from typing import Any

import torch

from diki import __version__, parallel
from diki.backbone.hardware import Hardware


def describe_machine(hardware: Hardware) -> dict[str, Any]:
    on_gpu = hardware.device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(hardware.device) if on_gpu else _processor(),
        "threads": torch.get_num_threads(),
        "processes": parallel.count(),
        "torch": torch.__version__,
        "diki": __version__,
    }


def peak_memory_mb(hardware: Hardware) -> int | None:
    """Since the process began: the GPU's allocated memory, or else the resident memory."""
    if hardware.device.type == "cuda":
        return torch.cuda.max_memory_allocated(hardware.device) // 2**20
    if sys.platform == "win32":
        return None
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // unit


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    for line in facts.read_text().splitlines() if facts.exists() else ():
        if line.startswith("model name"):
            return f"{line.partition(':')[2].strip()}, {torch.backends.cpu.get_cpu_capability()}"
    return platform.processor() or platform.machine()
