"""The layouts that a model can run on a cluster, as a tree that is opened only where needed.

A grid fixes the degrees and the micro-batch, a shape adds the schedule and the stages, and a
variant adds what saves memory. A setting that would do nothing gives no second layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice, product
from math import inf, isqrt
from typing import Any

from harness.costs.roofline import Cluster
from harness.graph.graph import Graph
from harness.layout import rules
from harness.layout.layout import SCHEDULES, Layout
from harness.layout.mesh import expert_axes
from harness.layout.orders import orders
from harness.layout.stages import balanced_counts, counts_by_weights, layer_counts, layers_of
from harness.spec.framework import Framework
from harness.spec.schema import PlanSpec

RECOMPUTE = ("none", "selective", "full")
LEAST_CONTEXT = 512  # tokens: with fewer, a ring's steps are too short to fill a GPU
MOST_SIZES = 64  # of micro-batch; of a batch with more divisors, the large ones are thinned
MOST_CHUNKS = 256  # of a pipeline, unless pinned: a schedule's simulation grows with their square


@cache
def divisors(number: int) -> tuple[int, ...]:
    low = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return tuple(sorted({*low, *(number // each for each in low)}))


def most_stages(graph: Graph) -> int:
    """Only between a transformer's layers is one tensor all that a stage has to send."""
    return layers_of(graph) if graph.tp_divides else 1


