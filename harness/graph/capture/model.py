"""From a flat graph of a model's calls to one with blocks, shards and reasons for what it lacks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from math import gcd

from harness.graph.aten_ops import UNKNOWN
from harness.graph.capture.constants import with_constant_inputs
from harness.graph.capture.dimensions import Dim, Dimensions, Packing
from harness.graph.capture.experts import DISPATCH
from harness.graph.capture.simplify import simplified
from harness.graph.capture.tensor_parallel import TensorSplit, tensor_split
from harness.graph.capture.unflatten import unflattened
from harness.graph.folding import fold
from harness.graph.graph import (
    CONTEXT,
    DATA,
    EXPERT,
    EXPERT_TENSOR,
    SEQUENCE,
    TENSOR,
    Block,
    Graph,
    Input,
    Node,
)
from harness.graph.trials import ASSUMED
from harness.ops.kinds import flops
from harness.spec.schema import Role

_NO_LAYERS = "no list of layers in it passes one tensor from each layer to the next"
_WORTH_A_WARNING = 0.1  # of the FLOPs, left whole by tensor parallelism


@dataclass(frozen=True)
class Captured:
    """A model's graph at the batch that it was traced with, and what `cuts.py` changes of it."""

    graph: Graph  # in which two nodes stand for sending tokens to the experts and back
    batch_dims: tuple[Dim, ...] = ()
    split: TensorSplit | None = None
    packings: tuple[Packing, ...] = ()  # of the dimensions that tp splits
    mixing: Node | None = None  # an op that needs the whole batch

    def unsharded_share(self, ranks: int) -> float:
        """The share of the FLOPs that each of so many data-parallel ranks would run in full."""
        graph = self.graph
        split = {name for name, dim in self.batch_dims if graph.types[name].shape[dim] % ranks == 0}
        whole = (node for node in graph.nodes if split.isdisjoint(node.inputs + node.outputs))
        return _flops(whole) / (graph.forward_flops or 1)


def capture(flat: Graph, batch: int) -> Captured:
    """`batch` is the size of the first dimension of the inputs that hold samples."""
    flat = replace(simplified(flat), batch=batch)
    flat = replace(flat, warnings=(*flat.warnings, *_rule_warnings(flat)))
    if any(tensor.shard for tensor in flat.inputs):  # the user has placed it
        experts = any(node.instance.call.op == DISPATCH for node in flat.nodes)
        return Captured(replace(fold(flat), placed=True, experts=int(experts)))
    return _Placer(fold(with_constant_inputs(unflattened(flat, batch)))).captured()


def _rule_warnings(graph: Graph) -> Iterator[str]:
    ops = {node.instance.call.op for node in graph.nodes}
    if names := sorted({op.name for op in ops if (op.category, op.rule) == (UNKNOWN, "whole")}):
        yield f"No sharding rule for {', '.join(names)}: each runs replicated, on gathered inputs."
    if names := sorted({op.name for op in ops if op.rule == ASSUMED}):
        yield (
            f"{', '.join(names)} could not be tried on the CPU, and each is taken to keep the "
            "samples apart. Name it under [categories] to say more."
        )


