"""Find a call's outputs, aliases and saved tensors, by running it on meta tensors."""

import warnings
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

import torch

from harness.errors import OpError, first_line
from harness.ops import dynamo
from harness.ops.call import Call, TensorType, dense_strides, leaves
from harness.ops.checks import check_view, remedy_for, try_for_real
from harness.ops.instance import Instance, Saved
from harness.ops.layers import has_fused_kernel
from harness.ops.rules import RULES
from harness.ops.scans import DELTA_CHUNK

MAX_OUTPUTS = 10_000


@lru_cache(maxsize=2**16)
def infer(call: Call) -> Instance:
    """The call with its outputs, labels and saved tensors. Raises `OpError` if torch refuses it."""
    try:
        if not (call.operands or call.op.factory):
            raise OpError("it is given no tensor.", "Name a tensor in its inputs.")
        check_view(call)
        _check_pieces(call)
        with warnings.catch_warnings(action="ignore"), dynamo.unloaded():
            return try_for_real(_trace(call))
    except OpError as error:
        raise OpError(f"{call}: {error.cause}", error.remedy) from None
    except Exception as error:  # torch refuses with half a dozen kinds of exception
        if "data-independent" in str(error) or "nonzero" in str(error):
            cause = f"{call}: its shape depends on the tensors' values."
            raise OpError(
                cause, "Use a form of fixed size, such as masked_fill or where."
            ) from None
        raise OpError(f"{call}: {first_line(error).rstrip('.')}.", remedy_for(call)) from None


def _check_pieces(call: Call) -> None:
    """Refuse a split into too many pieces: even on meta, each piece takes memory."""
    if not call.op.name.endswith(("split", "chunk", "unbind")):
        return
    size = call.operands[0].shape[call.get("dim")]
    piece_size = call.get("split_size", call.get("split_size_or_sections", 1))
    pieces = (
        min(size, call.get("chunks", size)) // max(piece_size, 1)
        if isinstance(piece_size, int)
        else 0
    )
    if pieces > MAX_OUTPUTS:
        raise OpError(f"it has over {MAX_OUTPUTS:,} outputs.", "Split into fewer pieces.")


def _trace(call: Call) -> Instance:
    operands = [operand.on_meta() for operand in call.operands]
    if call.in_place:  # autograd lets nothing overwrite a leaf
        operands[0] = operands[0].clone()
    kept: list[torch.Tensor] = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
        # Meta tensors cannot change device, and a transfer is a copy.
        transfer = call.op.category == "transfer"
        result = operands[0].clone() if transfer else call.run(operands, "meta")
    results = list(leaves(result, torch.Tensor))
    storages = [_storage(tensor) for tensor in operands + results]
    inputs = storages[: len(operands)]
    aliases = tuple(inputs.index(s) if s in inputs else None for s in storages[len(operands) :])
    outputs = tuple(_output_type(call, tensor) for tensor in results)

    tensors = call.operands + outputs
    traced = declared = _traced_saves(kept, storages, tensors, len(operands))
    if call.op.saves is not None and kept:
        declared = _declared_saves(call, tensors)
    # On meta, attention takes the seq² path. The CPU has a flash kernel, but not with dropout.
    flash = call.op.category == "attention" and not call.get("dropout_p")
    return Instance(
        call,
        outputs,
        aliases,
        RULES[call.op.rule](call, outputs),
        saved_on_cpu=declared if flash or call.op.composite else traced,
        saved_on_gpu=traced if _keeps_scores_on_gpu(call) else declared,
        constant=None if results else result,
    )


def _keeps_scores_on_gpu(call: Call) -> bool:
    """Whether this is attention that CUDA runs with the math back end, which saves all scores."""
    if call.op.name != "F.scaled_dot_product_attention":
        return False
    query, key = call.operands[:2]
    grouped = bool(call.get("enable_gqa")) and key.shape[-3] < query.shape[-3]
    return not has_fused_kernel(query.dtype, query.shape[-1], grouped)


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _output_type(call: Call, tensor: torch.Tensor) -> TensorType:
    """An output's type, with the strides that the real kernel gives it."""
    output = TensorType.of(tensor)
    if call.in_place and call.op.category != "reshape":
        if output.shape != call.operands[0].shape:
            raise OpError(f"the result {output} does not fit in its first input.")
        return replace(output, strides=call.operands[0].strides)
    if call.op.category == "attention" and output.ndim == call.operands[0].ndim:
        # Flash kernels write the output in the query's order of dimensions.
        query = call.operands[0].layout
        order = [*sorted(range(output.ndim - 1), key=lambda dim: -query[dim]), output.ndim - 1]
        strides = dense_strides(tuple(output.shape[dim] for dim in order))
        return replace(output, strides=tuple(strides[order.index(d)] for d in range(output.ndim)))
    return output


def _traced_saves(
    kept: list[torch.Tensor], storages: list[int], tensors: tuple[TensorType, ...], first_out: int
) -> Saved:
    """What autograd saved on meta, split into the call's own tensors and the op's buffers."""
    private = {_storage(tensor): tensor for tensor in kept if _storage(tensor) not in storages}
    buffers = []
    for buffer in private.values():
        like = next((i for i, t in enumerate(tensors) if t.numel == buffer.numel()), first_out)
        size = buffer.untyped_storage().nbytes()
        buffers.append((like, Fraction(size, max(tensors[like].numel, 1))))
    shared = {storages.index(_storage(tensor)) for tensor in kept if _storage(tensor) in storages}
    return Saved(tuple(sorted(shared)), tuple(buffers))


def _declared_saves(call: Call, tensors: tuple[TensorType, ...]) -> Saved:
    """What `ops.toml` says that the op's GPU kernel saves for backward."""
    saves, out = call.op.saves or (), len(call.operands)
    names = [*call.operand_names, "out", "out1"]
    width, item_bytes = max((1, *tensors[out].shape[-1:])), tensors[out].dtype.itemsize
    rates = {
        "stat": Fraction(4, width),
        "mask": Fraction(1),
        "ungated": Fraction(item_bytes),
        "chunk": Fraction(item_bytes * DELTA_CHUNK, width),
    }
    gradients = (
        (index, Fraction(operand.dtype.itemsize))
        for index, operand in enumerate(call.operands)
        if operand.requires_grad and f"{names[index]}.grad" in saves
    )
    return Saved(
        tuple(index for index, name in enumerate(names) if name in saves),
        (*((out, rate) for name, rate in rates.items() if name in saves), *gradients),
    )