class Space:
    def __init__(
        self, graph: Graph, pins: PlanSpec, framework: Framework, cluster: Cluster
    ) -> None:
        self.graph, self.pins, self.framework, self.cluster = graph, pins, framework, cluster
        self._savings = cache(self._all_savings)
        self._thrifty = cache(self._thrifty_savings)
        self._pipelines = cache(self._all_pipelines)

    @cached_property
    def grids(self) -> list[Layout]:
        """Micro-batches ascend. Extremes are offered only if nothing else uses the devices."""
        return list(self._grids(LEAST_CONTEXT, MOST_CHUNKS)) or list(self._grids(0, inf))

    def shapes(self, grid: Layout) -> list[Layout]:
        return [
            replace(grid, schedule=schedule, vpp=vpp, stage_layers=counts)
            for schedule, vpp, counts in self.pipelines(grid)
        ]

    def variants(self, shape: Layout) -> list[Layout]:
        """All but those that `partials` gives."""
        return [replace(shape, **each) for each in self.savings(shape)]

    def thriftiest(self, shape: Layout) -> Iterator[Layout]:
        """For each ZeRO stage, the variant that takes least memory."""
        savings = self._thrifty(shape.dp * shape.cp, shape.tp, shape.pp > 1)
        return (replace(shape, **each) for each in savings)

    def may_spare(self, recompute: str) -> bool:
        """Whether it may be confined to some of the layers."""
        return recompute == "full" and not (self.pins.recompute or self.pins.recompute_layers)

    def partials(self, variant: Layout) -> range:
        """The numbers of a chunk's layers that it may recompute, in place of all of them."""
        if not self.may_spare(variant.recompute):
            return range(0)
        return range(1, self._most_layers(variant.chunks, variant.stage_layers))

    def __iter__(self) -> Iterator[Layout]:
        for grid in self.grids:
            for shape in self.shapes(grid):
                for variant in self.variants(shape):
                    yield variant
                    yield from (
                        replace(variant, recompute_layers=n) for n in self.partials(variant)
                    )

    def __getitem__(self, index: int) -> Layout:
        return next(islice(self, index, None))

    def __len__(self) -> int:
        total, searched = 0, not (self.pins.recompute or self.pins.recompute_layers)
        for grid in self.grids:
            savings = self.savings(grid)
            full = searched * sum(each["recompute"] == "full" for each in savings)
            for _, vpp, counts in self.pipelines(grid):
                total += len(savings) + full * (self._most_layers(grid.pp * vpp, counts) - 1)
        return total

    def _most_layers(self, chunks: int, counts: tuple[int, ...] | None) -> int:
        if not (self.framework.partial_recompute and self.graph.tp_divides):
            return 1
        return max(counts) if counts else -(-layers_of(self.graph) // chunks)

    def _grids(self, least_context: int, deepest: float) -> Iterator[Layout]:
        graph, pins, devices = self.graph, self.pins, self.cluster.devices
        most = min(most_stages(graph), inf if pins.pp or pins.stage_layers else deepest)
        for tp in _choices(pins.tp, [tp for tp in divisors(devices) if graph.splits_by(tp)]):
            contexts = [
                cp
                for cp in divisors(devices // tp)
                if cp == 1
                or (
                    graph.tp_divides
                    and graph.seq % (2 * cp) == 0
                    and (pins.cp or graph.seq >= cp * least_context)
                )
            ]
            for cp in _choices(pins.cp, contexts):
                stages = [pp for pp in divisors(devices // (tp * cp)) if pp <= most]
                for pp in _choices(pins.pp, stages):
                    dp = devices // (tp * cp * pp)
                    if graph.batch % dp == 0 and _choices(pins.dp, [dp]):
                        yield from self._grids_on({"tp": tp, "cp": cp, "dp": dp, "pp": pp})

    def _grids_on(self, degrees: dict[str, Any]) -> Iterator[Layout]:
        graph, pins, tp = self.graph, self.pins, degrees["tp"]
        # At tp 1 it does nothing, so it counts as on only if nothing else was asked for.
        splits = (
            graph.seq % (tp * degrees["cp"]) == 0
            if tp > 1
            else pins.tp == [1] or self.cluster.devices == 1
        )
        for order, sp, ep, micro_batch in product(
            orders(self.cluster, degrees),
            _choices(pins.sp, [False, True] if splits else [False], matters=tp > 1),
            _choices(pins.ep, divisors(graph.experts or 1)),
            _choices(pins.micro_batch, self._micro_batches(degrees["dp"])),
        ):
            grid = Layout(**degrees, order=order, sp=sp, ep=ep, micro_batch=micro_batch)
            runs = expert_axes(grid) is not None and not any(
                rules.broken_by_degrees(self.framework, graph, grid)
            )
            if runs and self.pipelines(grid) and self.savings(grid):
                yield grid

    def _micro_batches(self, dp: int) -> Sequence[int]:
        *smaller, whole = sizes = divisors(self.graph.batch // dp)
        if self.pins.micro_batch or len(divisors(self.graph.batch)) <= MOST_SIZES:
            return sizes
        return [*(each for each in smaller if each <= MOST_SIZES or each.bit_count() == 1), whole]

    def pipelines(self, grid: Layout) -> list[tuple[str, int, tuple[int, ...] | None]]:
        return self._pipelines(grid.pp, grid.micro_batches(self.graph) % grid.pp == 0)

    def _all_pipelines(
        self, pp: int, whole_groups: bool
    ) -> list[tuple[str, int, tuple[int, ...] | None]]:
        pins, layers, found = self.pins, most_stages(self.graph), []
        # The embedding and the loss may each take a layer's place, and have a chunk to themselves.
        virtual = [
            v
            for v in range(2, (layers + 2) // pp + 1)
            if pins.vpp
            or pins.stage_layers
            or (pp * v <= MOST_CHUNKS and 0 in (layers % (pp * v), (layers + 2) % (pp * v)))
        ]
        for schedule in _choices(pins.schedule, list(SCHEDULES), matters=pp > 1):
            vpps = virtual * (pp > 1 and whole_groups) if schedule == "interleaved" else [1]
            for vpp in _choices(pins.vpp, vpps):
                for counts in self._splits(pp * vpp):
                    shape = Layout(pp=pp, schedule=schedule, vpp=vpp, stage_layers=counts)
                    if not any(rules.broken_by_schedule(self.framework, self.graph, shape)):
                        found.append((schedule, vpp, counts))
        return found

    def _splits(self, chunks: int) -> list[tuple[int, ...] | None]:
        """None stands for the most equal numbers of layers."""
        if counts := self.pins.stage_layers:
            return [tuple(counts)] * (len(counts) == chunks)
        if chunks == 1:
            return [None]
        if self.framework.stages == "weights":
            return [counts_by_weights(self.graph, chunks)]
        balanced = balanced_counts(self.graph, chunks)
        return [None] + [balanced] * (balanced != layer_counts(sum(balanced), chunks))

    def savings(self, grid: Layout) -> list[dict[str, Any]]:
        return self._savings(grid.dp * grid.cp, grid.tp, grid.pp > 1)

    def _thrifty_savings(self, replicas: int, tp: int, piped: bool) -> list[dict[str, Any]]:
        def thrift(each: dict[str, Any]) -> tuple[float, ...]:
            layers, group = each["recompute_layers"] or inf, each["zero_group"] or inf
            return each["zero"], RECOMPUTE.index(each["recompute"]), layers, group

        by_stage: dict[int, dict[str, Any]] = {}
        for each in sorted(self._savings(replicas, tp, piped), key=thrift, reverse=True):
            by_stage.setdefault(each["zero"], each)
        return list(by_stage.values())

    def _all_savings(self, replicas: int, tp: int, piped: bool) -> list[dict[str, Any]]:
        graph, pins, found = self.graph, self.pins, []
        node = self.cluster.node_size
        modes = [mode for mode in RECOMPUTE if mode != "none" or not pins.recompute_layers]
        modes = modes if pins.recompute or not pins.recompute_layers else ["full"]
        stages = range(any(group < replicas for group in pins.zero_group or ()), 4)
        for stage, recompute, layers in product(
            _choices(pins.zero, stages, matters=replicas > 1 and bool(graph.parameters)),
            _choices(pins.recompute, modes, matters=bool(graph.blocks)),
            [*(pins.recompute_layers or ())] or list[int | None]([None]),
        ):
            # A pinned stage shards over every replica. Otherwise hybrid sharding is tried where it
            # spares each micro-batch some traffic, in groups of whole nodes.
            groups = [
                group
                for group in divisors(replicas)
                if group == replicas
                or (stage and pins.zero_group)
                or (stage > 1 and not pins.zero and group > 1 and group * tp % node == 0)
            ]
            for group in reversed(_choices(pins.zero_group, groups)):
                each: dict[str, Any] = {
                    "zero": stage,
                    "zero_group": group if group < replicas else None,
                    "recompute": recompute,
                    "recompute_layers": layers,
                }
                if not any(rules.broken_by_savings(self.framework, Layout(pp=1 + piped, **each))):
                    found.append(each)
        return found


def _choices(pinned: list[Any] | None, legal: Sequence[Any], matters: bool = True) -> list[Any]:
    found = [each for each in legal if pinned is None or each in pinned]
    return found if matters else found[:1]
