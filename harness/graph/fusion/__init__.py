"""Replace runs of ops with fused kernels: hand-written ones where they fit, then generated ones."""

from collections.abc import Collection
from dataclasses import replace
from weakref import WeakKeyDictionary

from harness.graph.fusion.checks import check_call, check_calls_interpreted
from harness.graph.fusion.examples import example_calls
from harness.graph.fusion.facts import Facts
from harness.graph.fusion.matching import matches
from harness.graph.fusion.patterns import PATTERNS
from harness.graph.fusion.regions import fused_regions
from harness.graph.graph import Graph, Node

__all__ = ["PATTERNS", "check_call", "check_calls_interpreted", "example_calls", "fuse"]

_fused: WeakKeyDictionary[Graph, dict[bool, list[Node]]] = WeakKeyDictionary()


def fuse(graph: Graph, kernels: Collection[str] | None = None, generates: bool = True) -> Graph:
    """The graph with these kernels, by default all, in place of the ops that they compute.

    A fused node's op is `fused.KERNEL`. Which ops a kernel takes does not depend on `kernels`.
    Without `generates` there are only the hand-written ones.
    """
    known = _fused.setdefault(graph, {})
    if generates not in known:
        known[generates] = _fuse_all(graph, generates)
    eager, wanted = {node.name: node for node in graph.nodes}, set(kernels or ())
    nodes: list[Node] = []
    for node in known[generates]:
        if node.replaces and kernels is not None and node.kernel_name not in wanted:
            nodes += (eager[name] for name in node.replaces)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes)) if any(node.replaces for node in nodes) else graph


def _fuse_all(graph: Graph, generates: bool) -> list[Node]:
    """The graph's nodes with every possible kernel in place."""
    facts = Facts(graph)
    patterns = list(matches(facts))
    generated = fused_regions(graph.nodes, facts) if generates else list(graph.nodes)
    # A pattern yields to a generated region that joins some of its ops to a neighbour's work.
    computing = {node.name for node in graph.nodes if not node.instance.is_view}
    regions = {name: computing.intersection(n.replaces) for n in generated for name in n.replaces}
    changes: dict[str, Node | None] = {}
    for node in patterns:
        if all(regions.get(name, set()) <= set(node.replaces) for name in node.replaces):
            changes |= dict.fromkeys(node.replaces) | {node.name: node}
    if not changes:
        return generated
    nodes = [*filter(None, (changes.get(node.name, node) for node in graph.nodes))]
    return fused_regions(nodes, facts) if generates else nodes
