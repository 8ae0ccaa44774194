"""The JSON's keys on choosing hardware: the deadline, what a mesh needs, and who runs its plan."""

from collections.abc import Callable
from typing import Any

from harness.report.choice import chosen, cost_of
from harness.report.result import Result
from harness.simulate.plan import Plan


def hardware_data(result: Result, plan_data: Callable[[Plan], dict[str, Any]]) -> dict[str, Any]:
    """The keys for one mesh."""
    data: dict[str, Any] = {"needs": dict(result.needs)} if result.needs else {}
    if deadline_days := result.spec.train.deadline_days:
        cost = cost_of(result) if result.plans else None
        data["deadline_days"] = deadline_days
        data["meets_deadline"] = bool(cost and cost.meets_deadline)
        data["in_time"] = cost.in_time if cost else "no"
    if (planned := result.planned) and (support := planned.support):
        data["trainers"] = [] if planned.lacks_trainer else list(support.trainers)
        if support.fastest and planned.lacks_trainer:
            trainers = {"trainers": list(support.trainers)}
            data["fastest_with_trainer"] = trainers | plan_data(support.fastest)
    return data


def with_choice(result: Result, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The meshes' entries. Under a deadline, each says whether it is the one to choose."""
    if not result.spec.train.deadline:
        return entries
    choice = chosen(result)
    return [
        entry | {"chosen": mesh is choice and entry["meets_deadline"]}
        for mesh, entry in zip(result.meshes, entries, strict=True)
    ]
