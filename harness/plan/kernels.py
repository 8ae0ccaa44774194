"""Choose between each fused kernel and the eager ops that it replaces."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from harness.costs.prices import PROVENANCES, CannotRun, Price, Prices
from harness.plan.program import Program


@dataclass(frozen=True)
class Fusion:
    """One kernel over one micro-batch, forward and backward, in every place that it fits."""

    kernel: str
    eager: Price
    fused: Price | None  # None if it failed on the device

    def wins(self, forced: bool) -> bool:
        """An estimate from the datasheet does not displace a time from the device."""
        if self.fused is None or forced:
            return self.fused is not None
        guessed = self.fused.provenance == "datasheet" != self.eager.provenance
        return self.fused.time_us < self.eager.time_us and not guessed


def compare(eager: Program, fused: Program, prices: Prices) -> list[Fusion]:
    nodes: dict[str, set[str]] = defaultdict(set)
    members: dict[str, set[str]] = defaultdict(set)
    for node in fused.graph.nodes:
        if node.replaces:
            nodes[kernel := node.op.removeprefix("fused.")].add(node.name)
            members[kernel].update(node.replaces)
    found = []
    for kernel in nodes:
        try:
            price = _total(fused, nodes[kernel], prices)
        except CannotRun:
            price = None
        found.append(Fusion(kernel, _total(eager, members[kernel], prices), price))
    return found


def _total(program: Program, names: Collection[str], prices: Prices) -> Price:
    """Their summed time, under the weakest of their provenances."""
    found = [
        (piece.segment.count, prices.op(use.job))
        for piece in program.pieces
        for use in piece.uses
        if use.name in names
    ]
    return Price(
        sum(count * price.time_us for count, price in found),
        max((price.provenance for _, price in found), key=PROVENANCES.index),
        max(price.uncertainty for _, price in found),
    )
