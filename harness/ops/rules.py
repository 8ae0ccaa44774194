"""How each kind of op labels its dimensions. `ops.toml` names the rule of every op."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.ops.call import Call, TensorType
from harness.ops.labels import Dims, Labels, aligned, numbered
from harness.ops.spans import Span

Outputs = tuple[TensorType, ...]
Rule = Callable[[Call, Outputs], Labels]
RULES: dict[str, Rule] = {}


def rule(function: Rule) -> Rule:
    RULES[function.__name__] = function
    return function


def _labels(call: Call, outputs: Outputs, out: Dims, named: dict[str, Dims], **more: Any) -> Labels:
    """Labels for operands by name; `first` is the first operand. Any other is needed whole."""
    operands = [
        named.get(name, (None,) * operand.ndim)
        for name, operand in zip(call.operand_names, call.operands, strict=True)
    ]
    if "first" in named:
        operands[0] = named["first"]
    addends = frozenset(i for i, name in enumerate(call.operand_names) if name == "bias")
    return Labels(tuple(operands), (out,) * len(outputs), addends=addends, **more)


def _dims(call: Call) -> list[int]:
    """The dimensions that the op works along: all of them when it names none."""
    dims, ndim = call.get("dim", call.get("dims")), call.operands[0].ndim
    if dims is None or dims == () or isinstance(dims, bool):  # x.var(False) is not a dimension
        return list(range(ndim))
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]


@rule
def whole(call: Call, outputs: Outputs) -> Labels:
    """No dimension can be split."""
    operands = tuple((None,) * operand.ndim for operand in call.operands)
    return Labels(operands, tuple((None,) * output.ndim for output in outputs))


@rule
def broadcast(call: Call, outputs: Outputs) -> Labels:
    out = numbered(outputs[0].ndim)
    operands = tuple(aligned(operand.shape, outputs[0].shape, out) for operand in call.operands)
    return Labels(operands, (out,) * len(outputs))


@rule
def blocked(call: Call, outputs: Outputs) -> Labels:
    """Rule for flat tensors, of which some hold one value for each block of the others."""
    return Labels((("blocks",),) * len(call.operands), (("blocks",),))


@rule
def cast(call: Call, outputs: Outputs) -> Labels:
    """Rule for casts and `size`. A second tensor lends only its dtype; `size` reads no values."""
    unread = frozenset(range(len(outputs), len(call.operands)))
    out = numbered(outputs[0].ndim) if outputs else ()
    return _labels(call, outputs, out, {"first": out} if outputs else {}, unread=unread)


@rule
def prelu(call: Call, outputs: Outputs) -> Labels:
    out = numbered(outputs[0].ndim)
    per_channel = {"weight": out[1:2]} if call.get("weight").numel > 1 else {}
    return _labels(call, outputs, out, {"first": out} | per_channel)


@rule
def channels(call: Call, outputs: Outputs) -> Labels:
    """Rule for channel dropout, which draws once a channel.

    Without a batch, that is dimension 0.
    """
    ndim, spatial = outputs[0].ndim, re.search(r"(\d)d", call.op.name)
    leading = 1 if spatial and ndim <= int(spatial[1]) + 1 else 2
    out = numbered(ndim, range(leading, ndim))
    return _labels(call, outputs, out, {"first": out})


@rule
def along(call: Call, outputs: Outputs) -> Labels:
    """Rule for ops along `dim`, which stays whole, as does any dimension whose sizes differ."""
    tensors, ndim = (*call.operands, *outputs), call.operands[0].ndim
    shapes = [tensor.shape for tensor in tensors if tensor.ndim == ndim]
    uneven = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    dims = numbered(ndim, [*_dims(call), *uneven])
    labels = tuple(dims if tensor.ndim == ndim else (None,) * tensor.ndim for tensor in tensors)
    return Labels(labels[: len(call.operands)], labels[len(call.operands) :])


@rule
def masked_softmax(call: Call, outputs: Outputs) -> Labels:
    out = numbered(outputs[0].ndim, [-1])
    operands = tuple(aligned(operand.shape, outputs[0].shape, out) for operand in call.operands)
    return Labels(operands, (out,))


@rule
def reduce(call: Call, outputs: Outputs) -> Labels:
    if len(call.operands) > 1:  # max(a, b)
        return broadcast(call, outputs)
    reduced, dims = _dims(call), numbered(call.operands[0].ndim)
    kept = numbered(len(dims), reduced)
    out = kept if outputs[0].ndim == len(dims) else tuple(filter(None, kept))
    gone = frozenset(label for label in dims if label and label not in out)
    averaged = gone if call.op.combine == "mean" else frozenset()
    summable = call.op.combine and outputs[0].dtype.is_floating_point
    return _labels(call, outputs, out, {"first": dims if summable else kept}, averaged=averaged)


@rule
def regroup(call: Call, outputs: Outputs) -> Labels:
    """Rule for reshapes: two dimensions share a label if equally many elements lie outside each."""
    if outputs[0].numel != call.operands[0].numel:  # a view as another dtype
        return whole(call, outputs)

    def starts(shape: tuple[int, ...]) -> Dims:
        outside, labels = 1, []
        for size in shape:
            labels.append(f"after{outside}" if size > 1 else None)
            outside *= size
        return tuple(labels)

    before, after = starts(call.operands[0].shape), starts(outputs[0].shape)
    shared = set(before) & set(after)
    before, after = (tuple(x if x in shared else None for x in dims) for dims in (before, after))
    sizes = {name: after for name in ("size", "shape") if isinstance(call.get(name), tuple)}
    if split := call.get("sizes"):
        sizes["sizes"] = after[call.get("dim") % len(before) :][: len(split)]
    return Labels((before,), (after,), sizes=sizes)


@rule
def permute(call: Call, outputs: Outputs) -> Labels:
    dims = numbered(outputs[0].ndim)
    order = list(call.get("dims", range(len(dims))))
    if dims and "dims" not in call.named:
        first, second = call.get("dim0"), call.get("dim1")
        order[first], order[second] = order[second], order[first]
    return Labels((dims,), (tuple(dims[dim] for dim in order),))


@rule
def expand(call: Call, outputs: Outputs) -> Labels:
    labels = broadcast(call, outputs)
    return replace(labels, sizes={"size": labels.outputs[0]})


@rule
def unchanged(call: Call, outputs: Outputs) -> Labels:
    """Rule under which a dimension can be split if the op leaves its size alone."""
    before = broadcast(call, outputs).operands[0]
    return Labels((before,), ((None,) * (outputs[0].ndim - len(before)) + before,))


@rule
def pad(call: Call, outputs: Outputs) -> Labels:
    widths = call.get("pad")
    dims = numbered(outputs[0].ndim, (-1 - i // 2 for i, width in enumerate(widths) if width))
    return Labels((dims,), (dims,))


@rule
def stack(call: Call, outputs: Outputs) -> Labels:
    out = numbered(outputs[0].ndim, [call.get("dim")])
    return _labels(call, outputs, out, {"tensors": tuple(filter(None, out))})


@rule
def getitem(call: Call, outputs: Outputs) -> Labels:
    source, index = call.operands[0], call.get("index")
    if isinstance(index, TensorType):
        rows, rest = tuple(f"i{dim}" for dim in range(index.ndim)), numbered(source.ndim)[1:]
        return Labels(((None, *rest), rows), (rows + rest,))
    subscripts = list(index) if isinstance(index, tuple) else [index]
    if any(
        type(subscript) not in (int, slice) and subscript not in (None, ...)
        for subscript in subscripts
    ):
        return whole(call, outputs)
    ellipsis = subscripts.index(...) if ... in subscripts else len(subscripts)
    indexed = sum(subscript not in (None, ...) for subscript in subscripts)
    subscripts[ellipsis : ellipsis + 1] = [slice(None)] * (source.ndim - indexed)
    before: list[str | None] = []
    after: list[str | None] = []
    for subscript in subscripts:
        kept = isinstance(subscript, slice) and _is_regular(subscript, source.shape[len(before)])
        label = f"d{len(before)}" if kept else None
        before += [] if subscript is None else [label]
        after += [] if isinstance(subscript, int) else [label]
    return Labels((tuple(before),), (tuple(after),))


def _is_regular(subscript: slice, size: int) -> bool:
    """Whether a slice takes the same from each shard: all, or every other value as in `1::2`."""
    step = subscript.step or 1
    return subscript.stop is None and 0 <= (subscript.start or 0) < step and size % step == 0


@rule
def linear(call: Call, outputs: Outputs) -> Labels:
    rows = numbered(call.operands[0].ndim - 1)
    columns: Dims = ("n",) * (call.get("weight").ndim - 1)
    named = {"first": (*rows, "k"), "weight": (*columns, "k")}
    if bias := call.get("bias"):
        named["bias"] = aligned(bias.shape, outputs[0].shape, rows + columns)
    return _labels(call, outputs, rows + columns, named)


@rule
def matmul(call: Call, outputs: Outputs) -> Labels:
    *bias, left, right = call.operands
    rows: Dims = ("m",) if left.ndim > 1 else ()
    columns: Dims = ("n",) if right.ndim > 1 else ()
    batch = numbered(outputs[0].ndim - len(rows + columns))
    sizes, out = outputs[0].shape[: len(batch)], batch + rows + columns
    operands = (
        *(aligned(addend.shape, outputs[0].shape, out) for addend in bias),
        (*aligned(left.shape[:-2], sizes, batch), *rows, "k"),
        (*aligned(right.shape[:-2], sizes, batch), "k", *columns),
    )
    return Labels(operands, (out,), addends=frozenset(range(len(bias))))


@rule
def expert_matmul(call: Call, outputs: Outputs) -> Labels:
    rows = numbered(outputs[0].ndim - 1)
    named = {"first": (*rows, "k"), "weight": (rows[0], "k", "n")}
    if bias := call.get("bias"):
        named["bias"] = aligned(bias.shape, outputs[0].shape, (*rows, "n"))
    return _labels(call, outputs, (*rows, "n"), named)


@rule
def projection(call: Call, outputs: Outputs) -> Labels:
    """A linear whose weight may be transposed, packed beside its scales, or one for each expert."""
    rows = numbered(call.operands[0].ndim - 1)
    weight = (*rows[: call.get("weight").ndim - 2], *("kn" if call.get("transposed") else "nk"))
    named = {"first": (*rows, "k"), "weight": weight, "scales": weight}
    if bias := call.get("bias"):
        named["bias"] = aligned(bias.shape, outputs[0].shape, (*rows, "n"))
    return _labels(call, outputs, (*rows, "n"), named)


@rule
def grouped_mm(call: Call, outputs: Outputs) -> Labels:
    """Rule for grouped GEMMs. Offsets count rows from the start, so those rows stay whole."""
    ranks = call.operands[0].ndim, call.operands[1].ndim
    if ranks == (3, 3):
        named: dict[str, Dims] = {"first": tuple("gmk"), "mat_b": tuple("gkn")}
        return _labels(call, outputs, tuple("gmn"), named)
    if ranks == (2, 3):
        named = {"first": tuple("mk"), "mat_b": (None, "k", "n")}
        return _labels(call, outputs, tuple("mn"), named, whole=frozenset("m"))
    return whole(call, outputs)


@rule
def scaled_mm(call: Call, outputs: Outputs) -> Labels:
    return Labels((tuple("gmk"), tuple("gnk")), (tuple("gmn"),))


@rule
def fp8_cast(call: Call, outputs: Outputs) -> Labels:
    """Rule for a cast, whose second copy is transposed, and for its scale, which needs it whole."""
    if not outputs[0].ndim:
        dims = numbered(call.operands[0].ndim)
        return Labels((dims,), ((),), whole=frozenset(filter(None, dims)))
    return Labels((tuple("rc"),), (tuple("rc"), tuple("cr"))[: len(outputs)])


@rule
def conv(call: Call, outputs: Outputs) -> Labels:
    spatial: Dims = (None,) * (call.get("weight").ndim - 2)
    batch: Dims = ("n",) * (outputs[0].ndim - len(spatial) - 1)
    grouped = call.get("groups", 1) > 1  # then channels split only between groups
    source, target = ("g", "g") if grouped else ("i", "o")
    weight = (source, target) if call.op.rule == "conv_transpose" else (target, source)
    named = {
        "first": (*batch, source, *spatial),
        "weight": (*(("g", None) if grouped else weight), *spatial),
        "bias": (target,),
    }
    sizes = {"groups": ("g",)} if grouped else {}
    return _labels(call, outputs, (*batch, target, *spatial), named, sizes=sizes)


RULES["conv_transpose"] = conv


@rule
def pool(call: Call, outputs: Outputs) -> Labels:
    spatial = int(re.findall(r"(\d)d", call.op.name)[-1])
    dims = numbered(outputs[0].ndim, range(-spatial, 0))
    return _labels(call, outputs, dims, {"first": dims})


@rule
def embedding(call: Call, outputs: Outputs) -> Labels:
    if call.get("max_norm") is not None or call.get("scale_grad_by_freq"):
        return whole(call, outputs)
    rows = numbered(call.operands[0].ndim)
    vocabulary = "v" if call.get("padding_idx") is None else None
    return _labels(call, outputs, (*rows, "h"), {"first": rows, "weight": (vocabulary, "h")})


@rule
def gather(call: Call, outputs: Outputs) -> Labels:
    source = along(call, outputs).operands[0]
    index = tuple("j" if dim in _dims(call) else label for dim, label in enumerate(source))
    return _labels(call, outputs, index, {"first": source, "index": index})


@rule
def index_select(call: Call, outputs: Outputs) -> Labels:
    source, picked = numbered(outputs[0].ndim, _dims(call)), ("j",) * call.get("index").ndim
    out = tuple(label or (picked[0] if picked else None) for label in source)
    return _labels(call, outputs, out, {"first": source, "index": picked})


@rule
def one_hot(call: Call, outputs: Outputs) -> Labels:
    rows = numbered(call.operands[0].ndim)
    return Labels((rows,), ((*rows, None),))


@rule
def batch_norm(call: Call, outputs: Outputs) -> Labels:
    """Rule for batch norm: in training, batch shards swap each channel's sum and sum of squares."""
    dims = numbered(outputs[0].ndim)
    named = dict.fromkeys(call.operand_names, dims[1:2]) | {"first": dims}
    pooled = [label for label in dims[:1] + dims[2:] if label and call.get("training")]
    exchanges = dict.fromkeys(pooled, 2)
    return _labels(call, outputs, dims, named, exchanges=exchanges, exchanged_over=dims[1:2])


