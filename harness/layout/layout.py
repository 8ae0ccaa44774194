"""A layout: how a model lies on its devices, and how a step runs there."""

from dataclasses import dataclass, field, fields
from math import prod
from typing import Any

from harness.graph.graph import Graph
from harness.shard.sharded import Sharded
from harness.spec.knobs import Affects, Knobs, cache_key, knobs_affecting

MICRO = "micro-batch"  # an axis of a placed mesh that counts micro-batches, not ranks
DEFAULT_ORDER = ("tp", "cp", "dp", "pp")
SCHEDULES = {
    "1f1b": "1F1B",
    "interleaved": "interleaved",
    "gpipe": "GPipe",
    "zero_bubble": "zero-bubble",
}
# Degrees that lie across the ranks of the others, and so are no factor of the number of devices.
FOLDED_DEGREES = [
    name for name in knobs_affecting(Affects.SHARDING) if name not in (*DEFAULT_ORDER, "sp")
]
_local_key = cache_key(Affects.SHARDING | Affects.SAVED | Affects.MICRO_BATCH, "sharded")


def default_etp(tp: int, sp: bool, ep: int) -> int:
    """Experts are whole if they can take all of tp, and each of its ranks has its own tokens."""
    return 1 if sp and ep % tp == 0 else tp


@dataclass(frozen=True)
class Layout(Knobs):
    """The knobs, and what the planner chooses besides. It uses dp × tp × pp × cp devices."""

    order: tuple[str, ...] = DEFAULT_ORDER  # in which ranks count, innermost first
    sharded: Sharded | None = field(default=None, repr=False)  # a sharding chosen op by op
    recompute_blocks: frozenset[str] | None = None  # those that are recomputed; by default all

    @property
    def local_key(self) -> tuple[Any, ...]:
        """Equal for layouts whose ops have the same shapes on a device."""
        return _local_key(self)

    @property
    def chunks(self) -> int:
        return self.pp * self.vpp

    def micro_batches(self, graph: Graph) -> int:
        return graph.batch // (self.dp * self.micro_batch)

    def stride(self, dimension: str) -> int:
        """How far apart the ranks of one tp, cp, dp or pp group are."""
        return prod([getattr(self, inner) for inner in self.order[: self.order.index(dimension)]])

    def __repr__(self) -> str:
        """The settings that are not at their defaults. A per-op sharding has only a description."""
        if self.sharded:
            return f"<Layout {self}>"
        changed = (key.name for key in fields(self) if getattr(self, key.name) != key.default)
        return f"Layout({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def __str__(self) -> str:
        recompute = f"recompute {self.recompute}"
        if self.sharded:
            axes = zip(self.sharded.mesh.axes, self.sharded.mesh.sizes, strict=True)
            mesh = " × ".join(str(size) for axis, size in axes if axis != MICRO)
            return (
                f"per-op sharding on a mesh of {mesh}, {recompute}, micro-batch {self.micro_batch}"
            )
        degrees = f"dp {self.dp} × tp {self.tp} × pp {self.pp}"
        parts = [f"{degrees} × cp {self.cp}" if self.cp > 1 else degrees]
        defaults = vars(Knobs())
        parts += (f"{k} {n}" for k in FOLDED_DEGREES if (n := getattr(self, k)) != defaults[k])
        if self.etp is None and self.ep > 1 and self.tp > 1:
            parts.append(f"etp {default_etp(self.tp, self.sp, self.ep)}")
        if self.schedule != "1f1b":
            schedule = f"{SCHEDULES[self.schedule]} schedule"
            parts.append(f"{schedule} with vpp {self.vpp}" if self.vpp > 1 else schedule)
        zero = f"ZeRO-{self.zero}"
        parts.append(f"{zero} in groups of {self.zero_group}" if self.zero_group else zero)
        if self.sp:
            parts.append("sequence parallel")
        if self.recompute_modules:
            recompute += f" ({', '.join(self.recompute_modules)})"
        if self.recompute_layers:
            recompute += f" on {self.recompute_layers} layer{'s' * (self.recompute_layers > 1)}"
            if self.chunks > 1:
                recompute += f" of each {'chunk' if self.vpp > 1 else 'stage'}"
        return ", ".join([*parts, recompute, f"micro-batch {self.micro_batch}"])
