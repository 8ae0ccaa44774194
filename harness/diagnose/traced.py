"""A run's traces, taken one at a time: each is set beside the cost model, and then let go."""

from functools import cache

from harness.costs.cost_model import CostModel
from harness.costs.device import Device, shipped
from harness.costs.names import device_name
from harness.costs.roofline import Cluster
from harness.costs.table import CostTable
from harness.costs.traced import collective_estimate, op_estimates
from harness.diagnose.findings import Rank
from harness.diagnose.job import Job
from harness.diagnose.kernels import SlowOp, slow_ops
from harness.simulate.constants import TIME
from harness.spec.schema import MeshSpec
from harness.traces.breakdown import breakdowns
from harness.traces.timeline import Timeline, timeline_of
from harness.traces.trace import Collective, Trace
from harness.trainers.reading import Reading

_GLOO_US, _GLOO_BYTES_PER_US = 3000, 1000  # assumed: its threads' wake-up, and 10 Gbit/s Ethernet


class Traces:
    def __init__(self, table: CostTable, device: str | None) -> None:
        """`device` replaces the one that the traces name."""
        self._table, self._device = table, device
        self._read: list[tuple[Timeline, list[SlowOp]]] = []
        self._cost_model = cache(self._new_cost_model)

    def add(self, trace: Trace) -> Reading:
        """Take in a trace, and give what it says of the job."""
        device = _shipped(self._device or trace.device) if trace.kernels else None
        estimates, slowdown = {}, 1.0
        if device:
            cost_model = self._cost_model(Cluster.of(MeshSpec(), device))
            estimates = op_estimates(trace.ops, cost_model)
            slowdown = 1 if cost_model.knows_slowdown else TIME["matmul"].usual
        self._read.append((timeline_of(trace), slow_ops(trace, estimates, slowdown)))
        named = _shipped(trace.device)
        unknown = {"mesh.device": f"{trace.device} is not a shipped one"}
        return Reading(
            "a torch profiler trace",
            {"mesh": {"device": named.name}} if named else {},
            trace.world_size,
            unknown=unknown if trace.device and not named else {},
            notes=tuple(filter(None, [_limit(trace, device), _unmarked(trace)])),
        )

    def ranks(self, job: Job) -> tuple[Rank, ...]:
        timelines = [timeline for timeline, _ in self._read]
        on_device = all(timeline.on_device for timeline in timelines)
        cluster = _cluster(job) if timelines and on_device else None

        def expected_us(collective: Collective) -> float | None:
            if not on_device:
                return collective.bytes and _GLOO_US + collective.bytes / _GLOO_BYTES_PER_US
            estimate = cluster and collective_estimate(collective, self._cost_model(cluster))
            return estimate.time_us if estimate else None

        parts = zip(self._read, breakdowns(timelines, expected_us), strict=True)
        return tuple(Rank(timeline, own, slow) for (timeline, slow), own in parts)

    def _new_cost_model(self, cluster: Cluster) -> CostModel:
        return CostModel(cluster, self._table.known(cluster.device.name, None, None)[1])


def _shipped(name: object) -> Device | None:
    return shipped().get(device_name(name)) if isinstance(name, str) else None


def _cluster(job: Job) -> Cluster | None:
    mesh = job.tables["mesh"]
    if not (job.devices and (device := _shipped(mesh.get("device")))):
        return None
    try:
        return Cluster.of(MeshSpec(**mesh), device)
    except ValueError:  # the spec's own checks explain it, once there is a model
        return None


def _limit(trace: Trace, device: Device | None) -> str | None:
    if not trace.kernels:
        return (
            "A trace has no kernels, so it is taken for a run on a CPU. If it ran on a GPU, "
            "profile with ProfilerActivity.CUDA."
        )
    if not any(op.inputs for op in trace.ops):
        return "A trace has no shapes, so its kernels were not checked. Profile with record_shapes."
    if not device:
        return "The GPU is not known, so each op was held only to its own other calls."
    return None


def _unmarked(trace: Trace) -> str | None:
    if trace.steps:
        return None
    return (
        "A trace has no ProfilerStep marks, so it is taken for one step. Give the profiler a "
        "schedule, and call its step()."
    )
