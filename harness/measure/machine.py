"""Find this machine's device, and how much memory an op may take on it."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

from harness.measure.record import Machine


def this_machine() -> Machine:
    software = {"torch": str(torch.__version__)}
    if not torch.cuda.is_available():
        name, software["threads"] = _cpu_name(), str(torch.get_num_threads())
        # Virtual machines give one name to processors whose kernels differ tenfold.
        software["isa"] = torch.backends.cpu.get_cpu_capability()
        return Machine(
            name, "cpu", min(psutil.virtual_memory().total, _container_limit()), software
        )
    index = torch.cuda.current_device()
    card = torch.cuda.get_device_properties(index)
    software["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
    software["cudnn"] = str(torch.backends.cudnn.version())
    software["fp32_matmul"] = torch.get_float32_matmul_precision()
    for package in metadata.packages_distributions().get("triton", [])[:1]:
        software["triton"] = metadata.version(package)
    return Machine(card.name, f"cuda:{index}", card.total_memory, software)


def free_bytes(machine: Machine) -> int:
    if not machine.gpu:
        return min(
            psutil.virtual_memory().available,
            _container_limit() - psutil.Process().memory_info().rss,
        )
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(machine.torch_device)[0]


def _container_limit() -> int:
    """psutil sees only the host's memory."""
    with suppress(OSError, ValueError):
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    return 2**62


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()
