"""When nothing fits: by how much, and what would."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod

from harness.errors import HarnessError, NoFitError
from harness.graph.build import build_graph
from harness.layout import rules
from harness.layout.layout import Layout
from harness.layout.space import Space, divisors
from harness.program.optimizer import Optimizer
from harness.program.programs import Programs
from harness.search.savings import savings
from harness.search.search import Layouts, Planner
from harness.search.trainer_limits import config_refusals
from harness.simulate.memory import GIB
from harness.simulate.simulator import ACROSS_THE_BATCH
from harness.spec.fields import MAX_DEVICES
from harness.spec.schema import PlanSpec

_USUAL_REPLICAS = (*range(1, 65), *(2**power for power in range(7, 17)))


def no_plan(planner: Planner, space: Layouts) -> HarnessError:
    """The error that says why the search of this space gave nothing."""
    spec, cluster, limit = planner.spec, planner.cluster, planner.limit_bytes
    layout = planner.leanest(space)
    if layout is None or planner.fits(layout):
        reason = next(iter(planner.excluded))
        if reason.endswith(ACROSS_THE_BATCH):
            return spec.error(("plan", "micro_batch"), f"{reason}.", "Leave micro_batch out.")
        place = spec.source.path if spec.source.is_file else "the spec"
        return HarnessError(
            f"{place}: no layout can run on {cluster.device.name}: {reason}\n"
            "  Change the op or its dtype. The next run tries it again."
        )
    peak, state = planner.peak_bytes(layout), _state_bytes(planner)
    cause = (
        f"no layout fits on {cluster.devices} × {cluster.device.name}. The smallest ({layout}) "
        f"needs {peak / GIB:,.1f} GiB a device, which is {(peak - limit) / GIB:,.1f} GiB over the "
        f"limit of {limit / GIB:,.1f} GiB ({1 - limit / cluster.device.memory_bytes:.0%} is kept "
        "free)."
    )
    if state:
        cause += (
            f" Weights, gradients and optimizer state alone need {state / 1e9:,.1f} GB in all, at "
            f"{state / planner.graph.params:.3g} B a parameter."
        )
    if not spec.seeks_remedies:
        return NoFitError(str(spec.error(("mesh",), cause, "")).rstrip())
    remedies = [" ".join(_remedies(planner))]
    if settings := savings(planner, layout):
        remedies += ["On this mesh, it fits with these under [train]:"]
        remedies += (f"  {line}" for line in settings)
    return NoFitError(str(spec.error(("mesh",), cause, "\n  ".join(remedies))))


def _state_bytes(planner: Planner) -> int:
    """What all the devices hold between steps, if none holds a copy of another's."""
    graph, total = planner.graph, 0
    optimizer = Optimizer(planner.spec, graph)
    for weight in graph.inputs if graph.parameters else ():
        if weight.usage != "data":
            total += weight.count * (held := optimizer.held(weight.name, weight.type)).nbytes
            if held.requires_grad:
                total += weight.count * (
                    optimizer.gradient_bytes(held) + optimizer.state_bytes(held)
                )
    return total


def _remedies(planner: Planner) -> Iterator[str]:
    if planner.graph.placed:
        yield "Shard its tensors over more devices, or use a device with more memory."
        return
    if layout := _fitting_layout(planner, planner.cluster.devices, PlanSpec()):
        yield f"Without the settings under [plan], this mesh fits it: {layout}."
    if layout := _on_smallest_mesh(planner):
        devices, node = layout.dp * layout.tp * layout.pp * layout.cp, planner.spec.mesh.node_size
        nodes = f"nodes = {-(-devices // node)}, devices_per_node = {min(devices, node)}"
        yield f"The smallest mesh that fits is {devices} devices ({nodes}): {layout}."
    else:
        yield "No larger mesh fits it: use a device with more memory, or a smaller model or seq."


def _on_smallest_mesh(planner: Planner) -> Layout | None:
    """A layout that fits on the fewest devices.

    A larger mesh need not fit what a smaller does, since it must divide the batch and the model.
    So sizes that double are tried until one fits, and then all those before it.
    """
    pins = planner.spec.plan.model_copy(update={"dp": None})
    fitting = cache(lambda devices: _fitting_layout(planner, devices, pins))
    sizes, tried = [], 0
    for devices in _larger_meshes(planner, pins):
        if _space(planner, devices, pins):
            sizes.append(devices)
            if devices >= 2 * tried and fitting(tried := devices):
                break
    else:
        if not (sizes and fitting(sizes[-1])):
            return None
    return next(filter(None, map(fitting, sizes)))


def _larger_meshes(planner: Planner, pins: PlanSpec) -> list[int]:
    """The numbers of devices that could have a layout and hold the weights, ascending."""
    graph, framework, node = planner.graph, planner.spec.framework, planner.spec.mesh.node_size
    candidates = {
        "tp": divisors(graph.tp_divides.get("heads", graph.tp_divides.get("ffn", 1))),
        "pp": range(1, rules.most_stages(graph) + 1),
        "cp": divisors(max(graph.seq // 2, 1)),
    }
    degrees = [
        getattr(pins, knob) or [n for n in values if not rules.value_fault(graph, n, knob, n)]
        for knob, values in candidates.items()
        if knob in framework.axes
    ]
    replicas = _USUAL_REPLICAS if _batch_follows_mesh(planner) else divisors(graph.batch)
    least = max(planner.cluster.devices + 1, _state_bytes(planner) / planner.limit_bytes)
    return sorted(
        devices
        for devices in set(map(prod, product(replicas, set(map(prod, product(*degrees))))))
        if least <= devices <= MAX_DEVICES and (devices <= node or devices % node == 0)
    )


def _batch_follows_mesh(planner: Planner) -> bool:
    """A family's batch is one sample for each device, unless the spec gives it."""
    return "train.global_batch" in planner.graph.assumed


def _space(planner: Planner, devices: int, pins: PlanSpec) -> Space:
    graph = replace(planner.graph, batch=devices) if _batch_follows_mesh(planner) else planner.graph
    spec, cluster = planner.spec, replace(planner.cluster, devices=devices)
    return Space(graph, pins, spec.framework, cluster, config_refusals(spec, graph))


def _fitting_layout(planner: Planner, devices: int, pins: PlanSpec) -> Layout | None:
    space, spec = _space(planner, devices, pins), planner.spec
    if space.graph.batch != planner.graph.batch:
        spec = spec.model_copy(
            update={"train": spec.train.model_copy(update={"global_batch": devices})}
        )
        programs = Programs(spec, build_graph(spec), planner.programs.gpu)
        planner = planner.of_programs(programs)
    layouts = (layout for grid in planner.fitting(space) for layout in space.smallest(grid))
    return next(filter(planner.fits, layouts), None)
