"""A step's time as the figures that people quote: MFU, TFLOP/s, tokens/s, days and dollars."""

from typing import NamedTuple

from harness.costs.roofline import Cluster
from harness.graph.graph import Graph
from harness.spec.schema import Spec


class Throughput(NamedTuple):
    """The rates of a training step. The fields are keys of the JSON.

    FLOPs are the model's: forward and backward, without recompute.
    """

    mfu: float  # causal attention counts as if it were unmasked, as in the PaLM paper
    mfu_causal: float  # it counts only the scores that its mask leaves, which is half of them
    tflops_per_device: float  # by the convention of `mfu`
    tokens_per_s: float
    tokens_per_s_per_device: float


def throughput(graph: Graph, cluster: Cluster, step_s: float, peak_tflops: float) -> Throughput:
    """The rates of a step of `step_s`. `peak_tflops` is a device's: `CostModel.peak_tflops`."""
    device_s, tokens = step_s * cluster.devices, graph.batch * graph.seq
    tflops = graph.useful_flops / device_s / 1e12
    return Throughput(
        mfu=tflops / peak_tflops,
        mfu_causal=graph.causal_flops / device_s / 1e12 / peak_tflops,
        tflops_per_device=tflops,
        tokens_per_s=tokens / step_s,
        tokens_per_s_per_device=tokens / device_s,
    )


def days_and_usd(spec: Spec, graph: Graph, step_s: float) -> tuple[float | None, float | None]:
    """What the spec's `tokens` take at this step time. None if it lacks them, or a price."""
    days = (spec.train.steps(graph.batch * graph.seq) or 0) * step_s / 86400
    usd = days * 24 * spec.mesh.devices * (spec.mesh.usd_per_device_hour or 0)
    return days or None, usd or None
