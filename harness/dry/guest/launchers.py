"""Make torchrun and `torch.multiprocessing.spawn` start one rank, and contact no other node.

Accelerate's launcher and `torch.distributed.launch` go through torchrun's.
"""

import os
import sys
from functools import partial
from typing import Any

import torch.multiprocessing

from .findings import SETTINGS
from .ranks import rank_variables


def start_one_rank() -> None:
    from torch.distributed.launcher import api

    api.launch_agent = _launch_agent  # type: ignore[assignment]
    start_processes = torch.multiprocessing.start_processes

    def start_one(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
        os.environ["HARNESS_DRY_COUNT"] = str(max(nprocs, int(os.environ["HARNESS_DRY_COUNT"])))
        # The child imports this package again as it imports torch, which unpickling does first.
        only = partial(_call_as, fn, SETTINGS["rank"] % nprocs)
        return start_processes(only, args, 1, *more, **options)

    for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        vars(sys.modules[name])["start_processes"] = start_one


def _call_as(function: Any, index: int, _: int, *args: Any) -> Any:
    return function(index, *args)


def _launch_agent(config: Any, entrypoint: Any, args: list[Any], **_: Any) -> dict[int, Any]:
    """Replaces torchrun's agent: run the one chosen rank in this process."""
    rank, ranks = SETTINGS["rank"], SETTINGS["ranks"] or config.max_nodes * config.nproc_per_node
    if rank >= ranks:
        sys.exit(f"--rank {rank}: the launcher starts {ranks} ranks, and they count from 0.")
    os.environ.update(rank_variables(rank, ranks, min(config.nproc_per_node, ranks)))
    os.environ.update(TORCHELASTIC_RUN_ID=config.run_id or "none", TORCHELASTIC_RESTART_COUNT="0")
    local_rank = os.environ["LOCAL_RANK"]
    args = [
        arg.replace("${local_rank}", local_rank) if isinstance(arg, str) else arg for arg in args
    ]
    if callable(entrypoint):
        return {rank: entrypoint(*args)}
    sys.stdout.flush()
    os.execvp(entrypoint, [entrypoint, *args])