class _Placer:
    """Puts each class of dimensions on its logical axis."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.dimensions = graph, Dimensions(graph)
        self.tied = self.dimensions.tied
        self.members = self.dimensions.members(self.tied)
        self.shards: dict[str, dict[str, int]] = defaultdict(dict)
        self.obstacles: dict[str, str] = {}
        self.data = [tensor for tensor in graph.inputs if tensor.usage == "data"]

    def captured(self) -> Captured:
        graph = self.graph
        samples = [t for t in self.data if t.type.shape[:1] == (graph.batch,) and not t.formula]
        batch = self._place(DATA, ((tensor.name, 0) for tensor in samples))
        mixing = self._needing_whole(batch) or self._making_whole(batch)
        batch = self._with_mixed(batch) if mixing else batch
        dispatches = [node for node in graph.nodes if node.instance.call.op == DISPATCH]
        experts = self._place(EXPERT, ((node.outputs[0], 0) for node in dispatches))
        in_experts = {name for name, _ in experts}
        split = tensor_split(graph, self.dimensions)
        for name, dim in split.dims:
            self.shards[name][EXPERT_TENSOR if name in in_experts else TENSOR] = dim
        warnings = list(self._tensor_warnings(split))
        sequence = self._place_sequence(batch)
        if reason := _why_no_pipeline(graph):
            self.obstacles["pp"] = reason
        if not dispatches:
            self.obstacles["ep"] = "it has no experts that go through transformers' interface"
        graph = replace(
            self._placed(
                _roles(graph, in_experts, sequence, {name for name, _ in split.vocabulary})
            ),
            tp_divides=split.divides,
            obstacles=self.obstacles,
            carried_seq=self.dimensions.size(self._sequence_of(batch)[0]) if sequence else 0,
            kv_heads=self._kv_heads(split),
            experts=gcd(*(node.instance.outputs[0].shape[0] for node in dispatches)),
            warnings=(*graph.warnings, *warnings),
            has_layouts=not (
                mixing or _pools_samples(graph) or {"tp", "pp"} <= self.obstacles.keys()
            ),
        )
        packings = (p for p in self.dimensions.packings.values() if p.whole in split.pieces)
        return Captured(graph, tuple(batch), split, tuple(packings), mixing)

    def _place(self, axis: str, seeds: Iterable[Dim]) -> list[Dim]:
        """Shard the classes of these dimensions on the axis, and return all their members."""
        roots = dict.fromkeys(map(self.tied.find, seeds))
        dims = [dim for root in roots for dim in self.members[root]]
        for name, dim in dims:
            self.shards[name].setdefault(axis, dim)
        return dims

    def _with_mixed(self, batch: list[Dim]) -> list[Dim]:
        """The batch's dimensions, and those that ops which mix the samples leave in their place."""
        types, known = self.graph.types, set(batch)
        for (name, dim), node in self.dimensions.needed_whole:
            if (name, dim) in known:
                size = types[name].shape[dim : dim + 1]
                kept = [
                    (out, dim) for out in node.outputs if types[out].shape[dim : dim + 1] == size
                ]
                known.update(self._place(DATA, kept))
        return list(known)

    def _needing_whole(self, dims: Iterable[Dim], in_blocks: bool = False) -> Node | None:
        """The first op that needs one of these dimensions whole, or has two of them in a tensor."""
        chosen, graph = set(dims), self.graph
        twice = {
            name for name, dim in chosen if any((name, other) in chosen for other in range(dim))
        }
        found = [node for dim, node in self.dimensions.needed_whole if dim in chosen]
        found += [node for node in graph.nodes if not twice.isdisjoint(node.inputs + node.outputs)]
        return next((node for node in found if node.block or not in_blocks), None)

    def _making_whole(self, dims: Iterable[Dim]) -> Node | None:
        chosen = set(dims)
        packed = (p.node for p in self.dimensions.packings.values() if chosen & {p.whole, *p.parts})
        made = (node for dim, node in self.dimensions.made_whole if dim in chosen)
        return next(packed, None) or next(made, None)

    def _sequence_of(self, batch: list[Dim]) -> list[Dim]:
        """The dimension of each block's carry that is neither its batch nor its features."""
        carries = [block.carry for block in self.graph.blocks]
        found = [
            (name, dim)
            for name in carries
            if self.graph.types[name].ndim == 3
            for dim in (0, 1)
            if (name, 1 - dim) in batch
        ]
        alike = len({self.dimensions.size(dim) for dim in found}) == 1
        return found if alike and len(found) == len(carries) else []

    def _place_sequence(self, batch: list[Dim]) -> set[Dim]:
        if not (carried := self._sequence_of(batch)):
            reason = "its layers do not all pass on one [batch, seq, features] tensor"
            self.obstacles |= dict.fromkeys(
                ("sp", "cp"), reason if self.graph.blocks else _NO_LAYERS
            )
            return set()
        seq = self.dimensions.size(carried[0])
        labels = [
            (tensor.name, 1)
            for tensor in self.data
            if tensor.type.shape == (self.graph.batch, seq)
            and not tensor.type.dtype.is_floating_point
        ]
        dims = self._place(CONTEXT, carried + labels)
        packed = (p for p in self.dimensions.packings.values() if p.node.block)
        cutting = next((p.node for p in packed if {p.whole, *p.parts} & {*dims}), None)
        if node := self._needing_whole(dims, in_blocks=True) or cutting:
            self.obstacles["cp"] = f"{_named(node)} needs the whole sequence"
        if "tp" in self.obstacles:
            self.obstacles["sp"] = "it needs tp"
        # Positions and token types are added to the embeddings after those are scattered.
        look_ups = (node for node in self.graph.nodes if node.instance.call.op.rule == "embedding")
        scattered = {node.inputs[0] for node in look_ups if not node.block}
        scattered &= {tensor.name for tensor in self.data if tensor.formula}
        for name in scattered.union(name for name, _ in carried):
            if CONTEXT in (shard := self.shards[name]):
                shard[SEQUENCE] = shard[CONTEXT]
        return set(dims)

    def _tensor_warnings(self, split: TensorSplit) -> Iterator[str]:
        cause = "no projection's result goes on to a second one, with its columns kept apart"
        if split.left_whole:
            projection, reader = split.left_whole[0]
            cause = f"{_named(reader)} needs the whole result of {projection.name}"
        share = _flops(node for node, _ in split.left_whole) / (self.graph.forward_flops or 1)
        if not split.dims:
            self.obstacles["tp"] = cause
        elif share > _WORTH_A_WARNING:
            yield f"Under tp, every rank runs {share:.0%} of the FLOPs or more in full: {cause}."

    def _kv_heads(self, split: TensorSplit) -> int:
        """The key heads that tp divides or repeats; without any, a multiple of every legal tp."""
        return gcd(*map(self.dimensions.size, split.kv_heads)) or gcd(*split.divides.values()) or 1

    def _placed(self, roles: Mapping[Node, Role]) -> Graph:
        """The graph with the shards on its inputs, its blocks' carries and its nodes."""
        graph = self.graph
        blocks = {block: replace(block, shard=self.shards[block.carry]) for block in graph.blocks}

        def block_of(member: Input | Node) -> Block | None:
            return member.block and blocks[member.block]

        def shard_of(tensor: Input) -> dict[str, int]:
            axes = {TENSOR, EXPERT, EXPERT_TENSOR} if tensor.usage != "data" else None
            shard = self.shards[tensor.name]
            return {axis: dim for axis, dim in shard.items() if not axes or axis in axes}

        def hint(node: Node) -> dict[str, int]:
            shard = self.shards[node.outputs[0]] if node.outputs else {}
            is_view = node.instance.call.op.category == "reshape"
            return {axis: dim for axis, dim in shard.items() if is_view or axis == DATA}

        inputs = (replace(t, shard=shard_of(t), block=block_of(t)) for t in graph.inputs)
        nodes = (
            replace(node, block=block_of(node), shard=hint(node), declared_role=roles.get(node))
            for node in graph.nodes
        )
        return replace(graph, inputs=tuple(inputs), nodes=tuple(nodes))


