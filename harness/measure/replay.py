"""The job that a stored measurement came from, so that it can be taken again."""

import json
from typing import Any

import torch

from harness.errors import OpError
from harness.graph.arguments import torch_dtype
from harness.measure.job import Job
from harness.measure.record import Measurement
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.registry import Registry


def job_of(row: Measurement, registry: Registry) -> Job | None:
    """None for an imported row, and for an op or a kernel that only its own spec can load."""
    if row.key.impl not in ("eager", "triton", "compile"):
        return None
    try:
        name, args, kwargs = json.loads(row.key.signature)
        call = Call(registry.op(name), _decode(args), {k: _decode(v) for k, v in kwargs.items()})
        job = Job(infer(call), row.key.direction == "backward", row.key.impl)
    except (OpError, ValueError, TypeError, KeyError, AttributeError):
        return None
    return job if job.key == row.key else None


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "slice" in value:
        return slice(*value["slice"])
    if "shape" in value:
        shape, strides = _decode(value["shape"]), _decode(value.get("strides"))
        return TensorType(shape, torch_dtype(value["dtype"]), strides, value.get("grad", False))
    constant = getattr(torch, value["constant"].removeprefix("torch."), ...)
    return constant if isinstance(constant, torch.dtype | torch.memory_format) else ...
