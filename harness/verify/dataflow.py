"""Which tensors pass from layer to layer, and from chunk to chunk.

Between layers a tensor goes by a key: its name or, for a block's carry, one for each repeat.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from harness.ops.call import TensorType
from harness.shard.sharded import Segment
from harness.verify.task import StageLayer, Task


@dataclass(frozen=True)
class LayerIO:
    """What one layer reads and writes, and the keys that no later layer reads."""

    reads: dict[str, str]  # keys, by the names that the layer's instructions use
    writes: dict[str, str] = field(default_factory=dict)  # the instructions' names, by key
    last_reads: list[str] = field(default_factory=list)


class Dataflow:
    """The tensors that each layer and each chunk takes and gives."""

    def __init__(self, task: Task, results: Collection[str]) -> None:
        sharded, chunks = task.sharded, task.chunks
        outer = {segment: _outer_inputs(task, segment) for segment in sharded.segments}
        self.layers = {
            layer: LayerIO(_reads(layer, outer[layer.segment]))
            for chunk in chunks
            for layer in chunk
        }
        self.kept: dict[Segment, set[str]] = {segment: set() for segment in sharded.segments}
        data = {tensor.name: tensor for tensor in sharded.graph.inputs if tensor.usage == "data"}
        self.data = [
            [data[key] for key in dict.fromkeys(self._keys(layers)) if key in data]
            for layers in chunks
        ]
        self.received: list[dict[str, TensorType]] = []  # what each chunk receives
        graph_inputs = {tensor.name for tensor in sharded.graph.inputs}
        needed = {name: sharded.types[name] for name in results}
        for layers in reversed(chunks):
            for layer in reversed(layers):
                layer_io = self.layers[layer]
                layer_io.writes.update(
                    (key, name) for key, name in _outputs(layer).items() if key in needed
                )
                self.kept[layer.segment].update(layer_io.writes.values())
                needed = {
                    key: tensor_type
                    for key, tensor_type in needed.items()
                    if key not in layer_io.writes
                }
                for name, key in layer_io.reads.items():
                    if key not in needed:
                        layer_io.last_reads.append(key)
                        needed[key] = sharded.types[name]
            needed = {key: needed[key] for key in sorted(needed.keys() - graph_inputs)}
            self.received.insert(0, dict(needed))

    def _keys(self, layers: Collection[StageLayer]) -> list[str]:
        return [key for layer in layers for key in self.layers[layer].reads.values()]


def _outer_inputs(task: Task, segment: Segment) -> list[str]:
    """The tensors that a segment reads and does not make, besides weights."""
    internal = {name for instruction in segment.instructions for name in instruction.outputs}
    internal |= {weight.name for weight in task.weights_of(segment)}
    read = (name for instruction in segment.instructions for name in instruction.inputs)
    return [name for name in dict.fromkeys(read) if name not in internal]


def _reads(layer: StageLayer, names: list[str]) -> dict[str, str]:
    keys, block = {name: name for name in names}, layer.segment.block
    if block and block.carry in keys:
        keys[block.carry] = layer.carry_in
    return keys


def _outputs(layer: StageLayer) -> dict[str, str]:
    segment, block = layer.segment, layer.segment.block
    if not block:
        return {name: name for instruction in segment.instructions for name in instruction.outputs}
    return {layer.carry_out: segment.output}
