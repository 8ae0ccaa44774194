"""From a layout's demand to its step: what overlaps, what waits, and what the schedule adds."""

from functools import cached_property
from math import exp, hypot, log2

import numpy as np

from harness.costs.cost_model import PROVENANCES
from harness.costs.model.fit import Z90
from harness.simulate import schedule
from harness.simulate.constants import Constants
from harness.simulate.estimate import (
    ACCUMULATE,
    ATTENTION,
    BACKWARD,
    BESIDE_ATTENTION,
    BESIDE_MATMUL,
    BLOCKING,
    CALLS,
    DATA,
    DOUBT,
    FORWARD,
    HOPS,
    MATMUL,
    ONCE,
    OTHER,
    RANKS,
    RECOMPUTE,
    ROWS,
    SEND,
    SOURCES,
    TIED,
    TIERS,
    UPDATE,
    WEIGHT_GRADIENTS,
    Demand,
)
from harness.simulate.schedule import Array, by_rank

WAITING = "host and stragglers"

_PASSES = FORWARD, BACKWARD, RECOMPUTE
_IN_OPS = BLOCKING, BESIDE_MATMUL, BESIDE_ATTENTION
_PARTS = {
    "matmuls": [FORWARD + MATMUL, BACKWARD + MATMUL],
    "attention": [FORWARD + ATTENTION, BACKWARD + ATTENTION],
    "other ops": [FORWARD + OTHER, BACKWARD + OTHER],
    "recompute": [RECOMPUTE + kind for kind in (MATMUL, ATTENTION, OTHER)],
    "collectives in ops": [ONCE, *(start + kind for start in _PASSES for kind in _IN_OPS)],
    "pipeline sends": [SEND, TIED],
    "data-parallel traffic": [*range(DATA, DATA + 4)],
    "optimizer": [UPDATE, ACCUMULATE],
}
# How often each row runs in a micro-batch's forward, in its backward, and after the last one.
_WHEN = np.zeros((ROWS, 3))
_WHEN[[*range(FORWARD, BACKWARD), DATA, SEND], 0] = 1
_WHEN[[*range(BACKWARD, DATA), DATA + 1, SEND, ACCUMULATE], 1] = 1
_WHEN[[DATA + 2, DATA + 3, TIED, ONCE, UPDATE], 2] = 1
_NODES = 2.0 ** np.arange(TIERS)
_SHARPNESS = 8  # of the turn from a pass that the device limits to one that the host limits
# Standard deviations of a step's logarithm: of any step, and of one that is all network, all
# waiting, or priced by ops that are wholly in doubt. Ops err apart as well as together.
_ERRORS = 0.08, 0.5, 0.3, 0.5


def least_us(line: Array, constants: Constants) -> float:
    """What a line of ops takes if nothing ever waits."""
    return float((line[:DATA, 0] * rates_of(constants)[:DATA]).sum())


def rates_of(constants: Constants) -> Array:
    """Time in training over time in a benchmark, for each row."""
    rates = np.ones(ROWS)
    rates[MATMUL:DATA:6] = rates[WEIGHT_GRADIENTS] = constants["matmul"]
    rates[ATTENTION:DATA:6] = constants["attention"] * constants["matmul"]
    rates[OTHER:DATA:6] = constants["pointwise"]
    rates[UPDATE] = rates[ACCUMULATE] = constants["optimizer"]
    return rates * constants["pace"]


def tiers_of(constants: Constants) -> Array:
    """The fabric's curve: traffic's time over its price, by the nodes that it spans."""
    found = constants["network"] * (1 + _NODES / constants["network_knee"])
    found[0] = constants["link"]
    return found * constants["pace"]


def traffic_us(rows: Array, constants: Constants) -> Array:
    """What each row of collectives takes in training, before any of it is hidden."""
    each_us = constants["pace"] * np.array([constants["sync_us"], 0, constants["hop_us"]])
    return rows[..., : HOPS + 1] @ np.append(tiers_of(constants), each_us)


