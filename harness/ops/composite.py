"""The sizes, work and scratch memory of a call that launches several kernels."""

from math import prod

from harness.ops.call import Call, short_dtype
from harness.ops.parts import Part, Product, chunk_rows, parts_of


def name_of(call: Call) -> str:
    return call.op.name.rpartition(".")[2]


def product_of(call: Call) -> Product:
    input, weight = call.operands[:2]
    packed = 1 if call.get("scales") is None else 2  # values in each of the weight's elements
    batch, k = prod(weight.shape[:-2]), input.shape[-1]
    n, bits = weight.numel * packed // (batch * k), 8 * weight.dtype.itemsize // packed
    grads = int(input.requires_grad), int(weight.requires_grad)
    return Product(batch, input.numel // (batch * k), n, k, bits, *grads)


def parts(call: Call, backward: bool) -> list[Part]:
    dtype = short_dtype(call.operands[0].dtype)
    return parts_of(name_of(call), product_of(call), dtype, backward)


def scratch(call: Call) -> int:
    """What it holds for a moment, beyond the gradients that its backward gives."""
    of, item = product_of(call), call.operands[0].dtype.itemsize
    if call.op.category == "loss":  # a chunk's logits and their fp32 copy are gone by backward
        gradients = sum(each.nbytes for each in call.operands if each.requires_grad)
        return max(chunk_rows(of.m) * of.n * (item + 4) - gradients, 0)
    if name_of(call) == "fp8_matmul":  # the operands of one product
        return of.m * of.n + max(of.n * of.input_grad, of.m * of.weight_grad) * of.k
    return of.batch * of.n * of.k * item
