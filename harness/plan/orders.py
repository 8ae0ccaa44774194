"""The ways that the parallel axes can lie on a cluster's devices."""

from collections.abc import Mapping

from harness.costs.roofline import Cluster

DEFAULT = ("tp", "cp", "dp", "pp")


def orders(cluster: Cluster, degrees: Mapping[str, int]) -> list[tuple[str, ...]]:
    """Innermost first. The default leads, and the rest are those that would be priced apart."""
    return [DEFAULT]
