"""Synthetic devices whose laws are known, and are not the model's own."""

import subprocess
import sys
from dataclasses import replace
from math import exp, log

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.costs.cost_model import CostModel
from harness.costs.device import device_of, shipped
from harness.costs.importing import Imported
from harness.costs.importing.op_rows import attention_row, gemm_row, pointwise_row
from harness.costs.model.fit import Z90
from harness.costs.model.profile import FOLDER, MOST_BYTES, dumps, loads
from harness.costs.model.rebuild import build_profile, one_node
from harness.costs.roofline import Cluster, Group, roofline_us
from harness.costs.rows import collective_row
from harness.measure.record import Machine

H100 = Cluster(shipped()["h100-sxm-80gb"], 64, 8, 3200)
UNKNOWN_GPU = one_node(device_of(Machine("Some GPU", "cuda", 2**33, {})))
CPU = one_node(device_of(Machine("Some CPU", "cpu", 2**33, {})))
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def gemm(m, n=4096, k=4096, direction="forward", impl="eager"):
    return gemm_row((1, m, n, k), "bf16", direction, impl)


def timed(row, time_us, **fields):
    return replace(row, status="measured", time_us=time_us, **fields)


def knowing(cluster, rows, profile=False):
    return CostModel(cluster, {row.key: row for row in rows}, profile)


def noisy_gemms(count, seed):
    random = np.random.default_rng(seed)
    rows = [gemm(*(64 * (2 ** random.uniform(0, 8, 3)).astype(int)).tolist()) for _ in range(count)]
    law = [4 + max(row.flops / 600e6, row.bytes / 2500e3) for row in rows]
    return [timed(row, us * exp(random.normal(0, 0.03))) for row, us in zip(rows, law, strict=True)]


def score(cost_model, rows):
    pairs = zip(cost_model.predict_all(rows), rows, strict=True)
    misses, widths = np.array([(abs(log(p[0] / r.time_us)), p[2]) for p, r in pairs]).T
    return misses.mean(), (misses <= Z90 * widths).mean()


@pytest.mark.parametrize("cluster", [H100, UNKNOWN_GPU, CPU], ids=["known", "unknown", "cpu"])
def test_a_law_is_learnt_and_its_intervals_hold(cluster):
    error, inside = score(knowing(cluster, noisy_gemms(200, 0)), noisy_gemms(500, 1))
    assert error < 0.06
    assert 0.83 < inside < 0.97


def test_a_profile_is_as_good_as_its_rows_and_leaves_the_fabric_out():
    rows = [*noisy_gemms(300, 0), collective_row("all_reduce", 16, 8, 1e9, time_us=1e6)]
    measured = [Imported(H100.device.name, {"source": "mine"}, row) for row in rows]
    profile = loads(dumps(build_profile(H100.device, measured)))
    assert (list(profile.fits), list(profile.credits)) == (["gemm"], ["mine"])
    assert score(CostModel(H100, {}, profile), noisy_gemms(300, 1))[0] < 0.05


@seeded
@given(st.integers(256, 8192), st.floats(1, 3))
def test_one_row_answers_its_key_and_extrapolates_to_others(m, slower):
    row = timed(gemm(m), slower * CostModel(H100, {}).predict(gemm(m)).time_us)
    exact, near, far = knowing(H100, [row]).predict_all([gemm(m), gemm(2 * m), gemm(64 * m)])
    assert exact[:2] == (row.time_us, "measured")
    assert near.provenance == far.provenance == "fitted"
    assert 20 < far.time_us / row.time_us < 100
    assert exact.uncertainty < near.uncertainty < far.uncertainty


@seeded
@given(st.sampled_from(sorted(shipped())), st.lists(st.integers(1, 2**17), min_size=3, max_size=3))
def test_no_profile_is_far_faster_than_the_datasheet(name, sizes):
    cluster, row = one_node(shipped()[name]), gemm(*sizes)
    estimate = CostModel(cluster, {}).predict(row)
    assert estimate.time_us > 0.5 * roofline_us(cluster, [row])[0]
    assert 0 < estimate.uncertainty < 1


