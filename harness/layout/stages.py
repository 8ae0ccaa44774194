"""Cut a model's layers into the chunks of a pipeline."""

from functools import lru_cache
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.ops.work import flops
from harness.shard.sharded import Sharded


class Chunk(NamedTuple):
    repeats: tuple[int, ...]  # of each of the program's pieces
    recomputed: tuple[int, ...]  # how many of those, from the first
    layers: int


class Ends(NamedTuple):
    """What follows the last layer, in units of one layer."""

    flops: float
    weights: float


def layers_of(graph: Graph) -> int:
    return sum(block.count for block in graph.blocks)


def layer_counts(layers: int, chunks: int) -> tuple[int, ...]:
    """As equal as possible. The ends hold the embedding and the loss, so they take extras last."""
    base, extra = divmod(layers, chunks)
    takers = {*[*range(1, chunks - 1), 0][:extra]}
    return tuple(base + (chunk in takers) for chunk in range(chunks))


def balanced_counts(graph: Graph, chunks: int) -> tuple[int, ...]:
    """The last chunk gives up layers for as long as that makes the slowest chunk faster."""
    layers, head = layers_of(graph), _ends(graph).flops
    even = layer_counts(layers, chunks)
    if chunks == 1:
        return even
    last = min(
        range(even[-1], -1, -1), key=lambda n: max(n + head, -((n - layers) // (chunks - 1)))
    )
    base, extra = divmod(layers - last, chunks - 1)
    # Early chunks hold more micro-batches, so the later ones take the extras.
    counts = (*(base + (chunk >= chunks - 1 - extra) for chunk in range(chunks - 1)), last)
    return even if last == even[-1] else counts


def counts_by_weights(graph: Graph, chunks: int) -> tuple[int, ...]:
    """A chunk ends with the layer that takes it to its share of the matmuls' weights."""
    layers = layers_of(graph)
    share = (layers + _ends(graph).weights) / chunks
    shares = (ceil(share * chunk - 1e-9) for chunk in range(1, chunks))
    cuts = accumulate([0, *shares], lambda before, cut: min(max(cut, before + 1), layers))
    return tuple(end - start for start, end in pairwise([*cuts, layers]))


@lru_cache(maxsize=64)
def _ends(graph: Graph) -> Ends:
    layer, head = [0.0, 0.0], [0.0, 0.0]
    for node in graph.nodes:
        totals, work = layer if node.block else head, node.count * flops(node.instance)
        totals[0] += work
        totals[1] += work * (not {"core"} & {*node.name.split(".")})
    return Ends(*(layers_of(graph) * h / (each or 1) for h, each in zip(head, layer, strict=True)))


def cut(sharded: Sharded, layout: Layout) -> tuple[Chunk, ...]:
    blocks = tuple(
        segment.block
        and (
            segment.count,
            layout.recompute != "none"
            and (layout.recompute_blocks is None or segment.block.name in layout.recompute_blocks),
        )
        for segment in sharded.segments
    )
    counts = layout.stage_layers or layer_counts(layers_of(sharded.graph), layout.chunks)
    return _cut(blocks, counts, layout.recompute_layers)


@lru_cache(maxsize=2**12)
def _cut(
    blocks: tuple[tuple[int, bool] | None, ...], counts: tuple[int, ...], most: int | None
) -> tuple[Chunk, ...]:
    found, layers = [], sum(counts)
    for index, (start, end) in enumerate(pairwise(accumulate(counts, initial=0))):
        repeats, recomputed, before = [], list[int](), 0
        for block in blocks:
            count, recomputes = block or (0, False)
            if block:
                repeats.append(max(0, min(end, before + count) - max(start, before)))
            elif before in (0, layers):
                repeats.append(int(index == (len(counts) - 1 if before else 0)))
            else:  # with the layer before it
                repeats.append(int(start < before <= end))
            left = layers if most is None else most - sum(recomputed)
            recomputed.append(min(repeats[-1], left) * recomputes)
            before += count
        found.append(Chunk(tuple(repeats), tuple(recomputed), end - start))
    return tuple(found)
