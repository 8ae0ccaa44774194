"""The checker passes what is right and, more to the point, fails what is wrong."""

import math
import sys

import pytest
import torch

import harness_kernels
from harness_kernels import _compare, reference
from harness_kernels.check import available, check, check_all, check_interpreted, interpreting

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = harness_kernels.__all__
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def arguments(name, dtype=torch.float32, rows=9, width=12):
    torch.manual_seed(0)
    x = (2, rows, width)
    if name == "cross_entropy":
        target = torch.randint(width, (rows,), device=DEVICE)
        target[1] = -100
        return [torch.randn(x[1:], dtype=dtype, device=DEVICE, requires_grad=True), target]
    shapes = {
        "add_layer_norm": [x, x, (width,), (width,)],
        "add_rms_norm": [x, x, (width,)],
        "bias_gelu": [x, (width,)],
        "rope": [x, (rows, 4), (rows, 4)],
        "softmax": [x],
        "swiglu": [x, x],
    }
    return [
        torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=name != "rope" or i == 0)
        for i, shape in enumerate(shapes[name])
    ]


def spoil_last(tensor, by=0.5):
    error = torch.zeros_like(tensor)
    error[(-1,) * tensor.ndim] = by
    return tensor + error


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(_compare, "SLICE_ELEMENTS", 50)


def test_check_all_passes():
    assert available()
    assert [(c.kernel, c.passed) for c in check_all(DEVICE)] == [(name, True) for name in NAMES]


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("name", NAMES)
def test_a_pass_in_slices_leaves_no_trace(name):
    args = arguments(name, torch.bfloat16)
    state, before = torch.get_rng_state(), args[0].clone()
    with torch.no_grad():
        result = check(name, *args)
    assert result.passed
    assert 0 < result.error <= 1
    assert result.detail.startswith(f"bfloat16 {list(args[0].shape)}, ")
    assert torch.equal(args[0], before)
    assert all(x.grad is None for x in args)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("softmax", {"dim": 1}),
        ("cross_entropy", {"reduction": "sum"}),
        ("cross_entropy", {"reduction": "none"}),
    ],
)
def test_slices_follow_the_options(name, options):
    result = check(name, *arguments(name), **options)
    assert result.passed, result.detail


def test_a_subset():
    assert [c.kernel for c in check_all(DEVICE, kernels=["rope", "rope"])] == ["rope"]
    assert check_interpreted(kernels=[]) == []
    assert [c.kernel for c in check_interpreted(0.01, kernels=["softmax"])] == ["softmax"]
    with pytest.raises(ValueError, match="no kernel 'gelu'"):
        check_interpreted(kernels=["gelu"])


@pytest.mark.parametrize("trained", [(), (0,), (2,)])
def test_keywords_and_frozen_arguments(trained):
    args = arguments("add_rms_norm")
    input, residual, weight = (
        (x.detach() * 1e-4).requires_grad_(i in trained) for i, x in enumerate(args)
    )
    assert check("add_rms_norm", input, weight=weight, residual=residual, eps=None).passed


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_tolerance_suits_a_sum_over_many_rows(dtype):
    result = check("add_rms_norm", *arguments("add_rms_norm", dtype, rows=1000, width=32))
    assert result.passed, result.detail


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("by", [0.5, math.nan, math.inf])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["cross_entropy", "rope", "softmax", "swiglu"])
def test_one_wrong_output_element_fails(monkeypatch, name, dtype, by):
    right = getattr(reference, name)
    monkeypatch.setattr(harness_kernels, name, lambda **args: spoil_last(right(**args), by))
    result = check(name, *arguments(name, dtype))
    assert not result.passed
    assert result.error > 1
    assert "forward" in result.detail


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("add_layer_norm", "bias"),
        ("add_rms_norm", "residual"),
        ("add_rms_norm", "weight"),
        ("cross_entropy", "input"),
        ("rope", "input"),
        ("swiglu", "up"),
    ],
)
def test_one_wrong_gradient_element_fails(monkeypatch, name, argument, dtype):
    def wrong(**args):
        args[argument].register_hook(spoil_last)
        return getattr(reference, name)(**args)

    monkeypatch.setattr(harness_kernels, name, wrong)
    result = check(name, *arguments(name, dtype))
    assert not result.passed
    assert f"gradient of {argument}" in result.detail


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize(
    "spoil",
    [torch.Tensor.double, lambda x: x[:1], lambda x: x.repeat(1, 2, 1), torch.Tensor.detach],
)
def test_a_wrong_dtype_or_shape_or_no_backward_fails(monkeypatch, spoil):
    monkeypatch.setattr(harness_kernels, "swiglu", lambda **args: spoil(reference.swiglu(**args)))
    assert not check("swiglu", *arguments("swiglu")).passed


def test_an_exception_is_a_failure():
    result = check("swiglu", torch.ones(2), torch.ones(3))
    assert (result.passed, result.error) == (False, math.inf)
    assert "up has shape [3]" in result.detail


def test_running_out_of_memory_is_the_callers_to_handle(monkeypatch):
    def hungry(**args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(harness_kernels, "swiglu", hungry)
    with pytest.raises(torch.OutOfMemoryError):
        check("swiglu", *arguments("swiglu"))


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="no kernel 'gelu'; there are add_layer_norm"):
        check("gelu")


def test_interpreted_in_a_directory_that_shadows_modules(monkeypatch, tmp_path):
    for module in ("torch", "json", "harness_kernels"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", ".")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    results = check_interpreted(kernels=NAMES[2:])
    assert [(c.kernel, c.passed) for c in results] == [(name, True) for name in NAMES[2:]], results


@pytest.mark.parametrize("value", ["1", "True", "ON", "y", "yes", "0", "false", "off", "2", ""])
def test_the_environment_is_read_as_triton_reads_it(monkeypatch, value):
    import triton

    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert interpreting() == triton.knobs.runtime.interpret


def test_interpreted_timeout():
    results = check_interpreted(timeout_s=0.01)
    assert [(c.kernel, c.passed) for c in results] == [(name, False) for name in NAMES]
    assert "did not finish in 0.01 s" in results[0].detail


def test_interpreted_crash(monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path / "site")
    results = check_interpreted()
    assert not any(result.passed for result in results)
    assert "status 1: ImportError: a broken install" in results[0].detail
