"""What the user's own kernels gain in a plan, and why the others are not in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from harness.costs.cost_model import CannotRun
from harness.measure.own_kernels import OwnKernel
from harness.search.search import Layouts, Planner
from harness.simulate.own_kernels import Offer
from harness.simulate.plan import Plan


class CallOutcome(NamedTuple):
    """One kernel at one of the plan's calls."""

    inputs: str  # the operands' dtypes and shapes
    repeats: int  # in a micro-batch's pass through the whole model
    speedup: float | None  # over what the plan would run without it, forward and backward
    refusal: str  # why it does not stand in there; empty if it does


class KernelOutcome(NamedTuple):
    name: str
    op: str
    calls: tuple[CallOutcome, ...] = ()
    refusal: str = ""  # why it stands in nowhere
    gain_s: float = 0.0  # in a step of the plan's layout, as the only kernel of the user's
    # The most that a call's forward allocated, beyond its results and the buffers in the plan.
    uncounted_bytes: int = 0


class KernelGains(NamedTuple):
    kernels: tuple[KernelOutcome, ...]
    step_s_without: float  # of the plan's layout
    fastest_without: Plan | None = None  # if the kernels are why another layout does not lead


def kernel_gains(planner: Planner, space: Layouts, plan: Plan, first: Plan) -> KernelGains | None:
    """For the recommended `plan`. `first` is the fastest. None if the spec has no kernels."""
    if not planner.own_kernels:
        return None
    plain, step_s = _with_only(planner, ()), plan.step_s
    with suppress(CannotRun):  # an op may run only as the user's kernel
        step_s = plain.plan(plan.layout).step_s
    outcomes = tuple(_outcome(planner, kernel, plan, step_s) for kernel in planner.own_kernels)
    if all(outcome.refusal for outcome in outcomes) or plan.layout.sharded:
        return KernelGains(outcomes, step_s)
    fastest = plain.fastest(space)
    is_other = fastest and fastest.layout not in (plan.layout, first.layout)
    return KernelGains(outcomes, step_s, fastest if is_other else None)


def _with_only(planner: Planner, kernels: Sequence[OwnKernel]) -> Planner:
    return Planner(planner.programs, planner.cost_model, planner.impls, planner.refused, kernels)


def _outcome(planner: Planner, kernel: OwnKernel, plan: Plan, without_s: float) -> KernelOutcome:
    outcome = KernelOutcome(kernel.name, kernel.swept.name)
    if refusal := planner.own.refusal(kernel):
        return outcome._replace(refusal=refusal)
    offers = list(planner.own.offers([kernel], plan.layout, planner.usual_kernels(plan.layout)))
    outcome = outcome._replace(calls=tuple(_calls(offers, plan)))
    if not (used := [offer for offer in offers if not _refusal(offer, plan)]):
        refusals = dict.fromkeys(call.refusal for call in outcome.calls)
        return outcome._replace(refusal="; ".join(refusals) or "the plan does not run this op")
    with suppress(CannotRun):
        alone_s = _with_only(planner, [kernel]).plan(plan.layout).step_s
        outcome = outcome._replace(gain_s=without_s - alone_s)
    jobs = (job for offer in used for _, job in offer.place.ops.jobs(kernel.impl))
    beyond = (
        (planner.cost_model.rows[job.key].peak_bytes or 0)
        - (job.instance.new_bytes + job.instance.buffer_bytes(plan.program.gpu))
        for job in jobs
        if not job.backward
    )
    return outcome._replace(uncounted_bytes=max(0, *beyond))


def _calls(offers: Sequence[Offer], plan: Plan) -> Iterator[CallOutcome]:
    """The offers by their operands, so that nodes of one shape share a line."""
    counts: dict[CallOutcome, int] = defaultdict(int)
    for offer in offers:
        is_timed = max(offer.replaced_us, offer.time_us) < float("inf")
        speedup = round(offer.replaced_us / offer.time_us, 4) if is_timed else None
        for compute, instance in offer.place.ops.instances():
            inputs = " ".join(map(str, instance.call.operands))
            counts[CallOutcome(inputs, 0, speedup, _refusal(offer, plan))] += compute.node.count
    return (call._replace(repeats=count) for call, count in counts.items())


def _refusal(offer: Offer, plan: Plan) -> str:
    chosen = plan.program.impls.get(offer.place.key, "")
    if chosen == offer.kernel.impl or offer.refusal:
        return offer.refusal
    if not offer.wins:
        is_slower = offer.time_us >= offer.replaced_us
        how = "is no faster than" if is_slower else "is within the noise of"
        return f"it {how} {offer.replaces}"
    if "@" in chosen:
        return f"your {chosen.partition('@')[0]} is faster"
    return "the op runs inside a fused region"
