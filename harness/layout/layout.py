"""A layout: how a model lies on its devices, and how a step runs there."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod

from harness.graph.graph import Graph
from harness.shard.sharded import Sharded

MICRO = "micro-batch"  # an axis of a placed mesh that counts micro-batches, not ranks
SCHEDULES = {
    "1f1b": "1F1B",
    "interleaved": "interleaved",
    "gpipe": "GPipe",
    "zero_bubble": "zero-bubble",
}


@dataclass(frozen=True)
class Layout:
    """dp × tp × pp × cp is the number of devices."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    zero: int = 0
    sp: bool = False
    recompute: str = "none"
    micro_batch: int = 1
    schedule: str = "1f1b"
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    zero_group: int | None = None  # the ranks that one set of shards spans; by default dp × cp
    recompute_layers: int | None = None  # of each chunk's layers, its first so many; by default all
    stage_layers: tuple[int, ...] | None = None  # of each of the pp × vpp chunks, in model order
    order: tuple[str, ...] = ("tp", "cp", "dp", "pp")  # as ranks count, innermost first
    sharded: Sharded | None = field(default=None, repr=False)  # a sharding chosen op by op
    recompute_blocks: frozenset[str] | None = (
        None  # those that recompute applies to; by default all
    )

    @property
    def local(self) -> "Layout":
        """Only the settings that change an op's shape on a device."""
        settings = self.tp, self.sp, self.micro_batch, self.cp, self.ep
        return (
            replace(_local(*settings), sharded=self.sharded) if self.sharded else _local(*settings)
        )

    @property
    def chunks(self) -> int:
        return self.pp * self.vpp

    def micro_batches(self, graph: Graph) -> int:
        return graph.batch // (self.dp * self.micro_batch)

    def stride(self, axis: str) -> int:
        """How far apart the ranks of one group on this axis are."""
        return prod(getattr(self, each) for each in self.order[: self.order.index(axis)])

    def __str__(self) -> str:
        if self.sharded:
            axes = zip(self.sharded.mesh.axes, self.sharded.mesh.sizes, strict=True)
            mesh = " × ".join(str(size) for axis, size in axes if axis != MICRO)
            again = f"recompute {self.recompute}"
            return f"per-op sharding on a mesh of {mesh}, {again}, micro-batch {self.micro_batch}"
        schedule = f"{SCHEDULES[self.schedule]} schedule" + f" with vpp {self.vpp}" * (self.vpp > 1)
        parts = [
            f"dp {self.dp} × tp {self.tp} × pp {self.pp}" + f" × cp {self.cp}" * (self.cp > 1),
            f"ep {self.ep}" * (self.ep > 1),
            schedule * (self.schedule != "1f1b"),
            f"ZeRO-{self.zero}" + f" in groups of {self.zero_group}" * bool(self.zero_group),
            "sequence parallel" * self.sp,
            f"recompute {self.recompute}"
            + f" on {self.recompute_layers} of a stage's layers" * bool(self.recompute_layers),
            f"micro-batch {self.micro_batch}",
        ]
        return ", ".join(filter(None, parts))


@lru_cache(maxsize=2**12)
def _local(tp: int, sp: bool, micro_batch: int, cp: int, ep: int) -> Layout:
    return Layout(tp=tp, sp=sp, micro_batch=micro_batch, cp=cp, ep=ep)
