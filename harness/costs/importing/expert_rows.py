"""Rows for the two CSV forms of a layer of experts: fused expert blocks, and dispatchers."""

from typing import Any

from harness.costs.device import shipped
from harness.costs.rows import ITEM_BYTES, Dispatch, dispatch_row
from harness.errors import suggest
from harness.measure.record import CostKey, Measurement, Shape
from harness.tabular.figures import Figures
from harness.tabular.files import Refusal
from harness.tabular.sheet import Cells

BLOCK_SIZES = ("tokens", "hidden", "ffn", "experts", "top_k", "ep")
_ROUTINGS, _PHASES = ("balanced", "skewed"), ("dispatch", "combine")
# Ranks exchange their counts in a few hops. Any longer, and they were waiting for the slowest.
_LONGEST_NOTIFY_US = 250.0
_HOST_SIZE = 8  # of a device with no datasheet


def read_block(cells: Cells, figures: Figures, dtype: str, **fields: Any) -> Measurement:
    """One rank's gated expert block, forward. `tokens` are those of its whole `ep` group."""
    named = {name: figures.size(name, cells[name]) for name in BLOCK_SIZES}
    tokens, hidden, ffn, experts, top_k, ep = sizes = tuple(named.values())
    for name in ("top_k", "ep"):
        if named[name] > experts:
            cause = f"{name} is {named[name]}, and there are only {experts} experts"
            raise Refusal(cause, "Give the whole layer's count as experts, not one rank's.")
    routing = _choice("routing", cells.get("routing") or "balanced", _ROUTINGS)
    written = ", ".join(f"{name}={size}" for name, size in named.items())
    call, rows = f"expert_block({dtype}, {routing}, {written})", tokens * top_k / ep
    # Under skewed routing, an expert with no tokens need not be read.
    weights = 3 * min(experts / ep, rows if routing == "balanced" else top_k) * hidden * ffn
    key = CostKey(call, "forward", cells.get("impl", "").lower() or "eager")
    work = 6 * rows * hidden * ffn, (weights + 2 * rows * hidden) * ITEM_BYTES[dtype]
    shape = Shape("expert_block", routing, sizes)
    return Measurement(key, "expert_block", call, "linear", dtype, shape, *work, **fields)


def read_dispatch(
    cells: Cells, figures: Figures, dtype: str | None, device: str, **fields: Any
) -> Measurement:
    """One dispatch or combine. With no dtype, dispatch sends FP8, as DeepEP's benchmark does."""

    def size(name: str, if_empty: int) -> int:
        return figures.size(name, cells[name]) if cells.get(name, "").strip() else if_empty

    phase = _choice("phase", cells["phase"], _PHASES)
    if not (dispatcher := "".join(cells["impl"].lower().split())):
        raise Refusal("impl is empty", "Name the dispatcher, such as deepep or hybridep.")
    nodes, *others = (
        figures.size(name, cells[name]) for name in ("nodes", "tokens", "hidden", "top_k")
    )
    sheet = shipped().get(device)
    ranks = size("ranks", nodes * (sheet.host_size if sheet else _HOST_SIZE))
    if ranks % nodes:
        cause = f"{ranks} ranks do not divide among {nodes} nodes"
        raise Refusal(cause, "Give the whole group's count as ranks.")
    per_domain = min(ranks, (sheet and sheet.nvlink_domain) or ranks // nodes)
    if "time_us" in fields:
        fields["time_us"] += _notify_us(figures, cells.get("notify_us", ""))
    sizes = Dispatch._make((ranks, per_domain, *others, size("sms", 0)))
    dtype = dtype or ("fp8" if phase == "dispatch" else "bf16")
    return dispatch_row(dispatcher, phase, dtype, sizes, size("experts", 0), **fields)


def _notify_us(figures: Figures, cell: str) -> float:
    is_zero = not cell.strip().strip("0.,")
    return 0.0 if is_zero else min(figures.time("notify_us", cell), _LONGEST_NOTIFY_US)


def _choice(name: str, cell: str, choices: tuple[str, ...]) -> str:
    if cell.lower() not in choices:
        raise Refusal(f"no {name} {cell[:40]!r}", suggest(cell, choices))
    return cell.lower()
