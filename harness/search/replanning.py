"""The same planning problem with other settings under [train]."""

from typing import Any

from harness.graph.build import build_graph
from harness.search.planning import Planning, planning_for
from harness.search.recipes import device_defaults
from harness.search.search import Planner
from harness.spec.load import spec_from


def with_train_settings(
    planning: Planning, planner: Planner, **train: Any
) -> tuple[Planning, Planner]:
    """The planning problem and planner with these `train` settings changed.

    Defaults are filled in afresh. The cost model is shared, so ops that both need are estimated
    once.
    """
    data = planning.spec.model_dump(exclude_unset=True)
    spec = spec_from(data | {"train": data.get("train", {}) | train}, planning.spec.source)
    spec = spec.with_train(**device_defaults(spec, planning.cluster.device))
    other = planning_for(spec, build_graph(spec), planning.cluster.device, planning.profile)
    kernels = other.impls, planner.refused, planner.own_kernels
    return other, Planner(other.programs, planner.cost_model, *kernels)
