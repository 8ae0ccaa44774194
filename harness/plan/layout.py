"""A layout, and the space of those that a model can run on a mesh."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import product
from math import isqrt, prod
from typing import Any

from harness.graph.graph import Graph
from harness.spec.schema import PlanSpec, Spec
from harness.spec.source import Problem

RECOMPUTE = ("none", "selective", "full")


@dataclass(frozen=True)
class Layout:
    """How a model lies on its devices. dp × tp × pp × cp is their number."""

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

    @property
    def local(self) -> "Layout":
        """Only the settings that change an op's shape on a device."""
        return Layout(tp=self.tp, sp=self.sp, micro_batch=self.micro_batch, cp=self.cp, ep=self.ep)

    def micro_batches(self, graph: Graph) -> int:
        return graph.batch // (self.dp * self.micro_batch)

    def __str__(self) -> str:
        return (
            f"dp {self.dp} × tp {self.tp} × pp {self.pp}, ZeRO-{self.zero}, "
            f"{'sequence parallel, ' * self.sp}recompute {self.recompute}, "
            f"micro-batch {self.micro_batch}"
        )


@cache
def divisors(number: int) -> tuple[int, ...]:
    low = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return tuple(sorted({*low, *(number // each for each in low)}))


def most_stages(graph: Graph) -> int:
    """Only between a transformer's layers is one tensor all that a stage has to send."""
    return sum(block.count for block in graph.blocks) if graph.tp_divides else 1


def splits_tensors(graph: Graph, tp: int) -> bool:
    return (
        all(size % tp == 0 for size in graph.tp_divides.values()) if graph.tp_divides else tp == 1
    )


def layouts(graph: Graph, pins: PlanSpec, devices: int) -> Iterator[Layout]:
    """Micro-batches ascend. A setting that would do nothing gives no second layout."""
    for tp in _choices(pins.tp, [tp for tp in divisors(devices) if splits_tensors(graph, tp)]):
        stages = [pp for pp in divisors(devices // tp) if pp <= most_stages(graph)]
        for pp in _choices(pins.pp, stages):
            dp = devices // (tp * pp)
            if graph.batch % dp or not _choices(pins.dp, [dp]):
                continue
            # At tp 1 it does nothing, so it counts as on only if nothing else was asked for.
            splits = graph.seq % tp == 0 if tp > 1 else pins.tp == [1] or devices == 1
            sequences = [False, True] if splits else [False]
            for zero, sp, recompute, micro_batch in product(
                _choices(pins.zero, range(4), matters=dp > 1 and bool(graph.parameters)),
                _choices(pins.sp, sequences, matters=tp > 1),
                _choices(pins.recompute, RECOMPUTE, matters=bool(graph.blocks)),
                _choices(pins.micro_batch, divisors(graph.batch // dp)),
            ):
                yield Layout(dp, tp, pp, zero, sp, recompute, micro_batch)


def _choices(pinned: list[Any] | None, legal: Sequence[Any], matters: bool = True) -> list[Any]:
    found = [each for each in legal if pinned is None or each in pinned]
    return found if matters else found[:1]


def layout_space(spec: Spec, graph: Graph) -> list[Layout]:
    """Every layout that the spec allows, or an error that names what rules them all out."""
    if graph.placed:
        return [_as_written(spec, graph)]
    devices = spec.mesh.devices
    if problems := list(_pin_problems(graph, spec.plan, devices)):
        raise spec.source.error(problems)
    if found := list(layouts(graph, spec.plan, devices)):
        return found
    if any(layouts(graph, PlanSpec(), devices)):
        raise spec.error(
            ("plan",),
            f"no layout has all of these settings on {devices} devices.",
            f"dp × tp × pp must be {devices}, dp × micro_batch must divide the global batch of "
            f"{graph.batch}, and sp needs tp to divide seq. What is left out is searched.",
        )
    cause = f"no layout divides a batch of {graph.batch} between {devices} devices."
    if spec.train.global_batch:
        remedy = f"Make the batch a multiple of {devices}, or change the mesh."
        raise spec.error(("train", "global_batch"), cause, remedy)
    raise spec.error(
        ("mesh",),
        f"{cause} The batch is the first size of the input with the most dimensions.",
        f"Make that a multiple of {devices}, or give the inputs a `shard` on the mesh's axes.",
    )


def _pin_problems(graph: Graph, pins: PlanSpec, devices: int) -> Iterator[Problem]:
    if True in (pins.sp or ()) and not graph.tp_divides:
        yield Problem(("plan", "sp"), "it needs a transformer family.", "Remove it.")
    mesh, batch = ("the mesh's devices", devices), ("train.global_batch", graph.batch)
    sizes = [(f"model.{name}", size) for name, size in graph.tp_divides.items()]
    divided = {"tp": [*sizes, mesh], "pp": [mesh], "dp": [mesh, batch], "micro_batch": [batch]}
    most = {"pp": most_stages(graph)} | ({} if graph.tp_divides else {"tp": 1})
    for key, targets in divided.items():
        limit = most.get(key, 2**62)
        legal = [n for n in divisors(targets[0][1]) if all(size % n == 0 for _, size in targets)]
        remedy = f"Use one of {', '.join([str(n) for n in legal if n <= limit][:12])}."
        for value in getattr(pins, key) or []:
            causes = [f"does not divide {name} ({size})" for name, size in targets if size % value]
            if value > limit:
                layers = f"is more than the model's {limit} layers"
                causes.insert(0, layers if graph.tp_divides else "needs a transformer family")
            if causes:
                yield Problem(("plan", key), f"{key} = {value} {causes[0]}.", remedy)


def _as_written(spec: Spec, graph: Graph) -> Layout:
    """The user's own placements. The axes that split only the batch count as dp."""
    other = {
        axis
        for each in graph.inputs
        for axis, dim in each.shard.items()
        if dim or each.role != "data" or each.type.shape[0] != graph.batch
    }
    split = {axis for each in graph.inputs for axis in each.shard} - other
    dp = prod(size for axis, size in (spec.mesh.axes or {}).items() if axis in split)
    layout = Layout(dp, spec.mesh.devices // dp, micro_batch=graph.batch // dp)
    for key, value in asdict(layout).items():
        if value not in (getattr(spec.plan, key) or [value]):
            cause = f"the graph's shards fix the layout, at {key} = {str(value).lower()}."
            raise spec.error(("plan", key), cause, "Remove this key, or the shards.")
    return layout
