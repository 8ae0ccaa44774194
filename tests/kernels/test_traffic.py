"""The bytes that the kernels move, counted from their own loads and stores."""

import pytest
import torch

pytest.importorskip("triton")

import harness_kernels
from harness.measure.kernel_cases import kernel_cases
from harness_kernels import reference
from kernel_tools.traffic import count_passes, count_traffic
from kernel_tools.tunings import tuned_to

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can count"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def shares(name, *shapes, **options):
    """The bytes moved forward and backward, in tensors the size of the first argument."""
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    passes = count_passes(getattr(harness_kernels, name), *args, **options)
    return [each.moved_bytes(args[0].numel()) / args[0].nbytes for each in passes.values()]


@pytest.mark.parametrize("case", kernel_cases(tokens=2), ids=lambda case: case.name)
def test_at_llamas_widths_each_moves_the_least_that_it_can(case):
    args, _ = case.make_inputs("cpu")
    for direction, traffic in count_passes(case.implementations["triton"], *args).items():
        assert 1 <= traffic.moved_bytes(args[0].numel()) / case.least_bytes[direction] <= 1.05
        kernels = [launch.name for launch in traffic.launches if launch.triton]
        assert kernels[1:] in ([], ["_sum_partials"])
        assert kernels[0].endswith((direction, "rotate"))


@pytest.mark.parametrize(
    ("name", "shapes", "options", "moves"),
    [
        ("softmax", [(3, 37, 21)], {"dim": 1}, [2, 3]),
        ("softmax", [(1, 16_384)], {}, [2, 3]),
        ("softmax", [(1, 32_768)], {}, [2, 5]),
        ("softmax", [(1, 32_769)], {}, [3, 5]),
        ("add_rms_norm", [(4, 12_288), (4, 12_288), (12_288,)], {}, [4.25, 4.25]),
    ],
    ids=str,
)
def test_other_ways_to_hold_a_row(name, shapes, options, moves):
    assert shares(name, *shapes, **options) == pytest.approx(moves, abs=0.001)


def test_the_counter_sees_repeated_work():
    with tuned_to(0):  # three trials, then the launch
        assert shares("swiglu", (3, 37), (3, 37)) == [4 * 3, 4 * 5]


def test_the_counter_sees_a_copy_and_eagers_ops():
    x = torch.ones(8, 8)
    with count_traffic() as fused:
        harness_kernels.swiglu(x.T, x)
    with count_traffic() as eager:
        reference.swiglu(x.T, x)
    assert [launch.name for launch in fused.launches] == ["clone", "_swiglu_forward"]
    assert [launch.name for launch in eager.launches] == ["silu", "mul"]
    assert fused.moved_bytes(64) == eager.moved_bytes(64) == 5 * x.nbytes
