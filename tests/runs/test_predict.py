import csv
import json
import weakref
from itertools import product
from pathlib import Path

import pytest

import harness
from harness.api import predicting
from harness.runs.estimated import RunPrediction
from harness.runs.score import score
from harness.runs.table import Run
from support import command, write_spec

MODEL = {"family": "llama", "layers": 8, "hidden": 4096, "heads": 32, "vocab": 32000}
JOB = {"seq": 4096, "global_batch": 32, "framework": "megatron"}
MESH = {"device": "h100", "nodes": 2}
PLAIN = {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "recompute": "none", "micro_batch": 1}
LAYOUTS = [
    PLAIN | {"tp": tp, "sp": tp > 1, "pp": pp, "schedule": "1f1b", "recompute": recompute}
    for tp, pp, recompute in product((1, 4), (1, 2), ("none", "full"))
]


def table(*rows):
    rows = [MODEL | JOB | MESH | row for row in rows]
    with open("runs.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return "runs.csv"


def predicted(*rows):
    return command("predict", table(*rows), "--json").json["rows"]


def planned(layout, **mesh):
    spec = harness.load_spec(write_spec(model=MODEL, train=JOB, mesh=MESH | mesh, plan=layout))
    return harness.plan_layouts(spec).plans[0]


def test_a_row_is_predicted_as_its_plan_is():
    layout = LAYOUTS[-1] | {"stage_layers": [4, 4]}
    kinds = ("", "allocated", "device")
    rows = predicted(*(LAYOUTS[-1] | {"id": kind or "a", "peak_kind": kind} for kind in kinds))
    plan = planned(layout)
    assert [row["id"] for row in rows] == ["a", "allocated", "device"]
    assert (rows[0]["step_s"], *rows[0]["step_s_range"]) == pytest.approx(
        (plan.step_s, *plan.step_s_range)
    )
    assert rows[0]["peak_gib"] == pytest.approx(plan.peak_gib)
    assert rows[1]["peak_gib"] == pytest.approx(plan.memory.allocated / 2**30)
    assert rows[2]["peak_gib"] > plan.peak_gib
    for rate in ("mfu", "mfu_causal", "tflops_per_device", "tokens_per_s_per_device"):
        assert rows[0][rate] == pytest.approx(getattr(plan, rate))
    assert rows[0]["tokens_per_s_per_device"] == pytest.approx(32 * 4096 / 16 / rows[0]["step_s"])


def test_a_long_table_is_predicted_in_batches_that_are_let_go(monkeypatch):
    path = table(
        *(
            PLAIN | {"layers": 2 + index % 2, "nodes": nodes, "step_s": 1 + index, "group": "g"}
            for index, nodes in enumerate([2, 1, 0, 2, 4, 1, 4, 2, 1])
        )
    )
    at_once = harness.predict_runs(path)
    specs, held, estimate = [], [], predicting._estimate_batch

    def counting(runs, *others):
        specs.extend(weakref.ref(run) for run in runs)
        held.append(sum(run() is not None for run in specs))
        return estimate(runs, *others)

    monkeypatch.setattr(predicting, "BATCH", 3)
    monkeypatch.setattr(predicting, "_estimate_batch", counting)
    data = command("predict", path, "--json", "--out", "out").json
    assert (len(held), max(held) <= 4) == (3, True)
    assert [row.get("step_s") for row in data["rows"]] == [
        None if isinstance(row, Run) else row.step_s for row in at_once.rows
    ]
    assert data["score"] == at_once.scores[""] | {"sources": {}}
    assert Path("out/runs-predicted.json").read_text() == json.dumps(data, indent=2) + "\n"


def test_a_fit_to_a_sample_of_a_long_table_corrects_every_row(monkeypatch):
    monkeypatch.setattr(predicting, "MOST_FITTED", 4)
    slow_s = 1.5 * predicted(PLAIN)[0]["step_s"]
    data = command(
        "predict", table(*[PLAIN, PLAIN | {"step_s": slow_s}] * 5), "--fit", "--json"
    ).json
    assert (data["fit"]["before"]["step_count"], data["score"]["step_count"]) == (4, 5)
    assert [row["step_s"] for row in data["rows"]] == pytest.approx([slow_s] * 10, rel=0.05)


def test_a_row_does_not_take_its_neighbours_zero_engine():
    rows = [{"framework": "transformers", "layers": 2, "zero": zero} for zero in (1, 3)]
    both, [alone] = predicted(*rows), predicted(rows[1])
    assert (both[1]["step_s"], both[1]["peak_gib"]) == (alone["step_s"], alone["peak_gib"])


def test_a_row_is_estimated_where_the_search_would_not_offer_it():
    rows = predicted(
        {"pp": 2, "zero": 3},  # which Megatron-LM refuses
        {"pp": 4, "vpp": 2, "global_batch": 20},  # five micro-batches
        {"global_batch": 33},
        {"global_batch": 48},
        {"micro_batch": 64, "global_batch": 1024},
    )
    assert [row["fits"] for row in rows] == [True] * 4 + [False]
    assert rows[2]["step_s"] == rows[3]["step_s"]


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        ({"dp": 3}, "column dp: dp × tp × pp × cp is 3 × 1 × 1 × 1"),
        ({"tp": 16, "heads": 8}, "column tp: tp = 16 does not divide the model's 8 heads"),
        ({"pp": 16}, "16 stages of 8 layers"),
        ({"pp": 3}, "column pp: tp × pp × cp is 3, which does not divide"),
        ({"ep": 2}, "column ep"),
        ({"zero": 3, "zero_group": 5}, "column zero_group"),
        ({"device": "h1000"}, "column device"),
        ({"framework": "megatorn"}, "megatron"),
    ],
)
def test_a_bad_row_has_an_error_and_the_others_go_on(cells, said):
    bad, good = predicted(cells, {})
    assert (set(bad), good["fits"]) == ({"id", "error"}, True)
    assert bad["error"].startswith("runs.csv:2: ")
    assert said in bad["error"]
    assert command("predict", table(cells)).status == 2


