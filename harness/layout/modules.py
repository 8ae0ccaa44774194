"""The modules that selective recompute can rerun, as Megatron-LM names them."""

from functools import lru_cache
from typing import get_args

from harness.graph.graph import Graph, Node
from harness.ops.kinds import kind_of
from harness.spec.framework import Module

_BY_ROLE = {"mixer": "core_attn", "up_projection": "mla_up_proj", "mlp": "mlp"}
_BY_ROLE |= dict.fromkeys(("router", "dispatch", "expert", "shared_expert"), "moe")


def modules_of(node: Node) -> set[str]:
    modules = {_BY_ROLE[node.role]} if node.role in _BY_ROLE else set()
    if node.role == "expert" and kind_of(node.instance).role != "matmul":
        modules.add("moe_act")
    if node.instance.call.op.category == "layernorm" and node.instance.outputs[0].ndim <= 3:
        modules.add("layernorm")  # and not the norm of each head
    return modules


@lru_cache(maxsize=64)
def modules_in(graph: Graph) -> list[str]:
    """Those that the graph's layers have, from the cheapest to run again."""
    found = set[str]().union(*(modules_of(node) for node in graph.nodes if node.block))
    return [module for module in get_args(Module) if module in found]
