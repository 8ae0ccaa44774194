"""When nothing fits: by how much, and what would."""

from dataclasses import replace
from itertools import product
from math import gcd, prod

from harness.errors import HarnessError, NoFitError
from harness.layout.layout import Layout
from harness.layout.rules import most_stages
from harness.layout.space import Space, divisors
from harness.program.optimizer import Optimizer
from harness.search.savings import savings
from harness.search.search import Layouts, Planner, smallest
from harness.simulate.simulator import ACROSS_THE_BATCH
from harness.spec.fields import MAX_DEVICES
from harness.spec.schema import PlanSpec

GIB = 2**30


def no_plan(planner: Planner, space: Layouts) -> HarnessError:
    """Why the search of this space gave nothing."""
    spec, cluster = planner.spec, planner.cost_model.cluster
    layout = planner.leanest(space)
    if layout is None or planner.fits(layout):
        reason = next(iter(planner.excluded))
        if reason.endswith(ACROSS_THE_BATCH):
            return spec.error(("plan", "micro_batch"), f"{reason}.", "Leave micro_batch out.")
        return HarnessError(
            f"{spec.source.path}: no layout can run on {cluster.device.name}: {reason}\n"
            "  Change the op or its dtype. The next run tries it again."
        )
    peak = planner.peak_bytes(layout)
    state, free = _state_bytes(planner), 1 - planner.limit_bytes / cluster.device.memory_bytes
    lines = [
        f"no layout fits on {cluster.devices} × {cluster.device.name}. The smallest ({layout}) "
        f"needs {peak / GIB:,.1f} GiB a device, which is "
        f"{(peak - planner.limit_bytes) / GIB:,.1f} GiB over the limit of "
        f"{planner.limit_bytes / GIB:,.1f} GiB ({free:.0%} is kept free)."
    ]
    if state:
        lines.append(
            f"Weights, gradients and optimizer state alone need {state / 1e9:,.1f} GB in all, at "
            f"{state / planner.graph.params:.3g} B a parameter."
        )
    remedies = [_remedy(planner, state)]
    if settings := savings(planner, layout):
        remedies += ["On this mesh, it fits with these under [train]:"]
        remedies += (f"  {each}" for each in settings)
    return NoFitError(str(spec.error(("mesh",), " ".join(lines), "\n  ".join(remedies))))


def _state_bytes(planner: Planner) -> int:
    """What the devices hold between steps, if none holds a copy."""
    graph, total = planner.graph, 0
    optimizer = Optimizer(planner.spec, graph)
    for each in graph.inputs:
        kind = optimizer.held(each.name, each.type)
        if each.usage != "data":
            trained = optimizer.gradient_bytes(kind) + optimizer.state_bytes(kind)
            total += each.count * (kind.nbytes + trained * kind.requires_grad)
    return total if graph.parameters else 0


def _remedy(planner: Planner, state_bytes: int) -> str:
    graph, cluster, pins = planner.graph, planner.cost_model.cluster, planner.spec.plan
    if graph.placed:
        return "Shard its tensors over more devices, or use a device with more memory."

    def fit(devices: int, pins: PlanSpec) -> Layout | None:
        space = Space(graph, pins, planner.spec.framework, replace(cluster, devices=devices))
        layouts = (each for grid in planner.fitting(space) for each in smallest(space, grid))
        return next(filter(planner.fits, layouts), None)

    unpinned = ""
    if free := fit(cluster.devices, PlanSpec()):
        unpinned = f"Without the settings under [plan], this mesh fits it: {free}. "
    pins = pins.model_copy(update={"dp": None})
    degrees = (
        divisors(graph.batch),
        pins.tp or divisors(gcd(*graph.tp_divides.values()) or 1),
        pins.pp or range(1, most_stages(graph) + 1),
        pins.cp or [1],
    )
    node = cluster.node_size
    counts = sorted(
        count
        for count in set(map(prod, product(*degrees)))
        if cluster.devices < count <= MAX_DEVICES
        and (count <= node or count % node == 0)
        and count * planner.limit_bytes >= state_bytes
    )
    if counts and fit(counts[-1], pins):  # if the largest cannot hold it, none can
        for count in counts:
            if layout := fit(count, pins):
                nodes = f"nodes = {-(-count // node)}, devices_per_node = {min(count, node)}"
                return (
                    f"{unpinned}The smallest mesh that fits is {count} devices ({nodes}): {layout}."
                )
    return (
        unpinned
        + "No larger mesh fits it: use a device with more memory, or a smaller model or seq."
    )