@rule
def layer_norm(call: Call, outputs: Outputs) -> Labels:
    dims = numbered(outputs[0].ndim, range(-len(call.get("normalized_shape")), 0))
    return _labels(call, outputs, dims, {"first": dims})


@rule
def group_norm(call: Call, outputs: Outputs) -> Labels:
    dims = numbered(outputs[0].ndim, range(2, outputs[0].ndim))
    named = {"first": dims, "weight": dims[1:2], "bias": dims[1:2]}
    return _labels(call, outputs, dims, named, sizes={"num_groups": dims[1:2]})


@rule
def attention(call: Call, outputs: Outputs) -> Labels:
    sizes, batch = outputs[0].shape[:-2], numbered(outputs[0].ndim - 2)
    query, key = call.operands[:2]
    # These masks count queries from the first, so a shard of them would get the wrong one.
    queries = "keys" if any(Span.of(call)) else "queries"

    def leading(tensor: TensorType) -> Dims:
        dims = aligned(tensor.shape[:-2], sizes, batch)
        grouped = dims and call.get("enable_gqa") and tensor.shape[-3] > 1
        return (*dims[:-1], batch[-1]) if grouped else dims

    named = {
        "first": (*leading(query), queries, None),
        "key": (*leading(key), "keys", None),
        "value": (*leading(call.operands[2]), "keys", None),
        "sinks": batch[-1:],
    }
    if mask := call.get("attn_mask"):
        scores = (*sizes, query.shape[-2], key.shape[-2])
        named["attn_mask"] = aligned(mask.shape, scores, (*batch, queries, "keys"))
    return _labels(call, outputs, (*batch, queries, None), named, whole=frozenset({"keys"}))


