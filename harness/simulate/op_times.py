"""The cost model's times of ops, made ready for the constants that turn them into a trainer's.

The shipped factors on attention, other ops and the optimizer were fitted between the profile and
published runs. So each holds whatever the profile misses of those ops, and it would count that a
second time if it multiplied a measurement.
"""

from collections.abc import Iterable
from statistics import median

from harness.costs.cost_model import CannotRun, CostModel, Estimate
from harness.measure.job import Job, jobs_of
from harness.simulate.constants import Conditions


class OpTimes:
    def __init__(self, cost_model: CostModel, conditions: Conditions) -> None:
        self.cost_model, self.profile_alone = cost_model, cost_model.without_op_rows()
        self.whole = conditions.constants()
        self.shipped = conditions._replace(own=()).constants()
        self.kernel_ratio = conditions.base["attention"]  # of the spec's kernel, to the profile's
        self.shipped["attention"] /= self.kernel_ratio  # which is no error

    def prefetch(self, jobs: Iterable[Job]) -> None:
        jobs = list(jobs)
        for cost_model in {self.cost_model, self.profile_alone}:
            cost_model.prefetch(jobs)

    def op(self, job: Job, constant: str) -> Estimate:
        """The time that the step multiplies by that constant.

        What the table adds to the profile's figure comes off the factor. So a row that equals the
        figure changes nothing, and one that exceeds it by the whole factor counts as it is.
        """
        estimate = self.cost_model.op(job)
        if job.key.impl_name != job.impl:
            return estimate._replace(time_us=estimate.time_us * self._own_factor(job, constant))
        if job.instance.call.op.name == "optim.offloaded":  # the factor is for a GPU's kernels
            return estimate._replace(time_us=estimate.time_us / self.shipped[constant])
        if self.profile_alone is self.cost_model or constant == "matmul":
            return estimate
        if self.cost_model.as_timed and estimate.provenance == "measured":
            return estimate._replace(time_us=estimate.time_us / self.whole[constant])
        table_us = estimate.time_us / self.cost_model.kernel_ratio(job)
        profile_us = self.profile_alone.op(job).time_us
        time_us = median((table_us / self.shipped[constant], profile_us, table_us))
        return estimate._replace(time_us=time_us)

    def _own_factor(self, job: Job, constant: str) -> float:
        """A kernel of the user's is corrected as the usual one is, so their ratio holds in a step.

        It takes the place of the spec's attention kernel, whose ratio the constant holds.
        """
        usual = jobs_of(job.instance, "triton" if job.instance.call.op.kernel else "eager")
        usual_job, ratio = usual[job.backward], self.kernel_ratio if constant == "attention" else 1
        try:
            table_us = self.cost_model.op(usual_job).time_us / self.cost_model.kernel_ratio(
                usual_job
            )
        except CannotRun:
            return 1 / ratio
        return self.op(usual_job, constant).time_us / table_us / ratio
