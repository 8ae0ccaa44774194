"""Run the searches that explain a plan, and write its report."""

import os
from dataclasses import replace
from pathlib import Path

from harness.report.markdown import write_markdown
from harness.report.result import Explanation, Result


def write_report(result: Result, out: str | os.PathLike[str] = "reports") -> Path:
    """Write the markdown report, its pictures and its data into `out`. Returns the report's path.

    The report explains the winner, so this first runs the searches of `explained`.
    """
    return write_markdown(explained(result, with_launch=True), out)


def explained(result: Result, with_launch: bool = False) -> Result:
    """The result with an `Explanation` of each mesh's winner, which takes several more searches.

    `with_launch` also finds a trainer's config, unless one was exported already. `Answers` keeps
    what it has found, so explaining a result again costs nothing.
    """
    if result.meshes:
        return replace(result, meshes=tuple(explained(mesh, with_launch) for mesh in result.meshes))
    if not (planned := result.planned):
        return result
    answers = planned.answers
    explanation = Explanation(
        alternatives=answers.rivals,
        frontier=answers.frontier,
        better_batches=answers.batches,
        launch=(planned.export or answers.launch) if with_launch else None,
    )
    return replace(result, planned=replace(planned, explanation=explanation))
