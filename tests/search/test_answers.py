"""The answers that follow a plan, against brute force and against planning afresh."""

import pytest

import harness
from support import command, small_llama, write_spec

DEVICE = {"tflops": 0.1, "memory_gb_per_s": 10.0, "link_gb_per_s": 5.0}
WIDE = {"hidden": 1024, "ffn": 4096}
OPEN = {"cp": 1, "sp": False, "micro_batch": [1, 2], "schedule": "1f1b"}


def spec(train=None, plan=None, memory_gib=80.0):
    tables = {
        "mesh": {"device": "d", "devices_per_node": 4},
        "devices": {"d": DEVICE | {"memory_gib": memory_gib}},
        "plan": OPEN | (plan or {}),
    }
    return write_spec(
        **small_llama(WIDE, {"kernels": "eager", "seq": 2048} | (train or {}), **tables)
    )


def planned(path, *words):
    return command("plan", path, "--no-report", *words)


def test_a_named_layout_is_the_one_that_pinning_gives():
    data = planned(spec(), "--json", "--why", "TP=2, pp=2", "--why", "micro-batch=4").json
    pinned = planned(spec(plan={"tp": 2, "pp": 2}), "--json").json["plans"][0]
    named, other = data["why"]
    assert named["plan"] == pinned
    gap_s = pinned["step_s"] - data["plans"][0]["step_s"]
    assert sum(named["differences_s"].values()) == pytest.approx(gap_s)
    assert other["plan"]["micro_batch"] == 4  # though the spec pins others
    assert not {"frontier", "rivals", "better_batches"} & data.keys()


def test_why_a_layout_does_not_fit_or_cannot_run():
    whole = "tp=1,pp=1,zero=0,recompute=none"
    train, pins = {"framework": "deepspeed"}, {"micro_batch": 1, "headroom": 0.0}
    [roomy] = planned(spec(train, pins), "--json", "--why", whole).json["why"]
    path = spec(train, pins, memory_gib=roomy["plan"]["peak_gib"] * 0.9999)
    status, out, err = planned(
        path, "--why", whole, "--why", "tp=3", "--why", "pp=2,zero=3", "--why", "tp=4,pp=2"
    )
    assert status == 0, err
    assert f"{whole} does not fit." in out
    assert "tp=3 cannot run: tp = 3 does not divide model.heads (4)." in out
    assert "tp × pp is 8, but dp × tp × pp × cp must be 4." in out
    assert "pp=2,zero=3 cannot run: deepspeed cannot run ZeRO-3 in a pipeline." in out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tp 8", "not a list of settings"),
        ("", "not a list of settings"),
        ("tpp=8", "Did you mean 'tp'"),
        ("headroom=0.1", "no setting"),
        ("tp=2,tp=4", "twice"),
        ("tp=0", "out of range"),
        ("recompute=ful", "Did you mean 'full'"),
    ],
)
def test_a_badly_named_layout(text, cause):
    status, _, err = planned(spec(), "--why", text)
    assert (status, cause in err) == (2, True), err


def test_nothing_beats_a_point_of_the_frontier():
    answers = harness.plan_layouts(harness.load_spec(spec())).planned.answers
    every = [answers.planner.plan(layout) for layout in answers.planning.space]
    assert len(answers.frontier) > 2
    assert answers.best in answers.frontier
    for point in answers.frontier:
        smaller = [plan.step_s for plan in every if plan.peak_gib <= point.peak_gib]
        assert point.step_s == pytest.approx(min(smaller), rel=1e-9)


def test_a_batch_that_divides_badly():
    pins = {"micro_batch": 1}
    path = spec({"global_batch": 17}, pins)
    assert "16 would allow 4" in planned(path).out
    data = planned(path, "--json", "--explain").json
    better = data["better_batches"][0]
    assert better["tokens_per_s"] > 1.1 * data["plans"][0]["tokens_per_s"]
    afresh = planned(
        spec({"global_batch": better.pop("global_batch")}, pins), "--json", "--explain"
    ).json
    assert (afresh["plans"][0], afresh["better_batches"]) == (better, [])
