"""`harness verify --dry`: the leading plans in their real trainer."""

from collections.abc import Iterator

from harness.api.planning import File, planned_from, planning_of
from harness.costs.device import is_local
from harness.costs.table import CostTable
from harness.search.answers.export import check_recipe
from harness.spec.schema import Spec
from harness.trainers import TRAINERS
from harness.verify.launching import Launched, launch_dry


def launch_plans(
    spec: Spec,
    top: int = 3,
    time_limit_s: float = 600,
    costs: File = None,
    device: str | None = None,
    profile: bool = True,
) -> Iterator[Launched]:
    """Launch the export of each of the `top` plans on the dry GPU."""
    framework = spec.framework.like or spec.framework.name
    if framework not in TRAINERS:
        cause = f"--dry launches a trainer's export, and {framework!r} has none."
        raise spec.error(("train", "framework"), cause, f"Use one of: {', '.join(TRAINERS)}.")
    if is_local(device or spec.mesh.device):
        cause = "the dry GPU stands in for a named device."
        raise spec.error(("mesh", "device"), cause, 'Name one, such as "h100", or pass --device.')
    planning = planning_of(spec, device, profile)
    check_recipe(planning, framework)
    answers = planned_from(planning, CostTable(costs), top).answers
    for export in answers.exports(framework):
        yield launch_dry(export, answers.planner.cost_model, time_limit_s)
