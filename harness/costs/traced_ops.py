"""The work of a traced op, as queries to the cost model, from its name and its inputs' shapes.

A trace has no outputs, so each rule works out what its op writes. This imports no torch.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

from harness.costs.importing.op_rows import attention_row, gemm_row
from harness.costs.rows import ITEM_BYTES, check
from harness.measure.record import CostKey, Measurement, Shape
from harness.ops.composite_parts import gemm_kind
from harness.traces.collectives import element_bytes
from harness.traces.trace import Input

Inputs = tuple[Input, ...]

_FLOATS = {"c10::BFloat16": "bf16", "c10::Half": "fp16", "float": "fp32", "double": "fp64"}
UNVECTORIZED = "unvectorized"  # the category of an elementwise op that takes one value at a time
_NOT_TENSORS = ("", "Scalar", "ScalarList", "GenericList")


class Tensor(NamedTuple):
    dims: tuple[int, ...]
    dtype: str  # as the cost table names it; empty for integers and bools
    item_bytes: int
    bytes: int  # that a kernel reads: an expanded tensor's elements count once

    @property
    def numel(self) -> int:
        return prod(self.dims)


def tensor_of(given: Input) -> Tensor:
    """A list of tensors is taken as one flat tensor. A trace lacks its dtype, so that is fp32."""
    if given.type == "TensorList":
        if not given.dims:
            raise ValueError("the profiler leaves out the shapes of a list of over 30 tensors")
        numel = sum(map(prod, given.dims))
        return Tensor((numel,), "fp32", 4, 4 * numel)
    dtype = "fp8" if "Float8" in given.type else _FLOATS.get(given.type, "")
    stored = prod(size for size, stride in zip_longest(given.dims, given.strides) if stride != 0)
    item_bytes = element_bytes(given.type)
    return Tensor(given.dims, dtype, item_bytes, stored * item_bytes)


def _tensors(inputs: Inputs) -> list[Tensor]:
    return [tensor_of(given) for given in inputs if given.type not in _NOT_TENSORS]


def _value(given: Input) -> Any:
    return json.loads(given.value.lower())


def _matmul(name: str, inputs: Inputs, first: int = 0) -> Measurement:
    left, right = map(tensor_of, inputs[first : first + 2])
    *batch, m, k = left.dims
    sizes = prod(batch), m, right.dims[-1] if len(right.dims) > 1 else 1, k
    return gemm_row(sizes, _matmul_dtype(left, inputs), "forward", "eager", cast=False)


def _matmul_dtype(left: Tensor, inputs: Inputs) -> str:
    """FP8 has blocks if the left operand's scale has more than one value for each row."""
    if left.dtype == "fp8" and inputs[2].type == "float":
        rows = left.numel // left.dims[-1]
        return "fp8_block" if prod(inputs[2].dims) > rows else "fp8"
    return left.dtype or "int8"


def _grouped_matmul(name: str, inputs: Inputs, offsets: int) -> Measurement:
    """The offsets are taken to make equal groups. They divide whichever operand has no groups."""
    left, right = map(tensor_of, inputs[:2])
    (m, k), n = left.dims[-2:], right.dims[-1]
    groups = (inputs[offsets].dims or left.dims)[0]
    if len(left.dims) == len(right.dims) == 2:
        k //= groups
    elif len(left.dims) == 2:
        m //= groups
    elif len(right.dims) == 2:
        n //= groups
    sizes = groups, max(m, 1), max(n, 1), max(k, 1)
    row = gemm_row(sizes, _matmul_dtype(left, inputs), "forward", "eager", cast=False)
    call, shape = f"grouped_{row.call}", Shape(gemm_kind(groups), "matmul", sizes)
    key = row.key._replace(signature=call)
    return Measurement(key, row.op, call, row.category, row.dtype, shape, row.flops, row.bytes)


