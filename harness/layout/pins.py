"""A spec's space of layouts, or what in its `[plan]` rules them all out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from math import prod

from harness.costs.roofline import Cluster
from harness.errors import InputError
from harness.graph.graph import Graph
from harness.layout import rules
from harness.layout.layout import Layout
from harness.layout.modules import modules_in
from harness.layout.space import Space, divisors, with_options
from harness.spec.framework import Framework
from harness.spec.schema import PlanSpec, Spec
from harness.spec.source import Problem


def layout_space(
    spec: Spec, graph: Graph, cluster: Cluster, refusals: rules.ConfigRefusals = rules.no_refusals
) -> Space | list[Layout]:
    if graph.placed:
        return [_as_written(spec, graph)]
    devices = cluster.devices
    if spec.plan.per_op and not _has_named_tp(graph, spec.plan) and (spec.plan.dp or spec.plan.tp):
        if (devices, 1) not in _per_op_meshes(spec, devices):
            return []  # the pins give only the mesh of the per-op sharding
        spec = spec.model_copy(update={"plan": spec.plan.model_copy(update={"tp": None})})
    if problems := [
        *_degree_problems(graph, spec.plan, devices),
        *stage_problems(graph, spec.plan),
    ]:
        raise spec.source.error(problems)
    if space := Space(graph, spec.plan, spec.framework, cluster, refusals):
        return space
    if unrefused := Space(graph, spec.plan, spec.framework, cluster):
        reason = fewest_refusals(unrefused, refusals)
        remedy = "Change the settings under [plan], or use another framework."
        raise spec.error(("plan",), f"{spec.framework.name} {reason}.", remedy)
    raise _why_empty(spec, graph, cluster, refusals)


def fewest_refusals(space: Space, refusals: rules.ConfigRefusals) -> str:
    """For a space whose layouts a config all refuses, the reasons of the one that comes nearest."""
    tried = (list(refusals(layout)) for layout in _samples(space))
    fewest: list[str] = min(filter(None, tried), key=len, default=["cannot split it so"])
    return ", and ".join(fewest)


def _has_named_tp(graph: Graph, pins: PlanSpec) -> bool:
    if graph.family:
        return bool(graph.tp_divides)
    return bool(graph.tp_divides) and all(map(graph.splits_by, pins.tp or ()))


def _why_empty(
    spec: Spec, graph: Graph, cluster: Cluster, refusals: rules.ConfigRefusals
) -> InputError:
    """The error for a spec with no layout, which blames its pins, its batch or its trainer."""
    devices, pins, trainer = cluster.devices, spec.plan, spec.framework.name
    refused = None
    if any_trainer := Space(graph, pins, Framework(), cluster):
        tried = (
            list(rules.unsupported(spec.framework, graph, one)) for one in _samples(any_trainer)
        )
        knob, reason = min(filter(None, tried), key=len, default=[("pp", "cannot split it so")])[0]
        blamed = ("plan", knob) if getattr(pins, knob) else ("train", "framework")
        remedy = (
            "Change the settings under [plan], the mesh or the batch, or use another framework."
        )
        refused = spec.error(blamed, f"{trainer} {reason}.", remedy)
        if getattr(pins, knob):
            return refused
    elif Space(graph, PlanSpec(), Framework(), cluster):
        cause = f"no layout has all of these settings on {devices} devices."
        remedy = _misfit(graph, pins, devices) or next(_contradictions(pins), "")
        return spec.error(("plan",), cause, remedy or " ".join(_reminders(spec, graph, devices)))
    layouts = f"layout that {trainer} can run" if refused else "layout"
    cause = f"no {layouts} divides a batch of {graph.batch:,} between {devices:,} devices."
    batches = " or ".join(f"{n:,}" for n in _dividing_batches(spec, graph, cluster, refusals))
    if refused and not batches:
        return refused
    if spec.train.global_batch:
        remedy = f"Use a batch of {batches}" if batches else f"Use a multiple of {devices:,}"
        return spec.error(("train", "global_batch"), cause, f"{remedy}, or change the mesh.")
    return spec.error(
        ("mesh",),
        f"{cause} The batch is the first size of the input with the most dimensions.",
        f"Make that a multiple of {devices}, or give the inputs a `shard` on the mesh's axes.",
    )


def _dividing_batches(
    spec: Spec, graph: Graph, cluster: Cluster, refusals: rules.ConfigRefusals
) -> Iterator[int]:
    """The nearest batch below the spec's that has a layout, and the nearest above it."""

    def has_layouts(batch: int) -> bool:
        return bool(
            Space(replace(graph, batch=batch), spec.plan, spec.framework, cluster, refusals)
        )

    units = [dp * min(spec.plan.micro_batch or [1]) for dp in divisors(cluster.devices)]
    below = sorted({(graph.batch - 1) // unit * unit for unit in units} - {0}, reverse=True)
    above = sorted({(graph.batch // unit + 1) * unit for unit in units})
    for batches in (below, above):
        yield from islice(filter(has_layouts, batches), 1)


def _per_op_meshes(spec: Spec, devices: int) -> list[tuple[int, int]]:
    """The dp × tp that the pins allow."""
    dps, tps = spec.plan.dp or divisors(devices), spec.plan.tp or divisors(devices)
    if found := [(devices // tp, tp) for tp in tps if devices % tp == 0 and devices // tp in dps]:
        return found
    cause = f"dp × tp must be the mesh's {devices:,} devices."
    raise spec.error(("plan", "tp" if spec.plan.tp else "dp"), cause, "Change them, or the mesh.")


def _contradictions(pins: PlanSpec) -> Iterator[str]:
    """Settings that no model or mesh could have together."""
    virtual, interleaved = 1 not in (pins.vpp or [1]), pins.schedule == ["interleaved"]
    if (virtual or interleaved) and pins.pp == [1]:
        yield "The interleaved schedule, and so vpp above 1, needs pp above 1."
    if virtual and "interleaved" not in (pins.schedule or ["interleaved"]):
        yield 'vpp above 1 is the interleaved schedule. Set schedule = "interleaved", or remove it.'
    if interleaved and pins.vpp == [1]:
        yield "The interleaved schedule needs vpp above 1."
    if pins.stage_layers and pins.pp:
        chunks = len(pins.stage_layers)
        if not any(
            chunks % pp == 0 and chunks // pp in (pins.vpp or [chunks // pp]) for pp in pins.pp
        ):
            yield f"stage_layers lists {chunks} stages, and there must be pp × vpp."


def _reminders(spec: Spec, graph: Graph, devices: int) -> Iterator[str]:
    """The rules that bear on what is pinned, for when no single one is to blame."""
    pins = spec.plan
    if max(pins.ep or [1]) > 1:
        yield "ep must divide dp × cp, times the ranks of tp that hold different experts under sp."
    if pins.etp:
        yield "etp must divide tp, and an etp below tp needs sp = true."
    if pins.zero_group:
        yield "zero_group must divide dp × cp, and a smaller group needs zero above 0."
    if pins.sp == [True]:
        yield f"sp needs tp above 1, and tp × cp to divide the seq of {graph.layer_seq:,}."
    if max(pins.vpp or [1]) > 1 or pins.schedule == ["interleaved"] or pins.stage_layers:
        counts = "a multiple of pp micro-batches"
        if spec.framework.runs_in_rounds:
            counts = "micro-batches that their micro-batches // pp rounds divide"
        yield f"The interleaved schedule needs pp above 1, and {counts}."
    yield (
        f"dp × tp × pp × cp must be {devices:,}, and dp × micro_batch must divide the global batch "
        f"of {graph.batch:,}. What is left out is searched."
    )


def _misfit(graph: Graph, pins: PlanSpec, devices: int) -> str | None:
    """What is wrong with degrees that each have one value."""
    fixed = {axis: value for axis in ("dp", "tp", "pp", "cp") if (value := _only(pins, axis))}
    ranks, names = prod(fixed.values()), " × ".join(fixed)
    if devices % ranks or (len(fixed) == 4 and ranks != devices):
        return f"{names} is {ranks:,}, but dp × tp × pp × cp must be {devices:,}."
    if fixed.keys() == {"tp", "pp", "cp"} and graph.batch % (dp := devices // ranks):
        return f"They leave dp = {dp:,}, which must divide the global batch of {graph.batch:,}."
    tp, etp, ep, size = (_only(pins, knob) for knob in ("tp", "etp", "ep", "micro_batch"))
    if tp and etp and tp % etp:
        return f"etp = {etp} does not divide tp = {tp}."
    if ep and etp and devices // fixed.get("pp", 1) % (ep * etp):
        return f"ep × etp is {ep * etp:,}, which does not divide a pipeline rank's devices."
    if size and "dp" in fixed and graph.batch % (samples := fixed["dp"] * size):
        return (
            f"dp × micro_batch is {samples:,}, which does not divide the batch of {graph.batch:,}."
        )
    return None


def _only(pins: PlanSpec, knob: str) -> int | None:
    """A knob's value, if it is pinned to just one."""
    values = getattr(pins, knob) or []
    return values[0] if len(values) == 1 else None


def _samples(space: Space) -> Iterator[Layout]:
    for grid in space.grids[:200]:
        pipeline = space.pipelines(grid)[0]
        for options in product(space.zero_options(grid), space.recompute_options(pipeline)[:3]):
            yield with_options(grid, pipeline, *options)


def _degree_problems(graph: Graph, pins: PlanSpec, devices: int) -> Iterator[Problem]:
    if True in (pins.sp or ()) and (why := graph.obstacle("sp")):
        yield Problem(("plan", "sp"), f"it {why}.", "Remove it.")
    for knob, sizes in rules.divided_sizes(graph, devices).items():
        for value in getattr(pins, knob) or []:
            if fault := rules.value_fault(graph, devices, knob, value):
                values = divisors(next(iter(sizes.values())))
                legal = [str(n) for n in values if not rules.value_fault(graph, devices, knob, n)]
                remedy = f"Use one of {', '.join(legal[:12])}." if legal != ["1"] else "Remove it."
                if knob == "tp" and not graph.tp_divides:
                    remedy = "Other graphs take it only as the mesh of a plan with per_op = true."
                yield Problem(("plan", knob), f"{knob} = {value} {fault}.", remedy)


def stage_problems(graph: Graph, pins: PlanSpec) -> Iterator[Problem]:
    layers = rules.most_stages(graph)
    if pins.stage_layers is not None and sum(pins.stage_layers) != layers:
        cause = f"its stages have {sum(pins.stage_layers)} layers, but the model has {layers}."
        cause = f"it {why}." if (why := graph.obstacle("pp")) else cause
        yield Problem(
            ("plan", "stage_layers"), cause, "Give the layers of each of the pp × vpp stages."
        )
    if pins.modules and set(pins.modules).isdisjoint(known := modules_in(graph)):
        cause, remedy = (
            "it names none of the model's.",
            f"The model has {', '.join(known) or 'none'}.",
        )
        yield Problem(("plan", "recompute_modules"), cause, remedy)
    if (least := min(pins.pp or [2]) * min(pins.vpp or [0])) > layers + 2 and pins.vpp != [1]:
        cause = f"pp × vpp = {least} is more than the model's {layers} layers, with its two ends."
        yield Problem(("plan", "vpp"), cause, "Lower vpp.")
    if (most := max(pins.recompute_layers or [0])) > (count := sum(b.count for b in graph.blocks)):
        cause = f"recompute_layers = {most} is more than the model's {count} layers."
        yield Problem(("plan", "recompute_layers"), cause, "It counts the layers of one stage.")
    elif most and pins.recompute == ["none"]:
        yield Problem(("plan", "recompute_layers"), 'recompute is "none".', "Remove one of them.")


def _as_written(spec: Spec, graph: Graph) -> Layout:
    """The user's own placements. The axes that split only the batch count as dp."""
    other = {
        axis
        for tensor in graph.inputs
        for axis, dim in tensor.shard.items()
        if dim or tensor.usage != "data" or tensor.type.shape[0] != graph.batch
    }
    split = {axis for tensor in graph.inputs for axis in tensor.shard} - other
    dp = prod(size for axis, size in (spec.mesh.axes or {}).items() if axis in split)
    layout = Layout(dp, spec.mesh.devices // dp, micro_batch=graph.batch // dp)
    for key, value in vars(layout).items():
        if value not in (getattr(spec.plan, key, None) or [value]):
            cause = f"the graph's shards fix the layout, at {key} = {str(value).lower()}."
            raise spec.error(("plan", key), cause, "Remove this key, or the shards.")
    return layout
