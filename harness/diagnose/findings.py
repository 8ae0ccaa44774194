"""Where a run loses time, beyond what its layout should."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from harness.diagnose.kernels import SlowOp
from harness.simulate.plan import Plan
from harness.simulate.step import WAITING
from harness.traces.breakdown import Breakdown
from harness.traces.timeline import Timeline

NOTABLE = 0.05  # of a step: a smaller loss is within the error of a plan, and of a few traced steps
UNEXPLAINED = "slower than its layout should be"
_SHOWN_OPS = 3


@dataclass(frozen=True)
class Finding:
    cause: str
    seconds: float  # a step
    evidence: str
    remedy: str
    # By flag or key, its new value: empty for a switch, and None to remove it.
    changes: Mapping[str, str | None] = field(default_factory=dict)


class Rank(NamedTuple):
    """What one trace shows."""

    timeline: Timeline
    parts: Breakdown
    slow_ops: Sequence[SlowOp]

    @property
    def name(self) -> str:
        rank = self.timeline.rank
        return self.timeline.path.name if rank is None else f"rank {rank}"

    @property
    def slow_s(self) -> float:
        return self.timeline.per_step_s(sum(op.lost_us for op in self.slow_ops))


def planned_breakdown(plan: Plan) -> Breakdown:
    """A plan's step, in the parts that a trace can tell apart."""
    parts = plan.parts_s
    sent = parts["collectives in ops"] + parts["pipeline sends"] + parts["data-parallel traffic"]
    bubble, idle = parts["pipeline bubble"], parts[WAITING]
    return Breakdown(plan.step_s - sent - bubble - idle, sent, bubble, 0.0, idle)


