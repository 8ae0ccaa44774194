"""What a trainer does for a layer's experts, beside their matmuls."""

from dataclasses import dataclass
from math import hypot, prod

import torch

from harness.graph.graph import EXPERT, Node
from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.ops.kinds import kind_of
from harness.program.optimizer import BUCKET, job_of
from harness.program.work import Host, Launches, LocalSizes
from harness.spec.schema import Spec

# A GEMM over this many rows takes as long as its weight's fp32 gradient takes to read and write:
# 2 FLOPs a row against 8 bytes, on GPUs that do about 300 FLOPs for each byte that they move.
_ROWS_TO_HIDE_FP32 = 1200
_DEEPEP_BYTES = 2**30  # assumed, for its NVLink and RDMA queues together


@dataclass(frozen=True)
class Permutation:
    """The passes over the experts' rows that take tokens to them and back, in one direction."""

    passes: float  # each reads and writes all the rows

    def __call__(self, matmul: Instance) -> Launches:
        rows = matmul.call.operands[0]
        flat = TensorType((prod(rows.shape[:-1]), rows.shape[-1]), rows.dtype)
        return Launches(job_of("torch.clone", flat), self.passes)


@dataclass(frozen=True)
class Accumulation:
    """What an expert's few rows leave unhidden of adding its weight's gradient to the step's."""

    dtype: torch.dtype

    def __call__(self, matmul: Instance) -> Launches:
        rows, weight = matmul.call.operands[:2]
        ratio = prod(rows.shape[1:-1]) / (_ROWS_TO_HIDE_FP32 * self.dtype.itemsize / 4)
        job = job_of("torch.clone", TensorType((BUCKET,), self.dtype))
        return Launches(job, (hypot(1, ratio) - ratio) * weight.numel / BUCKET)


def is_grouped_matmul(node: Node) -> bool:
    is_matmul = node.role == "expert" and kind_of(node.instance).role == "matmul"
    return is_matmul and node.instance.call.operands[1].ndim == 3


def permutation(spec: Spec, top_k: int, has_ep: bool) -> Permutation:
    """A token is read once, and written for each of its experts. Combining is the reverse.

    An all-to-all delivers the rows by sender, so they are sorted by expert, and later back again.
    """
    sorts = 2 * (has_ep and spec.train.dispatcher == "alltoall")
    return Permutation(1 + 1 / top_k + sorts)


def is_uneven(spec: Spec, gpu: bool) -> bool:
    """Whether some expert rank is busier than the graph says."""
    return gpu and spec.train.routing == "real" and spec.train.expert_imbalance == 1


def routing_host(spec: Spec, is_forward: bool) -> Host:
    """The host must read how many tokens each expert has, unless every one is padded alike."""
    train = spec.train
    if train.cuda_graphs == "full":
        return Host(launches=0)
    return Host(routings=1, readbacks=is_forward and train.routing != "capacity")


def buffer_bytes(dispatcher: str, sizes: LocalSizes, carry: TensorType) -> float:
    """What a dispatcher registers with its peers, for a micro-batch that passes on `carry`.

    HybridEP has room for every rank's tokens. DeepEP streams them through queues of a fixed size.
    """
    ranks = sizes.ranks_on(EXPERT)
    if ranks == 1 or dispatcher == "alltoall":
        return 0
    return ranks * carry.nbytes if dispatcher == "hybridep" else _DEEPEP_BYTES
