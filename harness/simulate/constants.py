"""The constants that join benchmarks of single ops to real training.

Each has a usual value, and is multiplied by a factor for each scope that a run lies in: all runs,
its GPU's architecture, its trainer, its fabric. `fitted.toml` holds the shipped factors, and the
cost table those that were learnt from the user's own runs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import tomli

from harness.costs.attention_kernels import kernel_ratio
from harness.costs.cost_model import CostModel
from harness.costs.device import shipped
from harness.costs.rows import CORRECTION
from harness.simulate.track_record import job_kind
from harness.spec.schema import Spec

if TYPE_CHECKING:  # `dry-run` needs the constants, and no torch
    from harness.graph.graph import Graph

FITTED = Path(__file__).with_name("fitted.toml")
# A correction is a factor on the shipped fit that it was learnt over, so it is stored with that
# fit's number. A release that refits keeps its old factors as fitted_N.toml, and counts up.
FIT_NUMBER, FIT_NUMBER_KEY = 2, ("own fit", "number")
_SINCE_FIT_1 = (
    "dispatch_network",
    "routing_us",
    "expert_launch_us",
    "readback_us",
    "dispatch_overlap_cost",
    "pcie",
)
Factors = Mapping[str, Mapping[str, float]]  # by scope, then by constant
Constants = Mapping[str, float]
Unknown = tuple[str, str, float]  # a factor's scope and constant, and its prior's spread


class Constant(NamedTuple):
    """A constant's values before fitting, and the scopes in which a factor may scale it."""

    usual: float  # on a GPU
    neutral: float  # on a CPU, whose measured times hold its host's, and with no profile
    scopes: Mapping[str, float]  # that it may vary by, each with the prior's spread of the log


TIME = {
    # A matmul's time under sustained load, over its time in a burst. That depends on the power
    # limit and the cooling, and so more on the host than on the device, whose profile is measured.
    "matmul": Constant(1.1, 1, {"architecture": 0.06, "device": 0.04, "host": 0.15}),
    # The trainer's attention kernel, over the one that the profile was fitted to.
    "attention": Constant(1, 1, {"kernel": 0.2, "fabric": 0.3}),
    # The trainer's time in other ops, over that of the graph's. PEFT's adapters add casts.
    "pointwise": Constant(1.2, 1, {"all": 0.2, "framework": 0.4, "adapters": 0.4}),
    # Accumulating, clipping and updating, over a fused update.
    "optimizer": Constant(1.3, 1, {"all": 0.3, "framework": 0.4}),
    # The host's time for one op, and between two steps.
    "launch_us": Constant(25, 0, {"framework": 0.8, "host": 0.3}),
    "module_us": Constant(150, 0, {"framework": 0.5, "host": 0.3}),  # see `calls_modules`
    "step_us": Constant(5000, 0, {"all": 0.7, "framework": 1}),
    # The host's time in a pass through a layer's router and dispatcher, which are dozens of small
    # ops; for each expert's GEMM; and to get ahead of the device again after reading token counts.
    "routing_us": Constant(1000, 0, {"framework": 0.8, "host": 0.4}),
    "expert_launch_us": Constant(10, 0, {"all": 0.3}),
    "readback_us": Constant(300, 0, {"all": 0.8}),
    # Communication within a node, over its benchmark, and a collective's wait for its last rank.
    "link": Constant(1.1, 1, {"all": 0.15, "framework": 0.15}),
    # The same again over PCIe, where one host's slots and bridges may be ten times another's.
    "pcie": Constant(1, 1, {"host": 1}),
    "sync_us": Constant(15, 0, {"all": 0.5}),
    # What overlapped communication costs the compute beside it, as a share of its own time.
    "overlap_cost": Constant(0.2, 0.15, {"all": 0.3, "framework": 0.5}),
    "tensor_overlap_cost": Constant(0.35, 0.35, {"all": 0.5}),
    "dispatch_overlap_cost": Constant(0.35, 0.35, {"all": 0.5}),
    # The slowdown for each doubling of the ranks that work in lockstep.
    "stragglers": Constant(0.005, 0, {"all": 0.2, "fabric": 0.3}),
    # A fabric's curve. Communication between nodes takes `network` times its estimate, and twice
    # that at `network_knee` nodes. A ring pays `hop_us` at each rank.
    "network": Constant(1, 1, {"all": 0.4, "fabric": 0.7}),
    "network_knee": Constant(256, 1e9, {"all": 1, "fabric": 2}),
    "hop_us": Constant(3, 0, {"all": 0.5, "fabric": 1.5}),
    # The same again for tokens on their way to experts, which cross rails that a ring does not.
    "dispatch_network": Constant(1, 1, {"all": 0.3, "fabric": 0.6}),
    # While NCCL's proxy threads carry a pipeline between nodes, they may starve the ranks of
    # cores. The host then loses this for each rank of each collective.
    "stall_us": Constant(2, 0, {"fabric": 2.5}),
    # Whatever else makes one cluster slower than another.
    "pace": Constant(1, 1, {"cluster": 0.3}),
}
MEMORY = {
    # What the allocator reserves unused: a share of what forward and backward hold, a share of
    # the largest tensor of that, and a fixed part.
    "allocator": Constant(0.04, 0.04, {"framework": 0.3}),
    "largest_hole": Constant(0.8, 0.8, {"framework": 0.3}),
    "allocator_gib": Constant(0.2, 0, {"all": 0.5}),
    # Of the tensors that sp gathers again in backward, the share that stays reserved; and ZeRO-1's
    # buffers, as a share of the weights that other ranks update. Each is 1 for a trainer that has
    # the habit.
    "held_gathers": Constant(0.02, 0, {"framework": 2.5}),
    "zero_buffers": Constant(0.02, 0, {"framework": 2.5}),
    # What the device holds outside the allocator: the CUDA context, NCCL's buffers. Those depend
    # on a cluster's links and its NCCL's settings.
    "context_gib": Constant(2.5, 0, {"fabric": 1}),
}
# How wide the interval is, over what the estimates' own uncertainty gives.
CONSTANTS = TIME | MEMORY | {"spread": Constant(1, 1, {"kind": 1, "fabric": 1})}

