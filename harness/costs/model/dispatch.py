"""The law for a token dispatcher, such as DeepEP: one dispatch, or one combine.

A token goes once to each NVLink domain that holds one of its experts, and from there once to each
such rank. One kernel does both, so the slowest of its SMs, the link and the network sets the time.
"""

from dataclasses import replace

import numpy as np

from harness.costs.device import Device
from harness.costs.model.law import Law, Level, Prior, Terms, Values, overlapped, processors
from harness.costs.model.ops import Array, Ops, Variant


def usual_sms(dispatcher: str, device: Device) -> int:
    """The SMs that trainers usually give a dispatcher. The rest are left to what overlaps it."""
    if dispatcher == "deepep":
        return 20
    return 32 if device.nvlink_domain else 16  # as in HybridEP's benchmarks on GB200 and on B200


def _reached(places: Array, top_k: Array) -> Array:
    """How many of so many ranks, or domains, hold one of a token's uniformly chosen experts."""
    return places * (1 - (1 - 1 / places) ** top_k)


def _terms(values: Values, ops: Ops) -> Terms:
    ranks, per_domain, tokens, _, top_k, _ = ops.sizes
    sms = np.where(ops.last_size > 0, ops.last_size, processors(ops)[0])
    cluster, domains, token_bytes = ops.cluster, ranks / per_domain, ops.bytes / tokens
    combine = ops.by_op([variant.direction == "combine" for variant in ops.variants])
    copies, across = tokens * _reached(ranks, top_k), 1.0 * (domains > 1)
    # An SM has a least time for a copy, however short. Combine also adds the copies up, and
    # across domains some of the SMs only forward.
    stream_ns = token_bytes / np.where(combine, values["combine_gb_per_s"], values["sm_gb_per_s"])
    least_ns = np.where(combine, values["combine_ns"], values["copy_ns"])
    copy_us = overlapped(stream_ns, least_ns, values["copy_overlap"]) / 1e3
    sm_us = (copies + tokens * values["reading"]) * copy_us / sms
    sm_us = sm_us * (1 + values["forwarding"] * across)
    link_us = copies * (1 - 1 / per_domain) * token_bytes / (cluster.device.link_gb_per_s * 1e3)
    remote = tokens * _reached(domains, top_k) * (1 - 1 / domains)
    network_us = remote * token_bytes / (cluster.inter_node_gbps / 8 / cluster.node_size * 1e3)
    wire_us = overlapped(
        link_us / values["link"], network_us / values["network"], values["overlap"]
    )
    busy = overlapped(sm_us, wire_us, values["overlap"])
    latency = values["launch_us"] + values["network_us"] * across

    def features() -> list[Array]:
        sizes = [tokens, token_bytes, copies / tokens, sms, per_domain, domains]
        return [*np.log(sizes), sm_us / (sm_us + wire_us), across]

    return Terms(latency, busy, features)


def _tier(variant: Variant) -> str:
    return variant.place


# Near DeepEP's measurements on Hopper. Any other dispatcher starts from these too.
DISPATCH = Law(
    _terms,
    {
        "launch_us": Prior(50.0, 0.7),
        "network_us": Prior(100.0, 0.7),
        "sm_gb_per_s": Prior(30.0, 0.5),
        "combine_gb_per_s": Prior(25.0, 0.5),
        "copy_ns": Prior(150.0, 0.7),
        "combine_ns": Prior(150.0, 0.7),
        "copy_overlap": Prior(1.0, 0.7),
        "reading": Prior(0.5, 1.0),
        "forwarding": Prior(0.8, 0.5),
        "link": Prior(0.75, 0.2),
        "network": Prior(0.9, 0.5),
        "overlap": Prior(4.0, 0.5),
    },
    (Level(lambda variant: (variant.group,), 0.1),),
    family=_tier,
    lengths=(6, 3, 3, 3, 3, 2, 1.5, 0.1),
    error=0.3,
    drift=0.08,
)

# No rows of HybridEP's are public. These give the bandwidths that its authors publish for its torch
# API (DeepEP's hybrid-ep branch, 94a9f8f), which copies through a buffer and so loses some link.
HYBRID_EP = replace(
    DISPATCH,
    priors={
        **DISPATCH.priors,
        "sm_gb_per_s": Prior(55.0, 0.5),
        "combine_gb_per_s": Prior(55.0, 0.5),
        "copy_ns": Prior(75.0, 0.7),
        "combine_ns": Prior(75.0, 0.7),
        "link": Prior(0.6, 0.2),
        "network": Prior(0.77, 0.5),
    },
)
