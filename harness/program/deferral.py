"""Which weight gradients a zero-bubble schedule defers. The planner and `verify` both ask here."""

from harness.graph.graph import Graph, Node
from harness.ops.kinds import kind_of
from harness.ops.kinds.base import Factors


def deferred_factors(graph: Graph, node: Node) -> Factors | None:
    """The input and the trained weight of a matmul whose weight gradient is deferred, else None.

    A bias gets its gradient in the ordinary backward pass.
    """
    call = node.instance.call
    # Nothing is known of a user's own op's backward, so that cannot be split.
    if node.role == "mixer" or call.in_place or call.op.declared:
        return None
    for factors in kind_of(node.instance).separable_factors(node.instance):
        are_matrices = all(call.operands[index].ndim > 1 for index in factors)
        if are_matrices and node.inputs[factors.weight] in graph.trained_weights:
            return factors
    return None
