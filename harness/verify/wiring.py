"""Which tensors pass from unit to unit, and from chunk to chunk.

Between units a tensor goes by a key: its name or, for a block's carry, one for each repeat.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from harness.ops.call import TensorType
from harness.shard.sharded import Segment
from harness.verify.task import Task, Unit


@dataclass(frozen=True)
class Wires:
    reads: dict[str, str]  # keys, by the names that the unit's instructions use
    writes: dict[str, str] = field(default_factory=dict)  # those names, by key
    last_reads: list[str] = field(default_factory=list)


class Wiring:
    def __init__(self, task: Task, results: Collection[str]) -> None:
        sharded, chunks = task.sharded, task.chunks
        outer = {segment: _outer(task, segment) for segment in sharded.segments}
        self.units = {unit: Wires(_reads(unit, outer[unit.segment])) for c in chunks for unit in c}
        self.kept: dict[Segment, set[str]] = {segment: set() for segment in sharded.segments}
        data = {each.name: each for each in sharded.graph.inputs if each.usage == "data"}
        self.data = [
            [data[key] for key in dict.fromkeys(self._keys(units)) if key in data]
            for units in chunks
        ]
        self.cuts: list[dict[str, TensorType]] = []  # what each chunk receives
        given = {each.name for each in sharded.graph.inputs}
        needed = {name: sharded.types[name] for name in results}
        for units in reversed(chunks):
            for unit in reversed(units):
                wires = self.units[unit]
                wires.writes.update((k, name) for k, name in _made(unit).items() if k in needed)
                self.kept[unit.segment].update(wires.writes.values())
                needed = {key: kind for key, kind in needed.items() if key not in wires.writes}
                for name, key in wires.reads.items():
                    if key not in needed:
                        wires.last_reads.append(key)
                        needed[key] = sharded.types[name]
            needed = {key: needed[key] for key in sorted(needed.keys() - given)}
            self.cuts.insert(0, dict(needed))

    def _keys(self, units: Collection[Unit]) -> list[str]:
        return [key for unit in units for key in self.units[unit].reads.values()]


def _outer(task: Task, segment: Segment) -> list[str]:
    """What its instructions read and do not make, besides weights."""
    own = {name for instruction in segment.instructions for name in instruction.outputs}
    own |= {each.name for each in task.weights_of(segment)}
    read = (name for instruction in segment.instructions for name in instruction.inputs)
    return [name for name in dict.fromkeys(read) if name not in own]


def _reads(unit: Unit, names: list[str]) -> dict[str, str]:
    found, block = {name: name for name in names}, unit.segment.block
    if block and block.carry in found:
        found[block.carry] = f"{block.name}\0{unit.repeat}" if unit.repeat else unit.segment.input
    return found


def _made(unit: Unit) -> dict[str, str]:
    segment, block = unit.segment, unit.segment.block
    if not block:
        return {name: name for instruction in segment.instructions for name in instruction.outputs}
    last = unit.repeat + 1 == block.count
    return {block.name if last else f"{block.name}\0{unit.repeat + 1}": segment.output}
