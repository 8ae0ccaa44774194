"""Each layout's rank program. A graph is lowered once for all the layouts that shard it alike."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from harness.graph.build import padded_graph
from harness.graph.family import UNCUT, Cuts
from harness.graph.fusion import fuse
from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.layout.mesh import cuts_of, mesh_of
from harness.program.optimizer import Optimizer
from harness.program.parameters import Parameters, parameter_group
from harness.program.program import LocalProgram, RankProgram, lower
from harness.program.work import LocalSizes
from harness.shard.choose import choose_strategies
from harness.shard.fusing import fused_like
from harness.shard.placement import Mesh
from harness.shard.propagate import sharded_with
from harness.shard.sharded import Sharded
from harness.spec.knobs import Affects, cache_key
from harness.spec.schema import Spec

Kernels = frozenset[tuple[str, str]]  # the implementations that are not eager, by `impl_key`
EAGER: Kernels = frozenset()
_sharding_key = cache_key(Affects.SHARDING | Affects.SAVED)


class Programs:
    def __init__(self, spec: Spec, graph: Graph, gpu: bool) -> None:
        self.spec, self.graph, self.gpu = spec, graph, gpu
        self._graphs: dict[tuple[Cuts, frozenset[str] | None], Graph] = {
            (UNCUT, frozenset()): graph
        }
        self._structures: dict[object, int] = {}
        self._sharded: dict[object, Sharded] = {}
        self._lowered: dict[object, RankProgram] = {}
        self._of_one_sample: dict[object, LocalProgram] = {}
        self._local: dict[object, LocalProgram] = {}
        self._structure = cache(self._number_structure)
        self._optimizer = cache(lambda cuts: Optimizer(spec, self._graph(cuts, frozenset())))
        self._parameters = cache(Parameters)  # equal ones become one object, and compare quickly

    def get(self, layout: Layout, kernels: Kernels = EAGER) -> LocalProgram:
        if (key := (layout.local_key, kernels)) not in self._local:
            self._local[key] = self._resized(layout, kernels) or self._build(layout, kernels)
        return self._local[key]

    def kernel_names(self, layout: Layout) -> frozenset[str]:
        """Of the kernels that its graph has a place for."""
        return _kernel_names(self._graph(self._cuts(layout), None))

    def all_fused(self, layout: Layout, impl: str = "triton") -> LocalProgram:
        return self.get(layout, frozenset((name, impl) for name in self.kernel_names(layout)))

    def _resized(self, layout: Layout, kernels: Kernels) -> LocalProgram | None:
        """A transformer's micro-batch has the program of one sample, on a shorter dp axis."""
        if layout.micro_batch == 1 or layout.sharded or not self.graph.has_layouts:
            return None
        if (key := (_sharding_key(layout), kernels)) not in self._of_one_sample:
            self._of_one_sample[key] = self.get(replace(layout, micro_batch=1), kernels)
        one = self._of_one_sample[key]
        mesh = one.sizes.mesh
        shards = mesh.sizes[0] // layout.micro_batch
        sizes = LocalSizes(one.graph, Mesh(mesh.axes, (shards, *mesh.sizes[1:]), mesh.logical))
        how = one.optimizer, one.framework, one.gpu, one.strategies
        return LocalProgram(one.program, sizes, one.parameters, *how)

    def _build(self, layout: Layout, kernels: Kernels) -> LocalProgram:
        spec, cuts, impls = self.spec, self._cuts(layout), dict(kernels)
        graph, optimizer = self._graph(cuts, frozenset(impls)), self._optimizer(cuts)
        if layout.sharded:
            sharded, strategies = fused_like(layout.sharded, graph), None
            program = lower(spec, sharded, impls, optimizer, self.gpu, per_op=True)
            sizes = LocalSizes(sharded.graph, sharded.mesh)
        else:
            sizes = LocalSizes(graph, mesh := mesh_of(spec, graph, layout))
            strategies = choose_strategies(graph, mesh)
            key = self._structure(graph), mesh.axes, mesh.logical, strategies, kernels
            if key not in self._sharded:
                self._sharded[key] = sharded_with(graph, mesh, strategies)
            if (key, modules := layout.recompute_modules) not in self._lowered:
                self._lowered[key, modules] = lower(
                    spec, self._sharded[key], impls, optimizer, self.gpu, False, modules
                )
            program = self._lowered[key, modules]
        groups = tuple(parameter_group(weights, sizes, optimizer) for weights in program.weights)
        parameters = self._parameters(groups, program.owners)
        return LocalProgram(
            program, sizes, parameters, optimizer, spec.framework, self.gpu, strategies
        )

    def _cuts(self, layout: Layout) -> Cuts:
        return UNCUT if layout.sharded else cuts_of(self.graph, layout)

    def _graph(self, cuts: Cuts, kernels: frozenset[str] | None) -> Graph:
        """Padded for these cuts, with these kernels or else all of them."""
        if (cuts, kernels) not in self._graphs:
            if kernels == frozenset():
                graph = padded_graph(self.spec, cuts, self.graph.captured)
            else:
                generates = self.spec.framework.generates_kernels or self.spec.kernels == "compile"
                graph = fuse(self._graph(cuts, frozenset()), kernels, generates)
                graph = self._graphs.setdefault((cuts, _kernel_names(graph)), graph)
            self._graphs[cuts, kernels] = graph
        return self._graphs[cuts, kernels]

    def _number_structure(self, graph: Graph) -> int:
        """Equal for graphs that differ only in sizes that lowering does not read."""
        parts: list[Any] = [(t.name, t.type.requires_grad, *t.shard.items()) for t in graph.inputs]
        for node in graph.nodes:
            instance, sizes = node.instance, [tensor.nbytes for tensor in node.instance.tensors]
            saved = instance.saved(self.gpu)
            parts.append((node.name, node.op, node.inputs, node.count, instance.aliases))
            parts.append((saved.tensors, bool(saved.buffers), *map(sizes.index, sizes)))
        return self._structures.setdefault(tuple(parts), len(self._structures))


@lru_cache(maxsize=2**8)
def _kernel_names(graph: Graph) -> frozenset[str]:
    return frozenset(node.kernel_name for node in graph.nodes if node.kernel_name)
