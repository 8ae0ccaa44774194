"""The names by which people know fused regions, in reports and in sweeps.

A generated kernel's own name ends in a hash, such as `dropout_add_d9b1b16e`. Cost tables and the
JSON hold that name.
"""

import re
from collections import Counter
from functools import lru_cache

from harness.graph.fusion import PATTERNS, fuse
from harness.graph.graph import Graph, Node
from harness.ops.call import Call

_HASH = re.compile(r"_[0-9a-f]{8}$")


def shown_name(kernel: str, graph: Graph | None = None) -> str:
    """A kernel's name without its hash: `dropout_add`. It may also be given as `fused.KERNEL`.

    Where several kernels of the model's unfused `graph` would share that, each adds the node at
    which it first ends: `mul_add at layers.attn.q`. Any other name is returned as it is.
    """
    name = kernel.removeprefix("fused.")
    if name == (first_ops := _HASH.sub("", name)):
        return name
    return _ambiguous_names(graph).get(name, first_ops) if graph else first_ops


def without_hashes(text: str, graph: Graph | None = None) -> str:
    """The text with the shown name in place of each generated kernel's own."""
    return re.sub(r"\b(fused\.)?\w+_[0-9a-f]{8}\b", lambda name: shown_name(name[0], graph), text)


def arguments_text(call: Call) -> str:
    """A region's arguments, as a kernel for it gets them: `(gate=bf16[8,64], up=bf16[8,64])`."""
    return f"({', '.join(f'{name}={value}' for name, value in call.named.items())})"


def regions_by_name(graph: Graph) -> dict[str, Node]:
    """The first region of each kernel in the graph, under its shown name and under its own.

    A hand-written kernel is among them even where a generated one would take its ops.
    """
    regions: dict[str, Node] = {}
    for node in (*fuse(graph).nodes, *fuse(graph, generates=False).nodes):
        if kernel := node.kernel_name:
            regions.setdefault(shown_name(kernel, graph), node)
            regions.setdefault(kernel, node)
    return regions


@lru_cache(maxsize=2**4)
def _ambiguous_names(graph: Graph) -> dict[str, str]:
    """The shown names of the graph's kernels that their first ops do not tell apart."""
    nodes = reversed(fuse(graph).nodes)
    first_node = {node.kernel_name: node.name for node in nodes if node.kernel_name}
    counts = Counter(shown_name(kernel) for kernel in first_node.keys() | PATTERNS.keys())
    return {
        kernel: f"{shown_name(kernel)} at {node}"
        for kernel, node in first_node.items()
        if counts[shown_name(kernel)] > 1
    }