# These follow from the dry GPU and the trainers' habits. Only `predict --fit` changes them.
_OBSERVED = ("allocator", "largest_hole", "allocator_gib", "held_gathers", "zero_buffers")

# On a CPU, a rank's own cores copy and sum what it communicates, so nothing overlaps. Torch
# reserves no memory there.
_ON_A_CPU = {
    "overlap_cost": 1,
    "tensor_overlap_cost": 1,
    "dispatch_overlap_cost": 1,
    "allocator": 0,
    "largest_hole": 0,
}


# A call of one of our Triton kernels takes the host so many times `launch_us`: about 50 µs, which
# is the mean over the kernels and passes of benchmarks/kernel_launch.py.
TRITON_LAUNCHES = 2
# `verify` trains as `other` does, so the allocator's unused share under `other` is measured:
# benchmarks/verify_memory.py.
_PLAIN_PYTORCH_SLACK = 0.02


@cache
def shipped_factors() -> Factors:
    return tomli.loads(FITTED.read_text(encoding="utf-8"))


class Conditions(NamedTuple):
    """A run's constants before any factor, and the fitted factors that apply to the run."""

    base: Constants
    shipped: tuple[Unknown, ...]  # the factors that are fitted to published runs
    own: tuple[Unknown, ...]  # the factors that `predict --fit` learns from the user's runs
    known: Factors  # the values of both, where they have been fitted

    def constants(self, factors: Factors | None = None) -> dict[str, float]:
        constants, factors = dict(self.base), self.known if factors is None else factors
        for scope, name, _ in (*self.shipped, *self.own):
            if scope in factors:
                constants[name] *= factors[scope].get(name, 1)
        return constants

    @property
    def corrected(self) -> bool:
        return any(scope in self.known for scope, _, _ in self.own)