def _attention(
    name: str, inputs: Inputs, impl: str, causal: int, heads_dim: int = 1
) -> Measurement:
    backward = "backward" in name  # whose first input is the gradient
    query, key, value = map(tensor_of, inputs[backward : backward + 3])
    batch, _, _, head_dim = query.dims
    seq = round((query.dims[3 - heads_dim] * key.dims[3 - heads_dim]) ** 0.5)  # as many scores
    heads = query.dims[heads_dim], key.dims[heads_dim]
    sizes = batch, *heads, seq, head_dim, int(bool(_value(inputs[causal])))
    value_dim = value.dims[-1] if value.dims[-1] != head_dim else 0
    direction = "backward" if backward else "forward"
    return attention_row(sizes, query.dtype, direction, impl, value_dim)


def _convolution(name: str, inputs: Inputs) -> Measurement:
    backward = "backward" in name  # whose first input is the gradient
    image, weight = map(tensor_of, inputs[backward : backward + 2])
    steps, padding, dilation, transposed, _, groups = map(
        _value, inputs[backward + 3 : backward + 9]
    )
    sides = image.dims[2:]
    if not transposed:  # which slides over its input
        sides = tuple(
            (side + 2 * padding[axis % len(padding)] - reach - 1) // steps[axis % len(steps)] + 1
            for axis, side in enumerate(sides)
            for reach in [dilation[axis % len(dilation)] * (weight.dims[2 + axis] - 1)]
        )
    sizes = groups, image.dims[0] * prod(sides), weight.dims[0] // groups, prod(weight.dims[1:])
    moved = image.bytes + weight.bytes + prod(sizes[:3]) * image.item_bytes
    matmuls = sum(_value(inputs[10])[:2]) if backward else 1
    call = f"conv({image.dtype}, {image.dims}, {weight.dims}, {sizes}, {matmuls})"
    key = CostKey(call, "backward" if backward else "forward", "eager")
    work = 2.0 * prod(sizes) * matmuls, float(moved * matmuls)
    return Measurement(key, "conv", call, "conv", image.dtype, Shape("gemm", "conv", sizes), *work)


