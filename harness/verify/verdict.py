"""What the ranks measured, beside what the plan predicted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from statistics import median
from typing import Any

from harness.costs.calibration import Measured
from harness.errors import HarnessError
from harness.shard.placement import Collective
from harness.simulate.memory import Memory
from harness.simulate.plan import Plan
from harness.spec.schema import Spec
from harness.verify.comm import volumes
from harness.verify.reference import Difference
from harness.verify.trial import Outcome

_LOSS_SHARE = 0.1  # of the gradients' tolerance, since a loss averages over many roundings


@dataclass(frozen=True)
class Verdict:
    """One plan's measurements, predictions and checks.

    If `alone`, one rank ran its share of the plan, and the predictions are for that share.
    """

    plan: Plan
    alone: bool
    predicted_step_s: float
    predicted: Memory
    outcomes: Sequence[Outcome]
    listed: Sequence[list[Collective]]  # the plan's collectives, for each outcome
    refusal: str | None = None  # why the unsharded model was not run

    def __repr__(self) -> str:
        measured = f"{self.measured_step_s:.3g} s measured, " if self.measured_step_s else ""
        predicted = f"{self.predicted_step_s:.3g} s predicted"
        return f"<Verdict on {self.plan.layout}: {measured}{predicted}>"

    @property
    def unchecked(self) -> str | None:
        """Why the loss and the gradients were not checked."""
        if not self.refusal and (first := self.outcomes[0].checked) and not isfinite(first.scale):
            return "on random inputs, the unsharded model's loss or gradients are not finite"
        return self.refusal

    @property
    def steps_s(self) -> list[float]:
        """Each timed step's duration, which is that of its slowest rank."""
        return [
            max(times)
            for times in zip(*(outcome.steps_s for outcome in self.outcomes), strict=True)
        ]

    @property
    def measured_step_s(self) -> float | None:
        """The median step. None on the dry GPU."""
        return median(self.steps_s) if self.steps_s else None

    @property
    def measured_peak_gib(self) -> float:
        """What the allocator reserved, on the fullest rank."""
        return max(outcome.reserved_bytes for outcome in self.outcomes) / 2**30

    @property
    def measured_allocated_gib(self) -> float:
        return max(outcome.allocated_bytes for outcome in self.outcomes) / 2**30

    @property
    def loss(self) -> float | None:
        terms = [outcome.checked.loss for outcome in self.outcomes if outcome.checked]
        return sum(terms) if terms and not self.unchecked else None

    @property
    def loss_error(self) -> float | None:
        if (loss := self.loss) is None or not (first := self.outcomes[0].checked):
            return None
        return abs(loss - first.unsharded_loss) / max(first.scale, 1e-30)

    @property
    def worst_gradient(self) -> Difference | None:
        worst = (outcome.checked.worst for outcome in self.outcomes if outcome.checked)
        return (
            None
            if self.unchecked
            else max(filter(None, worst), key=Difference.excess, default=None)
        )

    @property
    def stray_collectives(self) -> list[str]:
        """How the collectives differ from the plan's, on the first rank where they do."""
        by_rank = ([*_mismatches(*pair)] for pair in zip(self.outcomes, self.listed, strict=True))
        return next(filter(None, by_rank), [])

    @property
    def failures(self) -> list[str]:
        failures, first, worst = [], self.outcomes[0].checked, self.worst_gradient
        error = self.loss_error
        if first and error is not None and not error <= _LOSS_SHARE * first.tolerance:  # or NaN
            failures.append(
                f"the loss is {self.loss:.7g}, and unsharded it is {first.unsharded_loss:.7g}"
            )
        if worst and worst.excess() > 1:
            failures.append(
                f"the gradient of {worst.name} differs from the unsharded one by "
                f"{worst.error:.2g} of its size, and rounding explains {worst.tolerance:.2g}"
            )
        return failures + self.stray_collectives


@dataclass(frozen=True)
class Verified:
    """What `verify_plans` returns."""

    spec: Spec  # as it was run
    device: str
    searched: int
    assumed: Mapping[str, Any]
    measured: Measured
    verdicts: tuple[Verdict, ...]  # the leading plan's first
    notes: tuple[str, ...]
    stopped: HarnessError | None = None  # why a later plan has no verdict

    def __repr__(self) -> str:
        outcome = "a check failed" if self.failures else "no check failed"
        plans = f"{len(self.verdicts)} plan{'s' * (len(self.verdicts) != 1)}"
        return f"<Verified {self.spec.name!r} on {self.device}: {plans}, {outcome}>"

    @property
    def failures(self) -> list[str]:
        failures = [
            f"{verdict.plan.layout}: {why}" for verdict in self.verdicts for why in verdict.failures
        ]
        return [*failures, str(self.stopped)] if self.stopped else failures


def _mismatches(outcome: Outcome, listed: list[Collective]) -> Iterator[str]:
    issued, planned = volumes(outcome.issued), volumes(listed)
    for kind, axis in sorted(issued.keys() | planned.keys()):
        # A shard's size need not be a whole number of bytes, so each collective may be off by one.
        allowed = sum(collective[:2] == (kind, axis) for collective in listed)
        if abs(issued[kind, axis] - planned[kind, axis]) > allowed:
            yield (
                f"rank {outcome.rank} issued {issued[kind, axis]:,} B of {kind} on {axis}, "
                f"and the plan lists {planned[kind, axis]:,} B"
            )
