"""The settings under `[train]` that would make a job fit, and the time that each would cost."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from harness.costs.cost_model import CannotRun
from harness.errors import InputError
from harness.graph.build import build_graph
from harness.layout.layout import Layout
from harness.layout.pins import layout_space
from harness.program.programs import Programs
from harness.search.recipes import check_recipes
from harness.search.search import Planner
from harness.simulate.plan import Plan
from harness.spec.schema import LoraSpec, Spec

Settings = dict[str, Any]
_RANK = 16  # a usual one; an adapter's memory is small at any


def savings(planner: Planner, leanest: Layout) -> list[str]:
    """A line for each. Plans keep the degrees of `leanest`, since a search for each takes long."""
    same, other = _candidates(planner.spec)
    found = [line for each in same if (line := _line(planner, leanest, each))]
    # Several together, those that cost least first; then those that train something else.
    together: Settings = {}
    for index, each in enumerate([] if found else same):
        together = together | each
        if index and (line := _line(planner, leanest, together)):
            found.append(line)
            break
    lines = (_line(planner, leanest, each) for each in other)
    return found + list(filter(None, [next(filter(None, lines), None)]))


def _candidates(spec: Spec) -> tuple[list[Settings], list[Settings]]:
    """Those that train the same weights, and those that do not, each saving more than the last."""
    train = spec.train
    fused = {"loss": "fused"} if train.loss == "plain" else {}
    same = [
        {"dtype": "bf16"} if train.dtype == "fp32" else {},
        fused,
        {"grad_dtype": "bf16"} if train.grad_dtype == "fp32" != train.dtype else {},
        {"optimizer": "adamw_8bit"} if train.optimizer == "adamw" else {},
        {"offload": "optimizer"} if train.offload == "none" else {},
    ]
    lora = {} if train.lora else {"lora": LoraSpec(rank=_RANK)}
    nf4 = {} if train.base_dtype == "nf4" else {"base_dtype": "nf4"}
    other = [lora, lora and lora | fused, nf4 and lora | nf4, nf4 and lora | nf4 | fused]
    return list(filter(None, same)), list(filter(None, other))


def _line(planner: Planner, leanest: Layout, settings: Settings) -> str | None:
    """None if the model or the device cannot take the settings, or if they do not make it fit."""
    with suppress(InputError, CannotRun):
        for plan in _plans(planner, leanest, settings):
            change = plan.step_s / planner.plan(plan.layout).step_s - 1
            written = ", ".join(f"{key} = {_toml(value)}" for key, value in settings.items())
            seconds = f"{plan.step_s:,.0f}" if plan.step_s > 100 else f"{plan.step_s:.3g}"
            return (
                f"{written}: {seconds} s a step, {change * 100:+.1f} % against the same layout "
                f"without it, in {plan.peak_gib:,.1f} GiB ({plan.layout})"
            )
    return None


def _plans(planner: Planner, leanest: Layout, settings: Settings) -> Iterator[Plan]:
    spec, cluster = planner.spec, planner.cost_model.cluster
    kept = {key: [getattr(leanest, key)] for key in ("dp", "tp", "pp", "cp", "ep", "micro_batch")}
    plan = spec.plan if planner.graph.placed else spec.plan.model_copy(update=kept)
    spec = spec.model_copy(update={"train": spec.train.model_copy(update=settings), "plan": plan})
    check_recipes(spec, cluster.device)
    rewrites = settings.keys() & {"dtype", "loss", "lora", "base_dtype"}
    graph = build_graph(spec) if rewrites else planner.graph
    programs = Programs(spec, graph, cluster.device.gpu)
    changed = Planner(programs, planner.cost_model, planner.impls, planner.refused)
    yield from changed.best(layout_space(spec, graph, cluster), 1)


def _toml(value: Any) -> str:
    return f"{{ rank = {value.rank} }}" if isinstance(value, LoraSpec) else f'"{value}"'
