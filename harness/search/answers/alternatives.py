"""What becomes of a layout that did not win: it is slower, does not fit, or cannot run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tomli
from pydantic import ValidationError

from harness.errors import InputError, suggest
from harness.layout.layout import Layout
from harness.layout.modules import modules_in
from harness.search.search import Layouts, Planner
from harness.search.trainer_limits import trainer_space
from harness.simulate.plan import Plan
from harness.spec.explain import explain
from harness.spec.knobs import KNOBS
from harness.spec.schema import PlanSpec
from harness.spec.source import Source

_PAIR = re.compile(r"[\s,]*([\w.-]+)\s*=\s*(\[[^\]]*\]|[^\s,]+)[\s,]*")


@dataclass(frozen=True)
class Alternative:
    """A layout to compare with the winner, named by the user or by `usual_alternatives`."""

    name: str
    plan: Plan | None = None  # the fastest that fits or, if none does, the smallest
    fits: bool = True
    refusal: str | None = None  # why there is no plan


def parse_settings(text: str) -> dict[str, Any]:
    """Parse a `--why`, such as "tp=8,pp=2", into pins as `[plan]` holds them."""
    label, pairs = f"--why {text}", _PAIR.findall(text) if len(text) < 10_000 else []
    if not pairs or _PAIR.sub("", text):
        raise InputError(f'{label}: not a list of settings.\n  Write it like --why "tp=8,pp=2".')
    given: dict[str, Any] = {}
    for name, written in pairs:
        key = name.lower().removeprefix("plan.").replace("-", "_")
        if key not in KNOBS:
            raise InputError(f"{label}: no setting {name!r}.\n  {suggest(key, KNOBS)}")
        if key in given:
            raise InputError(f"{label}: {key} is given twice.\n  Use a --why for each layout.")
        given[key] = written.lower()
        if written.startswith("["):  # of names, whose quotes a shell has stripped
            given[key] = re.findall(r"""[^\s,'"]+""", given[key][1:-1])
        with suppress(ValueError, RecursionError):
            given[key] = tomli.loads(f"value = {written.lower()}")["value"]
    try:
        return PlanSpec.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        key, cause, remedy = explain(error, PlanSpec)[0]
        raise InputError(f"{label}: {key[0]}: {cause}\n  {remedy}") from None


def named_alternative(planner: Planner, text: str) -> Alternative:
    pins, modules = parse_settings(text), modules_in(planner.graph)
    if (named := pins.get("recompute_modules")) and not set(named) & set(modules):
        refusal = f"the model has none of these modules. It has {', '.join(modules) or 'none'}."
        return Alternative(text, refusal=refusal)
    if named and "selective" not in pins.get("recompute", ["selective"]):
        return Alternative(text, refusal="only selective recompute has modules.")
    return _alternative(planner, text, pins)


def usual_alternatives(planner: Planner, winner: Layout) -> Iterator[Alternative]:
    """The layouts that most people try first, except for one that the winner already is."""
    cluster, graph = planner.cost_model.cluster, planner.graph
    if graph.placed or not graph.has_layouts:
        return
    node = min(cluster.node_size, cluster.devices, 8)
    plain = {"cp": 1, "schedule": "1f1b"}
    usual: dict[str, dict[str, Any]] = {"Data parallelism alone": {"tp": 1, "pp": 1, "ep": 1}}
    if node > 1 and graph.splits_by(node):
        usual["Tensor parallelism in each node"] = {"tp": node}
    for name, settings in usual.items():
        if any(getattr(winner, key) != value for key, value in (plain | settings).items()):
            yield _alternative(
                planner, name, {key: [value] for key, value in (plain | settings).items()}
            )


def _alternative(planner: Planner, name: str, pins: dict[str, Any]) -> Alternative:
    """The best layout with these pins. The spec's own pins hold too, unless they conflict."""
    try:
        try:
            space = _space(planner, planner.spec.plan.model_copy(update=pins))
        except InputError:
            space = _space(planner, PlanSpec(**pins))
    except InputError as error:
        first, remedy = str(error).splitlines()[:2]
        return Alternative(name, refusal=f"{first.split(': ', 2)[-1]} {remedy.strip()}")
    if plan := planner.fastest(space):
        return Alternative(name, plan)
    if (leanest := planner.leanest(space)) and not planner.fits(leanest):
        return Alternative(name, planner.plan(leanest), fits=False)
    return Alternative(name, refusal=f"{next(reversed(planner.excluded))}.")


def _space(planner: Planner, pins: PlanSpec) -> Layouts:
    named = pins.model_copy(update={"per_op": None})
    spec = planner.spec.model_copy(update={"plan": named})
    spec._source = Source()  # the pins are on no line of the spec, so an error must cite none
    return trainer_space(spec, planner.graph, planner.cost_model.cluster)


def differences_s(parts_s: Mapping[str, float], winner_s: Mapping[str, float]) -> dict[str, float]:
    """How much longer each part of a step takes than the winner's, largest difference first.

    The differences add up to the gap between the two steps.
    """
    gaps = {part: time_s - winner_s.get(part, 0) for part, time_s in parts_s.items()}
    return {part: gaps[part] for part in sorted(gaps, key=lambda part: -abs(gaps[part]))}
