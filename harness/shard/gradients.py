"""Sum a partial gradient where it is smallest, which need not be where it arises."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from harness.graph.graph import Graph, Node
from harness.shard.placement import PARTIAL, WHOLE
from harness.shard.strategy import Strategy, replicated

Chosen = Mapping[Node, tuple[Strategy, ...]]  # one for each mesh axis


def summed_late(graph: Graph, chosen: Chosen) -> Chosen:
    """The same strategies, but for gradients that pass unsummed through replicated ops.

    Backward is linear, so each rank can take its own term through such an op. That pays where the
    op widens its input, as copying each token for its experts does.
    """
    readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        for index, name in enumerate(node.inputs):
            readers[name].append((node, index))
    found = dict(chosen)

    def change(node: Node, axis: int, states: Mapping[int, int]) -> None:
        before = found[node][axis]
        gradients = tuple(states.get(index, each) for index, each in enumerate(before.gradients))
        after = before._replace(gradients=gradients)
        found[node] = (*found[node][:axis], after, *found[node][axis + 1 :])

    for axis in range(len(next(iter(chosen.values()), ()))):
        for node in reversed([*_widening(graph, chosen, axis, readers)]):
            uses = readers[node.outputs[0]]
            if uses and all(found[each][axis].gradients[at] == PARTIAL for each, at in uses):
                for reader, index in uses:
                    change(reader, axis, {index: WHOLE})  # so that nothing sums it there
                change(node, axis, dict.fromkeys(range(len(node.inputs)), PARTIAL))
    return found


def _widening(
    graph: Graph, chosen: Chosen, axis: int, readers: Mapping[str, list[tuple[Node, int]]]
) -> Iterator[Node]:
    """Replicated ops whose gradient is smaller further back."""
    types, least = graph.types, dict[str, int]()
    carried = {name for block in graph.blocks for name in (block.input, block.output)}
    for node in graph.nodes:
        if chosen[node][axis].label or len(node.outputs) != 1 or not node.instance.has_backward:
            continue
        [name], instance = node.outputs, node.instance
        if chosen[node][axis] != replicated(instance) or instance.call.in_place or name in carried:
            continue
        sources = (each for each in node.inputs if types[each].requires_grad)
        size = sum(least.get(each) or types[each].nbytes for each in sources)
        if size < types[name].nbytes and all(r.block is node.block for r, _ in readers[name]):
            least[name] = size
            yield node
