"""Projections in narrower types: frozen weights stored in `base_dtype`, and matmuls in FP8."""

from dataclasses import replace
from functools import partial
from math import gcd, prod

import torch

from harness.graph.arguments import torch_dtype
from harness.graph.graph import Graph, Input, Node
from harness.graph.quantised import Quantised
from harness.graph.recipes.freezing import matches
from harness.graph.recipes.projections import Projection, projections
from harness.graph.recipes.rewriting import Rewriter, rewritten
from harness.ops.call import TensorType
from harness.ops.recipes.fp8 import ALIGNMENT
from harness.ops.recipes.unpacking import BLOCKS, QUANTISED_SCALE
from harness.spec.schema import Spec


def in_base_dtype(spec: Spec, graph: Graph, tp: int, checkpoint: Quantised | None) -> Graph:
    """The graph with its frozen projections stored in `base_dtype`."""
    storage = Quantised(spec.train.base_dtype or spec.train.dtype)
    if checkpoint and checkpoint.dtype == storage.dtype:
        storage = checkpoint
    if stored := _with_storage(spec, graph, tp, storage):
        return stored
    cause = "it is the type of frozen projections, and the model has none that can take it."
    raise spec.error(("train", "base_dtype"), cause, "Add `lora` or `frozen`, or remove it.")


def as_in_checkpoint(spec: Spec, graph: Graph, tp: int, checkpoint: Quantised) -> Graph:
    """The graph with its frozen projections stored as a quantised checkpoint has them."""
    if not spec.train.matmul_dtype and (stored := _with_storage(spec, graph, tp, checkpoint)):
        return replace(stored, assumed={**graph.assumed, "train.base_dtype": checkpoint.dtype})
    why = "matmul_dtype is set" if spec.train.matmul_dtype else "only frozen ones can stay so"
    warning = (
        f"quantization_config stores weights in {checkpoint.dtype}, but {why}. They are estimated "
        f"in {spec.train.dtype}."
    )
    return replace(graph, warnings=(*graph.warnings, warning))


def _with_storage(spec: Spec, graph: Graph, tp: int, storage: Quantised) -> Graph | None:
    """None if the storage applies to no weight."""
    stored: dict[str, list[Input]] = {}
    rewrites = {}
    for projection in projections(graph):
        weight = projection.weight
        is_skipped = weight.type.requires_grad or any(
            matches(n, weight.name) for n in storage.skipped
        )
        is_chosen = projection.inner and (weight.type.ndim == 3 or not storage.only_experts)
        if is_chosen and not is_skipped and (kept := _stored(spec, weight, tp, storage.dtype)):
            stored[weight.name] = kept
            rewrites[projection.node] = partial(_swap, "recipe.unpacking_matmul", projection, kept)
    inputs = (kept for tensor in graph.inputs for kept in stored.get(tensor.name, [tensor]))
    return rewritten(graph, inputs, rewrites) if rewrites else None


def in_fp8(spec: Spec, graph: Graph) -> Graph:
    """The graph with its projections in FP8, except adapters, which are too thin to gain."""
    key = "train", "matmul_dtype"
    if spec.train.base_dtype not in (None, spec.train.dtype):
        cause = f"weights stored in {spec.train.base_dtype} are multiplied in {spec.train.dtype}."
        raise spec.error(key, cause, "Remove matmul_dtype or base_dtype.")
    rewrites = {
        projection.node: partial(_swap, "recipe.fp8_matmul", projection, [projection.weight])
        for projection in projections(graph)
        if projection.inner and not projection.module.endswith((".lora_A", ".lora_B"))
        if not any(size % ALIGNMENT for size in projection.weight.type.shape[-2:])
    }
    if not rewrites:
        cause = f"the model has no projection whose sizes are multiples of {ALIGNMENT}."
        raise spec.error(key, cause, "FP8 kernels need that. Change the sizes, or remove it.")
    return rewritten(graph, graph.inputs, rewrites)


def _stored(spec: Spec, weight: Input, tp: int, dtype: str) -> list[Input]:
    """The weight as it is stored, then its scales. Empty if its rows do not fill whole bytes."""
    if dtype not in BLOCKS:
        held = torch.uint8 if dtype in ("int8", "fp8") else torch_dtype(dtype)
        return [replace(weight, type=replace(weight.type, dtype=held))]
    size, scale_dtype = BLOCKS[dtype]
    scale_dtype = QUANTISED_SCALE if dtype == "nf4" and spec.train.double_quant else scale_dtype
    *leading, last = weight.type.shape
    axes = [axis for axis, dim in weight.shard.items() if dim % weight.type.ndim == len(leading)]
    shards = prod((spec.mesh.axes or {}).get(axis, tp) for axis in axes)
    block = gcd(size, last // gcd(last, shards))  # no block lies across two shards
    if block == 1:
        return []
    scales = TensorType((*leading, last // block), scale_dtype)
    return [
        replace(weight, type=TensorType((*leading, last // 2), torch.uint8), packed=2),
        replace(weight, name=f"{weight.name}.absmax", type=scales, packed=0),
    ]


def _swap(op: str, old: Projection, weights: list[Input], writer: Rewriter, node: Node) -> None:
    operands = map(writer.ref, (old.input, *(weight.name for weight in weights)))
    settings = {"bias": writer.ref(old.bias), "transposed": old.transposed or None}
    writer.add(node, node.name, op, *operands, out=node.outputs[0], **settings)
