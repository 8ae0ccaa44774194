"""The interface of a kind of op. The defaults describe a memory-bound, pointwise op."""

from math import prod
from typing import Literal, NamedTuple

from harness.ops.call import Call, TensorType, short_dtype
from harness.ops.instance import Instance

CostShape = tuple[str, str, tuple[int, ...]]  # the fields of `measure.record.Shape`
_LOOK_UPS = ("embedding", "gather", "index_select", "getitem")


class Workload(NamedTuple):
    """The FLOPs executed and the bytes of memory moved in one pass of an op."""

    flops: float
    bytes: float


class Factors(NamedTuple):
    """The positions, among an op's operands, of the two that it multiplies."""

    input: int
    weight: int


class OpKind:
    role: Literal["matmul", "mixer", "other"] = "other"  # of its nodes, unless the graph says
    # Context parallelism passes these operands round a ring.
    ring_operands: tuple[int, ...] = ()

    def flops(self, instance: Instance) -> int:
        """Forward FLOPs as torch's counter counts them."""
        call = instance.call
        return call.op.count_flops(call) if call.op.count_flops else self.matmul_flops(instance)

    def matmul_flops(self, instance: Instance) -> int:
        return 0

    def useful_flops(self, instance: Instance, causal: bool) -> float:
        """Forward FLOPs as MFU counts them. With `causal`, less what a causal mask hides."""
        return self.flops(instance)

    def executed_flops(self, instance: Instance, backward: bool) -> float:
        """The FLOPs that a pass runs. Backward has a matmul for each operand with a gradient."""
        call, forward = instance.call, float(self.flops(instance))
        if not (backward and forward):
            return forward
        operands = zip(call.operand_names, call.operands, strict=True)
        return forward * sum(tensor.requires_grad for name, tensor in operands if name != "bias")

    def workload(self, instance: Instance, backward: bool) -> Workload:
        moved = self._backward_bytes(instance) if backward else _forward_bytes(instance)
        return Workload(self.executed_flops(instance, backward), moved)

    def scratch_bytes(self, instance: Instance) -> int:
        call = instance.call
        return call.op.scratch and call.op.scratch * call.operands[0].nbytes

    def backward_scratch_bytes(self, instance: Instance, gpu: bool) -> int:
        """The op's temporary memory in backward, on a GPU or a CPU."""
        return self.scratch_bytes(instance)

    def cost_shape(self, instance: Instance) -> CostShape:
        """The few sizes that the op's time depends on, by which the cost model estimates it."""
        name = instance.call.op.name
        widest = max(instance.tensors, key=lambda tensor: tensor.numel)
        tokens = prod(widest.shape[: 2 if name == "fused.rope" else -1])
        return "pointwise", name.rpartition(".")[2], (tokens, widest.numel // max(tokens, 1))

    def cost_dtype(self, instance: Instance) -> str:
        """The number type that the op's time depends on."""
        floats = (tensor for tensor in instance.tensors if tensor.dtype.is_floating_point)
        return short_dtype(next(floats, instance.tensors[0]).dtype)

    def runs_as_ring(self, instance: Instance) -> bool:
        """Whether context parallelism can split this call by passing `ring_operands` round."""
        return False

    def ring_step(self, shard: Call, seq: int, ranks: int) -> tuple[Call, int]:
        """The call that a context-parallel rank makes on its sequence shard, and how often."""
        return shard, 1

    def separable_factors(self, instance: Instance) -> tuple[Factors, ...]:
        """The (input, weight) pairs for which the weight's gradient can be computed separately.

        `verify/deferred_matmul.py` must be able to compute that gradient.
        """
        return ()

    def _backward_bytes(self, instance: Instance) -> float:
        op, outputs = instance.call.op, instance.outputs
        trained = [tensor for tensor in instance.call.operands if tensor.requires_grad]
        if op.passes_gradient or (instance.is_view and op.category != "reshape"):
            if op.rule != "broadcast":
                return 0
            broadcast = (tensor for tensor in trained if tensor.numel < outputs[0].numel)
            return sum(outputs[0].nbytes + tensor.nbytes for tensor in broadcast)
        gradients = sum(tensor.nbytes for tensor in (*trained, *outputs) if tensor.requires_grad)
        gradients -= sum(instance.call.operands[index].nbytes for index in instance.handed_on)
        saved = sum(_touched(instance.tensors[index]) for index in instance.saved_on_gpu.tensors)
        temporaries = instance.buffer_bytes(gpu=True) + 2 * self.scratch_bytes(instance)
        return gradients + saved + temporaries


def _touched(tensor: TensorType) -> int:
    """The bytes of a tensor that a kernel reads. An expanded tensor's elements count once."""
    return min(tensor.numel, tensor.extent) * tensor.dtype.itemsize


def _forward_bytes(instance: Instance) -> float:
    if instance.is_view:
        return 0
    op, written = instance.call.op, sum(output.nbytes for output in instance.outputs)
    read = [
        _touched(operand)
        for index, operand in enumerate(instance.call.operands)
        if index not in instance.labels.unread
    ]
    if op.rule in _LOOK_UPS:  # only the rows that are asked for are read
        read = [min(size, written) for size in read]
    return op.traffic * (sum(read) + written + instance.buffer_bytes(gpu=True))
