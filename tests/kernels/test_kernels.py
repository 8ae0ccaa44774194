"""Every kernel against formulas in float64: on the GPU if there is one, else in the interpreter."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import harness_kernels
from harness_kernels import reference
from harness_kernels.check import check

pytest.importorskip("triton")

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


ORACLES = {"add_rms_norm": add_rms_norm_oracle, "swiglu": swiglu_oracle, "rope": rope_oracle}

# Ways to hold the same values in memory.
LAYOUTS = {
    "contiguous": lambda x: x,
    "chunk": lambda x: torch.cat((x * torch.nan, x), -1)[..., x.shape[-1] :],
    "every_other": lambda x: torch.stack((x, x * torch.nan), -1)[..., 0],
    "leading_swapped": lambda x: (
        x.transpose(0, 1).contiguous().transpose(0, 1) if x.ndim > 1 else x
    ),
    "broadcast": lambda x: x[:1].expand_as(x),
}

SHAPES = [
    *(
        (name, shape)
        for name in ("add_rms_norm", "swiglu")
        for shape in [(7,), (3, 1), (2, 3, 37), (70, 33), (5, 1025), (2, 4096), (0, 8), (3, 0)]
    ),
    ("swiglu", ()),
    *(
        ("rope", shape)
        for shape in [(1, 1, 1, 2), (2, 5, 3, 10), (2, 7, 3, 128), (1, 3, 2, 600), (3, 4, 1, 80)]
    ),
    *(("rope", shape) for shape in [(0, 3, 2, 4), (2, 0, 2, 4), (2, 3, 0, 4)]),
]
SMALL = {"add_rms_norm": (2, 3, 37), "swiglu": (2, 3, 37), "rope": (2, 5, 3, 10)}


@pytest.fixture(autouse=True)
def _poisoned_outputs():
    """In deterministic mode torch fills new tensors with NaN, so a missed store shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # the public switch takes seconds of imports
    yield
    torch._C._set_deterministic_algorithms(before)


def arguments(name, shape, dtype=torch.float32, layout="contiguous"):
    torch.manual_seed(0)
    shapes = {
        "add_rms_norm": [shape, shape, shape[-1:]],
        "swiglu": [shape, shape],
        "rope": [shape, shape[1::2], shape[1::2]],
    }[name]
    args = [LAYOUTS[layout](torch.randn(s, dtype=dtype, device=DEVICE)) for s in shapes]
    return [x.requires_grad_(name != "rope" or i == 0) for i, x in enumerate(args)]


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
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
    outputs, wanted = as_tuple(kernel(*args)), as_tuple(oracle(*exact))
    for got, want in zip(outputs, wanted, strict=True):
        assert_close(got, want, dtype)
    upstream = [LAYOUTS[layout](x.new_empty(x.shape).normal_()) for x in outputs[used]]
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


@pytest.mark.parametrize(("name", "shape"), SHAPES, ids=str)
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
@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(data=st.data())
def test_random_cases_with_a_layout_for_each_argument(name, data):
    sizes = st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 4), st.integers(2, 150))
    batch, seq, heads, half = data.draw(sizes)
    shape = (batch, seq, heads, 2 * half) if name == "rope" else (batch, seq, heads * half + 1)
    layouts = st.sampled_from(list(LAYOUTS))
    args = [
        LAYOUTS[data.draw(layouts)](x.detach()).requires_grad_(x.requires_grad)
        for x in arguments(name, shape, data.draw(st.sampled_from(list(TOLERANCES))))
    ]
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args, data.draw(layouts))


