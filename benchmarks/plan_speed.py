"""Time `harness plan --no-report` against `import torch`, and compare it with an unpruned search.

    python benchmarks/plan_speed.py [--repeats N] [--unpruned] [SPEC ...]

The unpruned search finds the memory of every layout and estimates each that fits, which takes
minutes. It only spares itself the simulation of a schedule whose closed form has lost already.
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

SPECS = [Path(__file__).parents[1] / "specs" / f"{name}.toml" for name in ("gpt3_175b", "t_1t")]
MOST_RATIO, MOST_GIB = 4, 1


def run(*arguments: str) -> tuple[float, float, str]:
    """Seconds, peak GiB and output of a new Python process."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            sys.exit(f"{' '.join(arguments)} failed")
        output.seek(0)
        return (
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", type=Path, default=SPECS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unpruned", action="store_true")
    options, met = parser.parse_args(), True
    for path in options.specs:
        with tempfile.TemporaryDirectory() as folder:
            plan = "-m", "harness", "plan", str(path), "--no-report", "--json"
            plan_with_no_rows = *plan, "--costs", f"{folder}/costs.sqlite"
            # They take turns, so that a slow spell falls on both.
            pairs = [
                (run("-c", "import torch"), run(*plan_with_no_rows)) for _ in range(options.repeats)
            ]
        torch_s, plan_s = (
            min(seconds for seconds, _, _ in runs) for runs in zip(*pairs, strict=True)
        )
        _, peaks_gib, outputs = zip(*(plan_run for _, plan_run in pairs), strict=True)
        gib, data = max(peaks_gib), json.loads(outputs[0])
        met &= plan_s <= MOST_RATIO * torch_s and gib < MOST_GIB
        print(
            f"{path.stem}: {data['searched']:,} layouts in {plan_s:.1f} s and {gib:.2f} GiB; "
            f"{plan_s / torch_s:.2f} × import torch ({torch_s:.1f} s)"
        )
        if options.unpruned:
            step_s, layout, count = unpruned(path)
            same = abs(step_s / data["plans"][0]["step_s"] - 1) < 1e-9
            met &= same
            print(
                f"  the best of {count:,} that fit is {'the same' if same else 'ANOTHER'}: {layout}"
            )
    sys.exit(not met)


if __name__ == "__main__":
    main()
