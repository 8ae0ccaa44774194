"""The cases behind `pytest --harness`."""

from collections.abc import Generator, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import pytest

from harness.api.measuring import benchmark_jobs
from harness.costs.calibration import Calibration
from harness.costs.rows import to_data
from harness.costs.table import CostTable
from harness.errors import HarnessError
from harness.measure.job import Job
from harness.measure.machine import machines
from harness.measure.pool import budget_shares
from harness.measure.record import Measurement
from harness.spec.load import load_spec


class Cases:
    """The pytest plugin that turns a spec's ops into cases, and shares the budget among them."""

    def __init__(self, config: pytest.Config) -> None:
        if not config.pluginmanager.hasplugin("benchmark"):
            raise pytest.UsageError("--harness needs the pytest-benchmark plugin enabled.")
        if config.getoption("dist", "no") != "no":
            raise pytest.UsageError("--harness times one op at a time on the device: add -n0.")
        option = config.option
        self.path = Path(option.harness).absolute()
        try:
            spec = load_spec(
                option.harness, option.harness_set, trust_code=option.harness_trust_code
            )
            if option.harness_budget is not None:
                spec = spec.with_budget(option.harness_budget)
            jobs = benchmark_jobs(spec)
            table = CostTable(option.harness_costs)
            self.calibration = Calibration(spec, table, machines(None), option.harness_tag)
        except HarnessError as error:
            raise pytest.UsageError(str(error)) from None
        config.add_cleanup(self.calibration.__exit__)
        wanted = {job.key: job for job in jobs if self.calibration.wants(job)}
        self.jobs = sorted(wanted.values(), key=lambda job: job.work)
        self.shares_left = 0
        if config.args_source != pytest.Config.ArgsSource.ARGS:
            config.args = []  # the project's own tests run only if they are named

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        file = SpecFile.from_parent(session, path=self.path, nodeid=self.path.name, cases=self)
        job_of = dict(zip(file.collect(), self.jobs, strict=True))
        items.extend(job_of)
        yield  # -k and -m select here, and the chosen cases share the budget
        self.shares_left = sum(budget_shares(job_of[item]) for item in items if item in job_of)

    def run(self, job: Job, clock: list[float], benchmark: Any) -> None:
        """Time an op with our runner, and replay its samples to pytest-benchmark's clock."""
        row = self.measure(job)
        benchmark.extra_info.update(
            device=self.calibration.device,
            software=dict(self.calibration.machine.software),
            measurement=to_data(row),
        )
        samples = iter(row.samples_us)

        def tick() -> None:  # pytest-benchmark divides by each time
            clock[0] += max(next(samples, row.time_us or 0), 1e-3) / 1e6

        benchmark.pedantic(tick, rounds=row.samples)

    def measure(self, job: Job) -> Measurement:
        """Measure an op in its share of the budget. Skips or fails the case if the op does."""
        shares = budget_shares(job)
        seconds = max(self.calibration.left_s, 0) * shares / max(self.shares_left, shares)
        self.shares_left -= shares
        row = self.calibration.measure_one(job, seconds)
        if row.status == "skipped":
            pytest.skip(row.note)
        if row.status == "failed":
            pytest.fail(f"{row.call}: {row.note}", pytrace=False)
        return row


class SpecFile(pytest.File):
    def __init__(self, *, cases: Cases, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cases = cases

    def collect(self) -> Iterator[pytest.Item]:
        for job in self.cases.jobs:
            yield self._case(job)

    def _case(self, job: Job) -> pytest.Item:
        call, clock = job.instance.call, [0.0]
        run = partial(self.cases.run, job, clock)

        def case(benchmark: Any) -> None:
            run(benchmark)

        def untimed_case() -> None:
            self.cases.measure(job)

        def device_clock() -> float:
            return clock[0]

        # The digest tells apart calls that differ only in their strides or arguments.
        digest = sha256(job.key.signature.encode()).hexdigest()[:6]
        name = "-".join(
            [
                call.op.name,
                *map(str, call.operands[:2]),
                job.impl.partition("@")[0],
                job.key.direction,
                digest,
            ]
        )
        dry = self.cases.calibration.machine.dry
        item = pytest.Function.from_parent(self, name=name, callobj=untimed_case if dry else case)
        item.add_marker(pytest.mark.benchmark(group=call.op.category, timer=device_clock))
        return item
