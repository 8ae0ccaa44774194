"""How long per-op sharding takes on ResNet-50: python benchmarks/per_op_speed.py"""

import sys
from pathlib import Path

from tabulate import tabulate

import harness
from harness.api.planning import planning_of

SPEC = Path(__file__).parents[1] / "specs" / "resnet50.toml"
MOST_S = 20
TWO_NODES = "mesh.nodes=2", "mesh.devices_per_node=4"
TIGHT = "plan.headroom=0.937", "plan.micro_batch=128"
CASES = {
    "2 nodes × 4": TWO_NODES,
    "axes 2 × 4": ("mesh.nodes=None", "mesh.axes={ a = 2, b = 4 }"),
    "2 nodes × 4, batch 4": (*TWO_NODES, "train.global_batch=4"),
    "2 nodes × 4, 5 GiB each, limit 15 s": (*TWO_NODES, *TIGHT, "plan.per_op_time_s=15"),
}


def main() -> None:
    rows, slowest_s = [], 0.0
    for name, changes in CASES.items():
        # Far more time than the target, unless the case says otherwise.
        spec = harness.load_spec(SPEC, ["plan.per_op=true", "plan.per_op_time_s=300", *changes])
        ranking = planning_of(spec).rank({}, 5)
        solved = ranking.solved
        assert solved
        assert solved.plan
        named = [plan.step_s * 1e3 for plan in ranking.plans if not plan.layout.sharded]
        gap = None if solved.gap is None else f"{solved.gap:.2%}"
        rows.append((name, solved.seconds, gap, solved.plan.step_s * 1e3, min(named, default=None)))
        slowest_s = max(slowest_s, solved.seconds)
    headers = "mesh", "solved in s", "gap", "per-op step, ms", "best named, ms"
    print(tabulate(rows, headers, "pipe", floatfmt=".1f", missingval="none"))
    sys.exit(f"The target is {MOST_S} s." if slowest_s >= MOST_S else 0)


if __name__ == "__main__":
    main()
