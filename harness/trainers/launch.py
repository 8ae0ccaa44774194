"""`Launch`, the job that a trainer's config is written from, and helpers for writing one."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.layout.mesh import expert_ranks
from harness.spec.schema import Spec, TrainSpec


@dataclass(frozen=True)
class Launch:
    """A training job under one layout."""

    spec: Spec
    graph: Graph
    layout: Layout
    stage_layers: tuple[int, ...] = ()  # of each of the pp × vpp chunks

    @property
    def train(self) -> TrainSpec:
        return self.spec.train

    @property
    def sizes(self) -> Mapping[str, Any]:
        return self.graph.sizes

    @property
    def data_ranks(self) -> int:
        """The number of ranks that hold the same weights, or ZeRO shards of them."""
        return self.layout.dp * self.layout.cp

    @property
    def shard_ranks(self) -> int:
        """The number of ranks in one ZeRO group; 1 without ZeRO."""
        return (self.layout.zero_group or self.data_ranks) if self.layout.zero else 1

    @property
    def expert_tp(self) -> int:
        """The tensor-parallel ranks that each hold a slice of the same experts."""
        return expert_ranks(self.layout).etp

    @property
    def steps(self) -> int | None:
        return self.train.steps(self.graph.batch * self.graph.seq)

    @property
    def torchrun(self) -> str:
        mesh = self.spec.mesh
        if mesh.devices <= mesh.node_size:
            return f"torchrun --standalone --nproc-per-node {mesh.devices}"
        return (
            f"torchrun --nnodes {ceil(mesh.devices / mesh.node_size)} --nproc-per-node "
            f'{mesh.node_size} --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR"'
        )


def comments(*lines: str) -> str:
    """Lines as shell or TOML comments. Unprintables become spaces, so no user text ends a line."""
    shown = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
    return "".join(f"# {line}\n" for line in shown)
