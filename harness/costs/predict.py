"""Estimate the times of a CSV's ops, and score the estimates against the CSV's own times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import exp
from statistics import fmean, median
from typing import NamedTuple

from harness.costs.cost_model import PROVENANCES, CostModel, Estimate
from harness.costs.device import Device, device_of, shipped
from harness.costs.importing.op_rows import passes_of
from harness.costs.model.fit import Z90
from harness.costs.roofline import Cluster
from harness.costs.rows import BOTH
from harness.costs.selection import origin
from harness.costs.table import CostTable, Entry, Rows, tagged
from harness.errors import InputError, suggest
from harness.measure.record import Machine, Measurement

_NODE_SIZE = 8


class Prediction(NamedTuple):
    query: Entry  # with the file's time, if it has one
    estimate: Estimate | None
    error: str = ""

    @property
    def range_us(self) -> tuple[float, float]:
        """The 90 % interval of the estimated time."""
        assert self.estimate
        width = exp(Z90 * self.estimate.uncertainty)
        return self.estimate.time_us / width, self.estimate.time_us * width


class Score(NamedTuple):
    """The absolute errors of the estimates, as shares of the file's times."""

    rows: int
    mean_error: float
    median_error: float
    p90_error: float
    in_range: float


def predict(
    table: CostTable,
    queries: Sequence[Entry],
    tag: str | None = None,
    fabric: str | None = None,
    profile: bool = True,
) -> list[Prediction]:
    """A prediction for each query, in their order. Raises if none can be estimated."""
    tagged(table.sets(), tag, f"{table.path} has no set")
    groups = defaultdict(list)
    for index, query in enumerate(queries):
        groups[origin(query)].append(index)
    by_index = {}
    for (name, source, row_fabric), indices in groups.items():
        if tag is not None and all(stored_set.tag != tag for stored_set in table.sets(name)):
            error = f"no set of {name} has the tag {tag!r}. Leave --use out."
        else:
            _, rows = table.known(name, tag, row_fabric or fabric, source)
            if rows or name in shipped():
                asked = [queries[index].row for index in indices]
                estimates = zip(
                    indices, _estimates(_device(name), rows, asked, profile), strict=True
                )
                by_index.update(
                    {index: Prediction(queries[index], estimate) for index, estimate in estimates}
                )
                continue
            error = f"no datasheet or measurement of {name!r}. {suggest(name, shipped())}"
        by_index.update({index: Prediction(queries[index], None, error) for index in indices})
    if not any(prediction.estimate for prediction in by_index.values()):
        raise InputError(f"no row can be estimated: {by_index[0].error}")
    return [by_index[index] for index in range(len(queries))]


def score(predictions: Sequence[Prediction]) -> Score | None:
    errors, inside = [], []
    for prediction in predictions:
        if prediction.estimate and (time_us := prediction.query.row.time_us):
            low, high = prediction.range_us
            errors.append(abs(prediction.estimate.time_us / time_us - 1))
            inside.append(low <= time_us <= high)
    if not errors:
        return None
    p90 = sorted(errors)[(9 * len(errors) - 1) // 10]
    return Score(len(errors), fmean(errors), median(errors), p90, fmean(inside))


def _estimates(
    device: Device, rows: Rows, asked: list[Measurement], profile: bool
) -> list[Estimate]:
    groups = [row.shape.sizes[:2] for row in asked if row.shape.kind in ("collective", "dispatch")]
    node_size = max([_NODE_SIZE, *(per_node for _, per_node in groups)])
    devices = node_size * max([1, *(-(-ranks // per_node) for ranks, per_node in groups)])
    cluster = Cluster(device, devices, node_size, device.nic_gbps * node_size)
    # A plan must avoid what failed, but here only a time is asked for.
    timed = {key: row for key, row in rows.items() if row.time_us is not None}
    passes = [
        passes_of(row) if row.key.direction == BOTH else [_without_time(row)] for row in asked
    ]
    estimates = iter(
        CostModel(cluster, timed, profile).predict_all([query for row in passes for query in row])
    )
    return [_total([next(estimates) for _ in row]) for row in passes]


def _without_time(row: Measurement) -> Measurement:
    return row if row.time_us is None else replace(row, status="skipped", time_us=None)


def _total(parts: list[Estimate]) -> Estimate:
    if len(parts) == 1:
        return parts[0]
    weakest = max(parts, key=lambda part: PROVENANCES.index(part.provenance))
    return weakest._replace(time_us=sum(part.time_us for part in parts))


def _device(name: str) -> Device:
    where = "cpu" if name.startswith("cpu-") else "cuda"
    return shipped().get(name) or device_of(Machine(name.removeprefix("cpu-"), where, 0, {}))
