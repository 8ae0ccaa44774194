"""What NVML says of a card. This only reads: clocks and power limits are never changed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pynvml
import torch

# NVML's reasons for a slowdown by hardware, by heat (in software, in hardware) and by the power
# brake. The software power cap is not among them: a healthy card reaches it in every large matmul.
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
_LEAST_CLOCK = 0.75  # of the card's highest, as nvbench asks
_ORDINARY = 0x01 | 0x04  # reasons for a low clock on a healthy card: idleness, and that power cap


class Clock(NamedTuple):
    mhz: int
    throttled: bool


@dataclass(frozen=True)
class Card:
    handle: Any
    nvml: Any = pynvml

    def clock(self) -> Clock | None:
        now = self._ask("ClockInfo", pynvml.NVML_CLOCK_SM)
        highest = self._ask("MaxClockInfo", pynvml.NVML_CLOCK_SM) or 0
        reasons = self._ask("CurrentClocksThrottleReasons") or 0
        if not now:
            return None
        unexplained = now < _LEAST_CLOCK * highest and not reasons & _ORDINARY
        return Clock(now, bool(reasons & _SLOWDOWNS) or unexplained)

    def conditions(self, memory_bytes: int, own_context: bool) -> tuple[str, ...]:
        """How the card differs from a healthy one: a MIG slice, power-capped, or shared."""
        conditions = []
        if (self._ask("MigMode") or [0])[0]:
            conditions.append(f"mig-{memory_bytes / 2**30:.0f}gib")
        limit_mw = self._ask("EnforcedPowerLimit")
        if limit_mw and limit_mw < 0.98 * (self._ask("PowerManagementDefaultLimit") or 0):
            conditions.append(f"capped-{limit_mw // 1000}w")
        # Counted, because a container sees other numbers for its own processes than NVML does.
        if len(self._ask("ComputeRunningProcesses") or ()) > own_context:
            conditions.append("shared")
        return tuple(conditions)

    def _ask(self, question: str, *args: Any) -> Any:
        """Call `nvmlDeviceGet<question>`. None if this card or driver has no answer."""
        function: Callable[..., Any] | None = getattr(self.nvml, f"nvmlDeviceGet{question}", None)
        with suppress(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # an older driver
            return function(self.handle, *args) if function else None
        return None


def open_card(torch_device: str) -> Card | None:
    """The card's NVML handle, found by UUID as torch numbers cards otherwise. None without NVML."""
    if torch_device == "cpu" or torch.version.hip:
        return None
    uuid = torch.cuda.get_device_properties(torch_device).uuid
    for prefix in ("GPU", "MIG"):
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
            if prefix == "MIG":
                handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
            return Card(handle)
    return None