def typical(ranks: Sequence[Rank]) -> Rank:
    """The median rank by its waiting; of two, the one that waits for the other."""
    return sorted(ranks, key=lambda rank: rank.parts.waiting)[len(ranks) // 2]


def last_to_arrive(ranks: Sequence[Rank]) -> Rank:
    return min(ranks, key=lambda rank: rank.parts.waiting)


def trace_findings(ranks: Sequence[Rank], plan: Plan | None) -> list[Finding]:
    """A loss that all ranks have is its own cause. One rank's makes the others wait."""
    planned = planned_breakdown(plan) if plan else Breakdown(0, 0, 0, 0, 0)
    usual, last = typical(ranks), last_to_arrive(ranks)
    found = (
        _slow_kernels(ranks),
        _exposed_communication(usual, last, planned),
        _waiting(usual, last, planned),
        _idle(ranks, planned),
        _loader(ranks),
    )
    return [finding for finding in found if finding.seconds >= NOTABLE * usual.parts.step_s > 0]


def slower_than_planned(step_s: float, plan: Plan, found: Sequence[Finding]) -> Iterator[Finding]:
    """What no other finding explains of a step that is beyond its plan's range."""
    explained_s = sum(finding.seconds for finding in found)
    if step_s - explained_s > plan.step_s_range[1]:
        yield Finding(
            UNEXPLAINED,
            step_s - explained_s - plan.step_s,
            f"The step is {step_s / plan.step_s:.2f} times the predicted one"
            + (", and the other findings explain only a part." if found else "."),
            "Give profiler traces of a few ranks, with record_shapes, to see where. Check too that "
            "the GPU, the network (mesh.inter_node_gbps) and the batch were read rightly, and any "
            "flags that are not modelled.",
        )


def _slow_kernels(ranks: Sequence[Rank]) -> Finding:
    rank = sorted(ranks, key=lambda rank: rank.slow_s)[(len(ranks) - 1) // 2]
    return Finding(
        "slow kernels",
        rank.slow_s,
        _slow_ops(rank),
        "Look for sizes that are no multiple of 64, fp32, strided inputs or a fallback kernel. If "
        "every op is slow, check the GPU's clocks and power limit.",
    )


def _slow_ops(rank: Rank) -> str:
    return " ".join(
        f"{op.name} takes {op.took_us:,.0f} µs, against {op.usual_us:,.0f} µs ({op.source})."
        for op in rank.slow_ops[:_SHOWN_OPS]
    )


def _exposed_communication(usual: Rank, last: Rank, planned: Breakdown) -> Finding:
    """A transfer that the last rank hides costs the step nothing, though the others sit it out."""
    rank = min(usual, last, key=lambda rank: rank.parts.communication)
    by_kind: dict[str, float] = {}
    for collective, start_us, end_us, _ in rank.timeline.collectives:
        among = f" among {collective.ranks} ranks" if collective.ranks else ""
        name = (collective.kind or "a collective") + among
        by_kind[name] = by_kind.get(name, 0) + end_us - start_us
    longest = max(by_kind, key=by_kind.__getitem__, default="")
    return Finding(
        "exposed communication",
        rank.parts.communication - planned.communication,
        f"Collectives transfer with no compute beside them{_beyond(planned.communication)}. "
        f"Most of their time is in {longest}.",
        "Overlap them with compute (the trainer's overlap flags, prefetching, async_op), send "
        "fewer bytes, or keep their groups within a node.",
    )


def _waiting(usual: Rank, last: Rank, planned: Breakdown) -> Finding:
    sat_out_s = max(usual.parts.communication - last.parts.communication, 0)
    loading_s = max(last.parts.loader - usual.parts.loader, 0)  # which is reported as the loader
    seconds = usual.parts.waiting + sat_out_s - loading_s - planned.waiting
    if last.parts.waiting > usual.parts.waiting / 2:
        evidence = (
            f"Collectives last far longer than their transfers should{_beyond(planned.waiting)}"
        )
        evidence += "." if last is usual else ", on each of these ranks."
        remedy = (
            "The trace of a slow rank would show no such wait, so give any others that you have. "
            "If all wait, look for uneven work, noisy hosts, a pipeline's bubble or a slow link."
        )
        return Finding("waiting for other ranks", seconds, evidence, remedy)
    in_ops = last.parts.compute - usual.parts.compute >= last.parts.idle - usual.parts.idle
    where = "its ops take longer" if in_ops else "its host holds it up"
    evidence = f"The slow rank is {last.name}: the others wait for it in collectives, and {where}. "
    remedy = (
        "Check that rank's clocks, temperature and share of the work, or replace its node."
        if in_ops
        else "Check what else runs on that rank's host, such as logging, and its CPU affinity."
    )
    return Finding("waiting for other ranks", seconds, (evidence + _slow_ops(last)).strip(), remedy)


def _idle(ranks: Sequence[Rank], planned: Breakdown) -> Finding:
    idle_s = median_low(rank.parts.idle for rank in ranks)
    rank = next(rank for rank in ranks if rank.parts.idle == idle_s)
    if rank.parts.idle_in_short_gaps > idle_s / 2:
        evidence = "Most of it is in gaps of under 1 ms, where the host launches too slowly."
        remedy = (
            "Use a larger micro-batch, CUDA graphs or torch.compile. The profiler itself slows the "
            "host, most with with_stack."
        )
    else:
        place = rank.timeline.longest_gap_in or "no op or annotation"
        evidence = f"Most of it is in long gaps. During the longest, the host is in {place}."
        remedy = (
            "Take logging, .item(), garbage collection and checkpoints out of the step. Mark "
            "suspects with record_function to see which it is."
        )
    nothing = f"Nothing runs on it{_beyond(planned.idle)}. "
    return Finding("an idle device", idle_s - planned.idle, nothing + evidence, remedy)


def _loader(ranks: Sequence[Rank]) -> Finding:
    worst = max(ranks, key=lambda rank: rank.parts.loader)
    is_alone = worst.parts.loader > 2 * median_low(rank.parts.loader for rank in ranks)
    return Finding(
        "the data loader",
        worst.parts.loader,
        f"Nothing runs while {worst.name if is_alone else 'the host'} fetches its next batch.",
        "Raise num_workers and prefetch_factor, set pin_memory and persistent_workers, and "
        "tokenize ahead of time onto a local disk.",
    )


def _beyond(planned_s: float) -> str:
    return f", beyond the {planned_s:.3g} s a step that this layout has anyway" if planned_s else ""