def streaming_row(
    name: str, tensors: list[Tensor], moved: float, impl: str = "eager", category: str = ""
) -> Measurement:
    """A query for an op whose time is that of the bytes that it moves."""
    widest = max(tensors, key=lambda tensor: tensor.numel)
    cols = widest.dims[-1] if widest.dims else 1
    dtype = next((tensor.dtype for tensor in tensors if tensor.dtype in ITEM_BYTES), "fp32")
    op = re.sub(r"^(native_|_)|_backward.*|_$", "", name.rpartition("::")[2])
    op = "F.rms_norm" if op == "fused_rms_norm" else op
    shape = Shape("pointwise", op.removeprefix("F."), (widest.numel // max(cols, 1), cols))
    call = f"{op}({dtype}, {shape.sizes}, bytes={moved:.0f})"
    key = CostKey(call, "backward" if "backward" in name else "forward", impl)
    return Measurement(key, op, call, category or "elementwise", dtype, shape, 0.0, float(moved))


def _elementwise(name: str, inputs: Inputs, operands: int, result_bytes: int = 0) -> Measurement:
    tensors = _tensors(inputs[:operands])  # any after them is `out`
    dims = zip_longest(*(reversed(tensor.dims) for tensor in tensors), fillvalue=1)
    numel = prod(max(sizes) if min(sizes) else 0 for sizes in dims)
    promoted = max(tensors, key=lambda one: (bool(one.dims), bool(one.dtype), one.item_bytes))
    item_bytes = tensors[0].item_bytes if name.endswith("_") else promoted.item_bytes
    moved = sum(tensor.bytes for tensor in tensors) + numel * (result_bytes or item_bytes)
    return streaming_row(name, tensors, moved, category=_category(name, inputs[:operands]))


def _copy(name: str, inputs: Inputs) -> Measurement:
    tensors = _tensors(inputs[:2])
    moved = sum(tensor.bytes for tensor in tensors)
    return streaming_row(name, tensors, moved, category=_category(name, inputs[:2]))


def _concatenation(name: str, inputs: Inputs) -> Measurement:
    parts = tensor_of(inputs[0])
    return streaming_row(name, [parts], 2 * parts.bytes, category=_category(name, inputs[:1]))


def _category(name: str, inputs: Inputs) -> str:
    """Torch vectorizes a kernel only if its tensors are dense, in one order and of one dtype.

    A mask may be of bools, and a cast from fp32 to 16 bits has a kernel of its own.
    """
    tensors = [given for given in inputs if given.dims and given.type not in _NOT_TENSORS]
    if "_foreach_" in name or any(given.type == "TensorList" for given in tensors):
        return ""
    dtypes = [given.type for given in tensors if given.type != "bool"]
    narrows = name == "aten::copy_" and dtypes[1:] == ["float"] and element_bytes(dtypes[0]) == 2
    layouts = {
        tuple((stride, size) for size, stride in zip_longest(given.dims, given.strides) if size > 1)
        for given in tensors
    }
    is_alike = len(layouts) <= 1 and (len(set(dtypes)) <= 1 or narrows)
    return "" if is_alike and all(map(_is_dense, layouts)) else UNVECTORIZED


def _is_dense(layout: tuple[tuple[int | None, int], ...]) -> bool:
    """Of a tensor's strides and sizes. An old trace has no strides."""
    known = sorted((stride, size) for stride, size in layout if stride is not None)
    return all(
        stride == prod(size for _, size in known[:at]) for at, (stride, _) in enumerate(known)
    )


def _passes(name: str, inputs: Inputs, passes: tuple[float, ...]) -> Measurement:
    """An op that reads or writes each of its first inputs, or as much, so many times."""
    counted = [
        (count, tensor_of(given))
        for count, given in zip(passes, inputs, strict=False)
        if count and given.type not in _NOT_TENSORS
    ]
    moved = sum(count * tensor.numel * tensor.item_bytes for count, tensor in counted)
    return streaming_row(name, [tensor for _, tensor in counted], moved)


def _look_up(name: str, inputs: Inputs, passes: int = 2) -> Measurement:
    """Only the rows or the elements that are asked for are read."""
    source, indices = tensor_of(inputs[0]), tensor_of(inputs[2])
    numel = indices.numel
    if "gather" not in name and "scatter" not in name:
        along = _value(inputs[1]) if inputs[1].value else 0
        numel *= source.numel // max(source.dims[along], 1)
    return streaming_row(name, [source], passes * numel * source.item_bytes + indices.bytes)


def _compiled(name: str, inputs: Inputs) -> Measurement:
    """A Triton kernel has its results among its inputs."""
    tensors = _tensors(inputs)
    return streaming_row("region", tensors, sum(tensor.bytes for tensor in tensors), "compile")


@lru_cache(maxsize=4096)
def one_pass_row(inputs: Inputs) -> Measurement:
    """The least that an op with no rule takes: it touches each of its tensors once."""
    tensors = _tensors(tuple(given for given in inputs if given.type != "TensorList"))
    moved = sum(tensor.bytes for tensor in tensors)
    return streaming_row("unknown", tensors or [Tensor((), "", 1, 1)], max(moved, 1))


Rule = Callable[[str, Inputs], Measurement]
# Ops that are timed as a whole, whichever ops within them launch their kernels.
WHOLE: dict[str, Rule] = {
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution,
    **{
        f"aten::_scaled_dot_product_{name}{suffix}": partial(_attention, impl=impl, causal=causal)
        for name, impl, positions in (
            ("flash_attention", "flash2", (4, 11)),
            ("flash_attention_for_cpu", "eager", (4, 7)),
            ("efficient_attention", "efficient", (6, 11)),
            ("cudnn_attention", "cudnn", (6, 14)),
        )
        for suffix, causal in zip(("", "_backward"), positions, strict=True)
    },
    "flash_attn::_flash_attn_forward": partial(_attention, impl="flash2", causal=5, heads_dim=2),
    "flash_attn::_flash_attn_backward": partial(_attention, impl="flash2", causal=11, heads_dim=2),
}
# By aten's names, less the underscore of an op in place and the `_foreach_` of one on lists.
_ATEN: dict[str, Rule] = {
    "mm bmm mv _scaled_mm _scaled_mm_v2 _int_mm": _matmul,
    "addmm baddbmm addmv _addmm_activation": partial(_matmul, first=1),
    "_grouped_mm": partial(_grouped_matmul, offsets=2),
    "_scaled_grouped_mm": partial(_grouped_matmul, offsets=4),
    "abs neg sign exp exp2 expm1 log log1p log2 sqrt rsqrt reciprocal sin cos tanh erf sigmoid "
    "silu gelu relu leaky_relu elu mish softplus hardtanh hardswish hardsigmoid threshold clamp "
    "clamp_min clamp_max floor ceil round trunc nan_to_num bitwise_not tril triu flip roll "
    "cumsum": partial(_elementwise, operands=1),
    "add sub mul div pow remainder floor_divide maximum minimum masked_fill bitwise_and bitwise_or "
    "bitwise_xor silu_backward gelu_backward tanh_backward sigmoid_backward threshold_backward "
    "leaky_relu_backward hardtanh_backward softplus_backward native_dropout_backward": partial(
        _elementwise, operands=2
    ),
    "where addcmul addcdiv lerp mse_loss_backward": partial(_elementwise, operands=3),
    "eq ne lt le gt ge logical_and logical_or": partial(_elementwise, operands=2, result_bytes=1),
    "logical_not": partial(_elementwise, operands=1, result_bytes=1),
    "copy": _copy,
    "cat": _concatenation,
    "arange": lambda name, inputs: one_pass_row(inputs),
    "_index_put_impl": partial(_passes, passes=(0, 0, 3)),
    "fill zero normal uniform bernoulli random sum mean amax amin max min argmax argmin all any "
    "prod var std var_mean norm linalg_vector_norm": partial(_passes, passes=(1,)),
    "split_with_sizes_copy _softmax _log_softmax native_layer_norm native_group_norm "
    "_fused_rms_norm _amp_foreach_non_finite_check_and_unscale": partial(_passes, passes=(2,)),
    "_chunk_cat": partial(_passes, passes=(1, 0, 0, 1)),
    "native_dropout": partial(_passes, passes=(2.5,)),  # and a mask of bytes
    "native_batch_norm cudnn_batch_norm miopen_batch_norm": partial(_passes, passes=(3,)),
    "_softmax_backward_data _log_softmax_backward_data native_layer_norm_backward "
    "native_group_norm_backward _fused_rms_norm_backward": partial(_passes, passes=(2, 1)),
    "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward": partial(
        _passes, passes=(3, 2)
    ),
    "nll_loss_forward": partial(_passes, passes=(0, 2)),  # it reads one value of each row
    "nll_loss_backward": partial(_passes, passes=(0, 0, 2)),  # after a fill, which is its own op
    "embedding_dense_backward": partial(_passes, passes=(2, 1)),
    "index_select gather": _look_up,
    "index_add index_copy scatter scatter_add": partial(_look_up, passes=3),
    "_fused_adam _fused_adamw": partial(_passes, passes=(2, 1, 2, 2)),
    "_fused_sgd _fused_adagrad": partial(_passes, passes=(2, 1, 2)),
}
_BY_NAME = {name: rule for names, rule in _ATEN.items() for name in names.split()}


@lru_cache(maxsize=4096)
def rule_of(name: str) -> Rule | None:
    if name.startswith("aten::"):
        base = name.removeprefix("aten::").removeprefix("_foreach_").removesuffix("_")
        return WHOLE.get(name) or _BY_NAME.get(base)
    if name.startswith("triton_") and not name.startswith("triton_tem"):  # a matmul or attention
        return _compiled
    return WHOLE.get(name)


def row_of(name: str, inputs: Inputs) -> Measurement | None:
    """The op's query. None if it has no rule, or its trace does not give what the rule needs."""
    rule = rule_of(name)
    try:
        row = rule(name, inputs) if rule else None
        if row:
            check(row)
    except (ValueError, TypeError, LookupError, ArithmeticError):
        return None
    return row
