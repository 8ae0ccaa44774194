"""A spec's planning problem: its cluster, its space of layouts, and what it left to defaults."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.costs.device import Device
from harness.costs.prices import Prices
from harness.costs.roofline import Cluster
from harness.graph.fusion import PATTERNS, fuse
from harness.graph.graph import Graph
from harness.measure.job import Job
from harness.measure.record import CostKey, Measurement
from harness.plan.layout import Layout, layout_space
from harness.plan.plan import Ranking
from harness.plan.program import Programs
from harness.plan.search import Planner
from harness.plan.shortfall import no_plan
from harness.spec.schema import Spec

_DEFAULTED = {
    "train": ("dtype", "optimizer", "overlap", "framework"),
    "mesh": ("device",),
    "plan": ("schedule", "headroom"),
}


class Planning:
    def __init__(self, spec: Spec, graph: Graph, device: Device, profile: bool = True) -> None:
        self.spec, self.graph, self.profile = spec, graph, profile
        mesh = spec.mesh
        network_gbps = mesh.network_gbps(device.nic_gbps)
        self.cluster = Cluster(device, mesh.devices, mesh.node_size, network_gbps)
        self.space = layout_space(spec, graph)
        self.programs = Programs(spec, graph, device.gpu)
        if spec.train.kernels == "triton" and not device.gpu:
            cause = f"Triton kernels need a GPU, and the plan is for {device.name}."
            raise spec.error(("train", "kernels"), cause, 'Use "eager", or plan for a GPU.')
        fusing = device.gpu and spec.train.kernels != "eager"
        self.kernels = frozenset(PATTERNS if fusing else ())

    def planner(self, rows: Mapping[CostKey, Measurement]) -> Planner:
        return Planner(self.programs, Prices(self.cluster, rows, self.profile), self.kernels)

    def rank(self, rows: Mapping[CostKey, Measurement], top: int) -> Ranking:
        """The fastest layouts that fit, or an error that says why none does."""
        planner = self.planner(rows)
        ranking = planner.search(self.space, top)
        if not ranking.plans:
            raise no_plan(planner, self.space)
        return ranking

    def fusable(self) -> list[str]:
        """The kernels that have a place in the graph."""
        fused = fuse(self.graph).nodes if self.spec.train.kernels != "eager" else ()
        return sorted({node.op.removeprefix("fused.") for node in fused if node.replaces})

    def jobs(self, layout: Layout) -> Iterator[Job]:
        """All that decides this layout's time: its eager ops, and the kernels that rival them."""
        for kernels in (frozenset[str](), self.kernels):
            yield from self.programs.get(layout, kernels).jobs()

    @property
    def assumed(self) -> dict[str, Any]:
        found = dict(self.graph.assumed)
        for name, keys in _DEFAULTED.items():
            table = getattr(self.spec, name)
            for key in keys:
                if key not in table.model_fields_set:
                    value = getattr(table, key)
                    found[f"{name}.{key}"] = value[0] if isinstance(value, list) else value
        if not self.spec.train.kernels:
            found["train.kernels"] = "the faster in each region" if self.kernels else "eager"
        mesh = self.spec.mesh
        if mesh.devices > 1 and not mesh.devices_per_node:
            found["mesh.devices_per_node"] = mesh.node_size
        if mesh.devices > mesh.node_size and not mesh.inter_node_gbps:
            found["mesh.inter_node_gbps"] = self.cluster.inter_node_gbps
        return found
