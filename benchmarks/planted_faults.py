"""Plant faults in simulated GPU traces and in real gloo runs, and see what `diagnose` finds first.

    python benchmarks/planted_faults.py

A fault's true cost is the step with it, less the healthy step. It exits with 1 if a first finding
is not the planted one, if its seconds are over 15 % off, or if a healthy run has a finding.
The gloo runs need two idle cores.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

import harness

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
import gloo_traces  # noqa: E402
from made_traces import FAULTS, Job, write_traces  # noqa: E402

MOST_ERROR = 0.15


def cases(folder):
    """Each one's name, traces, expected cause and true seconds."""
    paths, healthy_s = write_traces(Job(), folder)
    yield "simulated: healthy", paths, None, 0
    for name, (settings, cause) in FAULTS.items():
        paths, step_s = write_traces(Job(**settings), folder)
        yield f"simulated: {name}", paths, cause, step_s - healthy_s
        if "loading_ranks" not in settings:
            yield f"simulated: {name}, from rank 0 alone", paths[:1], cause, step_s - healthy_s
    fault_s = 0.4
    script = [sys.executable, TESTS / "gloo_traces.py", folder, str(fault_s), "16384"]
    subprocess.run(script, check=True, capture_output=True)
    for case, cause in gloo_traces.CASES.items():
        yield f"gloo: {case}", sorted(folder.glob(f"{case}-*.json")), cause, fault_s * bool(cause)


def main():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, paths, cause, true_s in cases(Path(scratch)):
            found = harness.diagnose_run(paths, costs=Path(scratch, "empty.sqlite")).findings
            first, seconds = (found[0].cause, found[0].seconds) if found else (None, 0)
            holds = first == cause and abs(seconds - true_s) <= MOST_ERROR * true_s
            error = f"{seconds / true_s - 1:+.1%}" if true_s else ""
            rows.append([name, first, len(found), 1e3 * true_s, 1e3 * seconds, error, holds])
    headers = ["case", "first finding", "findings", "true ms", "found ms", "error", "holds"]
    print(tabulate(rows, headers, "pipe", floatfmt=".1f"))
    return not all(row[-1] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
