"""A plan's figures in the words that the terminal and the report share."""

from collections.abc import Iterator
from itertools import groupby

from harness.layout.layout import Layout
from harness.report.result import Result
from harness.report.tables import ranged, time_parts
from harness.report.text import amount, days, dollars, duration, percent, printable, rate
from harness.simulate.plan import Plan

_IN_TIME = {
    "yes": "which meets the deadline of {}",
    "probably": "which meets the deadline of {}, though not at the slow end of that range",
    "unlikely": "which misses the deadline of {}, though not at the fast end of that range",
    "no": "which misses the deadline of {}",
}
_LEAST_SHARE = 0.01  # of a step, for a part to be named in one line


def headline(plan: Plan) -> str:
    """A plan's step time with its range, and its peak memory."""
    step_s = plan.step_s
    low, high = (duration(end_s, step_s) for end_s in plan.step_s_range)
    memory = f"{plan.peak_gib:,.1f} GiB a device"
    memory += f", with {plan.host_gib:,.1f} GiB of its host's" if plan.host_gib else ""
    return f"{duration(step_s)} a step ({low} to {high}), {memory}"


def tokens_rate(plan: Plan, per_s: float) -> str:
    """A rate of tokens or, for a model that has no sequence, of samples."""
    return f"{rate(per_s)} {'tokens' if plan.program.graph.seq > 1 else 'samples'}/s"


def device_rates(plan: Plan) -> str:
    tokens = tokens_rate(plan, plan.tokens_per_s_per_device)
    return f"{rate(plan.tflops_per_device)} TFLOP/s and {tokens} a device"


def mfu_text(plan: Plan) -> str:
    """MFU under both conventions for causal attention, if they differ."""
    unmasked, causal = percent(plan.mfu), percent(plan.mfu_causal)
    if unmasked == causal:
        return unmasked
    return f"{unmasked} with attention unmasked, {causal} with its causal mask"


def time_shares(plan: Plan) -> str:
    """The parts of a step that matter, largest first."""
    parts = sorted(time_parts(plan).items(), key=lambda part: -part[1])
    shares = ((part, time_s / plan.step_s) for part, time_s in parts)
    return ", ".join(
        f"{part} {100 * share:.0f} %" for part, share in shares if share >= _LEAST_SHARE
    )


def training_cost_line(result: Result, plan: Plan | None = None) -> str:
    """A plan's days and dollars, by default the winner's. Empty with no `tokens` and no price."""
    cost, tokens = (
        result.training_cost(plan or result.recommended or result.plans[0]),
        result.spec.train.tokens,
    )
    if tokens and cost.days:
        usd = f" and {ranged(cost.usd, dollars)}" if cost.usd else ""
        line = f"{amount(tokens)} tokens take {ranged(cost.days, days)}{usd}"
        if cost.in_time:
            line += ", " + _IN_TIME[cost.in_time].format(printable(result.spec.train.deadline))
        return line
    per_billion = cost.usd_per_billion_tokens
    return f"A billion tokens cost {ranged(per_billion, dollars)}" if per_billion else ""


def unnamed_settings(plan: Plan) -> Iterator[tuple[str, str]]:
    """The settings that `str(layout)` leaves out: each stage's layers, and the order of ranks."""
    if plan.layout.pp > 1:
        layers = plan.stage_layers
        even = len(set(layers)) == 1
        unit = "chunk" if plan.layout.vpp > 1 else "stage"
        yield f"layers in each {unit}", str(layers[0]) if even else _run_lengths(layers)
    if plan.layout.order != Layout().order:
        yield "ranks, innermost first", ", ".join(plan.layout.order)


def _run_lengths(numbers: tuple[int, ...]) -> str:
    """The numbers as a list in which long runs are counted, as in "4 (18 times), 5, 3"."""
    words = []
    for number, run in groupby(numbers):
        length = len(list(run))
        words += [f"{number} ({length} times)"] if length > 3 else [str(number)] * length
    return ", ".join(words)


def sources(plan: Plan) -> str:
    """The shares of a plan's time that are measured, fitted and from a datasheet."""
    return ", ".join(
        f"{percent(share)} {name}" for name, share in plan.provenance.items() if share >= 5e-4
    )
