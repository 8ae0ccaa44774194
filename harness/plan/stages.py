"""Cut a program into pipeline stages."""

from dataclasses import dataclass

from harness.graph.graph import Input
from harness.plan.program import Program, state_tensors


@dataclass(frozen=True, eq=False)
class Stage:
    """Sizes are for one device, before ZeRO divides them."""

    repeats: tuple[int, ...]  # of each of the program's pieces
    layers: int
    trained: int  # parameters
    weight_bytes: int
    gradient_bytes: int
    state_bytes: int
    input_bytes: int  # of one micro-batch
    unit_bytes: tuple[int, ...]  # the weights of one repeat of each piece, which travel together
    shared_bytes: int  # of weights that another stage holds too, as tied embeddings are


def layer_counts(layers: int, stages: int) -> list[int]:
    """As equal as possible. The ends hold the embedding and the loss, so they take extras last."""
    base, extra = divmod(layers, stages)
    takers = {*[*range(1, stages - 1), 0][:extra]}
    return [base + (stage in takers) for stage in range(stages)]


def cut(program: Program, stages: int) -> list[Stage]:
    """Equal stages are one object."""
    segments = program.sharded.segments
    counts = layer_counts(sum(each.count for each in segments if each.block), stages)
    table, start = [], 0
    for count in counts:
        repeats, before = [], 0
        for segment in segments:
            if segment.block:
                repeats.append(
                    max(0, min(start + count, before + segment.count) - max(start, before))
                )
                before += segment.count
            else:  # with the layer before it, or else with the first
                repeats.append(int(start < before <= start + count or start == before == 0))
        table.append(tuple(repeats))
        start += count
    made = {repeats: _stage(program, repeats) for repeats in set(table)}
    return [made[repeats] for repeats in table]


def _stage(program: Program, repeats: tuple[int, ...]) -> Stage:
    types, pieces = program.sharded.types, list(zip(program.pieces, repeats, strict=True))
    held: dict[Input, int] = {
        each: count if each.block else 1
        for piece, count in pieces
        if count
        for each in piece.weights
    }
    trained = [(types[each.name], n) for each, n in held.items() if each.type.requires_grad]
    data = {each for piece, count in pieces if count for each in piece.data}
    elsewhere = {each for piece, count in pieces if not count for each in piece.weights}
    return Stage(
        repeats,
        layers=sum(count for piece, count in pieces if piece.segment.block),
        trained=sum(kind.numel * n for kind, n in trained),
        weight_bytes=sum(types[each.name].nbytes * n for each, n in held.items()),
        gradient_bytes=sum(kind.nbytes * n for kind, n in trained),
        state_bytes=sum(4 * state_tensors(kind) * kind.numel * n for kind, n in trained),
        input_bytes=sum(types[each.name].nbytes for each in data),
        unit_bytes=tuple(
            sum(types[each.name].nbytes for each in piece.weights) if count else 0
            for piece, count in pieces
        ),
        shared_bytes=sum(types[each.name].nbytes for each in held.keys() & elsewhere),
    )
