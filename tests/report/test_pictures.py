"""The pictures, measured as matplotlib drew them."""

from dataclasses import replace
from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import harness
from harness.costs.device import shipped
from harness.measure.job import Job
from harness.report.files import Attachments
from harness.report.ops_view import roofline
from harness.report.plots import ops, plans
from harness.report.trace import whole_step
from support import SMALL, instance_of, tensor

MODEL = SMALL | {"layers": 8, "hidden": 4096, "heads": 32, "ffn": 8192}
TRAIN = {"seq": 4096, "global_batch": 256, "kernels": "eager"}
MESH = {"device": "h100", "devices_per_node": 4, "usd_per_device_hour": 2}
PINS = {"tp": 1, "pp": 2, "cp": 1, "zero": 1, "micro_batch": 1, "recompute": "none"}


def planned(train=None, mesh=None):
    tables = {"model": MODEL, "train": TRAIN | (train or {}), "mesh": MESH | (mesh or {})}
    return harness.plan_layouts(harness.load_spec(tables | {"plan": PINS}), top=1)


@pytest.fixture
def drawn(monkeypatch):
    """Calls a function that makes a picture. Gives its figure, once its labels are checked."""
    draw, draw_text, labels, figures = FigureCanvasAgg.draw, Text.draw, {}, []

    def record_figure(canvas):
        figures.append(canvas.figure)
        labels.clear()
        draw(canvas)

    def record_label(label, renderer):
        draw_text(label, renderer)
        if label.get_visible() and label.get_text().strip():
            labels[label] = label.get_text(), label.get_window_extent(renderer).padded(-0.5)

    monkeypatch.setattr(FigureCanvasAgg, "draw", record_figure)
    monkeypatch.setattr(Text, "draw", record_label)

    def checked(plot, *args):
        plot(*args)
        figure = figures[-1]
        assert len(labels) > 5
        pairs = combinations(labels.values(), 2)
        assert [(a, b) for (a, box), (b, other) in pairs if box.overlaps(other)] == []
        corners = ((text, corner) for text, box in labels.values() for corner in box.corners())
        assert [text for text, corner in corners if not figure.bbox.contains(*corner)] == []
        return figure

    return checked


def test_a_plans_labels_stay_apart(drawn):
    plan = planned().recommended
    label = "dp 128, tp 2, schedule interleaved, vpp 4, recompute selective (moe_act, layernorm)"
    drawn(plans.time_plot, {f"#{place}: {label}, {label}": plan for place in range(5)})
    drawn(plans.timeline_plot, plan, whole_step(plan))
    deep = replace(plan, stage_memory=plan.stage_memory * 32)
    drawn(plans.memory_plot, deep, 70 * 2**30, 80 * 2**30)
    near = replace(plan, step_s=plan.step_s * 1.001)
    drawn(plans.frontier_plot, [replace(plan, step_s=plan.step_s * 2), near, plan], plan, 2**36)


def test_a_sweeps_labels_stay_apart(drawn):
    rows = [
        {"op": "F.linear", "impl": impl, "pass": "forward", "status": "measured", "time_us": m}
        | {"point": {"m": m, "features_in_the_layer": n, "dtype": dtype}}
        for m in (1, 4000, 4096, 4097, 65536)
        for n in (1024, 16384)
        for dtype in ("bfloat16", "float32")
        for impl in ("eager", "kernels.py:my_linear")
    ]
    drawn(ops.sweep_plot, rows, "m")


@pytest.mark.parametrize(("tokens", "unit", "per_day"), [(4e10, "hours", 24), (2e14, "days", 1)])
def test_a_bars_label_is_in_the_unit_of_its_axis(drawn, tokens, unit, per_day):
    meshes = planned({"tokens": tokens}, {"nodes": [1, 2, 32]}).meshes
    time, cost = drawn(plans.meshes_plot, meshes).axes
    assert time.get_xlabel().startswith(unit)
    assert all(unit[:-1] in label.get_text() for label in time.texts)
    widths = [bar.get_width() for bar in time.patches]
    assert widths == pytest.approx([mesh.recommended.days * per_day for mesh in meshes])
    for axes in (time, cost):
        figures = [label.get_text().split()[0].strip("$").replace(",", "") for label in axes.texts]
        widths = [bar.get_width() for bar in axes.patches]
        assert list(map(float, figures)) == pytest.approx(widths, rel=0.01)


def heights(figure):
    """The highest TFLOP/s of each entry in the roofline's legend."""
    return {line.get_label(): max(line.get_ydata()) for line in figure.axes[0].lines}


def test_fp8_matmuls_lie_between_the_16_bit_roof_and_their_own(drawn, tmp_path):
    result = planned({"matmul_dtype": "fp8", "fp8_recipe": "blockwise"})
    found = heights(drawn(list, roofline(result, Attachments(tmp_path / "report.md"))))
    assert found.pop("bf16 peak: 989 TFLOP/s") == 989  # NVIDIA's datasheet
    assert found.pop("fp8 peak: 1,979 TFLOP/s") == 1979
    for direction in ("forward", "backward"):
        assert 989 < found.pop(f"FP8 matmuls, {direction}") < 1979
    assert {name.split(",")[0] for name in found} == {"matmuls", "attention"}
    assert max(found.values()) < 989


def test_an_fp8_matmul_that_was_timed_with_its_casts_is_one_too(drawn):
    operands = tensor(8192, 8192, dtype="bf16"), tensor(8192, 8192, dtype="bf16")
    row = Job(instance_of("recipe.fp8_matmul", *operands)).record("measured", time_us=900.0)
    found = heights(drawn(ops.roofline_plot, "", [row], shipped()["h100-sxm-80gb"]))
    assert found == {
        "FP8 matmuls, forward": pytest.approx(2 * 8192**3 / 900e6),
        "fp8 peak: 1,979 TFLOP/s": 1979,
    }
