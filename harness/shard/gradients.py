"""Sum a partial gradient where it is smallest, which need not be where it arises."""

from collections.abc import Iterator, Mapping

from harness.graph.graph import Graph, Node
from harness.shard.placement import PARTIAL, WHOLE
from harness.shard.strategy import Strategy, replicated


def summed_late(graph: Graph, chosen: Mapping[Node, Strategy]) -> dict[Node, Strategy]:
    """One axis's strategies, changed so that partial gradients pass through replicated ops.

    Backward is linear, so each rank can take its own term through such an op. That pays where the
    op widens its input, as copying each token for its experts does.
    """
    strategies = dict(chosen)

    def change(node: Node, states: Mapping[int, int]) -> None:
        before = enumerate(strategies[node].gradients)
        gradients = tuple(states.get(index, state) for index, state in before)
        strategies[node] = strategies[node]._replace(gradients=gradients)

    for node in reversed([*_widening(graph, chosen)]):
        uses = graph.readers.get(node.outputs[0], [])
        if uses and all(strategies[reader].gradients[index] == PARTIAL for reader, index in uses):
            for reader, index in uses:
                change(reader, {index: WHOLE})  # so that nothing sums it there
            change(node, dict.fromkeys(range(len(node.inputs)), PARTIAL))
    return strategies


def _widening(graph: Graph, chosen: Mapping[Node, Strategy]) -> Iterator[Node]:
    """The replicated ops whose output's gradient is larger than the gradients further back."""
    types, least_bytes = graph.types, dict[str, int]()
    carried = {name for block in graph.blocks for name in (block.input, block.output)}
    for node, strategy in chosen.items():
        if strategy.label or len(node.outputs) != 1 or not node.instance.has_backward:
            continue
        [name], instance = node.outputs, node.instance
        if strategy != replicated(instance) or instance.call.in_place or name in carried:
            continue
        sources = (source for source in node.inputs if types[source].requires_grad)
        size = sum(least_bytes.get(source) or types[source].nbytes for source in sources)
        readers = graph.readers.get(name, [])
        if size < types[name].nbytes and all(reader.block is node.block for reader, _ in readers):
            least_bytes[name] = size
            yield node