def _host_us(lines: Array, constants: Constants) -> Array:
    """What the host needs for each line's forward and backward."""
    stall_us = constants["stall_us"] * lines[:, SEND, HOPS].any()
    host = lines[:, :DATA, CALLS] * constants["launch_us"] + lines[:, :DATA, RANKS] * stall_us
    return host @ _WHEN[:DATA, :2]


def least_passes_us(lines: Array, constants: Constants) -> Array:
    """On the device, on the host and in sends, by line and pass, if all is hidden that may be."""
    spent = np.where(
        _IS_TRAFFIC, traffic_us(lines, constants), lines[:, :, 0] * rates_of(constants)
    )
    for beside in (BESIDE_MATMUL, BESIDE_ATTENTION):
        spent[:, beside:DATA:6] *= min(constants["tensor_overlap_cost"], 1)
    host = constants["pace"] * _host_us(lines, constants)
    return np.array([spent[:, :DATA] @ _WHEN[:DATA, :2], host, spent[:, [SEND, SEND]]])


def tangent(passes: Array) -> Array:
    """Weights on those three. No pass is shorter than their sum, and these are as long as that.

    A pass takes a norm of the device's and the host's times, and a norm lies above its tangents.
    """
    norm = np.linalg.norm(passes[:2], _SHARPNESS, axis=0)
    slopes = (passes[:2] / np.maximum(norm, 1e-30)) ** (_SHARPNESS - 1)
    return np.vstack([slopes, (1, 1)])


