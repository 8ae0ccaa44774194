"""One or more valid calls of every op in the registry, as `one_op` takes them."""

from harness.ops.registry import Module, builtin
from support import tensor as T


def index(*shape):
    return T(*shape, dtype="int64")


X, IMAGE, MASK = T(4, 6, 8), T(4, 4, 6, 6), T(6, 8, dtype="bool")
Q, KV = T(2, 4, 6, 8), T(2, 2, 6, 8)
HEADS, GROUPS = T(2, 6, 4, 8), T(2, 6, 2, 4)
BINARY = [(X, T(6, 1)), (X, X)]

# By the function's own name, without its namespace. A trailing dict holds keyword arguments.
BY_NAME = {
    "clamp clip": [(X, -0.5, 0.5), (X, T(8), T(6, 1))],
    "clamp_max clamp_min full_like": [(X, 0.25)],
    "threshold": [(X, 0.1, 20.0)],
    "bitwise_not invert": [(index(4, 6),)],
    "bitwise_and bitwise_or bitwise_xor and_ or_": [(index(4, 6), index(6))],
    "to type": [(X, {"kw": {"dtype": "fp64"}})],
    "type_as": [(X, T(2, 4, dtype="fp64"))],
    "prelu": [(X, T(6)), (X, T(1))],
    "rrelu alpha_dropout feature_alpha_dropout": [(IMAGE, {"kw": {"training": True}})],
    "dropout2d Dropout2d": [(IMAGE,)],
    "dropout3d Dropout3d": [(T(2, 2, 2, 2, 2),), (IMAGE,)],
    "zeros ones": [([4, 6],)],
    "full": [([4, 6], 2.0)],
    "arange": [(6,)],
    "add sub subtract mul multiply div divide true_divide truediv": [*BINARY, (X, 2.0)],
    "floor_divide floordiv remainder fmod mod pow float_power copysign maximum minimum": BINARY,
    "atan2 eq ne lt le gt ge logical_and logical_or logical_xor": BINARY,
    "heaviside": [(T(4, 6, requires_grad=False), T(6, requires_grad=False))],
    "torch.where": [(MASK, X, T(8))],
    "Tensor.where": [(X, MASK, T(8))],
    "masked_fill": [(X, MASK, 3.0)],
    "lerp addcmul addcdiv": [(X, T(8), T(6, 1))],
    "view reshape": [(X, [4, 6, 2, -1]), (X, [24, 8]), (X, [8, 24]), (T(6, 4), [8, 3])],
    "expert_matmul": [
        (T(2, 4, 2, 6, 8), T(2, 8, 4)),
        (T(2, 4, 6, 8), T(2, 8, 4), T(2, 1, 1, 4)),
    ],
    "causal_conv": [(X, T(6, 3), T(6), {"kw": {"activation": "silu"}}), (X, T(6, 4))],
    "mamba_scan": [(X, X, T(6, 2), T(4, 2, 8), T(4, 2, 8), T(6), T(6), X)],
    "mamba2_scan": [
        (HEADS, T(2, 6, 4), T(4), GROUPS, GROUPS, T(4), T(4), 4),
        (HEADS, T(2, 6, 4), T(4), T(2, 6, 1, 4), T(2, 6, 1, 4), T(4), T(4)),
    ],
    "gated_delta_rule": [
        (GROUPS, GROUPS, HEADS, T(2, 6, 4), T(2, 6, 4)),
        (HEADS, HEADS, HEADS, HEADS, T(2, 6, 4)),
    ],
    "local_attention": [
        (Q, Q, Q, {"kw": {"doc_len": 6}}),
        (Q, KV, KV, {"kw": {"sinks": T(4), "is_causal": True, "enable_gqa": True}}),
    ],
    "masked_softmax": [(X, MASK, 0.5)],
    "flatten": [(X, 1), (X,)],
    "squeeze": [(T(4, 1, 2),), (T(4, 1, 2), 1)],
    "unsqueeze": [(X, 1), (X, -1)],
    "unflatten": [(X, -1, [2, 4]), (X, 1, [-1, 3])],
    "permute": [(X, [2, 0, 1])],
    "transpose": [(X, 0, -1)],
    "t": [(T(4, 6),)],
    "expand": [(T(4, 1, 8), [2, -1, 6, 8])],
    "repeat": [(X, [2, 1, 2, 1])],
    "pad": [(X, [1, 2, 0, 0, -1, 1])],
    "split": [(X, 2, 1), (X, [1, 3])],
    "chunk": [(X, 2, -1), (X, 1)],
    "narrow": [(X, 1, 1, 4)],
    "flip": [(X, [0, 2])],
    "roll": [(X, 1, 1), (X, 3)],
    "repeat_interleave": [(X, 2, 1), (X, 2)],
    "cat concat": [([X, T(4, 2, 8)], 1), ([X, X],)],
    "stack": [([X, X], 1), ([X, X], -1)],
    "select": [(X, 1, 3)],
    "unbind": [(X, 1)],
    "getitem": [
        (X, {"kw": {"index": ":, 1:3"}}),
        (X, {"kw": {"index": "0, ..., None, ::2"}}),
        (X, index(2, 4)),
    ],
    "size": [(X,), (X, 1)],
    "sum mean amax amin var std": [(X,), (X, [0, 2]), (X, {"kw": {"dim": 1, "keepdim": True}})],
    "all any": [(MASK,), (MASK, 1)],
    "max min": [(X,), (X, 1), (X, T(8))],
    "argmax argmin prod logsumexp cumsum cumprod softmax log_softmax softmin": [(X, 1), (X, -1)],
    "sort argsort": [(X,), (X, {"kw": {"dim": 0}})],
    "topk": [(X, 2), (X, 6, 1)],
    "linear": [(X, T(10, 8), T(10)), (X, T(10, 8)), (T(8), T(10, 8)), (X, T(8))],
    "matmul": [(T(4, 1, 2, 6), T(2, 6, 8)), (T(6), T(2, 6, 8)), (X, T(8)), (T(6), T(6))],
    "mm": [(T(4, 6), T(6, 8))],
    "bmm": [(X, T(4, 8, 2))],
    "mv": [(T(4, 6), T(6))],
    "dot": [(T(6), T(6))],
    "addmm": [(T(4, 8), T(4, 6), T(6, 8))],
    "baddbmm": [(T(4, 6, 2), X, T(4, 8, 2))],
    "grouped_mm": [
        (
            T(32, 16, dtype="bf16"),
            T(2, 16, 32, dtype="bf16"),
            {"kw": {"offs": T(2, dtype="int32")}},
        ),
        (T(2, 16, 16, dtype="bf16"), T(2, 16, 32, dtype="bf16")),
    ],
    "embedding": [(index(4, 6), T(10, 8)), (index(4), T(10, 8), 3)],
    "gather": [(X, 1, index(4, 2, 8)), (X, 1, index(2, 2, 8))],
    "index_select": [(X, 1, index(4))],
    "scatter": [(X, 1, index(4, 1, 8), T(4, 1, 8))],
    "scatter_add": [(X, 1, index(4, 2, 8), T(4, 2, 8))],
    "index_add": [(X, 1, index(4), T(4, 4, 8))],
    "one_hot": [(index(4, 6), 5)],
    "batch_norm": [
        (IMAGE, "None", "None", T(4), T(4), True),
        (IMAGE, T(4, requires_grad=False), T(4, requires_grad=False)),
    ],
    "layer_norm": [(X, [8], T(8), T(8)), (X, [6, 8])],
    "rms_norm": [(X, [8], T(8))],
    "group_norm": [(IMAGE, 2, T(4), T(4)), (IMAGE, 1)],
    "scaled_dot_product_attention": [
        (Q, KV, KV, {"kw": {"enable_gqa": True, "is_causal": True}}),
        (Q, T(2, 4, 10, 8), T(2, 4, 10, 4), T(2, 1, 6, 10)),
    ],
    "cross_entropy nll_loss": [
        (T(4, 6), index(4)),
        (X, index(4, 8), {"kw": {"reduction": "sum"}}),
        (T(4, 6), index(4), {"kw": {"reduction": "none"}}),
        (T(4, 6), index(4), T(6, requires_grad=False)),
    ],
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy": [
        (X, X),
        (X, X, {"kw": {"reduction": "none"}}),
    ],
    "binary_cross_entropy_with_logits": [
        (X, X, {"kw": {"reduction": "sum", "weight": T(8, requires_grad=False)}})
    ],
    "kl_div": [(X, X, {"kw": {"reduction": "batchmean"}})],
    "nn.Linear": [(X, {"kw": {"in_features": 8, "out_features": 10}})],
    "nn.Embedding": [(index(4, 6), {"kw": {"num_embeddings": 10, "embedding_dim": 8}})],
    "nn.SyncBatchNorm": [(IMAGE, {"kw": {"num_features": 4}})],
    "nn.LayerNorm nn.RMSNorm": [(X, {"kw": {"normalized_shape": 8}})],
    "nn.GroupNorm": [(IMAGE, {"kw": {"num_groups": 2, "num_channels": 4}})],
    "nn.Softmax nn.LogSoftmax": [(X, {"kw": {"dim": 1}})],
    "nn.CrossEntropyLoss": [(T(4, 6), index(4), {"kw": {"label_smoothing": 0.1}})],
    "nn.MSELoss": [(X, X)],
}
for n in (1, 2, 3):
    x, kernel = T(2, 4, *[6] * n), [3] * n
    layer = {"in_channels": 4, "out_channels": 6, "kernel_size": 3, "stride": 2}
    BY_NAME |= {
        f"conv{n}d": [
            (x, T(6, 4, *kernel), T(6), {"kw": {"padding": "same"}}),
            (x, T(6, 2, *kernel), {"kw": {"groups": 2, "stride": 2}}),
            (T(4, *[6] * n), T(6, 4, *kernel)),
        ],
        f"conv_transpose{n}d": [
            (x, T(4, 6, *kernel), T(6), {"kw": {"stride": 2, "output_padding": 1}}),
            (x, T(4, 3, *kernel), T(6), {"kw": {"groups": 2}}),
            (T(4, *[6] * n), T(4, 6, *kernel)),
        ],
        f"nn.Conv{n}d nn.ConvTranspose{n}d": [(x, {"kw": layer})],
        f"nn.BatchNorm{n}d": [(x, {"kw": {"num_features": 4}})],
        f"max_pool{n}d avg_pool{n}d adaptive_max_pool{n}d adaptive_avg_pool{n}d": [(x, 2)],
        f"nn.MaxPool{n}d nn.AvgPool{n}d": [(x, {"kw": {"kernel_size": 3, "stride": 2}})],
        f"nn.AdaptiveMaxPool{n}d nn.AdaptiveAvgPool{n}d": [(x, {"kw": {"output_size": 4}})],
    }
_CASES = {name: cases for names, cases in BY_NAME.items() for name in names.split()}


def cases_of(name):
    """(inputs, args) for each call of the op. An in-place form is called as its plain one is."""
    entry = builtin().entries[name]
    function = name.rpartition(".")[2]
    if not isinstance(entry, Module) and entry.in_place:
        function = function[1:] if name.startswith("operator.") else function[:-1]
        function += "_" * (function in ("and", "or"))
    for case in _CASES.get(name, _CASES.get(function, [(X,)])):
        keywords = isinstance(case[-1], dict) and "kw" in case[-1]
        inputs, args = (case[:-1], case[-1]["kw"]) if keywords else (case, {})
        if function == "float_power" and name.endswith("_"):  # its result is always fp64
            inputs = [each | {"dtype": "fp64"} for each in inputs]
        yield list(inputs), args


NAMES = [name for name in builtin().entries if not name.startswith(("optim.", "recipe."))]
