"""Launch the exports of seeded jobs in a real trainer, on the dry GPU, and compare with the plans.

    python benchmarks/trainer_memory.py TRAINER [--jobs 30] [--only 3 7] [--pipelines] [--holders]

--record FILE adds what was seen to a file such as tests/trainers/observed.jsonl.
The trainer must be installed beside harness. Each job is a full-size model on H100s.
"""

import argparse
import json
import logging
import os
import random
from pathlib import Path
from statistics import median

import harness
from harness.api.launching import launch_plans
from harness.spec.load import spec_from
from harness.spec.source import Source

GIB = 2**30
SMALL = {"family": "llama", "vocab": 128256, "kv_heads": 8, "tied_embeddings": True, "ffn": 8192}
MODELS = {
    "llama-1b": SMALL | {"layers": 16, "hidden": 2048, "heads": 32},
    "llama-3b": SMALL | {"layers": 28, "hidden": 3072, "heads": 24},
    "qwen3-4b": SMALL
    | {"layers": 36, "hidden": 2560, "heads": 32, "head_dim": 128, "ffn": 9728}
    | {"vocab": 151936, "qk_norm": True},
    "llama2-7b": {"preset": "llama2_7b"},
    "llama3-8b": {"preset": "llama3_8b"},
}


def draw(trainer, rng):
    """A spec's tables. The job may not fit, or be one that the trainer refuses."""
    name, devices = rng.choice(list(MODELS)), rng.choice([1, 2, 4, 8])
    train = {"framework": trainer, "seq": rng.choice([1024, 2048, 4096])}
    plan = {"micro_batch": rng.choice([1, 2, 4]), "recompute": rng.choice(["none", "full"])}
    plan |= {"tp": 1, "pp": 1, "cp": 1, "zero": rng.randrange(4) if devices > 1 else 0}
    if trainer == "torchtitan":
        plan |= rng.choice([{}, {}, {"tp": 2}, {"tp": 4}, {"pp": 2}, {"cp": 2}, {"tp": 2, "pp": 2}])
        plan |= rng.choice([{}, {}, {"recompute": "selective"}])
    replicas = max(devices // (plan["tp"] * plan["pp"] * plan["cp"]), 1)
    train["global_batch"] = replicas * plan["micro_batch"] * plan["pp"] * rng.choice([1, 2])
    if trainer == "transformers":
        recipe = rng.choice(["full", "full", "lora", "qlora"])
        train |= {"lora": {"rank": rng.choice([8, 64])}} if recipe != "full" else {}
        train |= {"base_dtype": "nf4"} if recipe == "qlora" else {}
        train |= rng.choice([{}, {}, {"loss": "fused"}, {"loss": "fused", "kernels": "triton"}])
        if recipe == "full":
            train |= rng.choice([{}, {"fused_optimizer": True}, {"optimizer_state": "fp32"}])
    mesh = {"device": "h100", "devices_per_node": devices}
    return name, {"model": MODELS[name], "train": train, "mesh": mesh, "plan": plan}


def draw_pipeline(trainer, rng):
    """The same with a pipeline, which few of those have, on any schedule and for more rounds."""
    name, tables = draw(trainer, rng)
    plan, devices = tables["plan"], tables["mesh"]["devices_per_node"]
    plan |= {"pp": rng.choice([2, 4]), "cp": 1, "tp": rng.choice([1, 1, 2])}
    plan |= rng.choice([{}, {"schedule": "1f1b"}, {"schedule": "gpipe"}, {"vpp": 2}, {"vpp": 4}])
    replicas = max(devices // (plan["tp"] * plan["pp"]), 1)
    micro_batches = plan["pp"] * rng.choice([1, 2, 4])
    tables["train"]["global_batch"] = replicas * plan["micro_batch"] * micro_batches
    return name, tables


def job(trainer, seed, draw):
    """The first of a seed's draws that can be planned and exported."""
    rng = random.Random(f"{trainer} {seed}")
    while True:
        name, tables = draw(trainer, rng)
        try:
            harness.plan_layouts(
                spec := spec_from(tables, Source(Path("job"), "")), top=1, export=trainer
            )
        except harness.HarnessError:
            continue
        train = {k: v for k, v in tables["train"].items() if k != "framework"}
        return tables, spec, f"{name} {' '.join(f'{key}={value}' for key, value in train.items())}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer")
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--only", type=int, nargs="+", help="these seeds")
    parser.add_argument("--pipelines", action="store_true", help="only those; for torchtitan")
    parser.add_argument("--holders", action="store_true", help="show what each peak is made of")
    parser.add_argument("--record", type=Path)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    seeds, rows = options.only or range(options.jobs), []
    for seed in seeds:
        tables, spec, described = job(
            options.trainer, seed, draw_pipeline if options.pipelines else draw
        )
        [launched] = launch_plans(spec, top=1)
        plan, usage = launched.plan, launched.run.usage
        print(f"{seed:2} {described}; {plan.layout}", flush=True)
        if not launched.run.fits:
            print("     did not launch:", launched.run.failure or "out of memory", flush=True)
            continue
        allocated = launched.memory.allocated / usage.allocated_bytes - 1
        reserved = launched.memory.total / usage.reserved_bytes - 1
        low, high = launched.peak_gib_range
        traffic = launched.traffic
        agrees = all(abs(ours - real) <= 0.05 * real for ours, real in traffic.values())
        rows.append(
            (abs(allocated), abs(reserved), low <= usage.reserved_bytes / GIB <= high, agrees)
        )
        sent = (f"{k} {ours / GIB:.2f}/{real / GIB:.2f}" for k, (ours, real) in traffic.items())
        print(
            f"     allocated {usage.allocated_bytes / GIB:.2f} {allocated:+.1%}, reserved "
            f"{usage.reserved_bytes / GIB:.2f} {reserved:+.1%}; {', '.join(sent)}",
            flush=True,
        )
        if options.record:
            seen = {"allocated": usage.allocated_bytes, "reserved": usage.reserved_bytes}
            seen["traffic"] = {kind: real for kind, (_, real) in traffic.items()}
            if plan.layout.pp > 1:  # the search's cut moves with the fit
                cut = {"schedule": plan.layout.schedule, "vpp": plan.layout.vpp}
                tables["plan"] |= cut | {"stage_layers": plan.stage_layers}
            with options.record.open("a") as file:
                print(json.dumps(tables | {"seen": seen}), file=file)
        if options.holders:
            print("    ", *(f"{k} {v / GIB:.2f}" for k, v in launched.memory._asdict().items()))
            for held in usage.holders[:9]:
                where = f"{os.path.basename(held.file)}:{held.line} {held.code[:70]}"
                print(f"{held.bytes / GIB:12.2f} {held.tensors:5} {where}")
    if rows:
        allocated, reserved, inside, agreeing = zip(*rows, strict=True)
        print(
            f"{len(rows)} of {len(seeds)} launched. Allocated: median {median(allocated):.1%}, "
            f"worst {max(allocated):.1%}. Reserved: median {median(reserved):.1%}, "
            f"{sum(inside)} inside the range. Collectives within 5 %: {sum(agreeing)}."
        )


if __name__ == "__main__":
    main()
