"""A run with all that is needed to predict it, under any constants."""

from dataclasses import dataclass, replace

import numpy as np

from harness.costs.roofline import Cluster
from harness.graph.graph import Graph
from harness.runs.table import Run
from harness.search.training_cost import TrainingCost, training_cost
from harness.simulate.constants import Conditions, Constants, Factors
from harness.simulate.memory import GIB, Footprint, peak_range
from harness.simulate.step import Step, StepWork
from harness.simulate.throughput import Throughput, throughput


@dataclass(frozen=True)
class RunPrediction:
    """The predicted step time and peak memory of a run that has no `error`."""

    run: Run
    step_s: float
    step_s_range: tuple[float, float]
    peak_gib: float  # of the run's `peak_kind`, or else reserved
    fits: bool
    provenance: dict[str, float]
    peak_gib_range: tuple[float, float] | None = None
    throughput: Throughput | None = None
    training: TrainingCost | None = None  # if the run has `tokens`


@dataclass(frozen=True)
class EstimatedRun:
    run: Run
    conditions: Conditions
    work: StepWork
    footprint: Footprint
    graph: Graph
    cluster: Cluster
    peak_tflops: float

    @property
    def device(self) -> str:
        return self.cluster.device.name

    def predict(self, factors: Factors | None = None) -> RunPrediction:
        constants = self.conditions.constants(factors)
        step = Step(self.work, constants)
        fits = bool(self.footprint.needed(constants).max() <= self._room(constants))
        peak_gib = self.peak_gib(constants, self.run.peak_kind)
        spec, step_s = self.run.spec, step.total_us / 1e6
        assert spec
        prediction = RunPrediction(
            self.run,
            step_s,
            step.range_s,
            peak_gib,
            fits,
            step.provenance,
            peak_range(peak_gib, spec.framework),
            throughput(self.graph, self.cluster, step_s, self.peak_tflops),
        )
        if not spec.train.tokens:
            return prediction
        return replace(prediction, training=training_cost(spec, self.graph, prediction))

    def peak_gib(self, constants: Constants, kind: str | None) -> float:
        memory = self.footprint.memory(constants)
        most = np.maximum(self.footprint.needed(constants), self._room(constants))
        peak = memory.allocated if kind == "allocated" else np.minimum(memory.total, most)
        return float(peak.max()) / GIB + (constants["context_gib"] if kind == "device" else 0.0)

    def _room(self, constants: Constants) -> float:
        return self.cluster.device.memory_bytes - constants["context_gib"] * GIB
