"""The gradient and optimizer state that training keeps for a weight, and its update ops."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

import torch

from harness.graph.arguments import torch_dtype
from harness.graph.graph import Graph
from harness.graph.recipes.projections import hidden_matrices
from harness.measure.job import Job, jobs_of
from harness.ops.call import Call, TensorType
from harness.ops.infer import infer
from harness.ops.kinds import scratch_bytes
from harness.ops.optimizers import state_of
from harness.ops.registry import builtin
from harness.spec.schema import Spec

BUCKET = 2**24  # parameters in one call of the optimizer: far more than any cache holds
# torch's foreach AdamW makes eight passes, which read or write 20 tensors where one pass has 7.
_UNFUSED_TRAFFIC = 20 / 7
Calls = list[tuple[float, Job]]  # each job, with how often it runs


@dataclass(frozen=True)
class Orthogonalized(TensorType):
    """A matrix that Muon updates, or one for each expert."""


class Optimizer:
    """The memory and the ops of the spec's optimizer.

    Its methods take trained weights at one device's shapes, as `held` gives them, before ZeRO.
    """

    def __init__(self, spec: Spec, graph: Graph) -> None:
        self.train, self.on_host = spec.train, spec.train.offload != "none"
        muon = spec.train.optimizer == "muon"
        self._matrices = hidden_matrices(graph) if muon else set()
        self._others = "adamw" if muon else spec.train.optimizer
        trained = [weight.type for weight in graph.parameters if weight.type.requires_grad]
        dtype = max(trained, key=lambda weight: weight.numel).dtype if trained else torch.float32
        size = min(BUCKET, 1 << (graph.trainable_params - 1).bit_length())
        self.bucket = TensorType((size,), dtype)  # the flat weights that one call updates

    def held(self, name: str, local: TensorType) -> TensorType:
        """A device's shard of the weight, marked if Muon updates it."""
        if name not in self._matrices:
            return local
        return Orthogonalized(local.shape, local.dtype, local.strides, local.requires_grad)

    def name_for(self, weight: TensorType) -> str:
        return "muon" if isinstance(weight, Orthogonalized) else self._others

    def gradient_dtype(self, weight: TensorType) -> torch.dtype:
        return torch_dtype(self.train.grad_dtype) if self.train.grad_dtype else weight.dtype

    def gradient_bytes(self, weight: TensorType) -> int:
        return weight.numel * self.gradient_dtype(weight).itemsize

    def state_types(self, dtype: torch.dtype) -> tuple[bool, torch.dtype]:
        """Whether a weight of this dtype has an fp32 master, and its moments' dtype."""
        if self.train.optimizer_state == "bf16":
            return False, dtype
        moments = torch.bfloat16 if self.train.optimizer_state == "bf16_moments" else torch.float32
        return self.on_host or dtype != torch.float32, moments

    def is_mastered(self, weight: TensorType) -> bool:
        return self.state_types(weight.dtype)[0]

    def state_bytes(self, weight: TensorType) -> int:
        """The bytes of a weight's optimizer state, on the device or on the host."""
        state = state_of(self.name_for(weight), (weight.numel,), *self.state_types(weight.dtype))
        return sum(shape[0] * dtype.itemsize for shape, dtype in state)

    def copied_bytes(self, weight: TensorType) -> int:
        """An unfused AdamW holds the roots of all the second moments at once."""
        is_copied = self._is_unfused and self.name_for(weight) == "adamw"
        return is_copied * weight.numel * self.state_types(weight.dtype)[1].itemsize

    @property
    def _is_unfused(self) -> bool:
        return self.train.fused_optimizer is False and self._others == "adamw" and not self.on_host

    def scratch_bytes(self, weights: Sequence[TensorType]) -> int:
        """The peak temporary memory of an update, which runs when no activation is left."""
        return max((scratch_bytes(job.instance) for _, job in self._by_matrix(weights)), default=0)

    def update(self, weights: Sequence[TensorType]) -> Calls:
        others = [weight for weight in weights if not isinstance(weight, Orthogonalized)]
        traffic = _UNFUSED_TRAFFIC if self._is_unfused else 1
        flat = [
            (traffic * runs, job) for runs, job in self._in_buckets(others, self._bucket_update)
        ]
        return flat + self._by_matrix(weights)

    def accumulation(self, weights: Sequence[TensorType]) -> Calls:
        """The calls that add one micro-batch's gradients to the accumulated ones."""
        return self._in_buckets(weights, self._bucket_accumulation)

    @cached_property
    def _bucket_update(self) -> Job:
        return self._job(self._others, self.bucket)

    @cached_property
    def _bucket_accumulation(self) -> Job:
        held = TensorType(self.bucket.shape, self.gradient_dtype(self.bucket))
        return job_of("Tensor.add_", held, self.bucket)

    def _by_matrix(self, weights: Sequence[TensorType]) -> Calls:
        counts: Counter[TensorType] = Counter()
        for weight in weights:
            if isinstance(weight, Orthogonalized):
                counts[TensorType(weight.shape[-2:], weight.dtype)] += prod(weight.shape[:-2])
        return [(count, self._job("muon", matrix)) for matrix, count in counts.items()]

    def _job(self, name: str, weight: TensorType) -> Job:
        gradient = TensorType(weight.shape, self.gradient_dtype(weight))
        if self.on_host:
            return job_of("optim.offloaded", weight, gradient, name)
        state = state_of(name, weight.shape, *self.state_types(weight.dtype))
        return job_of(
            f"optim.{name}", weight, gradient, *(TensorType(shape, dtype) for shape, dtype in state)
        )

    def _in_buckets(self, weights: Sequence[TensorType], job: Job) -> Calls:
        return (
            [(sum(weight.numel for weight in weights) / self.bucket.numel, job)] if weights else []
        )


def host_copies(size: float) -> tuple[Job, float]:
    """The job that copies a bucket to or from the host, and its runs for `size` bytes."""
    bucket = TensorType((BUCKET,), torch.bfloat16)
    return job_of("Tensor.cpu", bucket), size / bucket.nbytes


@lru_cache(maxsize=2**12)
def job_of(op: str, *arguments: TensorType | str | int) -> Job:
    return jobs_of(infer(Call(builtin().op(op), arguments, {})))[0]
