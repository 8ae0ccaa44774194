"""Set a plan's peak memory beside that of a module under `parallelize`, on the dry GPU.

    python benchmarks/parallelize_memory.py [CASE ...]

Each job trains one of the modules in tests/modules.py as one of 8 H100s, with fused AdamW and
gradients that stay allocated between steps, as a plan assumes.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w
import torch

import harness

sys.path.append(str(TESTS := Path(__file__).parents[1] / "tests"))
import modules

PLAIN = {"tp": 1, "pp": 1, "cp": 1, "sp": False, "zero": 3, "recompute": "none"}
DIT, TEXT = ("dit_xl", modules.dit_inputs(512, 32)), ("llama_1b", modules.tokens(32, 4096))
CASES = {  # the module and its inputs, the plan's pins, and the kernels
    "dit-zero0": (*DIT, {"zero": 0, "micro_batch": 64}, "eager"),
    "dit-zero2": (*DIT, {"zero": 2, "micro_batch": 64}, "eager"),
    "dit-hybrid": (*DIT, {"zero_group": 4, "micro_batch": 32}, "eager"),
    "dit-selective": (*DIT, {"recompute": "selective", "micro_batch": 64}, "eager"),
    "dit-tp": (*DIT, {"tp": 2, "micro_batch": 128}, "eager"),
    "dit-fused": (*DIT, {"micro_batch": 64}, None),
    "llama-zero3": (*TEXT, {"micro_batch": 4}, "eager"),
    "llama-full": (*TEXT, {"recompute": "full", "micro_batch": 4}, "eager"),
    "llama-tp": (*TEXT, {"tp": 2, "micro_batch": 8}, "eager"),
    "llama-fused": (*TEXT, {"micro_batch": 4}, None),
    "llama-tp-fused": (*TEXT, {"tp": 2, "micro_batch": 8}, None),
    "llama-8b": ("llama_8b", modules.tokens(16, 4096), {"micro_batch": 1}, None),
}


def plan_of(path):
    return harness.plan_layouts(harness.load_spec(path, trust_code=True), top=1).plans[0]


def train(case, path):
    name, inputs, *_ = CASES[case]
    plan = plan_of(path)
    with torch.device("meta"):
        model = getattr(modules, name)()
    harness.parallelize(model, plan).to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(4):
        for _ in range(plan.layout.micro_batches(plan.program.graph)):
            data = {
                key: torch.zeros(
                    plan.layout.micro_batch,
                    *tensor["shape"][1:],
                    dtype=torch.long if "dtype" in tensor else torch.bfloat16,
                    device="cuda",
                )
                for key, tensor in inputs.items()
            }
            if "labels" in data:
                model(**data, use_cache=False).loss.backward()
            else:
                model(**data).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def measure(case):
    """The plan's allocated and reserved GiB, each beside the dry GPU's."""
    name, inputs, pins, kernels = CASES[case]
    spec = {
        "model": {"module": f"modules:{name}", "inputs": inputs},
        "train": {"kernels": kernels} if kernels else {},
        "mesh": {"device": "h100", "nodes": 1},
        "plan": PLAIN | pins,
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "spec.toml").write_text(tomli_w.dumps(spec))
        plan = plan_of(path)
        dry_run = [sys.executable, "-m", "harness", "dry-run", "--json", "--ranks", "8", "--"]
        script = [sys.executable, __file__, "--train", case, path]
        ran = subprocess.run([*dry_run, *script], capture_output=True, text=True)
    if ran.returncode:
        raise RuntimeError(ran.stderr[-3000:])
    real = json.loads(ran.stdout)
    return (plan.memory.allocated / 2**30, real["allocated_gib"]), (plan.peak_gib, real["peak_gib"])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(*sys.argv[2:])
    else:
        print(f"{'':16}{'allocated: plan, real':>28}{'reserved: plan, real':>28}")
        for case in sys.argv[1:] or CASES:
            cells = (
                f"{ours:10.1f}{real:8.1f}{ours / real - 1:+10.1%}" for ours, real in measure(case)
            )
            print(f"{case:16}{''.join(cells)}", flush=True)
