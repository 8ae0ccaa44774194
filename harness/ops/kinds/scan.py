"""Scans, with the work of their fused kernels: those of mamba-ssm and flash-linear-attention."""

from typing import NamedTuple

from harness.ops.call import Call
from harness.ops.instance import Instance
from harness.ops.kinds.base import CostShape, OpKind, Workload
from harness.ops.scans import DELTA_CHUNK

# Mamba's first scan runs on no tensor core, and an exponential takes most of its time. A value of
# its state costs a token about as long as this many of a matmul's FLOPs: special-function units do
# 16 a clock on each multiprocessor, where tensor cores do 2,048 to 4,096.
_FLOPS_PER_EXPONENTIAL = 200


class ScanSizes(NamedTuple):
    batch: int
    seq: int
    heads: int
    width: int  # of a head's values
    state: int  # of its keys, or Mamba's B and C
    chunk: int  # the tokens between two states that are written to memory


class Scan(OpKind):
    role = "mixer"

    def matmul_flops(self, instance: Instance) -> int:
        call = instance.call
        batch, seq, heads, width, state, chunk = _sizes(call)
        if _name(call) == "mamba2_scan":
            # A group's scores; then each head's values within a chunk, and its state in and out.
            groups = call.get("B").shape[2]
            per_token = groups * chunk * state + heads * width * (chunk + 2 * state)
        elif _name(call) == "gated_delta_rule":
            # Keys and queries against keys; the solved system on keys and values; the scores on
            # values; and the state, which is read twice and written once.
            per_token = heads * (chunk * (3 * state + 2 * width) + 3 * state * width)
        else:
            per_token = 0
        return 2 * batch * seq * per_token

    def executed_flops(self, instance: Instance, backward: bool) -> float:
        """Backward has two matmuls for each of forward's, and first makes the states again."""
        batch, seq, heads, _, state, _ = _sizes(instance.call)
        forward = self.flops(instance) or _FLOPS_PER_EXPONENTIAL * batch * seq * heads * state
        return forward * (2.5 if backward else 1)

    def workload(self, instance: Instance, backward: bool) -> Workload:
        """What passes between the op's kernels is written and read. Backward has its gradients."""
        flops, moved = super().workload(instance, backward)
        return Workload(flops, moved + 2 * self.scratch_bytes(instance) * (2 if backward else 1))

    def scratch_bytes(self, instance: Instance) -> int:
        """The state at each chunk, and what the kernels hand each other beside it."""
        call = instance.call
        batch, seq, heads, width, state, chunk = _sizes(call)
        states = -(-seq // chunk) * heads * width * state
        item_bytes = call.operands[0].dtype.itemsize
        if _name(call) == "mamba2_scan":  # a chunk's own state in fp32; the scores too
            scores = seq * chunk * call.get("B").shape[2]
            return batch * ((4 + item_bytes) * states + 4 * scores)
        if _name(call) == "gated_delta_rule":  # the solved keys and values, and the new values
            return batch * item_bytes * (states + seq * heads * (state + 2 * width))
        return batch * 8 * states

    def backward_scratch_bytes(self, instance: Instance, gpu: bool) -> int:
        return 2 * self.scratch_bytes(instance)

    def cost_shape(self, instance: Instance) -> CostShape:
        return "scan", _name(instance.call), tuple(_sizes(instance.call))


def _name(call: Call) -> str:
    return call.op.name.rpartition(".")[2]


def _sizes(call: Call) -> ScanSizes:
    if _name(call) == "mamba2_scan":
        batch, seq, heads, width = call.get("input").shape
        return ScanSizes(batch, seq, heads, width, call.get("B").shape[-1], call.get("chunk"))
    if _name(call) == "gated_delta_rule":
        batch, seq, heads, width = call.get("value").shape
        return ScanSizes(batch, seq, heads, width, call.get("key").shape[-1], DELTA_CHUNK)
    batch, channels, seq = call.get("input").shape
    return ScanSizes(batch, seq, channels, 1, call.get("A").shape[-1], 2048)
