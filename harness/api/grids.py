"""Measure the sweeps' grids. Their points are made only as the budget reaches them."""

from collections.abc import Iterable, Iterator, Sequence

from harness.costs.calibration import Calibration
from harness.graph.sweeps import Point, point_batches, point_count
from harness.graph.swept_ops import SweptOp
from harness.measure.job import Job
from harness.measure.own_kernels import OwnKernel, sweep_jobs
from harness.spec.schema import Spec

_QUICKEST_S = 0.15  # about what the smallest op takes to measure


def point_jobs(spec: Spec, points: Iterable[Point], kernels: Sequence[OwnKernel]) -> Iterator[Job]:
    for point in points:
        yield from sweep_jobs(spec, point.sweep, point.node.instance, kernels)


class Grids:
    def __init__(self, spec: Spec, swept: Sequence[SweptOp], kernels: Sequence[OwnKernel]) -> None:
        self.spec, self.kernels, self.count = spec, kernels, point_count(spec, swept)
        self._batches = point_batches(spec, swept)
        self.points = next(self._batches, [])  # so that a wrong sweep is refused before measuring

    def measure(self, calibration: Calibration, share: float, beside: Iterable[Job] = ()) -> None:
        """Measure within this share of the time left. The jobs `beside` join the first batch.

        The batches share the time evenly or, if that is too little for each, take it in turn.
        """
        spared_s, batch = calibration.left_s * (1 - share), self.points
        while True:
            jobs = [*beside, *point_jobs(self.spec, batch, self.kernels)]
            to_come = (self.count - len(self.points)) / max(len(batch), 1)
            left_s = max(calibration.left_s, 1e-9)
            ours_s, needed_s = left_s - spared_s, _QUICKEST_S * sum(map(calibration.lacks, jobs))
            batch_s = min(max(ours_s / (1 + to_come), needed_s), ours_s)
            calibration.ensure(jobs, max(batch_s, 0) / left_s, to_come)
            if calibration.left_s <= spared_s or not (batch := next(self._batches, [])):
                return
            self.points, beside = self.points + batch, ()

    def notes(self) -> Iterator[str]:
        if unreached := self.count - len(self.points):
            yield (
                f"The budget ran out, so {unreached:,} of the sweeps' {self.count:,} points are "
                "neither tried nor listed. A larger --budget goes on from the stored rows."
            )
