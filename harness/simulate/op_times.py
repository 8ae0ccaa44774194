"""The cost table's prices, made ready for the constants that turn them into a trainer's times.

The shipped factors on attention, other ops and the optimizer were fitted between the profile and
published runs. So each holds whatever the profile misses of those ops, and it would count that a
second time if it multiplied a measurement.
"""

from collections.abc import Iterable
from statistics import median

from harness.costs.cost_model import CostModel, Estimate
from harness.measure.job import Job
from harness.simulate.constants import Setting


class OpTimes:
    def __init__(self, prices: CostModel, setting: Setting) -> None:
        self.prices, self.profile_alone = prices, prices.without_op_rows()
        self.whole = setting.constants()
        self.shipped = setting._replace(own=()).constants()
        self.shipped["attention"] /= setting.base["attention"]  # two kernels' ratio is no error

    def prefetch(self, jobs: Iterable[Job]) -> None:
        jobs = list(jobs)
        for prices in {self.prices, self.profile_alone}:
            prices.prefetch(jobs)

    def op(self, job: Job, constant: str) -> Estimate:
        """The price that the step multiplies by that constant.

        What the table adds to the profile's figure comes off the factor. So a row that equals the
        figure changes nothing, and one that exceeds it by the whole factor counts as it is.
        """
        price = self.prices.op(job)
        if self.profile_alone is self.prices or constant == "matmul":
            return price
        if self.prices.as_timed and price.provenance == "measured":
            return price._replace(time_us=price.time_us / self.whole[constant])
        table_us = price.time_us / self.prices.kernel_ratio(job)
        profile_us = self.profile_alone.op(job).time_us
        time_us = median((table_us / self.shipped[constant], profile_us, table_us))
        return price._replace(time_us=time_us)
