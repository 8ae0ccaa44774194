"""The settings under `[train]` that would make a job fit, and the time that each would cost."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from harness.costs.cost_model import CannotRun
from harness.errors import InputError
from harness.graph.build import build_graph
from harness.layout.layout import Layout
from harness.program.programs import Programs
from harness.search.recipes import check_recipes
from harness.search.search import Planner
from harness.search.trainer_limits import lacked_by_trainer, trainer_space
from harness.search.training_cost import training_cost
from harness.simulate.plan import Plan
from harness.spec.schema import LoraSpec, Spec
from harness.trainers import TRAINERS

Settings = dict[str, Any]
_RANK = 16  # a usual LoRA rank; an adapter's memory is small at any rank


def savings(planner: Planner, leanest: Layout) -> list[str]:
    """A line of advice for each setting that makes the job fit.

    Plans keep the parallel degrees of `leanest`, because a full search for each setting is slow.
    """
    same_weights, other_weights = _candidates(planner)
    lines = [line for settings in same_weights if (line := _line(planner, leanest, settings))]
    if not lines:  # none is enough alone, so combine them, the cheapest first
        together: Settings = {}
        for index, settings in enumerate(same_weights):
            if "optimizer" in settings:  # its 8-bit moments replace those in 16 bits
                together.pop("optimizer_state", None)
            if _is_lacked(planner, together | settings):
                continue
            together = together | settings
            if index and (line := _line(planner, leanest, together)):
                lines.append(line)
                break
    for (
        settings
    ) in other_weights:  # these change what is trained, so offer only the first that fits
        if line := _line(planner, leanest, settings):
            lines.append(line)
            break
    return lines


def fallbacks(spec: Spec) -> list[Settings]:
    """What to try, in order, on one of several meshes that does not fit the job as it is written.

    Each trains the same weights, and is usually slower than the one before it.
    """
    train = spec.train
    eight_bit = [{"optimizer": "adamw_8bit"}] if train.optimizer == "adamw" else []
    further = {"none": ("optimizer", "weights"), "optimizer": ("weights",), "weights": ()}
    return [*eight_bit, *({"offload": offload} for offload in further[train.offload])]


def as_toml(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {_toml(value)}" for key, value in settings.items())


def _candidates(planner: Planner) -> tuple[list[Settings], list[Settings]]:
    """The settings to try: those that train the same weights, and those that do not.

    In each list, a setting is a greater change than the one before it.
    """
    spec, train, layers = planner.spec, planner.spec.train, len(planner.graph.layers)
    # Of a shipped trainer with no export, nothing says whether it has these.
    is_known = (spec.framework.like or spec.framework.name) in ("other", *TRAINERS)
    has_fp32_moments = train.optimizer == "adamw" and train.optimizer_state in (None, "fp32")
    fused = {"loss": "fused"} if train.loss == "plain" else {}
    same: list[Settings] = [
        {"dtype": "bf16"} if train.dtype == "fp32" else {},
        {"fused_optimizer": True} if train.fused_optimizer is False else {},
        fused,
        {"grad_dtype": "bf16"} if train.grad_dtype == "fp32" != train.dtype else {},
        {"optimizer_state": "bf16_moments"} if is_known and has_fp32_moments else {},
        {"optimizer": "adamw_8bit"} if train.optimizer == "adamw" else {},
        {"offload": "optimizer"} if train.offload == "none" else {},
        {"offload_layers": layers - 1} if is_known and train.offload_layers < layers - 1 else {},
    ]
    lora = {} if train.lora else {"lora": LoraSpec(rank=_RANK)}
    nf4 = {} if train.base_dtype == "nf4" else {"base_dtype": "nf4"}
    other = [lora, lora and lora | fused, nf4 and lora | nf4, nf4 and lora | nf4 | fused]
    return list(filter(None, same)), list(filter(None, other))


def _is_lacked(planner: Planner, settings: Settings) -> bool:
    """Whether the trainer lacks something with these settings that it does not without them."""
    spec, graph = planner.spec, planner.graph
    lacked = set(lacked_by_trainer(spec.with_train(**settings), graph))
    return not lacked.issubset(lacked_by_trainer(spec, graph))


def _line(planner: Planner, leanest: Layout, settings: Settings) -> str | None:
    """The advice for these settings. None if they cannot be used, or do not make the job fit."""
    if _is_lacked(planner, settings):
        return None
    with suppress(InputError, CannotRun):
        for plan in _plans(planner, leanest, settings):
            change = plan.step_s / planner.plan(plan.layout).step_s - 1
            seconds = f"{plan.step_s:,.0f}" if plan.step_s > 100 else f"{plan.step_s:.3g}"
            return (
                f"{as_toml(settings)}: {seconds} s a step, {change * 100:+.1f} % against the same "
                f"layout without it, in {plan.peak_gib:,.1f} GiB ({plan.layout})"
                + _whole_run(planner, plan)
            )
    return None


def _whole_run(planner: Planner, plan: Plan) -> str:
    cost = training_cost(planner.spec, planner.graph, plan)
    usd = f" and ${cost.usd.value:,.0f}" if cost.usd else ""
    return f"; {cost.days.value * 24:,.1f} hours{usd} in all" if cost.days else ""


def _plans(planner: Planner, leanest: Layout, settings: Settings) -> Iterator[Plan]:
    """The best plan with these settings at the parallel degrees of `leanest`, if one fits."""
    spec, cluster = planner.spec, planner.cost_model.cluster
    kept = {key: [getattr(leanest, key)] for key in ("dp", "tp", "pp", "cp", "ep", "micro_batch")}
    plan = spec.plan if planner.graph.placed else spec.plan.model_copy(update=kept)
    spec = spec.model_copy(update={"train": spec.train.model_copy(update=settings), "plan": plan})
    check_recipes(spec, cluster.device)
    rewrites = settings.keys() & {"dtype", "loss", "lora", "base_dtype"}
    graph = build_graph(spec) if rewrites else planner.graph
    programs = Programs(spec, graph, cluster.device.gpu)
    changed = planner.of_programs(programs)
    yield from changed.best(trainer_space(spec, graph, cluster), 1)


def _toml(value: Any) -> str:
    return f"{{ rank = {value.rank} }}" if isinstance(value, LoraSpec) else json.dumps(value)