def _roles(
    graph: Graph, in_experts: set[str], sequence: set[Dim], vocabulary: set[str]
) -> dict[Node, Role]:
    """Ops on scores are attention, written out. The head is what reads the vocabulary last."""
    scores = {name for name, dim in sequence if (name, dim - 1) in sequence}
    roles: dict[Node, Role] = {}
    for node in graph.nodes:
        names = node.inputs + node.outputs
        if any(name in scores and graph.types[name].requires_grad for name in names):
            roles[node] = "mixer"
        elif not in_experts.isdisjoint(node.inputs) and not in_experts.isdisjoint(node.outputs):
            roles[node] = "expert"
        elif not vocabulary.isdisjoint(node.inputs) and node.instance.call.op.rule != "embedding":
            roles[node] = "head"
    return roles


def _why_no_pipeline(graph: Graph) -> str | None:
    """A stage sends the next only the carry, so nothing else may pass a layer by."""
    if not graph.blocks:
        return _NO_LAYERS
    for before, after in pairwise(graph.blocks):
        if after.input != before.name:
            return f"{after.name} does not go on from {before.name}"
    inputs = {tensor.name for tensor in graph.inputs}
    known = set(inputs)
    for block, group in groupby(graph.nodes, lambda node: node.block):
        for node in group:
            passing = [
                n for n in node.inputs if n not in known and not (block and n == block.carry)
            ]
            if passing:
                return f"{node.name} reads {passing[0]}, which an earlier stage would make"
            known.update(node.outputs)
        known = inputs | ({block.name} if block is graph.blocks[-1] and block else set())
    between = [block for block, _ in groupby(node.block for node in graph.nodes)][1:-1]
    return "other ops run between its layers" if None in between else None


def _pools_samples(graph: Graph) -> bool:
    return any(node.instance.call.op.category == "batchnorm" for node in graph.nodes)


def _flops(nodes: Iterable[Node]) -> int:
    return sum(flops(node.instance) * node.count for node in nodes)


def _named(node: Node) -> str:
    return f"{node.name} ({node.op})"
