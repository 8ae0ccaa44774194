"""What a micro-batch of one sample does, whichever regions are fused. It needs no prices.

A larger micro-batch has the same steps, and all that the batch splits grows with it alike.
"""

from collections import Counter, defaultdict
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from harness.layout.space import RECOMPUTE
from harness.ops.instance import Instance
from harness.program.program import Program
from harness.shard.context import TOKENS
from harness.shard.placement import Collective
from harness.shard.sharded import Compute
from harness.simulate.estimate import kind_of, source_of, summed_apart
from harness.simulate.schedule import Array

Slot = tuple[int, int]  # a piece, and 0 for its forward or 1 for its backward


class Op(NamedTuple):
    step: Compute
    kind: int  # of work
    whole: Instance
    units: dict[str, int]  # that one rank has of each of its labels
    label: str  # of the batch

    def at(self, samples: int) -> Instance:
        return self.whole.resized(self.units | {self.label: self.units[self.label] * samples})


class Region(NamedTuple):
    piece: int
    eager: list[Op]
    fused: Op | None = None


class Sample:
    def __init__(self, eager: Program, fused: Program) -> None:
        self.eager, self.fused = eager, fused
        self._both = dict.fromkeys((eager, fused))
        self._grows = eager.sharded.mesh.axes[:1] == ("dp",) and not eager.couples_samples

    @cached_property
    def products(self) -> list[Region]:
        """Those and attention take most of the time, and are never fused."""
        return [
            Region(piece, [op])
            for piece, step in _computes(self.eager)
            if step.instance.call.op.category in ("linear", "attention")
            if (op := self._op(step))
        ]

    @cached_property
    def regions(self) -> list[Region]:
        """An op that nothing fuses is a region by itself."""
        ops = {step.node.name: self._op(step) for _, step in _computes(self.eager)}
        found = []
        for piece, step in _computes(self.fused):
            members = list(filter(None, map(ops.get, step.node.replaces or [step.node.name])))
            if members and not step.node.replaces:
                found.append(Region(piece, members))
            elif members and (fused := self._op(step)):
                found.append(Region(piece, members, fused))
        return found

    @cached_property
    def reruns(self) -> dict[Compute, list[bool]]:
        """Whether each mode of recompute runs a step again."""
        found: dict[Compute, list[bool]] = {}
        for program in self._both:
            again = [{s for each in program.activations(m) for s in each.rerun} for m in RECOMPUTE]
            found |= {step: [step in each for each in again] for _, step in _computes(program)}
        if len(self._both) > 1:
            twins = {step.node.name: step for _, step in _computes(self.eager)}
            for _, step in _computes(self.fused):
                if not step.node.replaces:
                    twin = twins[step.node.name]
                    found[twin] = [a and b for a, b in zip(found[twin], found[step], strict=True)]
        return found

    @cached_property
    def traffic(self) -> Counter[tuple[Slot, tuple[Collective, ...]]]:
        """Each step's collectives on the tensors that the batch splits."""
        return self._traffic(self.eager) & self._traffic(self.fused)

    @cached_property
    def kept_bytes(self) -> dict[str, Array]:
        """By mode of recompute and piece."""
        kernels = defaultdict(set)
        for _, step in _computes(self.fused):
            for name in (*step.inputs, *step.outputs) if step.node.replaces else ():
                kernels[source_of(name)].add(step.node.kernel_name)
        # One kernel might keep it only if it is fused, and another only if it is not.
        unsure = {name for name, each in kernels.items() if len(each) > 1}
        return {
            mode: np.array(
                [
                    sum(size for (name, _), size in (one & other).items() if name not in unsure)
                    for one, other in zip(
                        self._kept(self.eager, mode), self._kept(self.fused, mode), strict=True
                    )
                ],
                float,
            )
            for mode in RECOMPUTE
        }

    def _kept(self, program: Program, mode: str) -> list[Counter[tuple[str, object]]]:
        types, placements = program.sharded.types, program.sharded.placements
        return [
            Counter(
                {
                    (source_of(name), placements[name]): types[name].nbytes
                    for name in each.kept
                    if self._grows and placements[name][0] >= 0
                }
            )
            for each in program.activations(mode)
        ]

    def _traffic(self, program: Program) -> Counter[tuple[Slot, tuple[Collective, ...]]]:
        return Counter(
            ((piece, way), tuple(c for c in moved if not (way and summed_apart(program, step, c))))
            for piece, segment in enumerate(program.sharded.segments)
            for step in segment.steps
            if self._grows and step.inputs and program.sharded.placements[step.inputs[0]][0] >= 0
            for way, moved in enumerate((step.forward, step.backward))
            if moved
        )

    def _op(self, step: Compute) -> Op | None:
        """None if it does not grow with the batch."""
        if step.instance.is_view or not (self._grows and (label := step.strategies[0].label)):
            return None
        if step.axes_splitting([TOKENS]):  # cut by other labels
            attends = step.instance.call.op.category == "attention"
            return (
                Op(step, kind_of(step), step.instance, step.instance.units, label)
                if attends
                else None
            )
        units = dict(step.node.instance.units)
        for each, ranks in zip(step.strategies, self.eager.sharded.mesh.sizes, strict=True):
            if each.label:
                units[each.label] //= ranks
        return Op(step, kind_of(step), step.node.instance, units, label)


sample_of = lru_cache(maxsize=2**10)(Sample)  # a run plans again at other prices


def _computes(program: Program) -> list[tuple[int, Compute]]:
    segments = enumerate(program.sharded.segments)
    return [(at, step) for at, each in segments for step in each.steps if isinstance(step, Compute)]
