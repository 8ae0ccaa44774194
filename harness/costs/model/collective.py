"""The collectives' law: latency and bandwidth on each tier, under the faster of two protocols."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from harness.costs.model.law import Law, Level, Prior, Terms, Values
from harness.costs.model.ops import Array, Ops, Variant
from harness.costs.roofline import NETWORK_HOP_US, RING_RANKS, route


def _terms(values: Values, ops: Ops) -> Terms:
    ranks, per_node, size = ops.sizes
    device = ops.cluster.device
    path = route(
        ops.cluster, ops.by_op([variant.name for variant in ops.variants]), ranks, per_node
    )
    latency = values["launch_us"] + path.link_hops * device.link_latency_us * values["link_hop"]
    latency = latency + path.network_hops * NETWORK_HOP_US * values["network_hop"]
    link_us = size * path.link_us_per_byte / values["link"]
    wire_us = np.maximum(link_us, size * path.network_us_per_byte / values["network"])
    # Small messages carry their flags inline, which costs bandwidth. Large ones pay for a
    # handshake instead, and reach the full rate only once there are enough chunks to pipeline.
    inline = wire_us * (1 + values["inline"])
    chunked = wire_us + values["handshake_us"] + values["filling"] * np.sqrt(link_us)
    busy = (inline**-4 + chunked**-4) ** -0.25

    def features() -> list[Array]:
        return [
            np.log(latency + busy),
            *np.log([size, per_node, ranks / per_node]),
            1.0 * (per_node < ranks),
        ]

    return Terms(latency, busy, features)


def _tier(variant: Variant) -> str:
    ranks, per_node = map(int, variant.place.split("/"))
    return "network" if per_node < ranks else "node"


def as_largest_measured(ops: Ops, labels: Iterable[str]) -> Ops:
    """Give groups in one NVLink domain the factors of the largest measured one, if they are larger.

    NCCL's share of the link rises with the ranks until it uses all its channels. So the largest
    group says more of a rack than the mean of all groups does. `labels` are those of a fit.
    """
    places = (label.split()[-1].split("/") for label in labels if label.startswith("1 "))
    most = max((int(place[0]) for place in places if place[0] == place[-1]), default=0)

    def capped(variant: Variant) -> Variant:
        beyond = _tier(variant) == "node" and int(variant.place.split("/")[0]) > most >= RING_RANKS
        return variant._replace(place=f"{most}/{most}") if beyond else variant

    return replace(ops, variants=tuple(map(capped, ops.variants)))


COLLECTIVE = Law(
    _terms,
    {
        "launch_us": Prior(7.0, 0.7),
        "link_hop": Prior(0.8, 0.7),
        "network_hop": Prior(1.0, 1.0),
        "link": Prior(0.78, 0.3),
        "network": Prior(0.85, 0.7),
        "inline": Prior(2.0, 0.7),
        "handshake_us": Prior(10.0, 1.0),
        "filling": Prior(2.0, 1.0),
    },
    (
        Level(lambda variant: (variant.name, _tier(variant)), 0.15),
        Level(lambda variant: (variant.place,), 0.1),
        Level(lambda variant: (variant.group,), 0.1),
    ),
    family=_tier,
    lengths=(5, 4, 5, 4, 0.2),
    error=0.35,
    drift=0.15,
)
