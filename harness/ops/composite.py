"""The sizes, work and scratch memory of a call that launches several kernels."""

from math import prod

from harness.ops.call import Call, short_dtype
from harness.ops.optimizers import state_of
from harness.ops.parts import Part, Product, Update, chunk_rows, parts_of


def name_of(call: Call) -> str:
    return call.op.name.rpartition(".")[2]


def sizes_of(call: Call) -> Product | Update:
    return _update_of(call) if call.op.category == "optimizer" else _product_of(call)


def _product_of(call: Call) -> Product:
    input, weight = call.operands[:2]
    packed = 1 if call.get("scales") is None else 2  # values in each of the weight's elements
    batch, k = prod(weight.shape[:-2]), input.shape[-1]
    n, bits = weight.numel * packed // (batch * k), 8 * weight.dtype.itemsize // packed
    grads = int(input.requires_grad), int(weight.requires_grad)
    return Product(batch, input.numel // (batch * k), n, k, bits, *grads)


def _update_of(call: Call) -> Update:
    weight, grad = call.operands[:2]
    state = state_of(call.get("optimizer", name_of(call)), (1,), mastered=False)
    moments = sum(dtype.itemsize for _, dtype in state[:2])  # any scales follow them
    short, long = sorted((1, *weight.shape)[-2:])
    return Update(short, long, grad.dtype.itemsize, moments)


def flops(call: Call) -> int:
    """Of the one product that it stands for."""
    return 2 * prod(sizes[:4]) if isinstance(sizes := sizes_of(call), Product) else 0


def parts(call: Call, backward: bool) -> list[Part]:
    dtype = short_dtype(call.operands[0].dtype)
    return parts_of(name_of(call), sizes_of(call), dtype, backward)


def scratch(call: Call) -> int:
    """What it holds for a moment, beyond the gradients that its backward gives."""
    of, item = sizes_of(call), call.operands[0].dtype.itemsize
    if isinstance(of, Update):
        # Muon's: the gradient and the update in fp32, two iterates and two Gram matrices in bf16.
        wide = 4 * (of.grad_bytes != 4) + 4
        return ((wide + 4) * of.long + 4 * of.short) * of.short if name_of(call) == "muon" else 0
    if call.op.category == "loss":  # a chunk's logits and their fp32 copy are gone by backward
        gradients = sum(each.nbytes for each in call.operands if each.requires_grad)
        return max(chunk_rows(of.m) * of.n * (item + 4) - gradients, 0)
    if name_of(call) == "fp8_matmul":  # the operands of one product
        return of.m * of.n + max(of.n * of.input_grad, of.m * of.weight_grad) * of.k
    return of.batch * of.n * of.k * item
