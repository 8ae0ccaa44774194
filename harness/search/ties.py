"""Plans that the estimate cannot tell from the first, and which of them to recommend."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from math import hypot
from typing import NamedTuple

from harness.costs.model.fit import Z90
from harness.layout.mesh import expert_ranks
from harness.simulate.plan import Plan
from harness.simulate.step import ALL_NETWORK, ALL_WAITING, WAITING

# Two layouts on one cluster share the error of what they have in common. So only the difference in
# each part counts. This is its standard deviation, for parts other than the network and waiting.
_COMPUTE = 0.1
_REPEATS = 0.014  # of a step: the median difference between two published runs of one layout
WIDEST = 0.05  # of a step: a greater loss is worth a trial run, however unsure it is
_SAME_ROOM = 0.1  # of the free memory: a smaller gain is not worth any time


class Tie(NamedTuple):
    plans: tuple[Plan, ...]  # in their ranking's order; only the first, if nothing ties with it
    recommended: Plan


def tie_of(
    plans: Sequence[Plan], domain: int, memory_bytes: float, is_eligible: Callable[[Plan], bool]
) -> Tie:
    """The simplest of the eligible plans that tie with the first, and of those the roomiest."""
    first, *others = plans

    def ties(plan: Plan) -> bool:
        return abs(plan.step_s - first.step_s) <= margin_s(first, plan, domain)

    tied = list(takewhile(ties, others))  # none that ranks below a plan which is clearly slower
    eligible = [first, *filter(is_eligible, tied)]
    fewest = min(len(complications(plan)) for plan in eligible)
    simplest = [plan for plan in eligible if len(complications(plan)) == fewest]
    least = min(plan.memory.total for plan in simplest)
    roomy = least + _SAME_ROOM * max(memory_bytes - least, 0)
    return Tie((first, *tied), next(plan for plan in simplest if plan.memory.total <= roomy))


def margin_s(first: Plan, other: Plan, domain: int) -> float:
    """The gap between two steps that their difference's error could explain, nine times in ten."""
    ours, theirs = _parts_s(first), _parts_s(other)
    on_network = *_on_network(first, domain), *_on_network(other, domain)
    weights = dict.fromkeys(on_network, ALL_NETWORK) | {WAITING: ALL_WAITING}
    errors_s = (
        weights.get(part, _COMPUTE) * (ours.get(part, 0) - theirs.get(part, 0))
        for part in ours | theirs
    )
    return min(Z90 * hypot(_REPEATS * first.step_s, *errors_s), WIDEST * first.step_s)


def complications(plan: Plan) -> list[str]:
    """The kinds of parallelism and of tuning that a plan needs."""
    layout = plan.layout
    needs = {
        "per-op sharding": layout.sharded,
        "tensor parallelism": layout.tp > 1,
        "context parallelism": layout.cp > 1,
        "a pipeline": layout.pp > 1,
        "interleaving": layout.vpp > 1,
        "uneven stages": len(set(plan.stage_layers)) > 1,
        "recompute": layout.recompute != "none",
        "hybrid ZeRO": layout.zero_group,
    }
    return [name for name, is_needed in needs.items() if is_needed]


def _parts_s(plan: Plan) -> dict[str, float]:
    return {**plan.parts_s, "collectives in ops": 0.0, **plan.communication_s}


def _on_network(plan: Plan, domain: int) -> Iterator[str]:
    """The parts of a step whose ranks span more than one NVLink domain, of `domain` devices."""
    layout = plan.layout
    spans = {
        "tp": layout.tp * layout.stride("tp"),
        "cp": layout.cp * layout.stride("cp"),
        "ep": layout.ep * expert_ranks(layout).etp,
        "other": layout.dp * layout.tp * layout.cp,
        "pipeline sends": layout.pp * layout.stride("pp"),
        "data-parallel traffic": layout.dp * layout.stride("dp"),
    }
    return (part for part, span in spans.items() if span > domain)
