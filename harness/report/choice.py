"""Which of several meshes to choose, and which to describe in full."""

from math import inf

from harness.report.result import Result
from harness.search.training_cost import TrainingCost
from harness.simulate.plan import Plan
from harness.spec.schema import Spec

_MOST_DESCRIBED = 32


def is_shortlist(spec: Spec) -> bool:
    """Whether the spec asks for one mesh out of many, so that the others are rows of a table."""
    listed = any(origin.is_listed for origin in spec.mesh_origins)
    count = len(spec.meshes)
    return count > 1 and (listed or bool(spec.train.deadline) or count > _MOST_DESCRIBED)


def plan_of(mesh: Result) -> Plan:
    """The plan that stands for a mesh: the one that it exports."""
    assert mesh.recommended
    return mesh.recommended


def cost_of(mesh: Result) -> TrainingCost:
    return mesh.training_cost(plan_of(mesh))


def ranked(result: Result) -> list[Result]:
    """The meshes that have a plan, best first.

    Those that miss a deadline come last, fastest first. The others go by cost. Those with no price
    follow, by their device-hours if there is a deadline, and otherwise fastest first.
    """

    def key(mesh: Result) -> tuple[bool, float, float]:
        cost, seconds_per_token = cost_of(mesh), 1 / plan_of(mesh).tokens_per_s
        if cost.in_time and not cost.meets_deadline:
            return True, inf, seconds_per_token
        usd = cost.usd or cost.usd_per_billion_tokens
        devices = mesh.spec.mesh.devices if cost.in_time else 1
        return False, usd.value if usd else inf, devices * seconds_per_token

    return sorted((mesh for mesh in result.meshes if mesh.plans), key=key)


def chosen(result: Result) -> Result:
    """The cheapest mesh that meets any deadline or, if none does, the fastest."""
    return ranked(result)[0]


def in_order(result: Result) -> list[Result]:
    """The meshes as a table shows them: a shortlist best first, and others as they were written."""
    if not is_shortlist(result.spec):
        return list(result.meshes)
    return [*ranked(result), *(mesh for mesh in result.meshes if not mesh.plans)]


def described(result: Result) -> list[Result]:
    """The results that get their own lines and sections."""
    if result.meshes and is_shortlist(result.spec):
        return [chosen(result)]
    return list(result.meshes or (result,))