@pytest.mark.parametrize("name", shipped())
def test_every_device_has_a_small_profile_or_its_datasheet(name):
    path = FOLDER / f"{shipped()[name].like or name}.json"
    assert not path.exists() or path.stat().st_size <= MOST_BYTES
    cost_model = CostModel(one_node(shipped()[name]), {})
    assert bool(cost_model.profile.credits) == bool(cost_model.profile.fits)
    assert cost_model.predict(gemm(4096))[1] == (
        "fitted" if cost_model.profile.fits else "datasheet"
    )
    forward, backward = (
        cost_model.predict(
            attention_row((2, 32, 8, 4096, 128, 1), "bf16", direction, "sdpa")
        ).time_us
        for direction in ("forward", "backward")
    )
    assert 2 < backward / forward < 4


def test_a_few_rows_correct_the_profile():
    usual = CostModel(H100, {})
    rows = [timed(gemm(m), 1.4 * usual.predict(gemm(m)).time_us) for m in (512, 2048, 8192)]
    other = gemm(4096, 11008)
    ratio = knowing(H100, rows, True).predict(other).time_us / usual.predict(other).time_us
    assert ratio == pytest.approx(1.4, rel=0.1)


def test_a_flagged_row_counts_for_less():
    def estimate(flags):
        rows = [timed(gemm(4096), 200.0), timed(gemm(4224), 400.0, flags=flags)]
        return knowing(H100, rows).predict(gemm(4352)).time_us

    assert estimate("noisy") < estimate("")


def test_a_users_kernel_changes_no_other_estimate():
    cost_model = knowing(H100, [timed(gemm(4096, impl="mine@1"), 1e5)], True)
    assert cost_model.predict(gemm(4096)) == CostModel(H100, {}).predict(gemm(4096))
    assert cost_model.predict(gemm(8192, impl="mine@1")).provenance == "fitted"
    assert cost_model.predict(gemm(4096, impl="mine@2")).provenance == "datasheet"


def test_backward_is_the_two_transposed_matmuls():
    cost_model, backward = CostModel(H100, {}), gemm(8192, 1024, 4096, "backward")
    both = sum(
        cost_model.predict(gemm(*sizes))[0] for sizes in [(8192, 4096, 1024), (1024, 4096, 8192)]
    )
    assert cost_model.predict(backward).time_us == pytest.approx(both)
    frozen = replace(backward, flops=backward.flops / 2)
    assert cost_model.predict(frozen).time_us == pytest.approx(both / 2)


def test_only_the_users_rows_speak_for_a_fabric():
    group = Group(16, 1)
    assert CostModel(H100, {}).collective("all_reduce", Group(8, 1), 2**30).provenance == "fitted"
    assert CostModel(H100, {}).collective("all_reduce", group, 2**30).provenance == "datasheet"
    rows = [
        collective_row("all_reduce", 16, 8, 4**p, time_us=50 + 4**p / 2e4) for p in range(6, 16)
    ]
    cost_model = knowing(H100, rows, True)
    assert cost_model.collective("all_reduce", group, 2**30).provenance == "measured"
    between = cost_model.collective("all_reduce", group, 2**29)
    assert between[:2] == (pytest.approx(2**29 / 2e4, rel=0.15), "fitted")


def test_a_cpu_keeps_a_slow_op_apart_and_pays_for_views():
    def op(name, rows, impl="eager"):
        row = pointwise_row(name, (rows, 1024), "bf16", "forward", impl)
        row = replace(row, bytes=0.0) if name == "view" else row
        return timed(row, 3 + row.bytes / 2e4 * (100 if name == "slow" else 1))

    names = "view", "slow", "relu", "silu", "mul"
    rows = [op(name, size) for name in names for size in (8, 64, 512, 4096)]
    cost_model, asked = knowing(CPU, rows, True), [op(name, 1500) for name in names]
    assert score(cost_model, asked)[0] < 0.1
    assert knowing(CPU, rows[::-1], True).predict_all(asked) == cost_model.predict_all(asked)
    assert (
        cost_model.predict(op("new", 1500)).uncertainty
        > 3 * cost_model.predict(asked[2]).uncertainty
    )
    assert cost_model.predict(op("relu", 1500, "triton")).provenance == "datasheet"
    assert CostModel(H100, {}).predict(asked[0]).time_us < 0.01


def test_estimates_import_neither_torch_nor_scipy():
    code = "import sys, harness.costs.cost_model; assert not {'torch', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
