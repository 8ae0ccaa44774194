"""Time `harness diagnose` and `harness costs import` on a 500 MB trace, and on a tenth of it.

    python benchmarks/trace_speed.py [--megabytes N]

The trace is of a simulated job, and all of its events are of kinds that are read. It exits with 1
if a command takes over 60 s, over 2 GiB, or over 12 times as long as on the tenth.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from plan_speed import run
from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from made_traces import Job, simulate

MOST_S, MOST_GIB, MOST_RATIO = 60, 2, 12


def write_trace(path, megabytes):
    """One simulated step, again and again, each with its own times and correlations."""
    [trace, _], step_s = simulate(Job(ranks=2, layers=80, steps=1))
    events, step = trace.pop("traceEvents"), 0
    with path.open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [\n')
        while file.tell() < megabytes * 1e6:
            for event in events:
                args, name = dict(event["args"]), event["name"]
                if "correlation" in args:
                    args["correlation"] += step * len(events)
                name = f"ProfilerStep#{step}" if name.startswith("ProfilerStep") else name
                later = {"name": name, "ts": round(event["ts"] + step * step_s * 1e6, 3)}
                file.write(json.dumps(event | later | {"args": args}) + ",\n")
            step += 1
        file.write('{"ph": "i", "name": "Record Window End"}]}\n')
    return step * len(events)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=500)
    megabytes, rows = parser.parse_args().megabytes, []
    with tempfile.TemporaryDirectory() as scratch:
        whole, tenth, costs = (Path(scratch, name) for name in ("a.json", "b.json", "c.sqlite"))
        print(f"{write_trace(whole, megabytes):,} events in {megabytes:g} MB")
        write_trace(tenth, megabytes / 10)
        for words in (["diagnose", "--no-report"], ["costs", "import"]):
            small, large = (
                run("-m", "harness", *words, str(path), "--costs", str(costs))
                for path in (tenth, whole)
            )
            ratio = large.seconds / small.seconds
            holds = large.seconds < MOST_S and large.peak_gib < MOST_GIB and ratio <= MOST_RATIO
            rows.append([" ".join(words), large.seconds, large.peak_gib, ratio, holds])
    print(tabulate(rows, ["command", "s", "GiB", "over a tenth", "holds"], "pipe", floatfmt=".2f"))
    return not all(row[-1] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
