"""Traces of a simulated data-parallel job on H100s, in the profiler's format.

The simulation knows nothing of harness: each rank has a host, a compute stream and a communication
stream, and a collective ends when its last rank has joined and its bytes have moved. So what a
fault costs is the step with it, less the step without.
"""

import json
import random
from dataclasses import dataclass
from itertools import count
from pathlib import Path

HIDDEN, TOKENS = 4096, 16384
MATMUL_US = 2 * TOKENS * HIDDEN**2 / 680e6  # at 680 TFLOP/s
ADD_US = 3 * 2 * TOKENS * HIDDEN / 2.9e6  # at 2.9 TB/s
BUCKET = 4 * HIDDEN**2
LAUNCH_US = 20


@dataclass(frozen=True)
class Job:
    ranks: int = 4
    layers: int = 12
    steps: int = 3
    loader_us: float = 100
    loading_ranks: tuple = ()  # those that take `loader_us`; by default, all
    logging_us: float = 0
    slow_rank: int = 1
    rank_slowdown: float = 1
    matmul_slowdown: float = 1  # of each layer's last matmul, which has a shape of its own
    overlaps: bool = True
    link_gb_per_s: float = 330
    seed: int = 0


class Rank:
    def __init__(self, job, rank):
        self.job, self.rank, self.random = job, rank, random.Random(f"{job.seed} {rank}")
        self.host = self.compute = self.sending = 0.0
        self.clock = 1.7e12 + 5e5 * rank  # no two hosts agree
        self.events, self.ids = [], count(1)

    def event(self, cat, name, start, duration, tid=1, **args):
        times = {"ts": round(self.clock + start, 3), "dur": round(duration, 3)}
        self.events.append({"ph": "X", "cat": cat, "name": name, "pid": 7, "tid": tid} | times)
        self.events[-1]["args"] = args

    def annotate(self, name, duration):
        self.event("user_annotation", name, self.host, duration)
        self.host += duration

    def launch(self, op, **args):
        correlation = next(self.ids)
        self.event("cpu_op", op, self.host, LAUNCH_US - 1, **args, **{"External id": correlation})
        self.event("cuda_runtime", "cudaLaunchKernel", self.host + 5, 4, correlation=correlation)
        self.host += LAUNCH_US
        return correlation

    def run(self, op, kernel, time_us, *dims):
        types = ["c10::BFloat16"] * len(dims)
        correlation = self.launch(op, **{"Input Dims": list(dims), "Input type": types})
        time_us *= self.random.uniform(0.97, 1.03)
        time_us *= self.job.rank_slowdown if self.rank == self.job.slow_rank else 1
        start = max(self.host, self.compute + 1)
        self.event("kernel", kernel, start, time_us, tid=7, correlation=correlation, stream=7)
        self.compute = start + time_us

    def layer(self):
        rows = [TOKENS, HIDDEN]
        for _ in range(4):
            self.run("aten::mm", "nvjet_tst_256x128", MATMUL_US, rows, [HIDDEN, HIDDEN])
        self.run("aten::add", "vectorized_elementwise_kernel", ADD_US, rows, rows)
        time_us = 2 * MATMUL_US * self.job.matmul_slowdown
        self.run("aten::mm", "nvjet_tst_128x256", time_us, rows, [HIDDEN, 2 * HIDDEN])


def all_reduce(job, ranks):
    args = {"Collective name": "allreduce", "In msg nelems": BUCKET, "Out msg nelems": BUCKET}
    args |= {"dtype": "BFloat16", "Group size": job.ranks}
    args["Process Group Ranks"] = str(list(range(job.ranks)))
    ids = [rank.launch("record_param_comms", **args) for rank in ranks]
    starts = [max(rank.host, rank.compute, rank.sending) for rank in ranks]
    end = max(starts) + 2 * BUCKET * 2 * (1 - 1 / job.ranks) / (job.link_gb_per_s * 1e3)
    for rank, correlation, start in zip(ranks, ids, starts, strict=True):
        name = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
        rank.event("kernel", name, start, end - start, tid=20, correlation=correlation, **args)
        rank.sending = end
        rank.compute = rank.compute if job.overlaps else end


def simulate(job):
    """Each rank's trace, and the seconds of a step."""
    ranks = [Rank(job, rank) for rank in range(job.ranks)]
    for step in range(job.steps):
        starts = [rank.host for rank in ranks]
        for rank in ranks:
            is_slow = rank.rank in (job.loading_ranks or [rank.rank])
            name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
            rank.annotate(name, job.loader_us if is_slow else Job.loader_us)
        for _ in range(job.layers):
            for rank in ranks:
                rank.layer()
            all_reduce(job, ranks)
        for rank, start in zip(ranks, starts, strict=True):
            rank.compute = max(rank.compute, rank.sending)
            rank.run("aten::add_", "multi_tensor_apply_kernel", ADD_US, [BUCKET], [BUCKET])
            rank.event("cpu_op", "aten::item", rank.host, rank.compute - rank.host)
            rank.host = rank.compute
            rank.annotate("log metrics", job.logging_us)
            rank.event("user_annotation", f"ProfilerStep#{step + 5}", start, rank.host - start)
    traces = [
        {
            "schemaVersion": 1,
            "deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}],
            "distributedInfo": {"backend": "nccl", "rank": rank.rank, "world_size": job.ranks},
            "traceEvents": rank.events,
        }
        for rank in ranks
    ]
    return traces, ranks[0].host / job.steps / 1e6


def write_traces(job, folder=Path()):
    """The paths of each rank's trace, and the seconds of a step."""
    traces, step_s = simulate(job)
    paths = [folder / f"rank{rank}.json" for rank in range(job.ranks)]
    for path, trace in zip(paths, traces, strict=True):
        path.write_text(json.dumps(trace, indent=1))
    return paths, step_s


# Each fault's settings, and the cause that should be found first.
FAULTS = {
    "a slow rank": ({"rank_slowdown": 1.5}, "waiting for other ranks"),
    "a stalled loader": ({"loader_us": 20_000}, "the data loader"),
    "one rank's loader": ({"loader_us": 30_000, "loading_ranks": (2,)}, "the data loader"),
    "a slow kernel": ({"matmul_slowdown": 2.5}, "slow kernels"),
    "unhidden traffic": ({"overlaps": False}, "exposed communication"),
    "a busy host": ({"logging_us": 15_000}, "an idle device"),
}
