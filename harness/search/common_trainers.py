"""Whether a shipped trainer runs the winner of a job that names none, and if not, what one does."""

from typing import NamedTuple

from harness.layout import rules
from harness.layout.layout import Layout
from harness.search.answers.export import TRAINERS, refusals
from harness.search.planning import Planning
from harness.search.search import Planner
from harness.simulate.plan import Plan
from harness.spec.framework import Framework, shipped_frameworks
from harness.trainers.launch import Launch


class Support(NamedTuple):
    """The fastest plan that a shipped trainer runs, estimated as plain PyTorch like the winner."""

    fastest: Plan | None  # the winner itself, if one runs that; None if none runs any that fits
    trainers: tuple[str, ...]  # that run it


def trainer_support(planning: Planning, planner: Planner, winner: Plan) -> Support | None:
    """None unless harness chose the layout of a job on one node of GPUs, with no `framework`."""
    spec, graph, cluster = planning.spec, planning.graph, planning.cluster
    on_one_node = cluster.device.gpu and cluster.devices <= cluster.node_size
    if "framework" in spec.train.model_fields_set or graph.placed or not on_one_node:
        return None
    able = [trainer for trainer in shipped_frameworks().values() if _runs_job(trainer, planning)]

    def trainers(layout: Layout) -> tuple[str, ...]:
        return tuple(trainer.name for trainer in able if _runs_layout(trainer, planning, layout))

    plan: Plan | None = winner
    if not trainers(winner.layout):
        plan = planner.fastest(planning.space, allowed=lambda layout: bool(trainers(layout)))
    return Support(plan, trainers(plan.layout) if plan else ())


def _runs_job(trainer: Framework, planning: Planning) -> bool:
    """Whether the trainer has the job's model and recipe, under any layout."""
    spec, graph = planning.spec, planning.graph
    if trainer.name in TRAINERS:
        return not any(TRAINERS[trainer.name].lacks(Launch(spec, graph, Layout())))
    # There is no export to ask. One that splits layers has its own models, and the plain recipe.
    plain = (spec.train.optimizer, spec.train.offload) == ("adamw", "none")
    is_pretraining = plain and bool(graph.family) and graph.trainable_params == graph.params
    return trainer.name != "other" and (is_pretraining or not trainer.axes)


def _runs_layout(trainer: Framework, planning: Planning, layout: Layout) -> bool:
    if layout.sharded or any(rules.unsupported(trainer, planning.graph, layout)):
        return False
    return not (trainer.name in TRAINERS and refusals(planning, layout, trainer.name))
