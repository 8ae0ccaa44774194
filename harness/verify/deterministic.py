"""Ops without their randomness: shards and the whole model would not draw the same numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.graph.graph import Node
from harness.ops.instance import Instance
from harness.shard.sharded import Compute

# By the start or the end of a function's name.
_STAND_INS: dict[str, Callable[..., torch.Tensor]] = {
    "dropout": lambda x, *_, **__: x.clone(),
    "rrelu": lambda x, *_, **__: torch.nn.functional.leaky_relu(x, 0.25),
    "rand": lambda x, *_, dtype=None, **__: torch.full_like(x, 0.5, dtype=dtype),
    "bernoulli": lambda x, *_, **__: x.round(),
    "gumbel_softmax": lambda x, *_, dim=-1, **__: x.softmax(dim),
}


def steady_step(instruction: Compute) -> Compute:
    return replace(
        instruction, node=steady_node(instruction.node), instance=_steady(instruction.instance)
    )


def steady_node(node: Node) -> Node:
    return replace(node, instance=_steady(node.instance))


def _steady(instance: Instance) -> Instance:
    call = instance.call
    if call.get("dropout_p"):
        call = call.with_args(dropout_p=0.0)
    elif call.op.random:
        call = replace(call, op=replace(call.op, function=partial(_steadied, call.op.function)))
    return replace(instance, call=call)


def _steadied(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _StandIns():  # which reaches inside a fused region too
        return function(*args, **kwargs)


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        found = (
            each for key, each in _STAND_INS.items() if name.startswith(key) or name.endswith(key)
        )
        return next(found, func)(*args, **(kwargs or {}))
