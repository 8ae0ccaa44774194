"""Times from a datasheet alone, for ops and for collectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.device import Device
from harness.measure.record import Measurement
from harness.spec.schema import MeshSpec

NETWORK_HOP_US = 5.0  # assumed: InfiniBand through a switch, with NCCL's proxy thread
# Assumed: among more ranks of one NVLink domain, NCCL's trees and the switch's own reductions keep
# the hops to the logarithm of the ranks.
RING_RANKS = 8
# Assumed: one device's share of what the host's cores reach of their memory, be that a
# workstation's with two cards or a server's with eight.
_HOST_MEMORY_GB_PER_S = 35.0
_TENSOR_RATES = {"bf16": 1, "fp16": 1, "fp8": 2, "int8": 2, "tf32": 0.5}  # of the 16-bit rate


class Group(NamedTuple):
    """The ranks of one collective: how many there are, and the distance between neighbours."""

    ranks: int
    stride: int


@dataclass(frozen=True)
class Cluster:
    device: Device
    devices: int
    node_size: int  # the devices on one fast fabric: a host, or the part of a rack that a job uses
    inter_node_gbps: float  # of all those together
    topology: str = "switched"
    columns: int = 1  # of a 2-D mesh or torus

    @classmethod
    def of(cls, mesh: MeshSpec, device: Device) -> "Cluster":
        size = mesh.domain_size(device.nvlink_domain)
        network_gbps = mesh.network_gbps(device.nic_gbps) * size / mesh.node_size
        return cls(device, mesh.devices, size, network_gbps, mesh.topology, mesh.columns)

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of the device grid. A ring is one row."""
        columns = self.devices if self.topology == "ring" else self.columns
        return max(1, self.devices // columns), columns

    def in_node(self, group: Group) -> int:
        """How many of the group's ranks share a node, for the group that is worst placed."""
        span = group.ranks * group.stride
        if self.devices <= self.node_size or self.node_size % span == 0:
            return group.ranks
        return max(1, min(group.ranks - 1, self.node_size // group.stride))


def peak_rates(device: Device, op: Measurement) -> tuple[float, float]:
    """The device's peak FLOPs and bytes in a microsecond, for this op's dtype and category."""
    # Torch lets cuDNN use TF32 for fp32, but not cuBLAS.
    dtype = "tf32" if op.dtype == "fp32" and op.category == "conv" else op.dtype
    dtype = dtype.removesuffix("_block")
    tflops = device.tflops * _TENSOR_RATES[dtype] if dtype in _TENSOR_RATES else device.fp32_tflops
    if dtype == "fp8" and device.fp8_tflops:
        tflops = device.fp8_tflops
    # A transfer's bytes count both ends.
    off_device = {"transfer": 2 * device.host_gb_per_s, "host": _HOST_MEMORY_GB_PER_S}
    rate = off_device.get(op.category) if device.gpu else None
    return tflops * 1e6, (rate or device.memory_gb_per_s) * 1e3


class Route(NamedTuple):
    """A collective's hops and time per byte of its whole buffer, on the links and the network."""

    link_hops: NDArray[np.float64]
    network_hops: NDArray[np.float64]
    link_us_per_byte: NDArray[np.float64]
    network_us_per_byte: NDArray[np.float64]


def route(cluster: Cluster, kind: NDArray, ranks: NDArray, near: NDArray) -> Route:
    """Route collectives as a ring within a node and a tree between nodes, at datasheet rates.

    `near` of the `ranks` share a node.
    """
    send, direct = kind == "send_recv", kind == "all_to_all"
    rounds = 1 + (kind == "all_reduce")
    whole = send | (kind == "broadcast") | (kind == "reduce")
    sent = np.where(whole, 1, rounds * (ranks - 1) / ranks)
    # All of a node's devices send at once, so each has an equal share of its network. A ring
    # leaves the node once, and can use the shares of all its members; a direct send cannot.
    leaving = np.where(send, sent, np.where(direct, (ranks - near) / ranks, sent / near))
    across = near < ranks
    hops = np.minimum(near - 1, (RING_RANKS - 1) * np.log2(near) / np.log2(RING_RANKS))
    return Route(
        np.where(send | direct, 1, rounds * hops),
        np.where(send, across, rounds * np.ceil(np.log2(np.ceil(ranks / near)))),
        sent * (near > 1) / (cluster.device.link_gb_per_s * 1e3),
        leaving * across / (cluster.inter_node_gbps / 8 / cluster.node_size * 1e3),
    )


def roofline_us(cluster: Cluster, ops: Sequence[Measurement]) -> list[float]:
    """Each op's time at the datasheet's rates. `ops` are all collectives, or none is."""
    if ops[0].shape.kind != "collective":
        return [max(_bounds_us(cluster.device, op)) for op in ops]
    ranks, per_node, size = np.array([op.shape.sizes for op in ops], float).T
    path = route(cluster, np.array([op.shape.name for op in ops]), ranks, per_node)
    latency = path.link_hops * cluster.device.link_latency_us + path.network_hops * NETWORK_HOP_US
    return (latency + size * np.maximum(path.link_us_per_byte, path.network_us_per_byte)).tolist()


def arithmetic_share(device: Device, op: Measurement) -> float:
    """The share of the op's roofline time that its arithmetic takes: 1 if it is compute-bound."""
    arithmetic_us, memory_us = _bounds_us(device, op)
    return arithmetic_us and arithmetic_us / max(arithmetic_us, memory_us)


def _bounds_us(device: Device, op: Measurement) -> tuple[float, float]:
    flops_per_us, bytes_per_us = peak_rates(device, op)
    return op.flops / flops_per_us, op.bytes / bytes_per_us
