"""Generated kernels against float64 torch, in the interpreter or on a GPU."""

import math
import random
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from harness_kernels.generated import Declined, Generated, errors
from harness_kernels.generated._region import ApplyOp
from harness_kernels.generated._templates import templates
from kernel_tools.poison import poisoned_outputs
from kernel_tools.tunings import tuned_to

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN

CASES = runpy.run_path(str(Path(__file__).with_name("generated_cases.py")))
FLOAT_OPS, INTEGER_OPS, REGIONS = (CASES[name] for name in ("FLOAT_OPS", "INTEGER_OPS", "REGIONS"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = torch.float32, torch.bfloat16, torch.float16
# Torch's own vector and scalar loops give these different gradients at a NaN.
NO_SLOPE_AT_NAN = {"celu", "elu", "selu", "hardshrink", "hardswish", "hardtanh", "relu6"}
NO_SLOPE_AT_NAN |= {"softshrink", "logit"}


@pytest.fixture(autouse=True)
def _set_up(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_KERNELS_CACHE", str(tmp_path))
    torch.manual_seed(0)
    with poisoned_outputs():
        yield


def new(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def check(function, *args):
    found = list(errors(Generated(function), *args))
    assert found
    assert max(error for _, error in found) <= 1, found


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_an_op_on_strided_broadcast_and_empty_tensors(name):
    function = FLOAT_OPS[name]
    for dtype in (torch.float32, DTYPES[1 + len(name) % 2]):
        x, y = (2 * new(7, 74, dtype=dtype))[:, 1::2], new(37, dtype=dtype)
        check(lambda x, y: function(x, y.expand(7, 37)), x, y)
    check(function, new(0, 3), new(1, 3))


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_an_op_at_nan_infinity_and_its_corners(name):
    values = [math.nan, math.inf, -math.inf, 0.0, -0.0, 0.5, -0.5, 1, -1, 2, 3, -3, 6, 2.5]
    if name == "logit":  # at -0, torch's vector loop gives -inf and its scalar loop inf
        values[4] = 0.25
    x = torch.tensor(values, device=DEVICE).repeat(len(values), 1)
    if name.split()[0] in NO_SLOPE_AT_NAN:
        check(FLOAT_OPS[name], x, x)
        x = x[1:, 1:]
    check(FLOAT_OPS[name], x.requires_grad_(), x.detach().T.contiguous().requires_grad_())


@pytest.mark.parametrize("name", INTEGER_OPS)
def test_an_op_on_integers(name):
    for dtype in (torch.int64, torch.int8):
        x = torch.randint(-9, 10, (5, 37), device=DEVICE).to(dtype)
        check(INTEGER_OPS[name], x, torch.where(x == 0, 3, x).flip(0))


def test_the_cases_reach_every_template():
    x, whole = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3, dtype=torch.int64)
    kernels = [Generated(function).kernel(x, x * 1) for function in FLOAT_OPS.values()]
    kernels += [Generated(function).kernel(whole, whole) for function in INTEGER_OPS.values()]
    ops = (op for kernel in kernels for op in kernel.region.ops)
    reached = {op.template for op in ops if isinstance(op, ApplyOp)}
    assert {each for lines in templates().values() for each in lines} - reached == set()


@pytest.mark.parametrize("name", REGIONS)
@pytest.mark.parametrize("choice", range(3))
def test_a_region_in_each_configuration(name, choice):
    function, shapes, _ = REGIONS[name]
    with tuned_to(choice):
        check(function, *(new(*shape, dtype=DTYPES[choice]) for shape in shapes))


VIEWS = {
    "slices of a result": (lambda x: x.exp()[1:, ::2] * 2, [(5, 9)]),
    "interleaved": (lambda x: x[:, ::2] * x[:, 1::2].sin(), [(5, 14)]),
    "select": (lambda x: x[1] * x[0].tanh() + x.select(0, 2), [(3, 5, 7)]),
    "split": (lambda x: math.prod(x.split(7, 1)), [(5, 21)]),
    "unbind": (lambda x: math.prod(x.view(5, 3, 2, 7).unbind(2)), [(5, 42)]),
    "narrow": (lambda x, y: x.narrow(1, 2, 5) * y, [(3, 9), (3, 5)]),
    "permute": (lambda x: x.permute(2, 0, 3, 1).relu().reshape(15, -1), [(3, 4, 5, 7)]),
    "squeeze": (lambda x, y: x.squeeze(1).unsqueeze(0) * y.flatten(), [(3, 1, 6), (2, 3)]),
    "unflatten": (lambda x, y: x.unflatten(1, (3, 5)).mT * y, [(2, 15), (3,)]),
    "expand": (lambda x: x.exp()[:, None].expand(3, 4, 5).reshape(12, 5), [(3, 5)]),
    "cat": (lambda x, y: torch.cat([x.sin(), y, -x], 1) * 2, [(5, 6), (5, 12)]),
    "cat of rows": (lambda x, y, b: torch.cat([x, y]) * b, [(4, 7), (4, 7), (7,)]),
    "stack": (lambda x, y: torch.stack([x * y, x - y], -1).flatten(1), [(5, 7), (5, 7)]),
    "siblings": (lambda x: ((t := x.exp()).T.contiguous() * 2, t.sin(), t > 1), [(5, 7)]),
    "half an output": (lambda x: (t := x.exp(), math.prod(t.chunk(2, 1))), [(5, 14)]),
    "outer product": (lambda x, y: x * y + 1, [(70, 1), (300,)]),
    "channels": (lambda x, w, b: x * w + b, [(3, 5, 7, 9), (5, 1, 1), (3, 1, 7, 1)]),
    "a scalar tensor": (lambda x, s: (x * s).tanh(), [(70, 33), ()]),
    "a scalar mask": (lambda x, s: torch.where((s > 0) & (x > 0), x, x**s), [(5, 7), ()]),
    "only scalars": (lambda x, y: x * y + y, [(), (1, 1)]),
    "one gradient twice": (lambda x, y, z: F.silu(x + y) + z, [(5, 7)] * 3),
    "detached": (lambda x, y: x.detach() * y + x.floor(), [(5, 7)] * 2),
    "two dropouts": (lambda x: F.dropout(x).T.contiguous() * F.dropout(x.T, 0.2), [(12, 20)]),
    "channel dropout": (lambda x: F.dropout2d(x) + x, [(3, 5, 2, 4)]),
    "an empty slice": (lambda x: x[:0].exp() + 1, [(3, 5)]),
    "an empty broadcast": (lambda x, b: x * b + b, [(0, 5), (5,)]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_and_broadcasts(name):
    function, shapes = VIEWS[name]
    check(function, *(new(*shape) for shape in shapes))


DECLINED = {
    "read twice": lambda x: x[1:] - x[:-1],
    "read twice, transposed": lambda x: x[:4, :4] + x[:4, :4].T,
    "do not nest": lambda x: x.T.reshape(4, 6) + x,
    "one element for each point": lambda x: (t := x[0].exp(), x[1:] + t),
    "equal parts": lambda x: torch.cat([x.flatten()[:23], x[3, 5:]]),
    "out-of-place": lambda x: x.clone().add_(1),
    "softmax is not": lambda x: x.softmax(-1),
    "with a list": lambda x: x[[0, 2]],
    "must be an argument": lambda x, other=torch.ones(6): x + other,  # noqa: B008
    "no template covers round": lambda x: x.round(decimals=2),
    "deprecated order": lambda x: torch.addcdiv(x, 0.5, x, x.detach()),
    "another dtype": lambda x: x.view(torch.int32),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_one_kernel_cannot_do_is_declined(reason):
    with pytest.raises(Declined, match=reason.partition(",")[0]):
        Generated(DECLINED[reason]).kernel(torch.ones(4, 6))


def random_chain(seed):
    """A function of three tensors: the same walk through ops and views at each call."""
    unary = [torch.tanh, F.silu, F.gelu, torch.sin, F.relu, torch.neg, F.dropout, F.softplus]
    binary = [torch.add, torch.mul, torch.sub, torch.maximum, lambda x, y: x / (y * y + 1)]

    def chain(x, y, bias):
        pick = random.Random(seed)
        values = [pick.choice(binary)(x, bias), y]
        for _ in range(pick.randint(3, 9)):
            dim, other = (pick.randrange(values[-1].ndim) for _ in range(2))
            match pick.randrange(7):
                case 0 | 1:
                    values.append(pick.choice(unary)(pick.choice(values)))
                case 2 | 3:
                    values.append(pick.choice(binary)(values[-1], pick.choice(values[:-1])))
                case 4:
                    values = [each.transpose(dim, other) for each in values]
                case 5 if values[-1].ndim > 2:
                    values = [each.flatten(dim - 1, dim) if dim else each for each in values]
                case 6 if values[-1].shape[dim] % 2 == 0:
                    low, high = values[-1].chunk(2, dim)
                    values.append(torch.cat([high * low, low], dim))
        return (last := values[-1] * values[0]), last + pick.choice(values)

    return chain


@pytest.mark.parametrize(
    "seed", [seed for seed in range(41) if seed != 16]
)  # 16's views do not nest
def test_a_random_chain(seed):
    dtype = DTYPES[seed % 3]
    x, y = new(3, 5, 2, 14, dtype=dtype), new(5, 3, 2, 17, dtype=dtype).transpose(0, 1)[..., 3:]
    bias = new(*[(14,), (5, 1, 1), (3, 1, 2, 14), ()][seed % 4], dtype=dtype)
    check(random_chain(seed), x, y, bias)


def test_relu_times_the_other_half_of_a_chunk():
    a, b = (torch.arange(12, device=DEVICE).view(2, 6) - 4).chunk(2, -1)
    fused = Generated(lambda a, b: F.relu(a) * b)
    for dtype in (torch.int64, torch.float32):
        assert fused(a.to(dtype), b.to(dtype)).tolist() == [[0, 0, 0], [10, 18, 28]]
    assert fused(a, b).dtype == torch.int64


def test_gradients_with_any_strides_or_none():
    x = new(4, 6)
    function = lambda x: ((t := x.T.sin().reshape(-1)).view(8, 3) * 2, t.cos())  # noqa: E731
    for loss in (
        lambda first, _: first.sum(),
        lambda _, second: second.sum(),
        lambda first, second: (first.T * torch.arange(24.0, device=DEVICE).view(3, 8)).sum(),
    ):
        got, want = (torch.autograd.grad(loss(*f(x)), x) for f in (Generated(function), function))
        torch.testing.assert_close(got, want)


def test_dropout_follows_the_seed_and_saves_no_mask():
    x, saved = torch.ones(64, 256, device=DEVICE, requires_grad=True), []
    fused = Generated(lambda x: F.dropout(x, 0.25) * 3)
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        first = fused(x)
    assert [each.numel() for each in saved] == [1]
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.015)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(fused(x), first)
    torch.manual_seed(1)
    assert torch.equal(fused(x), first)


def test_backward_saves_only_the_inputs_that_it_reads():
    x, fixed = new(5, 7), new(5, 7).detach()
    assert Generated(lambda x, y: x * y + 1).kernel(x, fixed).saved == (1,)
    assert Generated(lambda x, y: x.exp() + y).kernel(x, x).saved == (0,)
    assert Generated(lambda x, y: 2 * x - y).kernel(x, x).saved == ()


def test_the_comparison_notices_a_wrong_kernel():
    fused, x = Generated(lambda x: x * 2 + 1), new(5, 7)
    fused(x)
    fused.function = lambda x: x * 2.001 + 1
    assert min(error for _, error in errors(fused, x)) > 1


def test_source_is_kept_for_reading_but_never_read_back(tmp_path, monkeypatch):
    x = new(3)
    fused = Generated(lambda x: x * 1.25 + 7, "kept")
    fused(x)
    [path] = tmp_path.glob("kept_forward_*.py")
    assert path.read_text() == fused.kernel(x).forward.source.text
    monkeypatch.setenv("HARNESS_KERNELS_CACHE", str(path / "not a folder"))
    check(lambda x: x * 1.75 + 7, x)


def test_a_kernel_refuses_other_tensors_and_names_that_are_code():
    kernel = Generated(lambda x: x * x + 1).kernel(new(3, 5))
    with pytest.raises(ValueError, match="was generated for"):
        kernel(new(3, 6))
    with pytest.raises(ValueError, match="not an identifier"):
        Generated(torch.exp, "f(): pass").kernel(new(3))


def test_under_checkpointing_and_inference_mode():
    x, fused = new(5, 8), Generated(lambda x: F.dropout(x.exp()) * 2)
    y = torch.utils.checkpoint.checkpoint(fused, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    with torch.inference_mode():
        assert fused(torch.zeros(3, device=DEVICE)).shape == (3,)
