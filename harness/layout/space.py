"""The layouts that a model can run on a cluster.

A grid is a layout with only its degrees and its micro-batch set. The layouts on it are every
pipeline × every ZeRO option × every recompute option. A setting that would do nothing gives no
second layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice, product
from math import inf, isqrt
from typing import Any, NamedTuple

from harness.costs.roofline import Cluster
from harness.graph.graph import Graph
from harness.layout import rules
from harness.layout.layout import SCHEDULES, Layout, default_etp
from harness.layout.modules import modules_in
from harness.layout.orders import orders
from harness.layout.stages import balanced_stages, equal_stages, stages_by_weights
from harness.spec.framework import Framework
from harness.spec.schema import PlanSpec

RECOMPUTE = ("none", "selective", "full")
LEAST_CONTEXT = 512  # tokens: with fewer, a ring's steps are too short to fill a GPU
MOST_SIZES = 64  # of micro-batch; of a batch with more divisors, the large ones are thinned
MOST_CHUNKS = 256  # of a pipeline, unless pinned: a schedule's simulation grows with their square


class Pipeline(NamedTuple):
    pp: int
    schedule: str
    vpp: int
    stage_layers: tuple[int, ...] | None  # None for the most equal numbers of layers


class Pipelines(tuple[Pipeline, ...]):
    """All those of a grid. Many grids share one such object, so it is hashed by its identity."""

    __hash__ = object.__hash__


class ZeroOption(NamedTuple):
    zero: int
    zero_group: int | None


class RecomputeOption(NamedTuple):
    recompute: str
    recompute_layers: int | None


@cache
def divisors(number: int) -> tuple[int, ...]:
    low = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return tuple(sorted({*low, *(number // factor for factor in low)}))


def with_options(grid: Layout, *options: Pipeline | ZeroOption | RecomputeOption) -> Layout:
    knobs = dict(vars(grid))
    for option in options:
        knobs.update(zip(option._fields, option, strict=True))
    return Layout(**knobs)


class Space:
    def __init__(
        self,
        graph: Graph,
        pins: PlanSpec,
        framework: Framework,
        cluster: Cluster,
        refusals: rules.ConfigRefusals = rules.no_refusals,
    ) -> None:
        self.refusals = refusals
        self.graph, self.pins, self.framework, self.cluster = graph, pins, framework, cluster
        # Unless it is pinned, full recompute may be confined to some of a stage's layers.
        self.searches_layers = not (pins.recompute or pins.recompute_layers or pins.modules)
        self._values, self._pipelines = cache(self._find_values), cache(self._find_pipelines)
        self._zero_options = cache(self._find_zero_options)
        self._accepted_zero_options: dict[object, tuple[ZeroOption, ...]] = {}
        self._is_refused, self._plainest = cache(self._adds_a_refusal), cache(self._find_plainest)
        self.recompute_options = cache(self._find_recompute_options)

    @cached_property
    def series(self) -> list[list[Layout]]:
        """The grids, in lists that differ only in their micro-batch, which ascends.

        Extremes are offered only if nothing else uses the devices.
        """
        return list(self._series(LEAST_CONTEXT, MOST_CHUNKS)) or list(self._series(0, inf))

    @cached_property
    def modules(self) -> tuple[str, ...]:
        """Those among which selective recompute may choose."""
        pins, plain = self.pins, Layout(recompute="selective")
        chooses = self.framework.selective == "core" and self.graph.has_layouts
        if not chooses or pins.recompute_modules or pins.recompute_layers:
            return ()
        refused = set(self.refusals(plain))
        return tuple(
            module
            for module in modules_in(self.graph)
            if refused.issuperset(self.refusals(replace(plain, recompute_modules=(module,))))
        )

    @cached_property
    def grids(self) -> list[Layout]:
        return [grid for series in self.series for grid in series]

    def pipelines(self, grid: Layout) -> tuple[Pipeline, ...]:
        return self._pipelines_of(grid.pp, grid.micro_batches(self.graph))

    def zero_options(self, grid: Layout) -> tuple[ZeroOption, ...]:
        """Stages ascend, and each one's groups descend."""
        key = grid.tp, grid.cp, grid.dp, grid.pp, grid.sp, grid.ep, grid.etp
        if key not in self._accepted_zero_options:
            options = self._zero_options(grid.dp * grid.cp, grid.tp, grid.pp > 1)
            if self.refusals is not rules.no_refusals:
                piped = with_options(grid, self._plainest(grid.pp))
                options = tuple(
                    zero for zero in options if not any(self.refusals(with_options(piped, zero)))
                )
            self._accepted_zero_options[key] = options
        return self._accepted_zero_options[key]

    def layouts(self, grid: Layout) -> Iterator[Layout]:
        for pipeline, zero in product(self.pipelines(grid), self.zero_options(grid)):
            for recompute in self.recompute_options(pipeline):
                yield with_options(grid, pipeline, zero, recompute)

    def smallest(self, grid: Layout) -> Iterator[Layout]:
        """A few layouts on the grid, among which is the one that takes least memory."""
        pipelines = self.pipelines(grid)
        widest = {option.zero: option for option in reversed(self.zero_options(grid))}
        # No schedule holds fewer micro-batches than 1F1B.
        for pipeline in [line for line in pipelines if line.schedule == "1f1b"] or pipelines:
            most = max(
                self.recompute_options(pipeline),
                key=lambda option: (
                    RECOMPUTE.index(option.recompute),
                    option.recompute_layers or inf,
                ),
            )
            leanest = replace(grid, recompute_modules=self.modules or grid.recompute_modules)
            own = leanest if most.recompute == "selective" else grid
            yield from (with_options(own, pipeline, zero, most) for zero in widest.values())

    def __iter__(self) -> Iterator[Layout]:
        return (layout for grid in self.grids for layout in self.layouts(grid))

    def __getitem__(self, index: int) -> Layout:
        return next(islice(self, index, None))

    def __bool__(self) -> bool:
        return bool(self.series)

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        @cache
        def variants(pp: int, micro_batches: int) -> int:
            return sum(map(len, map(self.recompute_options, self._pipelines_of(pp, micro_batches))))

        return sum(
            variants(grid.pp, grid.micro_batches(self.graph)) * len(self.zero_options(grid))
            for grid in self.grids
        )

    def _find_values(self, knob: str, number: int) -> list[int]:
        """The legal values of a degree that divide this number, and that the pins allow."""
        graph, devices = self.graph, self.cluster.devices
        pinned = _allowed(getattr(self.pins, knob), divisors(number))
        return [value for value in pinned if not rules.value_fault(graph, devices, knob, value)]

    def _series(self, least_context: int, deepest: float) -> Iterator[list[Layout]]:
        pins, devices = self.pins, self.cluster.devices
        for tp in self._values("tp", devices):
            for cp in self._values("cp", devices // tp):
                if cp > 1 and self.graph.layer_seq < cp * least_context and not pins.cp:
                    continue
                for pp in self._values("pp", devices // (tp * cp)):
                    dp = devices // (tp * cp * pp)
                    too_deep = pp > deepest and not (pins.pp or pins.stage_layers)
                    if dp in self._values("dp", devices) and not too_deep:
                        yield from self._series_on({"tp": tp, "cp": cp, "dp": dp, "pp": pp})

    def _series_on(self, degrees: dict[str, Any]) -> Iterator[list[Layout]]:
        graph, framework, pp = self.graph, self.framework, degrees["pp"]
        if not self._zero_options(degrees["dp"] * degrees["cp"], degrees["tp"], pp > 1):
            return
        micro_batches = [
            size
            for size in _allowed(self.pins.micro_batch, self._micro_batch_sizes(degrees["dp"]))
            if self._pipelines_of(pp, graph.batch // (degrees["dp"] * size))
        ]
        if not micro_batches:
            return
        for order, sharding in product(
            orders(self.cluster, degrees, framework), self._shardings(degrees)
        ):
            first = Layout(**degrees, **sharding, order=order, recompute_modules=self.pins.modules)
            if (
                not any(rules.unsupported_degrees(framework, graph, first))
                and not any(rules.impossible(framework, graph, first))
                and self.zero_options(first)
            ):
                yield [replace(first, micro_batch=size) for size in micro_batches]

    def _shardings(self, degrees: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The other knobs that shard the model."""
        tp, pins = degrees["tp"], self.pins
        # At tp 1, sp does nothing, so it counts as on only if nothing else was asked for.
        may_split = pins.tp == [1] or self.cluster.devices == 1
        if tp > 1:
            divides = self.graph.layer_seq % (tp * degrees["cp"]) == 0
            may_split = divides and not self.graph.obstacle("sp")
        for sp in _allowed(pins.sp, [False, True] if may_split else [False], matters=tp > 1):
            for ep in self._values("ep", self.graph.experts or 1):
                for etp in self._values("etp", tp if self.graph.experts else 1):
                    is_default = etp == default_etp(tp, sp, ep) or not self.graph.experts
                    if is_default or pins.etp or pins.tp or tp <= self.cluster.node_size:
                        yield {"sp": sp, "ep": ep, "etp": None if is_default else etp}

    def _micro_batch_sizes(self, dp: int) -> Sequence[int]:
        *smaller, whole = sizes = divisors(self.graph.batch // dp)
        if self.pins.micro_batch or len(divisors(self.graph.batch)) <= MOST_SIZES:
            return sizes
        return [*(size for size in smaller if size <= MOST_SIZES or size.bit_count() == 1), whole]

    def _pipelines_of(self, pp: int, micro_batches: int) -> tuple[Pipeline, ...]:
        """Numbers of micro-batches that the rules cannot tell apart share their pipelines."""
        if micro_batches < pp:
            return self._pipelines(pp, 1)
        if micro_batches % pp == 0:
            return self._pipelines(pp, pp)
        return self._pipelines(
            pp, pp + 1 if rules.has_equal_rounds(pp, micro_batches) else 2 * pp + 1
        )

    def _find_plainest(self, pp: int) -> Pipeline:
        """1F1B, unless the config refuses it for a reason that interleaving removes."""
        lines = Pipeline(pp, "1f1b", 1, None), Pipeline(pp, "interleaved", 2, None)
        plain, interleaved = (set(self.refusals(with_options(Layout(), line))) for line in lines)
        return lines[pp > 1 and interleaved < plain]

    def _adds_a_refusal(self, pp: int, option: Pipeline | RecomputeOption) -> bool:
        """Whether the config refuses this option for a reason that it would not give without it."""
        if self.refusals is rules.no_refusals:
            return False
        plain = with_options(Layout(), self._plainest(pp))
        reasons = set(self.refusals(with_options(plain, option)))
        return bool(reasons and reasons.difference(self.refusals(plain)))

    def _find_pipelines(self, pp: int, micro_batches: int) -> tuple[Pipeline, ...]:
        pins, layers = self.pins, rules.most_stages(self.graph)
        # The embedding and the loss may each take a layer's place, and have a chunk to themselves.
        interleavings = [
            vpp
            for vpp in range(2, (layers + 2) // pp + 1 if pp > 1 else 0)
            if pins.vpp or pins.stage_layers or pp * vpp <= MOST_CHUNKS
        ]
        candidates = (
            Pipeline(pp, schedule, vpp, stages)
            for schedule in _allowed(pins.schedule, list(SCHEDULES), matters=pp > 1)
            for vpp in _allowed(pins.vpp, interleavings if schedule == "interleaved" else [1])
            for stages in self._stage_layers(pp, vpp)
        )

        def runs(pipeline: Pipeline) -> bool:
            layout = with_options(Layout(), pipeline)
            faults = rules.unsupported_pipeline(self.framework, self.graph, layout, micro_batches)
            if any(faults) or self._is_refused(pp, pipeline):
                return False
            return bool(self.recompute_options(pipeline))

        return Pipelines(filter(runs, candidates))

    def _stage_layers(self, pp: int, vpp: int) -> list[tuple[int, ...] | None]:
        chunks = pp * vpp
        if pinned := self.pins.stage_layers:
            return [tuple(pinned)] if len(pinned) == chunks else []
        if chunks == 1:
            return [None]
        cuts = [equal_stages(len(self.graph.layers), chunks)]
        cuts += balanced_stages(self.graph, chunks, near=2 if vpp == 1 else 0)
        if self.framework.stages == "weights":
            cuts.append(stages_by_weights(self.graph, chunks))
        return [None, *list(dict.fromkeys(cuts))[1:]]

    def _find_zero_options(self, replicas: int, tp: int, piped: bool) -> tuple[ZeroOption, ...]:
        pins, found = self.pins, []
        stages = range(any(group < replicas for group in pins.zero_group or ()), 4)
        for stage in _allowed(pins.zero, stages, replicas > 1 and bool(self.graph.parameters)):
            # A pinned stage shards over every replica. Otherwise hybrid sharding is tried where it
            # spares each micro-batch some traffic, in groups of whole nodes.
            groups = [
                group
                for group in divisors(replicas)
                if group == replicas
                or (stage and pins.zero_group)
                or (
                    stage > 1
                    and not pins.zero
                    and group > 1
                    and group * tp % self.cluster.node_size == 0
                )
            ]
            for group in reversed(_allowed(pins.zero_group, groups)):
                option = ZeroOption(stage, group if group < replicas else None)
                layout = with_options(Layout(pp=2 if piped else 1), option)
                if not any(rules.unsupported_zero(self.framework, layout)):
                    found.append(option)
        return tuple(found)

    def _find_recompute_options(self, pipeline: Pipeline) -> tuple[RecomputeOption, ...]:
        graph, pins = self.graph, self.pins
        modes: Sequence[str] = ["selective"] if pins.modules else RECOMPUTE
        if pins.recompute_layers and not pins.modules:
            modes = RECOMPUTE[1:] if pins.recompute else ["full"]
        options = [
            RecomputeOption(mode, layers)
            for mode in _allowed(pins.recompute, modes, matters=bool(graph.blocks))
            for layers in pins.recompute_layers or [None]
        ]
        if self.searches_layers and graph.has_layouts:
            chunks = pipeline.pp * pipeline.vpp
            most = max(pipeline.stage_layers or equal_stages(len(graph.layers), chunks))
            options += (RecomputeOption("full", layers) for layers in range(1, most))
        return tuple(
            option
            for option in options
            if not any(rules.unsupported_recompute(self.framework, with_options(Layout(), option)))
            and not self._is_refused(pipeline.pp, option)
        )


def _allowed(pinned: list[Any] | None, legal: Sequence[Any], matters: bool = True) -> list[Any]:
    """The legal values that the pin allows. Of a knob that would do nothing, only the first."""
    found = [value for value in legal if pinned is None or value in pinned]
    return found if matters else found[:1]
