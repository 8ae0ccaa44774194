"""Attention in one fused kernel."""

from math import prod

from harness.ops.call import Call
from harness.ops.instance import Instance
from harness.ops.kinds.base import CostShape, OpKind
from harness.ops.spans import Span


class Attention(OpKind):
    role = "mixer"
    ring_operands = (1, 2)  # keys and values

    def matmul_flops(self, instance: Instance) -> int:
        key, out = instance.call.operands[1], instance.outputs[0]
        return 2 * prod(out.shape[:-1]) * key.shape[-2] * (key.shape[-1] + out.shape[-1])

    def useful_flops(self, instance: Instance, causal: bool) -> float:
        """Forward FLOPs for MFU: only the scores within a window or within documents.

        By convention, causality is ignored unless `causal` asks for it.
        """
        span, seq = Span.of(instance.call), max(instance.call.operands[0].shape[-2], 1)
        counted = span._replace(is_causal=bool(span.window) or (causal and span.is_causal))
        return self.flops(instance) * counted.scores(seq) / seq**2

    def executed_flops(self, instance: Instance, backward: bool) -> float:
        """The FLOPs that a pass runs. Flash kernels skip masked blocks.

        Backward has five matmuls to forward's two.
        """
        seq = max(instance.call.operands[0].shape[-2], 1)
        unmasked = Span.of(instance.call).scores(seq) / seq**2
        return self.flops(instance) * (unmasked * (2.5 if backward else 1))

    def backward_scratch_bytes(self, instance: Instance, gpu: bool) -> int:
        """Temporary memory in backward. Torch's math back end holds the scores' gradient too."""
        buffers = instance.saved(gpu).buffers
        if gpu and len(buffers) < 2:  # a fused kernel saves only a statistic for each row
            return self.scratch_bytes(instance)
        return max((int(instance.tensors[like].numel * rate) for like, rate in buffers), default=0)

    def cost_shape(self, instance: Instance) -> CostShape:
        query, key = (tensor.shape for tensor in instance.call.operands[:2])
        heads, kv_heads = prod(query[-3:-2]), prod(key[-3:-2])
        span, count = Span.of(instance.call), 1
        seq = round((query[-2] * key[-2]) ** 0.5)  # the square with as many scores
        if span.is_local:
            count, seq = span.as_sequences(seq)
        sizes = count * prod(query[:-3]), heads, kv_heads, seq, query[-1], int(span.is_causal)
        return "attention", "sdpa", sizes

    def runs_as_ring(self, instance: Instance) -> bool:
        query, key = instance.call.operands[:2]
        return query.shape[-2] == key.shape[-2] and instance.call.get("attn_mask") is None

    def ring_step(self, shard: Call, seq: int, ranks: int) -> tuple[Call, int]:
        runs, arguments = Span.of(shard).in_ring(seq, ranks)
        return shard.with_args(**arguments), runs
