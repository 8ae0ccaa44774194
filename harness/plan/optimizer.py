"""What training keeps for a weight, and the ops that update it."""

from collections.abc import Sequence

import torch

from harness.graph.arguments import torch_dtype
from harness.graph.graph import Graph
from harness.measure.job import Job, jobs_of
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.registry import builtin
from harness.spec.schema import Spec

BUCKET = 2**24  # parameters in one call of the optimizer: far more than any cache holds
Calls = list[tuple[float, Job]]  # each job, with how often it runs


class Optimizer:
    """Weights are trained ones at one device's shapes, before ZeRO divides them."""

    def __init__(self, spec: Spec, graph: Graph) -> None:
        self.train = spec.train
        trained = [each.type for each in graph.parameters if each.type.requires_grad]
        self._size = min(BUCKET, 1 << (graph.trainable_params - 1).bit_length())
        self._dtype = max(trained, key=lambda each: each.numel).dtype if trained else torch.float32

    def gradient_dtype(self, weight: TensorType) -> torch.dtype:
        return torch_dtype(self.train.grad_dtype) if self.train.grad_dtype else weight.dtype

    def gradient_bytes(self, weight: TensorType) -> int:
        return weight.numel * self.gradient_dtype(weight).itemsize

    def state_bytes(self, weight: TensorType) -> int:
        """On the device."""
        return 4 * _state_tensors(weight) * weight.numel

    def update(self, weights: Sequence[TensorType]) -> Calls:
        flat = TensorType((self._size,), self._dtype)
        gradient = TensorType(flat.shape, self.gradient_dtype(flat))
        state = [TensorType(flat.shape, torch.float32)] * _state_tensors(flat)
        return self._in_buckets(weights, job_of("optim.adamw", flat, gradient, *state))

    def accumulation(self, weights: Sequence[TensorType]) -> Calls:
        """Adding one micro-batch's gradients to those that are held."""
        flat = TensorType((self._size,), self._dtype)
        held = TensorType(flat.shape, self.gradient_dtype(flat))
        return self._in_buckets(weights, job_of("Tensor.add_", held, flat))

    def _in_buckets(self, weights: Sequence[TensorType], job: Job) -> Calls:
        return [(sum(each.numel for each in weights) / self._size, job)] if weights else []


def _state_tensors(weight: TensorType) -> int:
    """AdamW keeps two fp32 moments, and an fp32 master of a weight that is not fp32 itself."""
    return 2 if weight.dtype == torch.float32 else 3


def job_of(op: str, *operands: TensorType) -> Job:
    return jobs_of(infer(Call(builtin().op(op), operands, {})))[0]