def test_a_fit_learns_a_slower_cluster_and_later_plans_use_it():
    layout = PLAIN | {"tp": 2, "sp": True}  # which no run has
    before = planned(layout, fabric="lab")
    runs = [
        each | {"fabric": "lab", "step_s": 1.3 * row["step_s"]}
        for each, row in zip(LAYOUTS, predicted(*LAYOUTS), strict=True)
    ]
    for _ in range(2):  # a second fit replaces the first
        fit = command("predict", table(*runs), "--fit", "--json").json["fit"]
        assert fit["cross_validated"]["step_worst"] < 0.02
        after = planned(layout, fabric="lab")
        assert after.step_s == pytest.approx(1.3 * before.step_s, rel=0.02)
    assert after.step_s_range[1] / after.step_s < before.step_s_range[1] / before.step_s
    assert planned(layout).step_s == planned(layout, fabric="other").step_s == before.step_s

    assert command("costs", "export", "all.csv").status == 0
    assert command("costs", "import", "all.csv", "--costs", "copy.sqlite").status == 0
    rows = command("predict", "runs.csv", "--costs", "copy.sqlite", "--json").json["rows"]
    assert rows[0]["step_s"] == pytest.approx(runs[0]["step_s"], rel=0.02)


def test_a_fit_tells_a_slow_network_from_slow_devices():
    layouts = [
        PLAIN | {"global_batch": 16 * n, "overlap": "none", "inter_node_gbps": 3200}
        for n in (1, 2, 4, 16)
    ]
    slow = predicted(*(each | {"inter_node_gbps": 800} for each in layouts))
    runs = [each | {"step_s": row["step_s"]} for each, row in zip(layouts, slow, strict=True)]
    alone = PLAIN | {"nodes": 1}
    [before] = predicted(alone)
    assert command("predict", table(*runs), "--fit", "--json").json["score"]["step_worst"] < 0.03
    assert predicted(alone)[0]["step_s"] == pytest.approx(before["step_s"], rel=0.05)


def test_a_fit_needs_measurements():
    status, _, err = command("predict", table({}), "--fit")
    assert (status, "Fill in step_s" in err) == (2, True)


def test_the_score():
    def row(step_s, measured, fits=True):
        run = Run("", 0, group="g", step_s=measured, peak_gib=measured and 10, oom=not measured)
        return RunPrediction(run, step_s, (step_s - 0.5, step_s + 0.5), 11, fits, {})

    found = score(
        [row(1, 2), row(2, 1.6), row(3, 3), row(4, 4, False), row(1, None, False), row(1, None)]
    )
    expected = {"step_mean": 0.75 / 4, "step_worst": 0.5, "in_range": 0.75, "pick_mean": 0.25}
    expected |= {"peak_median": 0.1, "oom_called": 0.5, "oom_false": 0.25}
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_a_batch_that_is_rounded_up_is_told():
    done = command("predict", table({"micro_batch": 2}, {"micro_batch": 3, "id": "odd"}))
    assert "in 1 of the runs" in done.err
    assert "run 'odd' at 48" in done.err


@pytest.mark.parametrize("factors", [[2], [0.5], [4, 4, 4], [1, 10, 1, 1]])
def test_a_fit_follows_a_few_runs_that_agree_however_far_off(factors):
    layouts = LAYOUTS[: len(factors)]
    before = [row["step_s"] for row in predicted(*layouts)]
    runs = [e | {"step_s": k * s} for e, k, s in zip(layouts, factors, before, strict=True)]
    after = command("predict", table(*runs), "--fit", "--json").json["rows"]
    assert after[0]["step_s"] == pytest.approx(runs[0]["step_s"], rel=0.03)


@pytest.mark.parametrize("layouts", [LAYOUTS[:1], LAYOUTS[:2], LAYOUTS[:1] * 10])
def test_one_or_two_runs_do_not_narrow_the_range(layouts):
    def width():
        plan = planned(LAYOUTS[0])
        return plan.step_s_range[1] / plan.step_s

    before, rows = width(), predicted(*layouts)
    runs = [each | {"step_s": row["step_s"]} for each, row in zip(layouts, rows, strict=True)]
    assert command("predict", table(*runs), "--fit").status == 0
    assert width() == pytest.approx(before, rel=0.002)


@pytest.mark.parametrize(("factor", "is_warned"), [(1000, True), (0.3, True), (1.5, False)])
def test_a_fit_warns_of_a_run_that_no_cluster_explains(factor, is_warned):
    [row] = predicted(PLAIN)
    done = command("predict", table(PLAIN | {"step_s": factor * row["step_s"]}), "--fit")
    assert done.status == 0
    assert ("runs.csv:2: step_s is" in done.err) == is_warned
