"""A run with all that is needed to predict it, under any constants."""

from dataclasses import dataclass

import numpy as np

from harness.runs.table import Run
from harness.simulate.constants import Conditions, Constants, Factors
from harness.simulate.memory import GIB, Footprint, peak_range
from harness.simulate.step import Step, StepWork


@dataclass(frozen=True)
class RunPrediction:
    """The predicted step time and peak memory of a run that has no `error`."""

    run: Run
    step_s: float
    step_s_range: tuple[float, float]
    peak_gib: float  # of the run's `peak_kind`, or else reserved
    fits: bool
    provenance: dict[str, float]

    @property
    def peak_gib_range(self) -> tuple[float, float]:
        assert self.run.spec
        return peak_range(self.peak_gib, self.run.spec.framework)


@dataclass(frozen=True)
class EstimatedRun:
    run: Run
    conditions: Conditions
    work: StepWork
    footprint: Footprint
    device: str
    device_bytes: float

    def predict(self, factors: Factors | None = None) -> RunPrediction:
        constants = self.conditions.constants(factors)
        step = Step(self.work, constants)
        fits = bool(self.footprint.needed(constants).max() <= self._room(constants))
        peak_gib = self.peak_gib(constants, self.run.peak_kind)
        return RunPrediction(
            self.run, step.total_us / 1e6, step.range_s, peak_gib, fits, step.provenance
        )

    def peak_gib(self, constants: Constants, kind: str | None) -> float:
        memory = self.footprint.memory(constants)
        most = np.maximum(self.footprint.needed(constants), self._room(constants))
        peak = memory.allocated if kind == "allocated" else np.minimum(memory.total, most)
        return float(peak.max()) / GIB + (constants["context_gib"] if kind == "device" else 0.0)

    def _room(self, constants: Constants) -> float:
        return self.device_bytes - constants["context_gib"] * GIB
