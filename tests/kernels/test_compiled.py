"""The GPU code, compiled ahead of time: what can be known about it without running it."""

import runpy
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

pytest.importorskip("triton")

from kernel_tools.ahead import TARGETS, Request, compile_together

run = runpy.run_path(str(Path(__file__).with_name("compiled_cases.py")))["run"]

# How many configurations each has at Llama-2-7B's shapes. The two norms share their kernels.
CONFIGURATIONS = {
    "_add_norm_forward": 2 * 3,
    "_add_norm_backward": 2 * 2,
    "_rope_rotate": 2 * 3,
    "_sum_partials": 2,  # one for each height of the partial sums
} | {
    f"_{name}_{direction}": 3
    for name in ("bias_gelu", "cross_entropy", "softmax", "swiglu")
    for direction in ("forward", "backward")
}
# The widths of the accesses to what is not full-size: (loads, stores).
NARROW = {
    "_add_norm_forward": (set(), {4}),  # a row's scale and mean
    "_add_norm_backward": ({4}, set()),
    "_bias_gelu_backward": (set(), {4, 8}),  # the partial sum
    "_cross_entropy_forward": ({8, "element"}, {4}),  # the target and its logit; the loss
    "_cross_entropy_backward": ({4, 8}, set()),
}


@pytest.fixture(scope="module")
def compiled():
    """In bf16, every configuration for every target. Otherwise, the first for sm_90."""
    others = {name: [name] for name in ("fp32", "variants", "huge")}
    others["extremes"] = ["ones", "widest"]
    requests = {name: Request(run, cases, ["sm_90"], False) for name, cases in others.items()}
    return compile_together(requests | {"bf16": Request(run, ["bf16"])})


@pytest.mark.parametrize("target", TARGETS)
def test_every_configuration_compiles_without_spills(compiled, target):
    found = [code for code in compiled["bf16"] if code.target == target]
    assert Counter(code.kernel for code in found) == CONFIGURATIONS
    # Triton 3.6 spills two registers in one of softmax's configurations.
    most = 8 if target == "sm_80" and version("triton").startswith("3.6") else 0
    assert [code for code in found if code.spilled_bytes > most] == []


@pytest.mark.parametrize("case", ["bf16", "fp32", "variants"])
def test_sm_90_moves_full_size_tensors_16_bytes_at_a_time_without_spills(compiled, case):
    element = 4 if case == "fp32" else 2
    for code in (code for code in compiled[case] if code.target == "sm_90"):
        assert not code.spilled_bytes, code
        if code.kernel == "_sum_partials":  # which moves nothing full-size
            continue
        held = (
            code.constants["ROWS"] * code.constants["COLUMNS"] // code.constants["num_warps"] // 32
        )
        pairs = zip(
            (code.load_bytes, code.store_bytes), NARROW.get(code.kernel, ((), ())), strict=True
        )
        for widths, small in pairs:
            assert set(widths) <= {16, *(element if x == "element" else x for x in small)}, code
        # A thread's whole share of a tensor is in the wide ones, so the narrow are something else.
        assert 16 * code.load_bytes.count(16) >= held * element, code
        if code.kernel != "_cross_entropy_forward":
            assert 16 * code.store_bytes.count(16) >= held * element, code


def test_at_the_extremes_only_the_widest_norm_spills_and_only_a_few_registers(compiled):
    for code in compiled["extremes"]:
        widest = code.kernel == "_add_norm_backward" and not code.constants["HELD"]
        assert code.spilled_bytes <= (64 if widest else 0), code


def test_offsets_are_computed_in_64_bits_at_80000_by_28672(compiled):
    """In 32 bits, they would wrap at row 74,898."""
    assert {code.kernel for code in compiled["huge"]} == set(CONFIGURATIONS)
    for code in compiled["huge"] + compiled["variants"]:
        assert set(code.offset_types) == {"i64"}, code
        assert set(code.multiply_types) == {"i64"}, code
        assert code.grid[0] < 2**31
