"""Time `harness plan`, with and without its report, against `import torch`.

    python benchmarks/plan_speed.py [--repeats N] [--unpruned] [SPEC ...]

It exits with 1 if a target is missed. `--unpruned` also estimates every layout that fits and
compares the winners, which takes a millisecond a layout: give it a spec with a small space.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from math import inf
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

ROOT = Path(__file__).parents[1]
# The most time, over that of importing torch: without the report, and with it.
TARGETS = {
    ROOT / "specs" / "gpt3_175b.toml": (1.8, 3.5),
    ROOT / "specs" / "t_1t.toml": (1.8, 3.5),
    ROOT / "specs" / "mixtral_8x7b.toml": (2.2, 4),
    ROOT / "specs" / "qwen3_30b_a3b.toml": (2.2, 4),
    ROOT / "benchmarks" / "deepseek_v3" / "deepseek_v3.toml": (3, 5),
}
MOST_GIB = 1


class Timed(NamedTuple):
    seconds: float
    peak_gib: float
    output: str


def run(*arguments: str) -> Timed:
    """Run Python in a new process."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            sys.exit(f"{' '.join(arguments)} failed")
        output.seek(0)
        return Timed(
            seconds,
            usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20),
            output.read(),
        )


def unpruned(path: Path) -> tuple[float, str, int]:
    """The fastest step of all the layouts that fit, its layout, and how many fit."""
    import harness
    from harness.api.planning import planning_of

    planning = planning_of(harness.load_spec(path))
    planner, best, count = planning.planner({}), (inf, ""), 0
    for layout in planning.space:
        if planner.peak_bytes(layout) <= planner.limit_bytes:
            step, count = planner.step(layout), count + 1
            if step.bound_us <= best[0] * (1 + 1e-9):
                best = min(best, (step.total_us, str(layout)))
    return best[0] / 1e6, best[1], count


def timed_plans(path: Path, repeats: int) -> list[Timed]:
    """The quickest import of torch, plan without a report, and plan with one."""
    with tempfile.TemporaryDirectory() as folder:
        plan = "-m", "harness", "plan", str(path), "--json", "--costs", f"{folder}/costs.sqlite"
        commands = ("-c", "import torch"), (*plan, "--no-report"), (*plan, "--out", folder)
        # They take turns, so that a slow spell falls on all three.
        rounds = [[run(*command) for command in commands] for _ in range(repeats)]
    return [min(runs) for runs in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("specs", nargs="*", type=Path, default=list(TARGETS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unpruned", action="store_true")
    options, met, rows = parser.parse_args(), True, []
    for path in options.specs:
        torch, *plans = timed_plans(path, options.repeats)
        data, gib = json.loads(plans[0].output), max(plan.peak_gib for plan in plans)
        ratios = [plan.seconds / torch.seconds for plan in plans]
        targets = TARGETS.get(path.resolve(), (inf, inf))
        met &= gib < MOST_GIB and ratios[0] <= targets[0] and ratios[1] <= targets[1]
        rows.append(
            (
                path.stem,
                data["searched"],
                torch.seconds,
                ratios[0],
                targets[0],
                ratios[1],
                targets[1],
                gib,
            )
        )
        if options.unpruned:
            step_s, layout, count = unpruned(path)
            met &= (same := abs(step_s / data["plans"][0]["step_s"] - 1) < 1e-9)
            print(
                f"The best of {count:,} that fit is {'the same' if same else 'ANOTHER'}: {layout}"
            )
    headers = "spec", "layouts", "torch s", "--no-report", "target", "with it", "target", "GiB"
    print(tabulate(rows, headers, "pipe", floatfmt=".2f", intfmt=","))
    sys.exit(not met)


if __name__ == "__main__":
    main()