@rule
def scan(call: Call, outputs: Outputs) -> Labels:
    """Rule for scans of [batch, seq, heads, ...]. One group of B and C serves every head."""
    out = "batch", "seq", "heads", None

    def dims_of(tensor: TensorType) -> Dims:
        if tensor.ndim == 1:
            return ("heads",)
        shared = tensor.shape[2] == 1 < outputs[0].shape[2]
        return ("batch", "seq", None if shared else "heads", None)[: tensor.ndim]

    return Labels(tuple(map(dims_of, call.operands)), (out,), whole=frozenset({"seq"}))


@rule
def channel_scan(call: Call, outputs: Outputs) -> Labels:
    """Rule for scans of [batch, channels, seq]. B and C serve every channel."""
    out = "batch", "channels", "seq"
    by_rank: dict[int, Dims] = {1: ("channels",), 2: ("channels", None), 3: out}
    operands = tuple(
        ("batch", None, "seq") if name in ("B", "C") else by_rank[operand.ndim]
        for name, operand in zip(call.operand_names, call.operands, strict=True)
    )
    return Labels(operands, (out,), whole=frozenset({"seq"}))


def _reduced(call: Call, outputs: Outputs, rows: Dims) -> tuple[Dims, frozenset[str]]:
    """A loss's output labels, and those over which it takes a mean."""
    if outputs[0].ndim:
        return rows, frozenset()
    averaged = {"mean": rows, "batchmean": rows[:1]}.get(call.get("reduction", "mean"), ())
    return (), frozenset(filter(None, averaged))


