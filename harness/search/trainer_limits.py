"""Hold the search to what the config of `train.framework` can express."""

from dataclasses import replace
from types import ModuleType

from harness.costs.roofline import Cluster
from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.layout.pins import layout_space
from harness.layout.rules import ConfigRefusals, no_refusals
from harness.layout.space import Space
from harness.spec.schema import Spec
from harness.trainers import TRAINERS
from harness.trainers.launch import Launch


def trainer_space(spec: Spec, graph: Graph, cluster: Cluster) -> Space | list[Layout]:
    """The spec's layouts, less those that its trainer's export would refuse."""
    return layout_space(spec, graph, cluster, config_refusals(spec, graph))


def config_refusals(spec: Spec, graph: Graph) -> ConfigRefusals:
    """Nothing is refused of a job that the trainer lacks, which has no export under any layout."""
    trainer = _trainer(spec)
    if not trainer or lacked_by_trainer(spec, graph):
        return no_refusals
    return lambda layout: trainer.refusals(Launch(spec, graph, layout))


def trainer_warning(spec: Spec, graph: Graph) -> str | None:
    """A job that the trainer lacks is still planned, since a fork of it may have the feature."""
    if not (lacked := lacked_by_trainer(spec, graph)):
        return None
    return (
        f"{spec.framework.name} cannot run this job: {'; '.join(lacked)}. It is planned as if it "
        "could, and cannot be exported for it."
    )


def with_trainer_warning(spec: Spec, graph: Graph) -> Graph:
    """The graph, whose warnings a report shows."""
    warning = trainer_warning(spec, graph)
    if not warning or warning in graph.warnings:
        return graph
    return replace(graph, warnings=(*graph.warnings, warning))


def _trainer(spec: Spec) -> ModuleType | None:
    """A trainer that the spec declares has only the rules that the spec gives it."""
    return None if spec.train.framework in spec.frameworks else TRAINERS.get(spec.framework.name)


def lacked_by_trainer(spec: Spec, graph: Graph) -> list[str]:
    trainer = _trainer(spec)
    return list(trainer.lacks(Launch(spec, graph, Layout()))) if trainer else []
