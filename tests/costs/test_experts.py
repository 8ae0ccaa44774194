"""Experts, dispatch, FP8 and latent attention: from a CSV's rows to a plan's times."""

import re
from itertools import product
from pathlib import Path

import pytest
import torch

from harness import InputError
from harness.costs.cost_model import CostModel
from harness.costs.device import shipped
from harness.costs.importing import read_measurements
from harness.costs.model.fit_names import fit_name
from harness.costs.model.profile import profile_of
from harness.costs.roofline import Cluster, Group
from harness.measure.job import jobs_of
from harness.ops.call import TensorType
from harness.program.optimizer import job_of
from support import command, instance_of, tensor

SAMPLES = Path(__file__).with_name("samples")
H100 = "h100-sxm-80gb"
FP8_DEVICES = H100, "h200-sxm", "b200", "b300", "gb200", "gb300"


def model(device=H100, rows=(), domain=8, nic_gbps=400, profile=True):
    cluster = Cluster(shipped()[device], 72 * domain, domain, domain * nic_gbps)
    return CostModel(cluster, {row.key: row for row in rows}, profile)


def rows_of(text):
    Path("rows.csv").write_text(text)
    return [imported.row for imported in read_measurements("rows.csv")]


def sample(name):
    return (SAMPLES / f"{name}.csv").read_text()


def scaled_mm(groups, m, n, k, scaling="tensor"):
    a, b = (TensorType((groups, rows, k), torch.float8_e4m3fn) for rows in (m, n))
    return job_of("recipe.scaled_mm", a, b, scaling)


def expert_matmul(groups, m, n, k):
    rows, weights = tensor(groups, m, k, dtype="bf16"), tensor(groups, k, n, dtype="bf16")
    return jobs_of(instance_of("layers.expert_matmul", rows, weights))


def test_dispatch_rows_know_their_nvlink_domain_and_what_they_send():
    assert [(row.shape.sizes, row.bytes / 4096**2) for row in rows_of(sample("dispatch"))] == [
        ((16, 8, 4096, 4096, 8, 20), 1),
        ((4, 4, 4096, 4096, 8, 20), 2),
        ((32, 32, 4096, 4096, 8, 0), 2),
    ]


