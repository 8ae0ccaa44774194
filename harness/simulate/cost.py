"""The cost of one op or collective, and a collective's time in training. This imports no torch."""

from math import ceil, log2
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from harness.costs.cost_model import PROVENANCES, CostModel, Estimate
from harness.costs.model.ops import Array
from harness.costs.roofline import Group
from harness.simulate.constants import Constants

if TYPE_CHECKING:
    from harness.simulate.estimate import Estimates

_MOST_DOUBLINGS = 11  # of one node, beyond which a collective gets no slower


class Cost(NamedTuple):
    """Of one op or collective, as a benchmark would time it."""

    time_us: float
    provenance: float = 0  # its index in PROVENANCES
    uncertainty: float = 0  # the standard deviation of the time's logarithm
    launches: float = 0  # the host's time, in eager ops
    nodes: float = 1  # that a collective spans, rounded up to a power of two
    ranks: float = 0  # of a collective
    hops: float = 0  # between nodes, one after another
    groups: float = 0  # of a grouped GEMM


def communication_us(cost: "Cost | Estimates", constants: Constants) -> Array:
    """A collective's time in training: its fabric's curve, its wait for the last rank, its hops."""
    network = constants["network"] * (1 + cost.nodes / constants["network_knee"])
    link = constants["link"] * constants["pcie"]
    transfer_us = cost.time_us * np.where(cost.nodes > 1, network, link)
    waits_us = cost.launches * constants["sync_us"] + cost.hops * constants["hop_us"]
    return constants["pace"] * (transfer_us + waits_us)


def communication_cost(cost_model: CostModel, kind: str, group: Group, estimate: Estimate) -> Cost:
    time_us, provenance, uncertainty = estimate
    nodes = group.ranks / cost_model.cluster.in_node(group)
    doublings = min(ceil(log2(nodes)), 1 if kind == "send_recv" else _MOST_DOUBLINGS)
    ring = group.ranks - 1
    hops = {"all_gather": ring, "reduce_scatter": ring, "all_reduce": 2 * log2(group.ranks)}
    return Cost(
        time_us,
        PROVENANCES.index(provenance),
        uncertainty,
        launches=group.ranks > 1,
        nodes=2**doublings,
        ranks=group.ranks if group.ranks > 1 else 0,
        hops=hops.get(kind, 1) if doublings else 0,
    )
