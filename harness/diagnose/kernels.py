"""The ops of a trace whose kernels took far longer than they should."""

from collections import defaultdict
from collections.abc import Mapping
from math import exp
from statistics import median
from typing import NamedTuple

from harness.costs.cost_model import Estimate
from harness.costs.model.fit import Z90
from harness.traces.trace import Input, Op, Trace

# Over an op's usual time. A collective that runs beside it, or a hot card, explains up to this.
_SLOW = 1.4


class SlowOp(NamedTuple):
    name: str  # with its shapes
    lost_us: float  # over the whole trace
    took_us: float  # a slow call, on average
    usual_us: float
    source: str  # of `usual_us`: an estimate, or the op's own other calls


def slow_ops(trace: Trace, estimates: Mapping[Op, Estimate], slowdown: float) -> list[SlowOp]:
    """The costliest first. `slowdown` is that of training, where the estimates lack it.

    An op whose usual call is about as quick as its estimate is held to its usual call.
    """
    took: dict[Op, float] = defaultdict(float)
    for op in trace.ops:
        if time_us := sum(k.duration_us for k in op.kernels if not (k.collective or k.is_copy)):
            took[next((outer for outer in op.and_parents() if outer in estimates), op)] += time_us
    alike: dict[tuple[str, tuple[Input, ...]], list[Op]] = defaultdict(list)
    for op in took:
        if op.inputs:
            alike[op.name, op.inputs].append(op)
    found = []
    for calls in alike.values():
        times_us = [took[op] for op in calls]
        usual_us, source = median(times_us), "its other calls"
        if estimate := estimates.get(calls[0]):
            expected_us, margin = slowdown * estimate.time_us, exp(Z90 * estimate.uncertainty)
            if usual_us > _SLOW * margin * expected_us:
                is_ideal = estimate.provenance == "datasheet"  # which no kernel reaches
                usual_us = expected_us * margin if is_ideal else expected_us
                source = f"an estimate, {'from the datasheet' if is_ideal else estimate.provenance}"
        if slow := [time_us for time_us in times_us if time_us > _SLOW * usual_us]:
            lost_us = sum(slow) - len(slow) * usual_us
            found.append(SlowOp(_name(calls[0]), lost_us, sum(slow) / len(slow), usual_us, source))
    return sorted(found, key=lambda op: -op.lost_us)


def _name(op: Op) -> str:
    tensors = [given for given in op.inputs if given.dims and isinstance(given.dims[0], int)][:3]
    shapes = ", ".join(str(list(given.dims)) for given in tensors)
    return (
        f"{op.name} of {shapes} in {tensors[0].type.removeprefix('c10::')}" if tensors else op.name
    )