def _known_factors(cost_model: CostModel) -> Factors:
    """The user's corrections, over the shipped factors that they were learnt with."""
    own: dict[str, dict[str, float]] = defaultdict(dict)
    for row in cost_model.rows.values():
        if row.shape.kind == CORRECTION:
            own[row.note][row.shape.name] = row.scale
    known = {scope: dict(factors) for scope, factors in shipped_factors().items()}
    if own and FIT_NUMBER_KEY[0] not in own:
        first = tomli.loads(FITTED.with_name("fitted_1.toml").read_text(encoding="utf-8"))
        for scope in known.keys() | first.keys():
            factors = known.get(scope, {}).items()
            later = {name: f for name, f in factors if name not in TIME or name in _SINCE_FIT_1}
            known[scope] = later | first.get(scope, {})
    return known | own


def conditions_of(
    spec: Spec, graph: "Graph | None", cost_model: CostModel, source: str = ""
) -> Conditions:
    """The conditions of a spec's run. A published run with no fabric ran on its `source`'s."""
    device, kernel, known = (
        cost_model.cluster.device,
        spec.train.attention,
        _known_factors(cost_model),
    )
    ratio = kernel_ratio(device.architecture, kernel or "")
    own = tuple(key for key in _own_unknowns(spec) if key[1] != "pcie" or device.is_on_pcie)
    if not (device.gpu and cost_model.profile):
        neutral = {name: constant.neutral for name, constant in CONSTANTS.items()}
        neutral |= {} if device.gpu else _ON_A_CPU
        return Conditions(neutral | {"attention": ratio}, (), own, known)
    uses_peft = spec.train.lora and spec.framework.fp32_adapters
    names = {
        "kind": (graph and job_kind(spec, graph)) or "unseen",
        "architecture": device.architecture,
        "device": device.name if device.name in shipped() else device.like,
        "kernel": f"{kernel or 'best'} on {device.architecture}",
        "framework": spec.framework.like or spec.framework.name,
        "adapters": uses_peft and f"under {spec.framework.like or spec.framework.name}",
        "fabric": (fabric := spec.mesh.fabric or source),
        "host": fabric and f"{fabric} {device.name}",
    }
    scopes = {"all": "all"} | {kind: f"{kind} {name}" for kind, name in names.items() if name}
    # A known slowdown under load is already in the estimates, and a capped device has none.
    fixed = {"matmul": 1.0} if cost_model.knows_slowdown or device.capped else {}
    fixed |= {} if device.is_on_pcie else {"pcie": 1.0}
    trainer = spec.framework
    habits = {"held_gathers": trainer.holds_gathers, "zero_buffers": trainer.stages_weight_gathers}
    fixed |= {name: CONSTANTS[name].usual for name in _OBSERVED}
    fixed |= {name: 1.0 for name, has in habits.items() if has}
    if trainer.expandable_segments or names["framework"] == "other":
        fixed |= {"allocator": _PLAIN_PYTORCH_SLACK, "largest_hole": 0}
    if names["framework"] == "other":  # no trainer, so no data loader or logging between steps
        fixed["step_us"] = 0
        del scopes["framework"]  # a published run that names no trainer did not run under `verify`
    if not device.architecture:  # a declared device need have no CUDA context, nor torch's pools
        fixed |= {"allocator_gib": 0, "context_gib": 0}
    fitted = tuple(
        (scopes[kind], name, spread)
        for name, constant in CONSTANTS.items()
        for kind, spread in constant.scopes.items()
        if kind in scopes and name not in fixed
    )
    usual = {name: constant.usual for name, constant in CONSTANTS.items()}
    return Conditions(usual | {"attention": ratio} | fixed, fitted, own, known)


def _own_unknowns(spec: Spec) -> Iterator[Unknown]:
    """The factors that `predict --fit` learns. Those that depend on the trainer are per trainer.

    Released cost tables hold `context_gib` by trainer too, and `overlap_cost` for all of them.
    """
    cluster = f"own fabric {spec.mesh.fabric!r}" if spec.mesh.fabric else "own cluster"
    for name, constant in CONSTANTS.items():
        trainer = constant.scopes.keys() & {"framework", "kernel"} or name == "context_gib"
        trainer = trainer and name != "overlap_cost"
        scope = f"{cluster} under {spec.framework.name}" if trainer else cluster
        # The shipped factors tell much of a trainer or a GPU, but nothing of another's cluster.
        unseen = constant.scopes.keys() & {"fabric", "cluster", "host"}
        yield scope, name, max(constant.scopes.values()) * (1 if unseen else 0.5)
