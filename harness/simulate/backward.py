"""What backward holds beside activations: put-off gradients, and a CPU's buffers for ZeRO."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from harness.layout.layout import Layout
from harness.layout.stages import Chunk
from harness.program import zero
from harness.program.program import Piece, Program
from harness.shard.sharded import Compute


class Beside(NamedTuple):
    """For one repeat of a piece, in bytes."""

    gathering: float = 0  # just before its backward
    running: float = 0
    reducing: float = 0  # just after
    owed: float = 0  # from then until the pass that gives its weights' gradients


@lru_cache(maxsize=2**10)
def put_off(program: Program) -> tuple[Beside, ...]:
    """A weight's gradient needs its product's input, and the gradient of the result."""
    return tuple(Beside(owed=_owed_bytes(program, piece)) for piece in program.pieces)


def _owed_bytes(program: Program, piece: Piece) -> int:
    trained = {each.name for each in piece.weights if each.type.requires_grad}
    names = {
        name
        for step in piece.segment.steps
        if isinstance(step, Compute) and step.instance.call.op.category == "linear"
        if trained.intersection(step.node.inputs)
        for name in (step.inputs[0], *step.outputs)
    }
    return sum(program.sharded.types[name].nbytes for name in names)


def blocking(program: Program, layout: Layout) -> tuple[Beside, ...]:
    """Nothing is prefetched, but gloo stages a gather or a scatter in a whole second buffer."""
    found = [Beside()] * len(program.pieces)
    for index in range(len(found)):
        gathered = arriving = gather = scatter = 0.0
        for holding in (each for each in program.holdings if each.piece == index):
            parts = zero.shards(program, layout, holding)
            weights = sum(each.nbytes for each in holding.weights) * (parts.weights > 1)
            gradients = sum(map(program.optimizer.gradient_bytes, holding.trained))
            whole = gradients * (parts.gradients > 1)
            gathered, arriving, gather = gathered + weights, arriving + whole, max(gather, weights)
            scatter = max(scatter, gradients * (parts.state > 1) + whole / parts.gradients)
        found[index] = Beside(gathered + gather, gathered + arriving, arriving + scatter)
    return tuple(found)


def owed_bytes(program: Program, chunk: Chunk) -> float:
    return sum(n * each.owed for n, each in zip(chunk.repeats, put_off(program), strict=True))


@lru_cache(maxsize=2**14)
def peak_bytes(program: Program, recompute: str, chunk: Chunk, besides: Sequence[Beside]) -> float:
    """The most that one micro-batch holds in the chunk."""
    owed = sum(count * each.owed for count, each in zip(chunk.repeats, besides, strict=True))
    kept = peak = 0.0
    for index, (count, again) in enumerate(zip(chunk.repeats, chunk.recomputed, strict=True)):
        beside, block = besides[index], program.pieces[index].segment.block
        carry = program.sharded.types[block.carry].nbytes if block else 0
        for repeats, mode in ((again, recompute), (count - again, "none")):
            if repeats:
                each = program.activations(mode)[index]
                own = max(
                    each.kept_bytes + carry + beside.gathering,
                    each.peak_bytes + beside.running,
                    beside.owed + carry + beside.reducing,
                )
                owed -= repeats * beside.owed
                # The other repeats have either not run their backward yet, or have.
                others = (repeats - 1) * max(each.kept_bytes, beside.owed)
                peak, kept = max(peak, kept + others + own + owed), kept + repeats * each.kept_bytes
    return peak
