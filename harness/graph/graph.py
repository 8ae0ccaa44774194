"""The op graph. Nothing after this package knows how a model was described."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import Any, Literal

from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.ops.kinds import flops, kind_of, workload
from harness.spec.schema import Role
from harness.spec.source import Key

# A family places its tensors on these logical axes. A layout gives each its mesh axes, if any.
DATA, TENSOR, SEQUENCE, CONTEXT = "data", "tensor", "sequence", "context"
ULYSSES = "ulysses"  # beside CONTEXT: attention is split by heads, and is no ring
EXPERT, EXPERT_TENSOR = "expert", "expert_tensor"  # whole experts, and slices of each
NEEDS_TRANSFORMER = "needs a transformer family"
# Gives an input's value, from a function that looks up a model's tensors, and the input's type.
Formula = Callable[[Callable[[str], Any], TensorType], Any]


@dataclass(frozen=True, eq=False)
class Block:
    """Nodes that repeat. They read `carry`: `input` at first, then the last repeat's `output`.

    After the block, its own name is the tensor that the final repeat gave.
    """

    name: str
    count: int
    input: str
    output: str
    shard: Mapping[str, int] | None = None  # of the carry; by default, as the input has it
    key: Key = ()
    paths: tuple[str, ...] = ()  # of each repeat's module, if it was taken from a model's code

    @property
    def carry(self) -> str:
        return f"{self.name}.carry"


def block_name(paths: Sequence[str]) -> str:
    """`layers.0-31` for these layers; `layers.1-31/16` if they are 16 among those."""
    first, last = (path.rpartition(".")[2] for path in (paths[0], paths[-1]))
    name = f"{paths[0]}-{last}" if len(paths) > 1 else paths[0]
    return name if int(last) - int(first) + 1 == len(paths) else f"{name}/{len(paths)}"


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    type: TensorType
    usage: Literal["data", "parameter", "buffer"]
    shard: Mapping[str, int] = field(default_factory=dict)
    block: Block | None = None  # each of its repeats has one of its own
    key: Key = ()  # where its `shard` was written
    packed: int = 1  # values in each element: a byte holds two of 4 bits, and a scale none
    formula: Formula | None = None  # if a model's code holds it in another form, or computes it

    @property
    def count(self) -> int:
        return self.block.count if self.block else 1


def batch_of(inputs: Iterable[Input]) -> int:
    """The leading dimension of the first data input of the highest rank."""
    data = [tensor.type for tensor in inputs if tensor.usage == "data" and tensor.type.ndim]
    return max(data, key=lambda tensor: tensor.ndim).shape[0] if data else 1


@dataclass(frozen=True, eq=False)
class Node:
    """One torch-level call, at its global shape."""

    name: str  # unique: within a block, it begins with the block's name
    op: str  # as written: `nn.Linear`, where the call is to `F.linear`
    instance: Instance
    inputs: tuple[str, ...]  # one tensor for each of the call's operands
    outputs: tuple[str, ...]
    block: Block | None = None
    replaces: tuple[str, ...] = ()  # the nodes that were fused into this one
    declared_role: Role | None = None
    # Of its result, on any axis on which none of its operands is sharded.
    shard: Mapping[str, int] = field(default_factory=dict)

    @property
    def role(self) -> Role:
        """The op's part in the model: as the graph declares it, or else its `OpKind.role`."""
        return self.declared_role or kind_of(self.instance).role

    @property
    def count(self) -> int:
        return self.block.count if self.block else 1

    @property
    def kernel_name(self) -> str | None:
        """The name of the fused kernel, or None if the node is not fused."""
        return self.instance.call.op.kernel_name if self.replaces else None

    @property
    def short_name(self) -> str:
        return self.name.removeprefix(f"{self.block.name}.") if self.block else self.name


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's forward pass over the global batch. Make one with `build_graph`."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]  # in the order they run; a block's nodes are adjacent
    types: Mapping[str, TensorType]
    batch: int = 1
    seq: int = 1  # tokens in one sample
    placed: bool = False  # its shards name the mesh's own axes, not logical ones
    tp_divides: Mapping[str, int] = field(default_factory=dict)  # empty: no tensor parallelism
    assumed: Mapping[str, object] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    kv_heads: int = 1
    experts: int = 0  # the routed ones of a layer
    sizes: Mapping[str, Any] = field(default_factory=dict)  # a family's, with its options
    # The name of each layer's block, where the layers of different blocks alternate. Those blocks
    # follow each other in `nodes`, and pass on the same kind of tensor.
    layer_order: tuple[str, ...] = ()
    family: str = ""  # the template that it was expanded from, if any
    # Its samples never mix and it has tp or pp, so the named layouts are all that it needs.
    has_layouts: bool = False
    # Why it cannot have tp, sp, pp, cp or ep, for those of them that it cannot have.
    obstacles: Mapping[str, str] | None = None  # None for a graph that is written or a family's
    carried_seq: int = 0  # the tokens that pass between its layers, where that is not `seq`
    results: tuple[str, ...] = ()  # what a model's code returns
    captured: Any = field(default=None, repr=False)  # that model, to cut for another layout

    def __repr__(self) -> str:
        ops = sum(node.count for node in self.nodes)
        flops = f"{self.step_flops:.3g} FLOPs a step"
        return f"<Graph: {self.params:,} parameters, {ops:,} ops, {flops}>"

    @property
    def layer_seq(self) -> int:
        """The length of the sequence that sp and cp shard."""
        return self.carried_seq or self.seq

    def obstacle(self, knob: str) -> str | None:
        """Why the graph cannot have this kind of parallelism. It follows "tp = 2"."""
        if self.obstacles is not None:
            reason = self.obstacles.get(knob)
            return reason and f"is not possible for this model: {reason}"
        if knob == "ep":
            return None if self.experts else "needs a model with experts"
        return None if self.has_layouts else NEEDS_TRANSFORMER

    def ends_as_it_began(self, block: Block) -> bool:
        """Whether the block's output must lie as its carry does, since any layer may come next."""
        return block.count > 1 or bool(self.layer_order)

    def splits_by(self, tp: int) -> bool:
        """Whether trainers can run the model on `tp` tensor-parallel ranks. KV heads may repeat."""
        if not self.tp_divides:
            return tp == 1
        nested = self.kv_heads % tp == 0 or tp % self.kv_heads == 0
        return nested and all(size % tp == 0 for size in self.tp_divides.values())

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(dict.fromkeys(node.block for node in self.nodes if node.block))

    @cached_property
    def layers(self) -> tuple[Block, ...]:
        """The block of each layer, in the model's order."""
        by_name = {block.name: block for block in self.blocks}
        in_turn = (block for block in self.blocks for _ in range(block.count))
        return tuple(map(by_name.__getitem__, self.layer_order)) or tuple(in_turn)

    @cached_property
    def in_place_of(self) -> Mapping[Block, list[tuple[Block, int]]]:
        """For each block, the layers that run at its position, as (block, repeat index) pairs.

        They are the block's own repeats, unless the graph has a `layer_order`.
        """
        repeats = {block: count() for block in self.blocks}
        layers = ((block, next(repeats[block])) for block in self.layers)
        return {block: list(islice(layers, block.count)) for block in self.blocks}

    @cached_property
    def nodes_by_name(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def readers(self) -> Mapping[str, list[tuple[Node, int]]]:
        """For each tensor that is read, the nodes that read it, and as which operand."""
        readers: dict[str, list[tuple[Node, int]]] = {}
        for node in self.nodes:
            for index, name in enumerate(node.inputs):
                readers.setdefault(name, []).append((node, index))
        return readers

    @cached_property
    def parameters(self) -> tuple[Input, ...]:
        return tuple(tensor for tensor in self.inputs if tensor.usage == "parameter")

    @cached_property
    def trained_weights(self) -> frozenset[str]:
        return frozenset(weight.name for weight in self.parameters if weight.type.requires_grad)

    @property
    def params(self) -> int:
        return sum(weight.type.numel * weight.packed * weight.count for weight in self.parameters)

    @property
    def trainable_params(self) -> int:
        trained = (weight for weight in self.parameters if weight.type.requires_grad)
        return sum(weight.type.numel * weight.count for weight in trained)

    @property
    def forward_flops(self) -> int:
        return sum(flops(node.instance) * node.count for node in self.nodes)

    @property
    def step_flops(self) -> int:
        """The FLOPs of forward and backward, which counts as twice forward. No recompute."""
        return 3 * self.forward_flops

    @cached_property
    def useful_flops(self) -> float:
        """The FLOPs that MFU counts: `step_flops`, less unneeded gradients and masked scores.

        Scores are left out only if they lie beyond a window or a document.
        """
        return self._model_flops(causal=False)

    @cached_property
    def causal_flops(self) -> float:
        """`useful_flops`, less the scores that a causal mask hides."""
        return self._model_flops(causal=True)

    def _model_flops(self, causal: bool) -> float:
        total = 0.0
        for node in self.nodes:
            forward, backward = (
                workload(node.instance, is_backward).flops for is_backward in (False, True)
            )
            ratio = min(2, backward / forward) if forward and node.instance.has_backward else 0
            if node.instance.call.op.composite:  # whose forward may take the gradients
                ratio = sum(operand.requires_grad for operand in node.instance.call.operands[:2])
            useful = kind_of(node.instance).useful_flops(node.instance, causal)
            total += useful * node.count * (1 + ratio)
        return total
