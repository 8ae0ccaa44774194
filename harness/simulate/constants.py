"""The constants that join benchmarks of single ops to real training.

Each has a usual value, and is multiplied by a factor for each scope that a run lies in: all runs,
its GPU's architecture, its trainer, its fabric. `fitted.toml` holds the shipped factors, and the
cost table those that were learnt from the user's own runs.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tomli

from harness.costs.attention_kernels import kernel_ratio
from harness.costs.cost_model import CostModel
from harness.costs.rows import CORRECTION
from harness.spec.schema import Spec

FITTED = Path(__file__).with_name("fitted.toml")
Factors = Mapping[str, Mapping[str, float]]  # by scope, then by constant
Constants = Mapping[str, float]
Unknown = tuple[str, str, float]  # a factor's scope and constant, and its prior's spread


class Constant(NamedTuple):
    usual: float  # on a GPU
    neutral: float  # on a CPU, whose measured times hold its host's, and with no profile
    scopes: Mapping[str, float]  # that it may vary by, each with the prior's spread of the log


TIME = {
    # A product's time under sustained load, over its time in a burst.
    "matmul": Constant(1.1, 1, {"architecture": 0.15}),
    # The trainer's attention kernel, over the one that the profile was fitted to.
    "attention": Constant(1, 1, {"kernel": 0.3}),
    # The trainer's time in other ops, over that of the graph's.
    "pointwise": Constant(1.2, 1, {"all": 0.2, "framework": 0.4}),
    # Accumulating, clipping and updating, over a fused update.
    "optimizer": Constant(1.3, 1, {"all": 0.3, "framework": 0.4}),
    # The host's time for one op, and between two steps.
    "launch_us": Constant(25, 0, {"framework": 0.8}),
    "step_us": Constant(5000, 0, {"all": 0.7, "framework": 1}),
    # Traffic within a node, over its benchmark, and a collective's wait for its last rank.
    "link": Constant(1.1, 1, {"all": 0.15, "framework": 0.15}),
    "sync_us": Constant(15, 0, {"all": 0.5}),
    # What hidden traffic costs the compute beside it, as a share of its own time.
    "overlap_cost": Constant(0.2, 0.15, {"all": 0.5}),
    "tensor_overlap_cost": Constant(0.35, 0.35, {"all": 0.5}),
    # The slowdown for each doubling of the ranks that work in step.
    "stragglers": Constant(0.005, 0, {"all": 0.2, "fabric": 0.3}),
    # A fabric's curve. Traffic between nodes takes `network` times its price, and twice that at
    # `network_knee` nodes. A ring pays `hop_us` at each rank.
    "network": Constant(1, 1, {"fabric": 0.7}),
    "network_knee": Constant(256, 1e9, {"fabric": 2}),
    "hop_us": Constant(3, 0, {"fabric": 1.5}),
    # While NCCL's proxy threads carry a pipeline between nodes, they may starve the ranks of
    # cores. The host then loses this for each rank of each collective.
    "stall_us": Constant(2, 0, {"fabric": 2.5}),
    # Whatever else makes one cluster slower than another.
    "pace": Constant(1, 1, {"cluster": 0.3}),
}
MEMORY = {
    # What the allocator reserves unused: a share of the activations, and a fixed part.
    "allocator": Constant(0.08, 0.08, {"framework": 0.3}),
    "allocator_gib": Constant(0.2, 0, {"all": 0.5}),
    # Of the tensors that sp gathers again in backward, the share that stays reserved.
    "held_gathers": Constant(0.02, 0, {"framework": 2.5}),
    # ZeRO-1's buffers for the update, as a share of the weights that other ranks update.
    "zero_buffers": Constant(0.02, 0, {"framework": 2.5}),
    # What the device holds outside the allocator: the CUDA context, NCCL's buffers.
    "context_gib": Constant(2.5, 0, {"framework": 1}),
}
# How wide the interval is, over what `Step.uncertainty` says.
CONSTANTS = TIME | MEMORY | {"spread": Constant(1, 1, {"fabric": 1})}

# A rank's own cores copy and sum its traffic, so none is hidden. Torch reserves no memory there.
_ON_A_CPU = {"overlap_cost": 1, "tensor_overlap_cost": 1, "allocator": 0}


# A call of one of our Triton kernels takes the host so many times `launch_us`: about 50 µs, which
# is the mean over the kernels and passes of benchmarks/kernel_launch.py.
TRITON_LAUNCHES = 2
# `verify` trains as `other` does, so that one's slack is observed: benchmarks/verify_memory.py.
_OWN_SLACK = 0.02


@cache
def shipped_factors() -> Factors:
    return tomli.loads(FITTED.read_text(encoding="utf-8"))


class Conditions(NamedTuple):
    """Where a run lies, and what its constants are before any factor."""

    base: Constants
    shipped: tuple[Unknown, ...]
    own: tuple[Unknown, ...]  # which `predict --fit` learns
    known: Factors

    def constants(self, factors: Factors | None = None) -> dict[str, float]:
        found, factors = dict(self.base), self.known if factors is None else factors
        for scope, name, _ in (*self.shipped, *self.own):
            if scope in factors:
                found[name] *= factors[scope].get(name, 1)
        return found

    @property
    def corrected(self) -> bool:
        return any(scope in self.known for scope, _, _ in self.own)


def conditions_of(spec: Spec, prices: CostModel, source: str = "") -> Conditions:
    """A published run that names no fabric ran on that of its `source`."""
    device, kernel = prices.cluster.device, spec.train.attention
    known = {scope: dict(each) for scope, each in shipped_factors().items()}
    for row in prices.rows.values():
        if row.shape.kind == CORRECTION:
            known.setdefault(row.note, {})[row.shape.name] = row.scale
    ratio = kernel_ratio(device.architecture, kernel or "")
    own = tuple(_own_unknowns(spec))
    if not (device.gpu and prices.profile):
        neutral = {name: each.neutral for name, each in CONSTANTS.items()}
        neutral |= {} if device.gpu else _ON_A_CPU
        return Conditions(neutral | {"attention": ratio}, (), own, known)
    names = {
        "architecture": device.architecture,
        "kernel": f"{kernel or 'best'} on {device.architecture}",
        "framework": spec.framework.like or spec.framework.name,
        "fabric": spec.mesh.fabric or source,
    }
    scopes = {"all": "all"} | {kind: f"{kind} {name}" for kind, name in names.items() if name}
    fixed = {"matmul": 1.0} if prices.knows_slowdown else {}  # which is in the prices
    if names["framework"] == "other":  # no trainer, so no data loader or logging between steps
        fixed["step_us"] = 0
        fixed["allocator"] = _OWN_SLACK
    if not device.architecture:  # a declared device need have no CUDA context, nor torch's pools
        fixed |= {"allocator_gib": 0, "context_gib": 0}
    shipped = tuple(
        (scopes[kind], name, spread)
        for name, constant in CONSTANTS.items()
        for kind, spread in constant.scopes.items()
        if kind in scopes and name not in fixed
    )
    usual = {name: each.usual for name, each in CONSTANTS.items()}
    return Conditions(usual | {"attention": ratio} | fixed, shipped, own, known)


def _own_unknowns(spec: Spec) -> Iterator[Unknown]:
    """What depends on the trainer is learnt for that trainer alone."""
    cluster = f"own fabric {spec.mesh.fabric!r}" if spec.mesh.fabric else "own cluster"
    for name, constant in CONSTANTS.items():
        trainer = constant.scopes.keys() & {"framework", "kernel"}
        scope = f"{cluster} under {spec.framework.name}" if trainer else cluster
        # The shipped factors tell much of a trainer or a GPU, but nothing of another's cluster.
        unseen = constant.scopes.keys() & {"fabric", "cluster"}
        yield scope, name, max(constant.scopes.values()) * (1 if unseen else 0.5)
