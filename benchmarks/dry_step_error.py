"""Set the step that `dry-run` estimates from a real trainer's ops beside its export's plan.

    python benchmarks/dry_step_error.py [--python megatron=meg/bin/python ...] [--only 3 7]

`--python` names a Python that has that trainer, where this one has not. With `--traces DIR` each
run is kept there, and is estimated again without a launch. The models have their published widths
and `--layers` layers.
"""

import argparse
import logging
import pickle
import tempfile
from pathlib import Path
from statistics import median

import harness
from harness.api.planning import planned_from, planning_of
from harness.costs.table import CostTable
from harness.simulate.dry_step import estimate_step
from harness.simulate.step import Step
from harness.verify.launching import launch_dry

LLAMA = {"family": "llama", "hidden": 4096, "heads": 32}
MODELS = {
    "llama3-8b": LLAMA | {"kv_heads": 8, "ffn": 14336, "vocab": 128256},
    "mistral-7b": LLAMA | {"kv_heads": 8, "ffn": 14336, "vocab": 32000},
    "llama2-7b": LLAMA | {"kv_heads": 32, "ffn": 11008, "vocab": 32000},
}
PINS = {"tp": 1, "pp": 1, "cp": 1, "micro_batch": 2, "recompute": "none"}
UNFUSED = {
    "attention": "unfused",
    "seq": 2048,
}  # as Megatron's layers are without Transformer Engine
# The trainer, the model, the device and how many, the micro-batches of a step, [plan] and [train].
JOBS = [
    ("transformers", "llama3-8b", "h100", 1, 2, {"zero": 0}, {}),
    ("transformers", "llama2-7b", "a100-80gb", 8, 2, {"zero": 3, "recompute": "full"}, {}),
    ("transformers", "llama2-7b", "a100-80gb", 8, 2, {"zero": 0}, {"lora": {"rank": 16}}),
    ("torchtitan", "llama3-8b", "h100", 8, 1, {"zero": 3}, {}),
    ("torchtitan", "llama3-8b", "h100", 16, 2, {"zero": 3, "tp": 4, "recompute": "full"}, {}),
    ("torchtitan", "llama2-7b", "a100-80gb", 8, 4, {"zero": 2, "pp": 2, "schedule": "1f1b"}, {}),
    ("deepspeed", "llama2-7b", "a100-80gb", 8, 2, {"zero": 2}, {}),
    ("deepspeed", "llama3-8b", "a100-80gb", 16, 2, {"zero": 3, "recompute": "full"}, {}),
    ("megatron", "llama2-7b", "h100", 8, 4, {"zero": 1, "micro_batch": 32}, UNFUSED | {"seq": 256}),
    ("megatron", "llama3-8b", "a100-80gb", 16, 4, {"zero": 1, "tp": 4}, UNFUSED),
]
# Whole models, with the seconds that a step took on real GPUs: IBM's fms-acceleration benchmarks,
# torchtitan's and torchao's. They tell which of the two is wrong.
MISTRAL = {"zero": 0, "micro_batch": 4, "recompute": "full"}
TITAN, LONG = {"zero": 3, "recompute": "selective"}, {"seq": 8192}
PUBLISHED = [
    (5.350, ("transformers", "mistral-7b", "a100-80gb", 1, 1, MISTRAL, {})),
    (
        2.950,
        (
            "transformers",
            "mistral-7b",
            "a100-80gb",
            2,
            1,
            MISTRAL | {"zero": 3, "micro_batch": 2},
            {},
        ),
    ),
    (2.843, ("torchtitan", "llama3-8b", "h100-sxm-96gb-500w", 8, 1, TITAN, LONG)),
    (
        1.332,
        (
            "torchtitan",
            "llama3-8b",
            "h100",
            8,
            1,
            TITAN | {"micro_batch": 1},
            LONG | {"compiled": True},
        ),
    ),
]


def planned(job, layers, folder):
    """The job's export, and the cost model of an empty table."""
    trainer, model, device, devices, micro_batches, pins, train = job
    pins = PINS | pins
    batch = devices // (pins["tp"] * pins["pp"]) * pins["micro_batch"] * micro_batches
    tables = {
        "model": MODELS[model] | {"layers": layers},
        "train": {"framework": trainer, "seq": 4096, "global_batch": batch} | train,
        "mesh": {"device": device, "nodes": -(-devices // 8), "devices_per_node": min(devices, 8)},
        "plan": pins,
    }
    planning = planning_of(harness.load_spec(tables))
    answers = planned_from(planning, CostTable(folder / "none.sqlite"), 1).answers
    return next(iter(answers.exports(trainer))), answers.planner.cost_model


def unfitted_s(plan):
    """The plan's step without the constants that were fitted to stand for its trainer's habits."""
    habits = {"pointwise": 1, "optimizer": 1, "step_us": 0}
    return Step(plan.step.work, {**plan.step.constants, **habits}).total_us / 1e6


def parts(parts_s):
    return ", ".join(f"{part} {time_s * 1e3:.0f}" for part, time_s in parts_s.items() if time_s)


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=[], metavar="TRAINER=PYTHON")
    parser.add_argument("--only", type=int, nargs="+", default=range(len(JOBS + PUBLISHED)))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--traces", type=Path, default=scratch)
    options = parser.parse_args()
    pythons, errors = dict(pair.split("=", 1) for pair in options.python), []
    logging.disable(logging.WARNING)
    for number in options.only:
        real_s, job = [*((None, job) for job in JOBS), *PUBLISHED][number]
        trainer, model, device, devices, *_ = job
        layers = 32 if real_s else options.layers
        export, cost_model = planned(job, layers, scratch)
        print(
            f"{number} {trainer}, {model} on {devices} {device}: {export.plan.layout}", flush=True
        )
        kept = options.traces / f"{number}-{layers}.pickle"
        if kept.exists():
            run = pickle.loads(kept.read_bytes())
        elif (run := launch_dry(export, cost_model, 600, pythons.get(trainer, "")).run).trace:
            kept.write_bytes(pickle.dumps(run))
        if not (step := estimate_step(run, cost_model)).step_s:
            print("    no step:", step.obstacle or run.failure)
            continue
        errors.append(step.step_s / export.plan.step_s - 1)
        print(f"    plan    {export.plan.step_s * 1e3:5.0f} ms: {parts(export.plan.parts_s)}")
        print(f"    dry-run {step.step_s * 1e3:5.0f} ms: {parts(step.parts_s)}")
        untimed = parts({op.name: op.counted_s for op in step.untimed})
        unfitted = (
            f"{step.step_s / unfitted_s(export.plan) - 1:+.1%} without its trainer's constants"
        )
        print(
            f"    {errors[-1]:+.1%} of the plan, {unfitted}; not timed: {untimed or 'nothing'}",
            flush=True,
        )
        if real_s:
            plan, dry = (time_s / real_s - 1 for time_s in (export.plan.step_s, step.step_s))
            print(f"    against the real {real_s} s: plan {plan:+.1%}, dry-run {dry:+.1%}")
    if not errors:
        raise SystemExit("No job gave a step.")
    within = sum(abs(error) <= 0.1 for error in errors)
    print(f"{within} of {len(options.only)} within 10 %. Median {median(map(abs, errors)):.1%}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
