"""The runner beside torch.utils.benchmark, on the CPU: python benchmarks/timer_agreement.py"""

import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate
from torch.utils import benchmark

import harness
from harness.graph.sweeps import sweep_points
from harness.measure.job import Job, jobs_of
from harness.measure.machine import this_machine
from harness.measure.runner import Runner

SPEC = """
train.dtype = "fp32"
sweeps = [
  { op = "F.linear", inputs = [["n", "n"], ["n", "n"]], grid = { n = [32, 128, 512] } },
  { op = "torch.add", inputs = [["n", 512], ["n", 512]], grid = { n = [8, 512] } },
  { op = "F.gelu", inputs = [["n", 512]], grid = { n = [8, 512] } },
  { op = "F.softmax", inputs = [["n", 512], -1], grid = { n = [8, 512] } },
  { op = "F.layer_norm", inputs = [[512, 512]], args = { normalized_shape = [512] } },
  { op = "F.embedding", inputs = [[512], [1000, 256]] },
  { op = "F.conv2d", inputs = [[4, 32, 28, 28], [32, 32, 3, 3]] },
  { op = "F.cross_entropy", inputs = [[256, 1000], [256]] },
  { op = "F.scaled_dot_product_attention", inputs = [[8, 99, 64], [8, 99, 64], [8, 99, 64]] },
]
"""


def torch_timing(job: Job) -> tuple[float, float]:
    """Torch's median for the job in µs, and the seconds that took, without making the inputs."""
    names = {"run": job.trial("cpu").run}
    timer = benchmark.Timer("run()", globals=names, num_threads=torch.get_num_threads())
    began = time.perf_counter()
    return timer.blocked_autorange().median * 1e6, time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "ops.toml")).write_text(SPEC)
        points = sweep_points(harness.load_spec(path))
    jobs = [job for point in points for job in jobs_of(point.node.instance)]
    runner, rows = Runner.on(this_machine()), []
    for job in jobs:  # neither side pays for loading code or for growing the heap
        job.trial("cpu").run()
    for job in jobs:
        expected_us, torch_s = torch_timing(job)
        began = time.perf_counter()
        row = runner.measure(job, seconds=10)
        runner_s = time.perf_counter() - began
        ratios = row.time_us / expected_us, torch_timing(job)[0] / expected_us
        rows.append((row.call[:60], row.key.direction, row.time_us, *ratios, runner_s, torch_s))
    headers = "op", "pass", "µs", "over torch's", "torch's again", "s", "torch's s"
    print(tabulate(rows, headers, "pipe", floatfmt=".2f"))
    close, itself = (sum(abs(row[column] - 1) <= 0.1 for row in rows) for column in (3, 4))
    share = sum(row[5] for row in rows) / sum(row[6] for row in rows)
    print(f"\nWithin 10 %: {close} of {len(rows)} (torch against itself: {itself}).")
    print(f"Time: {share:.2f} of torch's, on {torch.get_num_threads()} threads.")


if __name__ == "__main__":
    main()
