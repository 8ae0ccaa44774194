"""Reduce a call to the few sizes that its time depends on."""

from math import prod

from harness.measure.record import Shape
from harness.ops.composite import name_of, sizes_of
from harness.ops.instance import Instance
from harness.ops.spans import Span
from harness.ops.work import flops


def shape_of(instance: Instance) -> Shape:
    call, out = instance.call, (instance.outputs or instance.tensors)[0]
    if call.op.composite:
        return Shape("composite", name_of(call), tuple(sizes_of(call)))
    if call.op.category == "attention":
        query, key = (each.shape for each in call.operands[:2])
        heads, kv_heads = (prod(each[-3:-2]) for each in (query, key))
        span, count = Span.of(call), 1
        seq = round((query[-2] * key[-2]) ** 0.5)  # the square with as many scores
        if span.is_local:
            count, seq = span.as_sequences(seq)
        sizes = count * prod(query[:-3]), heads, kv_heads, seq, query[-1], int(span.is_causal)
        return Shape("attention", "sdpa", sizes)
    if call.op.category == "conv" and out.numel:  # as the matrix product that implements it
        batch, n = call.get("groups", 1), out.shape[1 - call.get("weight").ndim]
        k = max(flops(instance) // (2 * out.numel), 1)
        return Shape("gemm", "conv", (batch, out.numel // n, n // batch, k))
    if call.op.category == "linear" and out.numel:
        right = call.operands[-1 if call.op.rule == "matmul" else 1]
        batch, n = prod(right.shape[:-2]), out.shape[-1] if right.ndim > 1 else 1
        k = max(flops(instance) // (2 * out.numel), 1)
        return Shape("gemm", "matmul", (batch, max(out.numel // (batch * n), 1), n, k))
    widest = max(instance.tensors, key=lambda each: each.numel)
    tokens = prod(widest.shape[: 2 if call.op.name == "fused.rope" else -1])
    name = call.op.name.rpartition(".")[2]
    return Shape("pointwise", name, (tokens, widest.numel // max(tokens, 1)))
