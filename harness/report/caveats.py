"""What a reader must know before acting on a plan: its caveats, and what it assumed."""

from collections.abc import Iterator
from typing import Any

from harness.costs.device import shipped
from harness.layout.applying import why_not_applied
from harness.layout.modules import modules_in
from harness.report.figures import headline, training_cost_line
from harness.report.result import Planned, Result
from harness.report.text import percent
from harness.search.savings import as_toml

_FEATURE_OFF = ("none", "plain", "false")


def _doubtful_settings(result: Result, planned: Planned) -> Iterator[str]:
    """Those that the device's hosts are unlikely to have, or that this plan makes no use of."""
    mesh, train, layout = result.spec.mesh, result.spec.train, planned.best.layout
    cluster = planned.cost_model.cluster
    device = cluster.device
    if not mesh.devices_per_node and min(mesh.node_size, mesh.devices) > device.host_size:
        yield (
            f"This plan has {mesh.node_size} devices a node, but a {device.name} host has "
            f"{device.host_size}. Set mesh.devices_per_node."
        )
    usual_domain = device.nvlink_domain or mesh.node_size
    if cluster.node_size > usual_domain:
        yield (
            f"The links of {device.name} usually join {usual_domain} devices. This plan takes them "
            f"to join {cluster.node_size} at the same rate (mesh.nvlink_domain)."
        )
    if train.dispatcher != "alltoall" and layout.ep == 1:
        yield f"With ep 1 no token leaves its rank, so {train.dispatcher} is not used."
    if train.ep_overlap and layout.micro_batches(planned.graph) == 1:
        yield "With one micro-batch a step, train.ep_overlap hides nothing."
    if lacked := set(layout.recompute_modules or ()) - set(modules_in(planned.graph)):
        yield f"The model has no {' or '.join(sorted(lacked))} to recompute."


def caveats(result: Result, planned: Planned) -> Iterator[str]:
    """What to know before launching the winner: the settings it needs, and who can run it."""
    device, profile = planned.cost_model.cluster.device, planned.cost_model.profile
    if result.needs:
        yield f"It fits only with {as_toml(result.needs)} under [train]."
    if not device.bf16 and "train.dtype" in planned.assumed:
        yield f"{device.name} has no bf16, so this plan is in fp16."
    if profile and device.like and device.name in shipped().keys() - result.spec.devices.keys():
        yield (
            f"{device.name} has no profile of its own. That of {device.like} is scaled to its "
            "datasheet, and the range does not allow for that."
        )
    yield from _doubtful_settings(result, planned)
    if not (support := planned.support):
        return
    if not planned.lacks_trainer:
        yield f"Trainers that run this layout: {', '.join(support.trainers)}."
    elif plan := support.fastest:
        slower = percent(plan.step_s / planned.best.step_s - 1)
        cost = training_cost_line(result, plan)
        yield (
            f"No common trainer runs this layout. The fastest that one does is {plan.layout}, "
            f"under {' or '.join(support.trainers)}: {headline(plan)}, {slower} slower."
            + (f" {cost}." if cost else "")
        )
        yield "Set train.framework to plan with a trainer's own kernels and memory."
    else:
        yield (
            "No common trainer runs this layout, or any other that fits and that [plan] allows. "
            "Set train.framework to see what a trainer needs."
        )


def model_notes(result: Result, planned: Planned) -> Iterator[str]:
    """The layouts that a captured model cannot have, and what else a reader must know of it."""
    graph, best, model = planned.graph, planned.best, result.spec.model
    by_reason: dict[str, list[str]] = {}
    for knob, reason in (graph.obstacles or {}).items() if result.spec.mesh.devices > 1 else ():
        if knob != "ep":
            by_reason.setdefault(reason, []).append(knob)
    yield from (f"No {' or '.join(knobs)}: {reason}." for reason, knobs in by_reason.items())
    jobs = (
        job for _, job in best.program.counted_jobs() if job.instance.call.op.category == "scan"
    )
    if guessed := {
        job.instance.call.op.name
        for job in jobs
        if planned.cost_model.op(job).provenance == "datasheet"
    }:
        yield (
            f"The time of {' and '.join(sorted(guessed))} rests on the datasheet, until `harness "
            "run` measures it on this device."
        )
    if model and model.module and result.spec.mesh.devices > 1:
        which = "recommended" if planned.place(best) else "first"
        if lacked := " and ".join(why_not_applied(graph, best.layout)):
            yield f"harness.parallelize cannot apply the {which} plan, which has {lacked}."
        elif best.layout.tp > 1 and best.program.impls:
            yield 'harness.parallelize fuses no kernels under tp. For that, set kernels = "eager".'
        elif any(plan.step_s < result.plans[0].step_s for plan in result.plans):
            yield "The first plan is the fastest that harness.parallelize can apply."


def assumptions(planned: Planned) -> dict[str, str]:
    """The keys that the spec left to their defaults, each with its value as people read it."""
    # An imbalance of 1 is no assumption that the load is even: it leaves that to `routing`.
    return {
        key: _value_text(value)
        for key, value in planned.assumed.items()
        if (key, value) != ("train.expert_imbalance", 1)
    }


def main_assumptions(planned: Planned) -> list[str]:
    """A line of `assumptions` for each table, without the training features that are just off."""
    by_table: dict[str, list[str]] = {"mesh": [], "model": [], "train": []}
    for key, value in assumptions(planned).items():
        table = key.partition(".")[0]
        if not (table == "train" and value in _FEATURE_OFF and key != "train.overlap"):
            by_table.setdefault(table, []).append(f"{key} = {value}")
    return [", ".join(settings) for settings in by_table.values() if settings]


def _value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(str, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
