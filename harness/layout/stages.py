"""Cut a model's layers into the chunks of a pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.ops.kinds import flops
from harness.shard.sharded import Segment

Array = NDArray[np.float64]


class Chunk(NamedTuple):
    repeats: tuple[int, ...]  # of each of the program's segments
    recomputed: tuple[int, ...]  # how many of those, from the first
    layers: int


@dataclass(frozen=True)
class LayerOrder:
    """Which segment of a rank program each layer of the model is a repeat of."""

    blocks: tuple[str | None, ...]  # the name of each segment's block
    layers: tuple[int, ...]  # the segment of each layer

    @classmethod
    def of(cls, graph: Graph, segments: Sequence[Segment]) -> "LayerOrder":
        blocks = tuple(segment.block.name if segment.block else None for segment in segments)
        places = {name: index for index, name in enumerate(blocks)}
        return cls(blocks, tuple(places[block.name] for block in graph.layers))

    def stage_layers(self, layout: Layout) -> tuple[int, ...]:
        return layout.stage_layers or equal_stages(len(self.layers), layout.chunks)

    def repeats(self, stage_layers: Sequence[int]) -> Array:
        """How often each chunk runs each segment."""
        ends = np.cumsum(stage_layers)
        repeats = self._before[ends] - self._before[ends - stage_layers]
        layers_before = self._before[-1].cumsum()
        for segment, block in enumerate(self.blocks):
            if not block:  # it goes with the layer before it, or at an end of the pipeline
                is_last = 0 < layers_before[segment] == len(self.layers)
                repeats[
                    -1 if is_last else np.searchsorted(ends, layers_before[segment]), segment
                ] = 1
        return repeats

    def recomputed(self, stage_layers: Sequence[int], most: Sequence[int]) -> Array:
        """The repeats among each chunk's first layers, for each of the numbers in `most`."""
        starts = np.cumsum(stage_layers) - stage_layers
        return self._before[starts + np.minimum.outer(most, stage_layers)] - self._before[starts]

    def cut(self, layout: Layout) -> tuple[Array, Array]:
        """The repeats of each segment in each chunk, and how many of them are recomputed."""
        stages = self.stage_layers(layout)
        most = 0 if layout.recompute == "none" else layout.recompute_layers or len(self.layers)
        [recomputed] = self.recomputed(stages, [most])
        if layout.recompute_blocks is not None:
            recomputed *= [block in layout.recompute_blocks for block in self.blocks]
        return self.repeats(stages), recomputed

    def chunks(self, layout: Layout) -> tuple[Chunk, ...]:
        repeats, recomputed = (map(tuple, rows.astype(int).tolist()) for rows in self.cut(layout))
        return tuple(map(Chunk, repeats, recomputed, self.stage_layers(layout)))

    @cached_property
    def _before(self) -> Array:
        """Entry [n, s] is how many of the model's first n layers are repeats of segment s."""
        is_segment = np.equal.outer((-1, *self.layers), range(len(self.blocks)))
        return is_segment.cumsum(0, dtype=float)


class _Head(NamedTuple):
    """What follows the last layer, in units of the mean layer."""

    flops: float
    weights: float


@lru_cache(maxsize=2**12)
def equal_stages(layers: int, chunks: int) -> tuple[int, ...]:
    """As equal as possible. The ends hold the embedding and the loss, so they take extras last."""
    base, extra = divmod(layers, chunks)
    takers = {*[*range(1, chunks - 1), 0][:extra]}
    return tuple(base + (chunk in takers) for chunk in range(chunks))


def balanced_stages(graph: Graph, chunks: int, near: int = 0) -> list[tuple[int, ...]]:
    """Cuts in which the last chunk gives up layers, to make room for the head and the loss.

    The first gives up as many as make the slowest chunk's FLOPs least. In the others, the last
    chunk has up to `near` more or fewer: time is not FLOPs, and memory may forbid the best.
    """
    layers, head = len(graph.layers), _head_of(graph).flops
    equal = equal_stages(layers, chunks)

    def with_last(last: int) -> tuple[int, ...]:
        base, extra = divmod(layers - last, chunks - 1)
        # Early chunks hold more micro-batches, so the later ones take the extras.
        stages = (*(base + (chunk >= chunks - 1 - extra) for chunk in range(chunks - 1)), last)
        return equal if last == equal[-1] else stages

    def slowest(last: int) -> float:
        return max(last + head, ceil((layers - last) / (chunks - 1)))

    best = min(range(equal[-1], -1, -1), key=slowest)
    others = range(max(best - near, 0), min(best + near + 1, layers))
    return [with_last(last) for last in (best, *others)]


def stages_by_weights(graph: Graph, chunks: int) -> tuple[int, ...]:
    """A chunk ends with the layer that takes it to its share of the matmuls' weights."""
    layers = len(graph.layers)
    share = (layers + _head_of(graph).weights) / chunks
    shares = (ceil(share * chunk - 1e-9) for chunk in range(1, chunks))
    cuts = accumulate([0, *shares], lambda before, cut: min(max(cut, before + 1), layers))
    return tuple(end - start for start, end in pairwise([*cuts, layers]))


@lru_cache(maxsize=64)
def _head_of(graph: Graph) -> _Head:
    head = in_layers = in_mixers = 0
    for node in graph.nodes:
        work = node.count * flops(node.instance)
        if not node.block:
            head += work
        else:
            in_layers += work
            in_mixers += work if node.role == "mixer" else 0  # which has no weights
    scaled = len(graph.layers) * head
    return _Head(scaled / (in_layers or 1), scaled / (in_layers - in_mixers or 1))
