"""The environment variables that put a process, and all that it starts, on the dry GPU."""

import os
from pathlib import Path

from harness.costs.device import Device, shipped, shipped_device
from harness.costs.generations import generation_of
from harness.dry.library import LIBRARY, library_folder
from harness.errors import InputError
from harness.measure.record import DRY_GPU

_BUS_BYTES = 512  # as cuda/card.c reports the memory's bus; it moves them twice a cycle


def dry_environment(device: str | Device = "h100", gpus: int = 1) -> dict[str, str]:
    """This process's environment, with `gpus` dry cards of type `device` in place of real ones."""
    card = shipped_device(device) if isinstance(device, str) else device
    if not (card.capability and card.processors):
        names = ", ".join(name for name, known in shipped().items() if known.capability)
        raise InputError(
            f"--device: the dry GPU is a CUDA device, and {card.name} is not.\n"
            f"  Use one of: {names}."
        )
    folder, name = library_folder(), next(iter(card.driver_names), card.name)
    flops_per_cycle = card.processors * generation_of(card.capability, name).tensor_flops
    clocks_khz = card.tflops * 1e9 / flops_per_cycle, card.memory_gb_per_s * 1e6 / (2 * _BUS_BYTES)
    figures = (card.memory_bytes, card.processors, *clocks_khz)
    environment = dict(os.environ)
    for variable in ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET"):
        environment.pop(variable, None)
    prepended = {
        "LD_PRELOAD": LIBRARY,  # by name, since a path here could have no spaces
        "LD_LIBRARY_PATH": folder,
        "PYTHONPATH": Path(__file__).with_name("startup"),
    }
    for variable, entry in prepended.items():
        environment[variable] = os.pathsep.join(filter(None, (str(entry), os.getenv(variable))))
    return environment | {
        DRY_GPU: name,
        "HARNESS_DRY_CARD": " ".join(
            [card.capability, *(str(round(figure)) for figure in figures)]
        ),
        "HARNESS_DRY_COUNT": str(gpus),
        # From torch 2.15, the default NCCL back end splits its groups, which takes every rank.
        "TORCH_DIST_USE_NCCL2": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        # Autotuners would store their picks, made by made-up times, where real runs find them.
        "TRITON_CACHE_DIR": str(folder.with_name("triton")),
        "TORCHINDUCTOR_CACHE_DIR": str(folder.with_name("inductor")),
    }