def _old_reduction(call: Call) -> bool:
    """Whether the reduction may be given in one of torch's deprecated ways."""
    return len(call.args) > len(call.op.params) or bool({"size_average", "reduce"} & {*call.named})


@rule
def loss(call: Call, outputs: Outputs) -> Labels:
    if _old_reduction(call):
        return whole(call, outputs)
    ndim = max(operand.ndim for operand in call.operands)
    padded = ((1,) * (ndim - operand.ndim) + operand.shape for operand in call.operands)
    full, dims = tuple(map(max, zip(*padded, strict=True))), numbered(ndim)
    out, averaged = _reduced(call, outputs, dims)
    operands = tuple(aligned(operand.shape, full, dims) for operand in call.operands)
    return Labels(operands, (out,), averaged=averaged)


@rule
def class_loss(call: Call, outputs: Outputs) -> Labels:
    """Rule for class losses: class shards swap each row's max, sum of exps and target logit."""
    logits, target = call.operands[:2]
    weighted = call.get("weight") is not None
    if _old_reduction(call) or (weighted and call.get("reduction", "mean") == "mean"):
        return whole(call, outputs)  # a weighted mean divides by the sum of all rows' weights
    soft = target.shape == logits.shape
    plain = call.op.name == "F.cross_entropy" and not (
        soft or weighted or call.get("label_smoothing")
    )
    rows = numbered(logits.ndim - 1)
    dims = (*rows[:1], "classes" if plain else None, *rows[1:])
    out, averaged = _reduced(call, outputs, rows)
    named = {"first": dims, "target": dims if soft else rows or (None,) * target.ndim}
    exchanges = {"classes": 3} if plain else {}
    return _labels(
        call, outputs, out, named, averaged=averaged, exchanges=exchanges, exchanged_over=rows
    )


@rule
def linear_loss(call: Call, outputs: Outputs) -> Labels:
    """Rule for a linear fused with its `class_loss`."""
    rows = numbered(call.operands[0].ndim - 1)
    out, averaged = _reduced(call, outputs, rows)
    named = {"first": (*rows, "k"), "weight": ("classes", "k"), "target": rows}
    labels = _labels(call, outputs, out, named | {"bias": ("classes",)}, averaged=averaged)
    return replace(labels, whole=frozenset("k"), exchanges={"classes": 3}, exchanged_over=rows)