@pytest.mark.parametrize("name", ORACLES)
def test_halves_of_a_chunk_are_not_copied(name):
    args = arguments(name, SMALL[name], layout="chunk")
    with torch.autograd.profiler.profile() as profile:
        outputs = as_tuple(getattr(harness_kernels, name)(*args))
        upstream = [LAYOUTS["chunk"](x.detach()) for x in outputs]
        torch.autograd.grad(outputs, args[0], upstream)
    assert "aten::clone" not in {event.name for event in profile.function_events}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in the interpreter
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
    shape = (3, 1, 1, 16) if name == "rope" else (3, 1, 16)
    first, *others = arguments(name, shape, torch.float16)
    torch._C._set_deterministic_algorithms(False)
    try:
        storage = first.new_empty(2**31 + 16)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB of address space")
    spread = storage.as_strided(shape, (2**30, *first.stride()[1:])).copy_(first.detach())
    kernel = getattr(harness_kernels, name)
    assert_matches(kernel, ORACLES[name], [spread.requires_grad_(), *others])


@pytest.mark.parametrize("name", ORACLES)
def test_what_is_saved_for_backward(name):
    args, saved = arguments(name, SMALL[name], torch.bfloat16, "chunk"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        outputs = getattr(harness_kernels, name)(*args)
    if name == "add_rms_norm":
        scale = saved.pop()
        assert (scale.dtype, scale.shape) == (torch.float32, (6,))
    expected = {"add_rms_norm": [outputs[1], args[-1]], "swiglu": args, "rope": args[1:]}[name]
    assert [x.data_ptr() for x in saved] == [x.data_ptr() for x in expected]


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)], ids=["normed", "summed"])
def test_norm_with_one_output_unused(used):
    args = arguments("add_rms_norm", (70, 33))
    assert_matches(harness_kernels.add_rms_norm, add_rms_norm_oracle, args, used=used)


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
def test_rope_is_transformers_with_the_same_strides(merged):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")

    def eager(input, cos, sin):
        heads = input.view(2, 5, 3, 10).transpose(1, 2)
        return llama.apply_rotary_pos_emb(heads, heads, cos[None], sin[None])[0]

    input, cos, sin = arguments("rope", (2, 5, 3, 10))
    args = [input.detach().flatten(2).requires_grad_() if merged else input, cos, sin]
    for rope in (harness_kernels.rope, reference.rope):
        args[0].grad = None
        assert_matches(rope, eager, args)
        assert rope(*args).stride() == eager(*args).stride() == (150, 10, 30, 1)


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
    ("rope", lambda: (ones(2, 4),) * 3, ValueError, "input has shape"),
    ("rope", lambda: (ones(1, 2, 6), ones(2, 3), ones(2, 3)), ValueError, "head_dim even"),
    ("rope", lambda: (ones(1, 2, 6), ones(2, 4), ones(2, 4)), ValueError, "not a multiple"),
    ("rope", lambda: (ones(1, 2, 8), ones(3, 4), ones(3, 4)), ValueError, r"cos has.*\[2, 4\]"),
    ("rope", lambda: (ones(1, 2, 8), ones(2, 4), ones(2, 2)), ValueError, "sin has shape"),
    ("rope", lambda: (ones(1, 2, 4), ones(2, 4), ones(2, 4, requires_grad=True)), ValueError,
     "sin requires grad"),
]
# fmt: on


@pytest.mark.parametrize(("name", "args", "error", "message"), REFUSED)
def test_refused_arguments(name, args, error, message):
    with pytest.raises(error, match=message):
        getattr(harness_kernels, name)(*args())


LLAMA_2_7B = {
    "add_rms_norm": (1, 4096, 4096),
    "swiglu": (1, 4096, 11008),
    "rope": (1, 4096, 32, 128),
}
PAST_2_TO_THE_31 = {
    "add_rms_norm": (80_000, 28_672),
    "swiglu": (80_000, 28_672),
    "rope": (1, 80_000, 224, 128),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("name", "shape"), LLAMA_2_7B.items(), ids=str)
def test_llama_2_7b(name, shape, dtype):
    args = arguments(name, shape, dtype)
    assert_matches(getattr(harness_kernels, name), ORACLES[name], args)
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
