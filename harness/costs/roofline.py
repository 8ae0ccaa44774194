"""Times from a datasheet alone, for ops and for collectives."""

from dataclasses import dataclass
from math import ceil, log2
from typing import NamedTuple

from harness.costs.device import Device
from harness.measure.record import Measurement


@dataclass(frozen=True)
class Profile:
    """The shares of its datasheet rates that a device reaches, and its fixed costs."""

    matmul: float = 1.0
    attention: float = 1.0
    memory: float = 1.0
    link: float = 1.0
    network: float = 1.0
    kernel_us: float = 0.0
    collective_us: float = 0.0
    uncertainty: float = 0.5  # the standard deviation of the logarithm of a time


DATASHEET = Profile()
# Typical medians over large shapes on A100, H100, H200 and B200, in the public measurements that
# docs/costs.md credits. The network's share is assumed.
TYPICAL_GPU = Profile(0.73, 0.53, 0.78, 0.65, 0.85, 3.0, 5.0, uncertainty=0.2)
_NETWORK_HOP_US = 5.0  # assumed: InfiniBand through a switch, with NCCL's proxy thread


def op_time_us(device: Device, profile: Profile, work: Measurement) -> float:
    category, dtype = work.category, work.dtype
    peak = device.tflops if dtype in ("bf16", "fp16") else device.fp32_tflops
    share = profile.attention if category == "attention" else profile.matmul
    rate = device.memory_gb_per_s * profile.memory
    if category == "transfer":
        rate = 2 * 25.0  # PCIe 4.0 x16 as reached; `bytes` counts both ends
    busy_us = max(work.flops / (peak * share * 1e6), work.bytes / (rate * 1e3))
    return profile.kernel_us + busy_us if busy_us else 0.0


class Group(NamedTuple):
    """The ranks of one collective: so many, so far apart."""

    ranks: int
    stride: int


@dataclass(frozen=True)
class Cluster:
    device: Device
    devices: int
    node_size: int
    inter_node_gbps: float

    def in_node(self, group: Group) -> int:
        """How many of the group's ranks share a node, for the group that is worst placed."""
        span = group.ranks * group.stride
        if self.devices <= self.node_size or self.node_size % span == 0:
            return group.ranks
        return max(1, min(group.ranks - 1, self.node_size // group.stride))


def collective_time_us(
    cluster: Cluster, profile: Profile, kind: str, group: Group, size: float
) -> float:
    """A ring's latency and bandwidth terms. `size` is the whole buffer, in bytes."""
    ranks, near, device = group.ranks, cluster.in_node(group), cluster.device
    if ranks == 1:
        return 0.0
    gb_per_s = device.link_gb_per_s * profile.link
    latency_us = (near - 1) * device.link_latency_us
    if near < ranks:
        # All of a node's devices send at once, so each has an equal share of its network. A ring
        # leaves the node once, and can use the shares of all its members; a direct send cannot.
        own = cluster.inter_node_gbps / 8 / cluster.node_size * profile.network
        leaving = {"send_recv": 1, "all_to_all": (ranks - near) / (ranks - 1)}.get(kind, 1 / near)
        gb_per_s = min(gb_per_s, own / leaving)
        latency_us += ceil(log2(ceil(ranks / near))) * _NETWORK_HOP_US  # a tree between nodes
    if kind == "send_recv":
        return profile.collective_us + device.link_latency_us + size / (gb_per_s * 1e3)
    rounds = 2 if kind == "all_reduce" else 1
    ring_us = latency_us + size * (ranks - 1) / ranks / (gb_per_s * 1e3)
    return profile.collective_us + rounds * ring_us
