"""Patch a freshly imported torch for the dry GPU."""

import torch

from . import kernels
from .findings import SETTINGS, Findings


def start() -> None:
    if not torch.version.cuda:
        return
    findings = Findings()
    kernels.replace_cudnn(findings)
    kernels.find_no_faults()
    if SETTINGS:
        from . import groups, launchers, watcher

        groups.wait_for_nobody(findings)
        launchers.start_one_rank()
        watcher.Watcher(findings).start()
