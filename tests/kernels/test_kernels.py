"""Every kernel against formulas in float64: on the GPU if there is one, else in the interpreter."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import harness_kernels
from harness_kernels import _tiles, reference
from harness_kernels.check import check

pytest.importorskip("triton")

from harness_kernels._partials import sum_partials
from kernel_tools.poison import poisoned_outputs
from kernel_tools.tunings import tuned_to

# From NumPy, in the interpreter, about NaN and about lanes outside the mask.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter truncates to bf16, so each rounding may cost a whole ulp.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}


def add_rms_norm_oracle(input, residual, weight, eps=1e-6):
    summed = input + residual
    return summed / (summed.square().mean(-1, keepdim=True) + eps).sqrt() * weight, summed


def swiglu_oracle(gate, up):
    return gate / (1 + (-gate).exp()) * up


def rope_oracle(input, cos, sin):
    head_dim = cos.shape[1]
    x = input if input.ndim == 4 else input.unflatten(2, (input.shape[2] // head_dim, head_dim))
    sign = torch.where(torch.arange(head_dim, device=x.device) < head_dim // 2, -1, 1)
    return (x * cos[:, None] + x.roll(head_dim // 2, -1) * sign * sin[:, None]).permute(0, 2, 1, 3)


def add_layer_norm_oracle(input, residual, weight, bias, eps=1e-5):
    summed = input + residual
    centred = summed - summed.mean(-1, keepdim=True)
    return add_rms_norm_oracle(centred, 0, weight, eps)[0] + bias, summed


def bias_gelu_oracle(input, bias, approximate="none"):
    x = input + bias
    if approximate == "tanh":
        return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return x / 2 * (1 + (x / math.sqrt(2)).erf())


def cross_entropy_oracle(input, target, ignore_index=-100, reduction="mean"):
    counted = target != ignore_index
    picked = input.log_softmax(1).gather(1, (target * counted)[:, None])[:, 0]
    losses = torch.where(counted, -picked, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


ORACLES = {
    "add_layer_norm": add_layer_norm_oracle,
    "add_rms_norm": add_rms_norm_oracle,
    "bias_gelu": bias_gelu_oracle,
    "cross_entropy": cross_entropy_oracle,
    "rope": rope_oracle,
    "softmax": lambda input, dim=-1: input.softmax(dim),
    "swiglu": swiglu_oracle,
}
NORMS = ["add_layer_norm", "add_rms_norm"]


def junk(x):
    return torch.full_like(x, torch.nan if x.is_floating_point() else 10**9)


# Ways to hold the same values in memory.
LAYOUTS = {
    "contiguous": lambda x: x,
    "chunk": lambda x: torch.cat((junk(x), x), -1)[..., x.shape[-1] :],
    "every_other": lambda x: torch.stack((x, junk(x)), -1)[..., 0],
    "leading_swapped": lambda x: (
        x.transpose(0, 1).contiguous().transpose(0, 1) if x.ndim > 1 else x
    ),
    "broadcast": lambda x: x[:1].expand_as(x),
}

SHAPES = [
    *(
        (name, shape)
        for name in (*NORMS, "bias_gelu", "softmax", "swiglu")
        for shape in [(7,), (3, 1), (2, 3, 37), (70, 33), (5, 1025), (2, 4096), (0, 8), (3, 0)]
    ),
    *((name, ()) for name in ("bias_gelu", "softmax", "swiglu")),
    *((name, (5, 8193)) for name in NORMS),  # too wide to hold the partial sums
    *(("softmax", (2, width)) for width in (16_385, 32_769)),  # or backward's rows, or forward's
    *(("cross_entropy", shape) for shape in [(1, 1), (3, 2), (70, 33), (2, 4097), (0, 8)]),
    *(
        ("rope", shape)
        for shape in [(1, 1, 1, 2), (2, 5, 3, 10), (2, 7, 3, 128), (1, 3, 2, 600), (3, 4, 1, 80)]
    ),
    *(("rope", shape) for shape in [(0, 3, 2, 4), (2, 0, 2, 4), (2, 3, 0, 4)]),
]
SMALL = dict.fromkeys(ORACLES, (2, 3, 37)) | {"cross_entropy": (6, 37), "rope": (2, 5, 3, 10)}


@pytest.fixture(autouse=True)
def _poisoned_outputs():
    with poisoned_outputs():
        yield


def arguments(name, shape, dtype=torch.float32, layout="contiguous"):
    torch.manual_seed(0)
    shapes = {
        "add_layer_norm": [shape, shape, shape[-1:], shape[-1:]],
        "add_rms_norm": [shape, shape, shape[-1:]],
        "bias_gelu": [shape, shape[-1:]],
        "rope": [shape, shape[1::2], shape[1::2]],
        "swiglu": [shape, shape],
    }.get(name, [shape])
    args = [LAYOUTS[layout](torch.randn(s, dtype=dtype, device=DEVICE)) for s in shapes]
    args = [x.requires_grad_(name != "rope" or i == 0) for i, x in enumerate(args)]
    if name == "cross_entropy":
        target = torch.randint(shape[1], shape[:1], device=DEVICE)
        target[2::3] = -100
        args.append(LAYOUTS[layout](target))
    return args


def arranged(x, layout):
    return LAYOUTS[layout](x) if x.ndim else x


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_close(got, want, dtype):
    assert got.dtype == dtype
    scale = max(want.nan_to_num(0, 0, 0).square().mean().sqrt().item(), 1) if want.numel() else 1
    rtol = TOLERANCES[dtype]
    torch.testing.assert_close(got.double(), want, rtol=rtol, atol=rtol * scale, equal_nan=True)


def assert_matches(kernel, oracle, args, layout="contiguous", used=slice(None)):
    """Compare the outputs, then the gradients that flow back from those that are `used`."""
    dtype = args[0].dtype
    exact = [x.detach().double() if x.is_floating_point() else x for x in args]
    exact = [x.requires_grad_(like.requires_grad) for x, like in zip(exact, args, strict=True)]
    is_loss = not args[-1].is_floating_point()
    outputs, wanted = as_tuple(kernel(*args)), as_tuple(oracle(*exact))
    for got, want in zip(outputs, wanted, strict=True):
        assert_close(got, want, torch.float32 if is_loss else dtype)
    upstream = [arranged(x.new_empty(x.shape).normal_(), layout) for x in outputs[used]]
    torch.autograd.backward(outputs[used], upstream)
    torch.autograd.backward(wanted[used], [grad.double() for grad in upstream])
    for got, want in zip(args, exact, strict=True):
        if want.grad is None:
            assert got.grad is None
        else:
            assert_close(got.grad, want.grad, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("name", "shape"), SHAPES, ids=str)
def test_shapes_and_dtypes(name, shape, dtype):
    assert_matches(getattr(harness_kernels, name), ORACLES[name], arguments(name, shape, dtype))


@pytest.mark.parametrize(("name", "shape"), [x for x in SHAPES if x[1] != (3, 1)], ids=str)
def test_reference(name, shape):
    args = arguments(name, shape)
    on_meta = as_tuple(getattr(reference, name)(*(x.to("meta") for x in args)))
    assert [x.shape for x in on_meta] == [x.shape for x in as_tuple(ORACLES[name](*args))]
    assert_matches(getattr(reference, name), ORACLES[name], args)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ORACLES)
def test_strided_inputs_and_gradients(name, layout):
    args = arguments(name, SMALL[name], layout=layout)
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args, layout)


@pytest.mark.parametrize("name", ORACLES)
@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(data=st.data())
def test_random_cases_with_a_layout_for_each_argument(name, data):
    sizes = st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 4), st.integers(2, 150))
    batch, seq, heads, half = data.draw(sizes)
    shape = (batch, seq, heads, 2 * half) if name == "rope" else (batch, seq, heads * half + 1)
    shape = (batch * seq, shape[-1]) if name == "cross_entropy" else shape
    layouts = st.sampled_from(list(LAYOUTS))
    args = [
        LAYOUTS[data.draw(layouts)](x.detach()).requires_grad_(x.requires_grad)
        for x in arguments(name, shape, data.draw(st.sampled_from(list(TOLERANCES))))
    ]
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args, data.draw(layouts))


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.usefixtures("_also_dry")
def test_halves_of_a_chunk_are_not_copied(name):
    args = arguments(name, SMALL[name], layout="chunk")
    with torch.autograd.profiler.profile() as profile:
        outputs = as_tuple(getattr(harness_kernels, name)(*args))
        upstream = [arranged(x.detach(), "chunk") for x in outputs]
        torch.autograd.grad(outputs, args[0], upstream)
    assert "aten::clone" not in {event.name for event in profile.function_events}


@pytest.mark.parametrize("name", ORACLES)
def test_nan_and_infinity_spread_as_in_torch(name):
    args = arguments(name, SMALL[name])
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 200, -200], device=DEVICE)
    args[0].detach().flatten(0, -2)[:5, 0] = values
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args)
    assert check(name, *args).passed


@pytest.mark.parametrize("name", ORACLES)
def test_rows_that_start_past_2_to_the_31(name):
    """Three batches 2^30 elements apart. Pages in between are never touched, so cost nothing."""
    shape = {"rope": (3, 1, 1, 16), "cross_entropy": (3, 16)}.get(name, (3, 1, 16))
    first, *others = arguments(name, shape, torch.float16)
    try:
        with poisoned_outputs(False):
            storage = first.new_empty(2**31 + 16)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB of address space")
    spread = storage.as_strided(shape, (2**30, *first.stride()[1:])).copy_(first.detach())
    kernel = getattr(harness_kernels, name)
    others = [x.abs() % 16 for x in others] if name == "cross_entropy" else others  # none ignored
    assert_matches(kernel, ORACLES[name], [spread.requires_grad_(), *others])


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.usefixtures("_also_dry")
def test_what_is_saved_for_backward(name):
    args, saved = arguments(name, SMALL[name], torch.bfloat16, "chunk"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        outputs = as_tuple(getattr(harness_kernels, name)(*args))
    norm = [outputs[-1], *args[2:3]]
    tensors, fp32_shapes = {
        "add_layer_norm": (norm, [(6,), (6,)]),
        "add_rms_norm": (norm, [(6,)]),
        "cross_entropy": (args, [(6,), (6,), ()]),
        "rope": (args[1:], []),
        "softmax": (outputs, []),
    }.get(name, (args, []))
    assert [x.shape for x in saved if x.dtype == torch.float32] == fp32_shapes
    assert [x.data_ptr() for x in saved[: len(tensors)]] == [x.data_ptr() for x in tensors]
    assert len(saved) == len(tensors) + len(fp32_shapes)


@pytest.mark.parametrize("choice", [0, 1, 2])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (21, 300)) for name in ORACLES if name != "rope"),
        ("cross_entropy", (1, 8200)),
        ("rope", (2, 9, 5, 128)),
        ("softmax", (1, 32_769)),
    ],
    ids=str,
)
def test_every_configuration_after_all_were_tried(name, shape, choice):
    def kernel(first, *others):  # no leaf, so that the loss overwrites it
        return getattr(harness_kernels, name)(first.clone(), *others)

    with tuned_to(choice):
        assert_matches(kernel, ORACLES[name], arguments(name, shape))


@pytest.mark.parametrize("programs", [7, 1000])
@pytest.mark.parametrize("name", ["add_layer_norm", "bias_gelu"])
def test_partial_sums_of_more_programs(monkeypatch, request, name, programs):
    monkeypatch.setattr(_tiles, "resident_programs", lambda *_: programs)
    _tiles.resident_choices.cache_clear()
    request.addfinalizer(_tiles.resident_choices.cache_clear)
    assert_matches(getattr(harness_kernels, name), ORACLES[name], arguments(name, (21, 600)))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 130, 37), (3, 5, 300), (2, 0, 4)], ids=str)
def test_two_gradients_from_their_partial_sums(shape):
    partials = torch.randn(2, *shape, device=DEVICE)
    first = torch.empty(shape[::2], device=DEVICE)
    second = torch.empty_like(first, dtype=torch.float16)
    sum_partials(shape, first, partials[0], second, partials[1])
    assert_close(first, partials[0].double().sum(1), torch.float32)
    assert_close(second, partials[1].double().sum(1), torch.float16)


def test_exact_gelu_is_as_close_as_fp32_allows():
    """The polynomial of Φ, across its fit and far beyond it."""
    far = torch.logspace(1, 38, 200)
    x = torch.cat([torch.linspace(-10, 10, 20_001), far, -far]).to(DEVICE)
    got = harness_kernels.bias_gelu(x, torch.zeros_like(x)).double()
    want = x.double() * torch.special.ndtr(x.double())
    assert ((got - want).abs() <= 3e-7 * x.abs().clamp(max=10) + 2**-24 * want.abs()).all()


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.usefixtures("_also_dry")
def test_a_second_derivative_raises(name):
    args = arguments(name, SMALL[name])
    output = as_tuple(getattr(harness_kernels, name)(*args))[0]
    (grad,) = torch.autograd.grad(output.square().sum(), args[0], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


OPTIONS = [
    ("add_layer_norm", (3, 16), {"eps": 1}),
    ("bias_gelu", (9, 300), {"approximate": "tanh"}),
    *(("softmax", (5, 37, 19), {"dim": dim}) for dim in (0, 1, -2, 2)),
    ("softmax", (2049, 3), {"dim": 0}),
    ("softmax", (3, 0, 2), {"dim": 1}),
    *(
        ("cross_entropy", (rows, 37), {"reduction": reduction})
        for reduction in ("sum", "none")
        for rows in (0, 7)
    ),
]


@pytest.mark.parametrize("layout", ["contiguous", "broadcast"])
@pytest.mark.parametrize(("name", "shape", "options"), OPTIONS, ids=str)
def test_options(name, shape, options, layout):
    oracle = partial(ORACLES[name], **options)
    for module in (harness_kernels, reference):
        args = arguments(name, shape, layout=layout)
        assert_matches(partial(getattr(module, name), **options), oracle, args, layout)


@pytest.mark.parametrize("name", [name for name in ORACLES if name != "rope"])
def test_only_the_first_argument_is_trained(name):
    first, *others = arguments(name, SMALL[name])
    args = [first, *(x.detach() for x in others)]
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args)


def test_tanh_gelu_at_the_extremes():
    input, bias = arguments("bias_gelu", (6, 3))
    input.detach()[:5, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 200, -200])
    kernel, oracle = (
        partial(f.bias_gelu, approximate="tanh") for f in (harness_kernels, reference)
    )
    assert_matches(kernel, oracle, [input, bias])


@pytest.mark.parametrize("width", [37, 33_001])
@pytest.mark.parametrize("name", ["cross_entropy", "softmax"])
def test_masked_and_very_large_logits(name, width):
    args = arguments(name, (5, width))
    logits = args[0].detach()
    logits[0, :-3] = logits[1] = -torch.inf
    logits[2, -1], logits[3, -1] = torch.nan, torch.inf
    logits[4] += 30_000
    options = {}
    if name == "cross_entropy":
        args[1][0], options = width - 1, {"reduction": "none"}
    kernel = partial(getattr(harness_kernels, name), **options)
    assert_matches(kernel, partial(ORACLES[name], **options), args)


def test_layer_norm_far_from_zero():
    input, *others = arguments("add_layer_norm", (3, 300))
    normed, summed = harness_kernels.add_layer_norm(input + 1000, *others)
    want = F.layer_norm(summed.double(), [300], others[1].double(), others[2].double())
    torch.testing.assert_close(normed.double(), want, atol=1e-3, rtol=0)


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)], ids=["normed", "summed"])
@pytest.mark.parametrize("name", NORMS)
def test_norm_with_one_output_unused(name, used):
    args = arguments(name, (70, 33))
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args, used=used)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("eps", [None, 1e-5, 1])
def test_norm_eps_is_torchs(eps, dtype):
    input, residual, weight = arguments("add_rms_norm", (3, 16), dtype)
    normed, summed = harness_kernels.add_rms_norm(input * 3e-4, residual * 3e-4, weight, eps)
    assert_close(normed, F.rms_norm(summed, [16], weight, eps).double(), dtype)


def test_norm_is_of_the_rounded_sum():
    input, residual, weight = arguments("add_rms_norm", (8, 64), torch.float16)
    normed, summed = harness_kernels.add_rms_norm(input, residual, weight)
    assert torch.equal(summed, input + residual)
    assert torch.equal(normed, harness_kernels.add_rms_norm(summed, summed * 0, weight)[0])


def test_norm_gradients_accumulate_apart():
    """Backward hands one tensor to both input and residual; their `.grad` must not share it."""
    input, residual, weight = arguments("add_rms_norm", (3, 16))
    harness_kernels.add_rms_norm(input, residual, weight)[0].sum().backward()
    input.sum().backward()
    torch.testing.assert_close(input.grad, residual.grad + 1)


@pytest.mark.parametrize("merged", [False, True], ids=["4d", "3d"])
@pytest.mark.parametrize("tables", ["seq", "1, seq", "batch, seq"])
@pytest.mark.parametrize("heads", [2, 3])  # with as many as sequences, a wrong broadcast would fit
def test_rope_is_transformers_with_the_same_strides(heads, tables, merged):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    input = arguments("rope", (2, 5, heads, 10))[0]
    config = llama.LlamaConfig(hidden_size=10 * heads, num_attention_heads=heads)
    positions = torch.tensor([[0, 1, 2, 3, 4], [7, 8, 0, 1, 2]], device=DEVICE)
    rotary = llama.LlamaRotaryEmbedding(config).to(DEVICE)
    made = rotary(input, positions if tables == "batch, seq" else positions[:1])

    def eager(input, cos, sin):
        queries = input.view(2, 5, heads, 10).transpose(1, 2)
        return llama.apply_rotary_pos_emb(queries, queries, *(x.to(input) for x in made))[0]

    args = [input.detach().flatten(2).requires_grad_() if merged else input]
    args += [x[0] if tables == "seq" else x for x in made]
    for rope in (harness_kernels.rope, reference.rope):
        args[0].grad = None
        assert_matches(rope, eager, args)
        assert rope(*args).stride() == eager(*args).stride() == (50 * heads, 10, 10 * heads, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rope_with_a_strided_table_for_each_sequence(monkeypatch, layout):
    monkeypatch.setattr("harness_kernels._compare.SLICE_ELEMENTS", 100)
    input = arguments("rope", (3, 5, 2, 10))[0]
    cos, sin = torch.randn(2, 3, 5, 10, device=DEVICE)
    result = check("rope", input, LAYOUTS[layout](cos), sin)
    assert result.passed, result.detail


def ones(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE} | options)


# fmt: off
REFUSED = [
    ("swiglu", lambda: (ones(2, 3), ones(3)), ValueError, r"up has shape \[3\].*\[2, 3\]"),
    ("swiglu", lambda: (ones(3), ones(3).half()), TypeError, "up is torch.float16 but gate"),
    ("swiglu", lambda: (ones(3).double(),) * 2, TypeError, "gate is torch.float64"),
    ("swiglu", lambda: (ones(3), 2.0), TypeError, "up must be a tensor"),
    ("swiglu", lambda: (ones(3), ones(3, device="meta")), ValueError, "up is on meta"),
    ("swiglu", lambda: (ones(3, device="meta"),) * 2, ValueError, "CUDA or ROCm.*not on meta"),
    ("add_rms_norm", lambda: (ones(2, 3), ones(1, 3), ones(3)), ValueError, "residual has shape"),
    ("add_rms_norm", lambda: (ones(2, 3), ones(2, 3), ones(2)), ValueError, "weight has shape"),
    ("add_rms_norm", lambda: (ones(3), ones(3), ones(3).half()), TypeError, "weight is torch"),
    ("add_rms_norm", lambda: (ones(),) * 3, ValueError, "needs a last dimension"),
    ("add_rms_norm", lambda: (ones(65_537),) * 3, ValueError, "at most 65536"),
    ("add_layer_norm", lambda: (ones(3), ones(3), ones(3), ones(2)), ValueError, "bias has shape"),
    ("add_layer_norm", lambda: (ones(3), ones(3), ones(3), None), TypeError, "bias must be a"),
    ("bias_gelu", lambda: (ones(2, 3), ones(2, 3)), ValueError, r"bias has shape.*\[3\]"),
    ("bias_gelu", lambda: (ones(3), ones(3), "erf"), ValueError, "'erf'.*'none', 'tanh'"),
    ("softmax", lambda: (ones(2, 3), 2), IndexError, r"dim is 2.*\[2, 3\]"),
    ("softmax", lambda: (ones(3).long(),), TypeError, "input is torch.int64"),
    ("cross_entropy", lambda: (ones(3), ones(3).long()), ValueError, r"must be \[rows, vocab\]"),
    ("cross_entropy", lambda: (ones(2, 0), ones(2).long()), ValueError, "vocab positive"),
    ("cross_entropy", lambda: (ones(2, 3), ones(2, 3)), TypeError, "int64 indices, not torch.f"),
    ("cross_entropy", lambda: (ones(2, 3), [0, 1]), TypeError, "int64 indices, not list"),
    ("cross_entropy", lambda: (ones(2, 3), ones(3).long()), ValueError, "target has shape"),
    ("cross_entropy", lambda: (ones(2, 3), ones(2, device="meta").long()), ValueError, "on meta"),
    ("cross_entropy", lambda: (ones(2, 3), ones(2).long(), 0, "max"), ValueError, "is 'max'"),
    ("rope", lambda: (ones(2, 4),) * 3, ValueError, "input has shape"),
    ("rope", lambda: (ones(1, 2, 6), ones(2, 3), ones(2, 3)), ValueError, "head_dim even"),
    ("rope", lambda: (ones(1, 2, 6), ones(2, 4), ones(2, 4)), ValueError, "not a multiple"),
    ("rope", lambda: (ones(1, 2, 8), ones(3, 4), ones(3, 4)), ValueError, r"cos has.*\[2, 4\]"),
    ("rope", lambda: (ones(1, 2, 8), ones(2, 4), ones(2, 2)), ValueError, "sin has shape"),
    ("rope", lambda: (ones(3, 2, 4), *[ones(2, 2, 4)] * 2), ValueError, r"cos has.*\[3, 2, 4\]"),
    ("rope", lambda: (ones(3, 2, 4), ones(3, 2, 4), ones(2, 4)), ValueError, "sin has shape"),
    ("rope", lambda: (ones(1, 2, 3, 8), ones(2, 4), ones(2, 4)), ValueError, r"cos has.*\[2, 8\]"),
    ("rope", lambda: (ones(1, 2, 4), ones(2, 4), ones(2, 4, requires_grad=True)), ValueError,
     "sin requires grad"),
]
# fmt: on


@pytest.mark.parametrize(("name", "args", "error", "message"), REFUSED)
@pytest.mark.usefixtures("_also_dry")
def test_refused_arguments(name, args, error, message):
    with pytest.raises(error, match=message):
        getattr(harness_kernels, name)(*args())


LLAMA_2_7B = dict.fromkeys(ORACLES, (1, 4096, 4096)) | {
    "bias_gelu": (1, 4096, 11008),
    "cross_entropy": (4096, 32000),
    "rope": (1, 4096, 32, 128),
    "swiglu": (1, 4096, 11008),
}
PAST_2_TO_THE_31 = dict.fromkeys(ORACLES, (80_000, 28_672)) | {"rope": (1, 80_000, 224, 128)}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("name", "shape"), LLAMA_2_7B.items(), ids=str)
def test_llama_2_7b(name, shape, dtype):
    args = arguments(name, shape, dtype)
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args)
    with poisoned_outputs(False):  # which also turns the autotuner off
        result = check(name, *args)
    assert result.passed, result.detail


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), PAST_2_TO_THE_31.items(), ids=str)
def test_more_than_2_to_the_31_elements(name, shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB of free device memory")
    result = check(name, *arguments(name, shape, torch.bfloat16))
    assert result.passed, result.detail


@pytest.mark.gpu
def test_weight_gradient_is_the_same_every_time():
    args = arguments("add_rms_norm", LLAMA_2_7B["add_rms_norm"])
    normed, _ = harness_kernels.add_rms_norm(*args)
    upstream = torch.randn_like(normed)
    grads = [torch.autograd.grad(normed, args[2], upstream, retain_graph=True) for _ in range(5)]
    assert all(torch.equal(grad, grads[0][0]) for (grad,) in grads)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ORACLES)
def test_a_device_that_is_not_the_current_one(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    with torch.cuda.device(1):
        args = arguments(name, SMALL[name])
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args)