@pytest.mark.parametrize(("cell", "added"), [("", 0), ("0.0", 0), ("40.5", 40.5), ("8000", 250)])
def test_notify_is_added_but_not_its_wait_for_the_slowest_rank(cell, added):
    header, first, *_ = sample("dispatch").splitlines()
    assert rows_of(f"{header},notify_us\n{first},{cell}\n")[0].time_us == 600.5 + added


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("experts", "balanced", "even", "no routing 'even'"),
        ("experts", "64,4,4,260", "2,1,4,260", "ep is 4, and there are only 2 experts"),
        ("dispatch", "dispatch,,2", "send,,2", "no phase 'send'"),
        ("dispatch", ",2,16,", ",3,16,", "16 ranks do not divide among 3 nodes"),
        ("dispatch", "deepep,dispatch", ",dispatch", "impl is empty"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(name, old, new, cause):
    with pytest.raises(InputError, match=rf"rows\.csv.*2.*{re.escape(cause)}"):
        rows_of(sample(name).replace(old, new))


@pytest.mark.parametrize("name", ["gemm_fp8", "experts", "latent", "dispatch"])
def test_imported_rows_come_back_measured_and_survive_an_export(name):
    path = SAMPLES / f"{name}.csv"
    assert command("costs", "import", path).status == 0
    assert command("costs", "predict", path, "--json").json["score"]["mean_error"] < 1e-9
    command("costs", "export", "out.csv")
    exported, given = ({each.row for each in read_measurements(x)} for x in ("out.csv", path))
    assert exported == given


def test_latent_attention_is_the_same_work_imported_or_planned():
    q, v = (tensor(1, 64, 4096, width, dtype="bf16") for width in (192, 128))
    instance = instance_of("F.scaled_dot_product_attention", q, q, v, is_causal=True)
    planned, imported = jobs_of(instance)[0].record(), rows_of(sample("latent"))[0]
    assert (planned.shape, planned.flops) == (imported.shape, imported.flops)
    assert fit_name(planned, gpu=True) == fit_name(imported, gpu=True) == "attention latent"


@pytest.mark.parametrize("cast", [True, False])
def test_an_fp8_gemm_is_learnt_without_its_cast(cast):
    def gemm_us(m, n, k):
        return 3 + 2 * m * n * k / 1300e6

    lines = [
        f"h100,fp8,{cast},{m},{n},{k},{gemm_us(m, n, k) + cast * (8 + m * k / 4e5):.2f}"
        for m, n, k in product(
            (2048, 4096, 8192, 16384), (1024, 2048, 4096, 8192), (2048, 4096, 8192)
        )
    ]
    rows = rows_of("\n".join(["device,dtype,cast,m,n,k,time_us", *lines]))
    sizes = 12288, 1536, 6144  # whose cast takes longer than its GEMM
    estimate = model(rows=rows, profile=False).op(scaled_mm(1, *sizes))
    assert estimate[:2] == (pytest.approx(gemm_us(*sizes), rel=0.15), "fitted")


def test_a_grouped_gemm_is_learnt_from_blocks_without_the_kernels_around_it():
    lines = ["device,dtype,tokens,hidden,ffn,experts,top_k,ep,time_us"]
    for tokens, hidden, ffn, ep in product(
        (8192, 32768), (2048, 4096), (512, 1024, 4096), (1, 2, 4)
    ):
        rows = tokens * 4 // ep
        time_us = 30 + 6 * rows * hidden * ffn / 600e6 + rows * (16 * hidden + 8 * ffn) / 3e6
        lines.append(f"h100,bf16,{tokens},{hidden},{ffn},16,4,{ep},{time_us:.2f}")
    forward, _ = expert_matmul(8, 4096, 1024, 4096)
    estimate = model(rows=rows_of("\n".join(lines)), profile=False).op(forward)
    assert estimate[:2] == (pytest.approx(forward.work.flops / 600e6, rel=0.12), "fitted")


@pytest.mark.parametrize("device", FP8_DEVICES)
def test_profiles_put_fp8_and_grouped_gemms_in_their_order(device):
    cost_model, shapes = model(device), [(1, 32768, 4096, 4096), (8, 4096, 4096, 4096)]
    dense, grouped = times = [cost_model.op(expert_matmul(*shape)[0]) for shape in shapes]
    assert 0.93 < grouped.time_us / dense.time_us < 1.3
    for scaling, (shape, wide) in product(("tensor", "block"), zip(shapes, times, strict=True)):
        narrow = cost_model.op(scaled_mm(*shape, scaling))
        assert narrow.provenance == "fitted"
        assert 0.42 < narrow.time_us / wide.time_us < 0.9


def test_few_tokens_for_each_expert_run_far_below_the_peak_in_both_passes():
    for few, many in zip(*(expert_matmul(32, m, 1024, 2048) for m in (64, 4096)), strict=True):
        assert few.record().shape.kind == "grouped_gemm"
        assert 64 * model().op(few).time_us > 2.5 * model().op(many).time_us


def test_a_second_fp8_copy_adds_a_byte_to_three():
    x = TensorType((16384, 8192), torch.bfloat16)
    one, two = (model().op(job_of("recipe.fp8_cast", x, copies)) for copies in (1, 2))
    assert two[:2] == (pytest.approx(one.time_us * 4 / 3, rel=0.05), "fitted")
    assert model().op(job_of("recipe.fp8_scale", x)).provenance == "fitted"


@pytest.mark.parametrize(
    ("dispatcher", "device", "domain", "ep", "published"),
    [  # GB/s, dispatch and combine, from DeepEP's README and its hybrid-ep branch
        ("deepep", "h800", 8, 8, (153, 158)),
        ("deepep", "h800", 8, 16, (43, 43)),
        ("deepep", "h800", 8, 32, (58, 57)),
        ("deepep", "h800", 8, 64, (51, 50)),
        ("hybridep", H100, 8, 16, (58, 57)),
        ("hybridep", H100, 8, 32, (47, 51)),
        ("hybridep", H100, 8, 64, (41, 48)),
        ("hybridep", "b200", 8, 8, (536, 531)),
        ("hybridep", "gb200", 64, 8, (546, 569)),
        ("hybridep", "gb200", 64, 16, (523, 522)),
        ("hybridep", "gb200", 64, 32, (484, 465)),
    ],
)
def test_dispatchers_reach_their_published_bandwidths(dispatcher, device, domain, ep, published):
    places = ep if ep <= domain else ep // domain  # they count the token's own rank or node too
    sent = 4096 * 7168 * 2 * places * (1 - (1 - 1 / places) ** 8)
    for combine, gb_per_s in zip((False, True), published, strict=True):
        estimate = model(device, domain=domain).dispatch(
            dispatcher, Group(ep, 1), 4096, 7168, 8, combine
        )
        assert sent / estimate.time_us / 1e3 == pytest.approx(gb_per_s, rel=0.17)


@pytest.mark.parametrize("dispatcher", ["deepep", "hybridep"])
def test_only_dispatch_across_domains_follows_the_network(dispatcher):
    def time_us(ep, nic_gbps):
        cost_model = model(nic_gbps=nic_gbps)
        return cost_model.dispatch(dispatcher, Group(ep, 1), 4096, 7168, 8, False).time_us

    assert time_us(64, 100) == pytest.approx(2 * time_us(64, 200), rel=0.03)
    assert time_us(8, 100) == time_us(8, 200)
    assert time_us(1, 100) == 0


@pytest.mark.parametrize("device", FP8_DEVICES)
@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_bus_bandwidth_holds_up_to_a_whole_rack(device, kind):
    cost_model = model(device, domain=72)
    host, *larger = (
        (1 - 1 / ranks) / cost_model.collective(kind, Group(ranks, 1), 2**29).time_us
        for ranks in (8, 18, 36, 72)
    )
    assert larger == pytest.approx([host] * 3, rel=0.08)


def test_a_device_takes_from_its_relatives_only_what_it_lacks_and_can_run():
    gb200, b200, a100 = (
        profile_of(shipped()[name]) for name in ("gb200", "b200", "a100-pcie-80gb")
    )
    assert gb200.fits["pointwise"].constants == b200.fits["pointwise"].constants
    assert gb200.fits["pointwise"].spread > b200.fits["pointwise"].spread
    assert gb200.fits["gemm"].constants != b200.fits["gemm"].constants
    assert set(b200.sources["pointwise"]) <= gb200.credits.keys()
    assert "grouped_gemm" in a100.fits
    assert not {"collective", "gemm fp8"} & a100.fits.keys()