class Step:
    """Times are microseconds. Arrays have a row for each chunk."""

    def __init__(self, demand: Demand, constants: Constants) -> None:
        self.demand, self.constants = demand, constants
        layout, lines, count = demand.layout, demand.lines, demand.micro_batches
        pace, traffic = constants["pace"], traffic_us(lines, constants)
        spent = demand.counts @ np.where(_IS_TRAFFIC, traffic, lines[:, :, 0] * rates_of(constants))
        for beside, work in ((BESIDE_MATMUL, MATMUL), (BESIDE_ATTENTION, ATTENTION)):
            hidden = np.minimum(spent[:, beside:DATA:6], spent[:, work:DATA:6])
            spent[:, beside:DATA:6] -= hidden * max(1 - constants["tensor_overlap_cost"], 0)
        spent[:, ACCUMULATE] *= 1 - 1 / count  # the first gradients have nothing to be added to

        device = spent[:, :DATA] @ _WHEN[:DATA, :2]
        host = pace * demand.counts @ _host_us(lines, constants)
        self._waits = (device**_SHARPNESS + host**_SHARPNESS) ** (1 / _SHARPNESS) - device
        self._waits = np.maximum(self._waits, 0) * (host > 0)
        if demand.overlaps_data:
            self._hide_data(spent, device + self._waits)
        self._spent = spent

        times = spent @ _WHEN
        self.finish = by_rank(layout, times[:, 2]) + constants["step_us"] * pace
        times[:, :2] += self._waits
        times[:, 2] = spent[:, WEIGHT_GRADIENTS] * (layout.schedule == "zero_bubble")
        times[:, 1] -= times[:, 2]
        self.times = times * stragglers(constants, layout.dp * layout.tp * layout.cp)

    def _hide_data(self, spent: Array, passes: Array) -> None:
        """One unit has no compute to hide behind: the first to be gathered, the last reduced."""
        demand, layout = self.demand, self.demand.layout
        moved = by_rank(layout, spent[:, DATA : DATA + 4])
        units = by_rank(layout, demand.counts @ (demand.lines[:, DATA : DATA + 4, CALLS] > 0))
        if layout.sharded:  # a unit whose weights need no gathering is compute to hide behind too
            units = units.max(1, keepdims=True)
        # An interleaved rank takes pp micro-batches through a chunk before it needs the next.
        turns = min(layout.pp, demand.micro_batches) if layout.vpp > 1 else 1
        windows = by_rank(layout, passes)
        windows = np.hstack([windows, windows * turns])
        hidden = (1 - 1 / np.maximum(units, 1)) * np.minimum(1, windows / np.maximum(moved, 1e-9))
        exposed = 1 - hidden * max(1 - self.constants["overlap_cost"], 0)
        spent[:, DATA : DATA + 4] *= np.tile(exposed, (layout.vpp, 1))

    @property
    def bound_us(self) -> float:
        least = schedule.lower_bound(self.demand.layout, self.times, self.demand.micro_batches)
        return least + float(self.finish.max())

    @cached_property
    def total_us(self) -> float:
        pipeline = schedule.simulate(self.demand.layout, self.times, self.demand.micro_batches)
        return pipeline + float(self.finish.max())

    def parts_us(self) -> dict[str, float]:
        """Of the busiest rank. They add up to the total."""
        layout, rows = self.demand.layout, self._rows(self._spent)
        parts = {part: float(rows[chosen].sum()) for part, chosen in _PARTS.items()}
        busy = self.demand.micro_batches * by_rank(layout, self.times).sum(1).max()
        busy = float(busy + self.finish.max())
        parts["pipeline bubble"] = max(self.total_us - busy, 0.0) if layout.pp > 1 else 0.0
        waiting = busy - float(rows.sum())
        return parts | {WAITING: waiting if waiting > 1e-9 * busy else 0.0}

    @property
    def provenance(self) -> dict[str, float]:
        """Each one's share of the priced time."""
        return dict(zip(PROVENANCES, self._sources, strict=False))

    @property
    def uncertainty(self) -> float:
        """The standard deviation of the step's logarithm, on a cluster that nothing is known of."""
        priced = np.tensordot(self.demand.counts, self.demand.lines[:, :, :TIERS], 1)
        far = 1 - priced[:, :, 0] / np.maximum(priced.sum(2), 1e-30)
        network, waiting = self._rows(self._spent * far).sum(), self.parts_us()[WAITING]
        shares = 1, network / self.total_us, waiting / self.total_us, self._sources[-1]
        return hypot(*np.multiply(_ERRORS, shares))

    @property
    def range_s(self) -> tuple[float, float]:
        """A 90 % interval."""
        spread = exp(Z90 * self.uncertainty * self.constants["spread"])
        return self.total_us / 1e6 / spread, self.total_us / 1e6 * spread

    @cached_property
    def _sources(self) -> list[float]:
        """The provenances' shares, then the prices' relative uncertainty."""
        figures = np.tensordot(self.demand.counts, self.demand.lines[:, :, SOURCES : DOUBT + 1], 1)
        priced = np.maximum(figures[:, :, :-1].sum(2), 1e-30)
        totals = [
            self._rows(self._spent * each / priced).sum() for each in figures.transpose(2, 0, 1)
        ]
        return [float(each / sum(totals[:-1])) for each in totals]

    def _rows(self, spent: Array) -> Array:
        """One step's total of each row: the busiest rank's passes, and the longest finish."""
        layout = self.demand.layout
        ranks, busiest = by_rank(layout, spent), by_rank(layout, self.times).sum(1).argmax()
        passes = self.demand.micro_batches * ranks[busiest] * _WHEN[:, :2].sum(1)
        return passes + ranks[self.finish.argmax()] * _WHEN[:, 2]


def stragglers(constants: Constants, ranks: int) -> float:
    """Ranks that work in step go at the pace of the slowest, which falls with their number."""
    return 1 + constants["stragglers"] * log2(ranks)


_IS_TRAFFIC = np.isin(
    np.arange(ROWS),
    [*_PARTS["collectives in ops"], *_PARTS["pipeline sends"], *_PARTS["data-parallel traffic"]],
)
