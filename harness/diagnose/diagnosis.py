"""All that `harness diagnose` found out."""

from dataclasses import dataclass, field

from harness.diagnose.findings import Finding, Rank
from harness.diagnose.improvements import Setup
from harness.diagnose.job import Job
from harness.simulate.plan import Plan
from harness.trainers.reading import Observed


@dataclass(frozen=True)
class Diagnosis:
    job: Job = field(repr=False)
    ranks: tuple[Rank, ...] = field(repr=False)  # one for each trace
    own: Setup | None = field(repr=False)
    winner: Setup | None = field(repr=False)
    findings: tuple[Finding, ...]  # the costliest first
    notes: tuple[str, ...] = field(repr=False)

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
