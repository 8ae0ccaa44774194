"""The constants that join benchmarks of single ops to real training.

Each has a usual value, and is multiplied by a factor for each scope that a run lies in: all runs,
its GPU's architecture, its trainer, its fabric. `fitted.toml` holds the shipped factors.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tomli

from harness.costs.prices import Prices
from harness.spec.schema import Spec

FITTED = Path(__file__).with_name("fitted.toml")
Factors = Mapping[str, Mapping[str, float]]  # by scope, then by constant


class Constant(NamedTuple):
    usual: float  # on a GPU
    neutral: float  # on a CPU, whose measured times hold its host's, and with no profile
    scopes: Mapping[str, float]  # that it may vary by, each with the prior's spread of the log
    meaning: str


CONSTANTS = {
    "matmul": Constant(
        1.1,
        1,
        {"all": 0.1, "architecture": 0.15, "device": 0.03},
        "a product's time under sustained load, over its time in a burst",
    ),
    "attention": Constant(
        1, 1, {"kernel": 0.3}, "the trainer's attention kernel, over the one that was timed"
    ),
    "pointwise": Constant(
        1, 1, {"framework": 0.4}, "the trainer's time in other ops, over that of the graph's"
    ),
    "optimizer": Constant(
        1.3,
        1,
        {"all": 0.3, "framework": 0.5},
        "the update with its clipping and copies, over the fused update",
    ),
    "launch_us": Constant(15, 0, {"all": 0.5, "framework": 0.7}, "the host's time for one op"),
    "step_us": Constant(5000, 0, {"all": 1, "framework": 1}, "the host's time between two steps"),
    "link": Constant(1.1, 1, {"all": 0.2}, "traffic within a node, over its benchmark"),
    "sync_us": Constant(15, 0, {"all": 1}, "a collective's wait for its last rank"),
    "overlap_cost": Constant(
        0.15, 0.15, {"all": 0.5}, "what hidden data-parallel traffic costs the compute beside it"
    ),
    "tensor_overlap_cost": Constant(
        0.35, 0.35, {"all": 0.5}, "the same for hidden tensor- and context-parallel traffic"
    ),
    "stragglers": Constant(
        0.004, 0, {"all": 1}, "the slowdown for each doubling of the ranks that work in step"
    ),
    "network": Constant(1, 1, {"fabric": 0.7}, "traffic between few nodes, over its price"),
    "network_knee": Constant(1024, 1e9, {"fabric": 3}, "the nodes at which that has doubled"),
    "network_fall": Constant(1, 1, {"fabric": 0.4}, "the power of the nodes that it grows with"),
    "allocator": Constant(0.04, 0.04, {}, "what the allocator reserves beyond what is in use"),
}

# A kernel's time over that of the one that the architecture's profile was fitted to. From the
# FlashAttention-2 and -3 papers and NVIDIA's cuDNN benchmarks, forward and backward together.
_KERNELS = {
    "hopper": {"flash1": 3.0, "flash2": 1.7},
    "blackwell": {"flash1": 5.5, "flash2": 3.0},
}


@cache
def shipped_factors() -> Factors:
    return tomli.loads(FITTED.read_text(encoding="utf-8"))


class Setting(NamedTuple):
    """Where a run lies, and what its constants are before any factor."""

    scopes: Mapping[str, str]  # of each kind
    base: Mapping[str, float]
    fixed: frozenset[str]  # constants that the user's own measurements stand in for

    def factors(self) -> Iterable[tuple[str, str, float]]:
        """The shipped factors that bear on it: scope, constant, and the prior's spread."""
        for name, constant in CONSTANTS.items():
            for kind, spread in constant.scopes.items():
                if kind in self.scopes and name not in self.fixed:
                    yield self.scopes[kind], name, spread

    def constants(self, factors: Factors) -> dict[str, float]:
        found = dict(self.base)
        for scope, name, _ in self.factors():
            found[name] *= factors.get(scope, {}).get(name, 1)
        return found


def setting_of(spec: Spec, prices: Prices) -> Setting:
    device, kernel = prices.cluster.device, spec.train.attention
    kinds = {row.shape.kind for row in prices.rows.values() if row.time_us}
    ratios = {"flash1": 1.8} | _KERNELS.get(device.architecture, {})
    ratio = ratios.get(kernel or "", 1)
    if kernel not in (None, "unfused") and "attention" in kinds:  # torch's own is flash2
        ratio /= ratios.get("flash2", 1)
    if not (device.gpu and prices.profile):
        neutral = {name: each.neutral for name, each in CONSTANTS.items()}
        return Setting({}, neutral | {"attention": ratio}, frozenset())
    names = {
        "architecture": device.architecture,
        "device": device.name,
        "kernel": f"{kernel or 'best'} on {device.architecture}",
        "framework": spec.framework.like or spec.framework.name,
        "fabric": spec.mesh.fabric,
    }
    scopes = {"all": "all"} | {kind: f"{kind} {name}" for kind, name in names.items() if name}
    own = {"matmul": 1.0} if "sustained" in kinds else {}
    own |= {"attention": ratio} if "attention" in kinds else {}
    usual = {name: each.usual for name, each in CONSTANTS.items()}
    return Setting(scopes, usual | {"attention": ratio} | own, frozenset(own))
