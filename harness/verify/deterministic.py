"""Random ops made deterministic, since shards and the whole model would draw different numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.graph.graph import Node
from harness.ops.instance import Instance
from harness.shard.sharded import Compute

_IGNORED = -100  # the label that transformers pads shifted labels with
# A key matches the start or the end of a torch function's name.
_STAND_INS: dict[str, Callable[..., torch.Tensor]] = {
    "dropout": lambda x, *_, **__: x.clone(),
    "rrelu": lambda x, *_, **__: torch.nn.functional.leaky_relu(x, 0.25),
    "rand": lambda x, *_, dtype=None, **__: torch.full_like(x, 0.5, dtype=dtype),
    "bernoulli": lambda x, *_, **__: x.round(),
    "gumbel_softmax": lambda x, *_, dim=-1, **__: x.softmax(dim),
}


def deterministic_instruction(instruction: Compute) -> Compute:
    return replace(
        instruction,
        node=deterministic_node(instruction.node),
        instance=_deterministic(instruction.instance),
    )


def deterministic_node(node: Node) -> Node:
    return replace(node, instance=_deterministic(node.instance))


def _deterministic(instance: Instance) -> Instance:
    call = instance.call
    if call.get("dropout_p"):
        call = call.with_args(dropout_p=0.0)
    elif call.op.rule == "pad" and call.get("value") == _IGNORED:
        call = call.with_args(value=0)  # or the shards' means would be over unequal counts
    elif call.op.random:
        call = replace(
            call, op=replace(call.op, function=partial(_with_stand_ins, call.op.function))
        )
    return replace(instance, call=call)


def _with_stand_ins(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _StandIns():  # which reaches inside a fused region too
        return function(*args, **kwargs)


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        matches = (
            stand_in
            for key, stand_in in _STAND_INS.items()
            if name.startswith(key) or name.endswith(key)
        )
        return next(matches, func)(*args, **(kwargs or {}))
