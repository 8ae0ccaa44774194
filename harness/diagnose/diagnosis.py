"""All that `harness diagnose` found out."""

from dataclasses import dataclass

from harness.diagnose.findings import Finding, Rank
from harness.diagnose.improvements import Setup
from harness.diagnose.job import Job, Missing
from harness.simulate.plan import Plan
from harness.trainers.reading import Observed


@dataclass(frozen=True, repr=False)
class Diagnosis:
    job: Job
    ranks: tuple[Rank, ...]  # one for each trace
    own: Setup | None
    winner: Setup | None
    findings: tuple[Finding, ...]  # the costliest first
    warnings: tuple[str, ...]  # that the figures may be of another job than the one that ran

    def __repr__(self) -> str:
        steps = {"observed": self.observed, "predicted": self.predicted, "best": self.best}
        facts = [f"{name} {one.step_s:.3g} s" for name, one in steps.items() if one and one.step_s]
        facts += (f"{finding.cause} {finding.seconds:.3g} s" for finding in self.findings)
        facts += [f"missing {', '.join(one.key for one in self.missing)}"] if self.missing else []
        return f"<Diagnosis: {'; '.join(facts)}>"

    @property
    def missing(self) -> tuple[Missing, ...]:
        return self.job.missing

    @property
    def observed(self) -> Observed:
        return self.job.observed

    @property
    def predicted(self) -> Plan | None:
        """The plan of the run's own layout."""
        return self.own and self.own.plan

    @property
    def best(self) -> Plan | None:
        """The search's winner."""
        return self.winner and self.winner.plan
