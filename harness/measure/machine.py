"""Find this machine's device, and how much memory an op may take on it."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from harness.errors import HarnessError, InputError, first_line
from harness.measure.health import open_card
from harness.measure.record import DRY_GPU, Chip, Machine


def this_machine(index: int | None = None, threads: int | None = None) -> Machine:
    """The GPU with that index or the current one; without any, the CPU on so many threads."""
    software = {"torch": str(torch.__version__)}
    if not torch.cuda.is_available():
        software["threads"] = str(threads or torch.get_num_threads())
        # Virtual machines give one name to processors whose kernels differ tenfold.
        software["isa"] = torch.backends.cpu.get_cpu_capability()
        memory = min(psutil.virtual_memory().total, _container_limit())
        return Machine(_cpu_name(), "cpu", memory, software)
    index = torch.cuda.current_device() if index is None else index
    card = torch.cuda.get_device_properties(index)
    software["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
    fault = _too_old(card)
    try:
        software["cudnn"] = str(torch.backends.cudnn.version())
    except RuntimeError as error:  # another cuDNN than torch's was loaded, or it lacks this card
        fault = fault or first_line(error).rstrip(". ")
    software["fp32_matmul"] = torch.get_float32_matmul_precision()
    for package in metadata.packages_distributions().get("triton", [])[:1]:
        software["triton"] = metadata.version(package)
    monitor = open_card(f"cuda:{index}")
    own_context = torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]
    conditions = monitor.conditions(card.total_memory, own_context) if monitor else ()
    fp8 = (card.major, card.minor) >= ((9, 4) if torch.version.hip else (8, 9))
    about = card.name, f"cuda:{index}", card.total_memory, software, conditions, fp8
    return Machine(*about, _chip(card), DRY_GPU in os.environ, fault)


def _chip(card: Any) -> Chip | None:
    """What the driver says of the card. Its clocks are in kHz; memory transfers twice a cycle."""
    if not (card.clock_rate and card.memory_clock_rate and card.memory_bus_width):
        return None
    capability = f"{card.major}.{card.minor}"
    return Chip(
        card.gcnArchName.partition(":")[0] if torch.version.hip else capability,
        card.multi_processor_count,
        card.clock_rate / 1e3,
        2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e6,
    )


def _too_old(card: Any) -> str:
    """Why this build of torch has no kernels for the card, or "" if it has."""
    built = [
        int(capability)
        for capability in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    if 10 * card.major + card.minor >= min(built, default=0):
        return ""
    return (
        f"its compute capability is {card.major}.{card.minor}, and torch {torch.__version__} has "
        f"kernels for {min(built) / 10} and later. Install a build of torch for an older CUDA"
    )


def machines(devices: str | None) -> list[Machine]:
    """What `--devices` asks for: a count, "all", or indices with commas. CPUs share the threads."""
    if devices is None:
        return [this_machine()]
    gpus, threads = torch.cuda.device_count(), torch.get_num_threads()
    present = gpus or psutil.cpu_count() or 1
    indices: Sequence[int] = ()
    if devices == "all":
        indices = range(gpus or 1)
    elif re.fullmatch(r"\d{1,6}", devices):
        indices = range(int(devices))
    elif re.fullmatch(r"(\d{1,6},)+\d{0,6}", devices):
        indices = sorted({int(part) for part in devices.split(",") if part})
    if not indices or indices[-1] >= present:
        raise InputError(
            f"--devices {devices}: this machine has {present} {'GPUs' if gpus else 'cores'}.\n"
            "  Give a count, 'all', or indices such as 0,2."
        )
    chosen = [this_machine(index, max(1, threads // len(indices))) for index in indices]
    if len(kinds := {" ".join((machine.name, *machine.conditions)) for machine in chosen}) > 1:
        raise InputError(
            f"--devices {devices}: they differ ({'; '.join(sorted(kinds))}).\n"
            "  Name devices of one kind, since their times go into one set."
        )
    return chosen


def require_usable(machine: Machine) -> None:
    if machine.fault:
        raise HarnessError(
            f"torch cannot run on this {machine.name}: {machine.fault}.\n"
            "  `harness plan` needs no GPU. To measure the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )


def free_bytes(machine: Machine) -> int:
    if not machine.gpu:
        return min(
            psutil.virtual_memory().available,
            _container_limit() - psutil.Process().memory_info().rss,
        )
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(machine.torch_device)[0]


def _container_limit() -> int:
    """The cgroup's memory limit, since psutil sees only the host's memory."""
    with suppress(OSError, ValueError):
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    return 2**62


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return platform.processor() or platform.machine()
