"""What a reviewer reads, in the report and in the terminal."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.cli import commands
from harness.report.ops_view import estimated_ops
from harness.report.provenance import provenance
from harness.report.summary import summary
from harness.report.tables import ranged, time_parts
from harness.report.text import days, dollars, duration
from harness.search.training_cost import Interval
from support import command, small_llama, spec_of, write_spec

MESH = {"device": "h100-sxm-80gb", "devices_per_node": 4}
PINS = {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "micro_batch": 1, "recompute": "none"}
WIDE = {"hidden": 1024, "heads": 8, "kv_heads": 2, "ffn": 4096}
MEGATRON = {"framework": "megatron", "dtype": "bf16", "seq": 2048}


def test_a_megatron_report_has_the_answer_first_and_none_of_our_kernels_names():
    model = WIDE | {"family": "moe", "experts": 4}
    path = write_spec(**small_llama(model, MEGATRON, mesh=MESH, plan=PINS | {"ep": 4}))
    printed = command("plan", path, "--export", "megatron", "--top", 2).out
    report = Path("reports/spec.md").read_text()
    assert re.search("_[0-9a-f]{8}", Path("reports/spec.result.json").read_text())
    for text in (printed, report, Path("reports/spec.plans.csv").read_text()):
        assert not re.search("_[0-9a-f]{8}|triton|expert_imbalance = 1", text, re.IGNORECASE)
    unfolded = re.sub("<details>.*?</details>", "", report, flags=re.DOTALL)
    for detail in ("torchrun", "launch_us", "[mesh]"):
        assert detail in report
        assert detail not in unfolded
    for text in (printed.split("torchrun")[0], report.split("## Why it wins")[0]):
        assert re.search(r"[\d.]+ TFLOP/s and [\d,]+ tokens/s a device", text)
        assert re.search(r"% with attention unmasked, [\d.]+ % with its causal mask", text)
        assert "train.routing = real" in text


def test_a_screen_gets_the_configs_path_and_a_pipe_its_text_too(monkeypatch, capsys):
    spec = spec_of(**small_llama(WIDE, MEGATRON, mesh=MESH, plan=PINS))
    result = harness.plan_layouts(spec, top=1, export="megatron")
    for is_screen in (True, False):
        monkeypatch.setattr("sys.stdout.isatty", lambda answer=is_screen: answer)
        commands._finish(result, False, Path("out"), False)
        printed = capsys.readouterr().out
        assert (result.planned.export.text.strip() in printed) != is_screen
        assert "Add your data" in printed
        assert Path(printed.split()[-1]).read_text() == result.planned.export.text


def test_the_report_names_the_regions_that_are_compiled():
    spec = spec_of(**small_llama(WIDE, {"kernels": "compile"}, mesh=MESH, plan=PINS))
    text = "\n".join(provenance(harness.plan_layouts(spec, top=1)))
    assert re.search("The plan fuses .*swiglu", text)


def test_several_meshes_are_compared_before_each_is_described():
    meshes = [MESH | {"name": "a"}, MESH | {"name": "b", "device": "a100-sxm-80gb"}]
    spec = spec_of(**small_llama(WIDE, MEGATRON, mesh=meshes, plan=PINS))
    assert summary(harness.plan_layouts(spec, top=1), None).startswith("The fastest is a.\n")


def test_copies_to_the_host_are_not_dp_communication():
    train = {"dtype": "bf16", "seq": 8192, "offload_layers": 4, "kernels": "eager"}
    spec = spec_of(**small_llama(WIDE, train, mesh={"device": "h100"}, plan=PINS | {"zero": 0}))
    plan = harness.plan_layouts(spec, top=1).recommended
    parts = time_parts(plan)
    assert parts["offload copies"] > parts["DP communication"] == 0
    assert sum(parts.values()) == pytest.approx(plan.step_s)


def test_the_ops_table_counts_each_step_of_ring_attention():
    result = harness.plan_layouts(
        spec_of(**small_llama(WIDE, MEGATRON, mesh=MESH, plan=PINS | {"cp": 4})), top=1
    )
    [table] = estimated_ops(result, result.planned)
    [row] = (line for line in table.splitlines() if "dot_product_attention" in line)
    assert re.findall(r"(\d+) ×", row) == ["16", "16"]  # 4 layers, with 4 shards of keys each


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({}, "recompute full on 3 layers,"),
        ({"pp": 2}, "recompute full on 3 layers of each stage,"),
        ({"pp": 2, "vpp": 2}, "recompute full on 3 layers of each chunk,"),
    ],
)
def test_a_layout_speaks_of_stages_only_if_it_has_them(knobs, words):
    assert words in str(harness.Layout(recompute="full", recompute_layers=3, **knobs))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(-5, 8), st.floats(1, 2), st.sampled_from([days, dollars, duration]))
def test_a_range_has_one_unit_and_keeps_its_figures(exponent, spread, formatted):
    interval = Interval(value := 10**exponent, value / spread, value * spread)
    parts = re.findall(r"(\d[\d,.]*(?:e-\d+)?) ?(?!to)([a-zµM]*)", ranged(interval, formatted))
    [unit] = {unit.removesuffix("s") if formatted is days else unit for _, unit in parts}
    scales = {"hour": 1 / 24, "minute": 1 / 1440, "second": 1 / 86400, "ms": 1e-3, "µs": 1e-6}
    scale = (scales | {"M": 1e6}).get(unit, 1)
    figures = [float(figure.replace(",", "")) * scale for figure, _ in parts]
    assert figures == pytest.approx(interval, rel=0.05)
