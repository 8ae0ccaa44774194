"""Plan each of a spec's meshes, so that one which fails does not lose the others."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.costs.device import is_local, named_device
from harness.errors import HarnessError, InputError, NoFitError
from harness.report.choice import chosen, is_shortlist
from harness.report.result import Result
from harness.search.answers import Answers
from harness.search.savings import fallbacks
from harness.spec.meshes import each_mesh
from harness.spec.schema import Spec

Work = Callable[[Spec], Result]
_MOST_FAILURES = 10  # in one error


class _Unexplained(Answers):
    """The answers for a mesh that is only a row of a table: a report's searches are left out."""

    rivals = ()
    frontier = ()
    batches = ()
    launch = None


def over_meshes(spec: Spec, costs: Path, work: Work) -> Result:
    """Call `work` on each mesh of a spec. Raises only if every mesh fails."""
    specs, short = each_mesh(spec), is_shortlist(spec)
    if len(specs) == 1:
        return work(spec)
    for mesh_spec in specs:  # a misspelt device is a fault of the spec, not a finding
        if not is_local(mesh_spec.mesh.device):
            named_device(mesh_spec, mesh_spec.mesh.device)
    outcomes = [_outcome(mesh_spec, work, with_remedies=not short) for mesh_spec in specs]
    errors = [outcome for outcome in outcomes if isinstance(outcome, HarnessError)]
    if len(errors) == len(specs):
        raise _error_of_all(specs, errors, work if short else None)
    meshes = tuple(
        outcome
        if isinstance(outcome, Result)
        else Result(
            mesh_spec, costs, failure=str(outcome), out_of_memory=isinstance(outcome, NoFitError)
        )
        for mesh_spec, outcome in zip(specs, outcomes, strict=True)
    )
    result = Result(spec, costs, meshes=meshes)
    if not short:
        return result
    choice = chosen(result)
    return replace(result, meshes=tuple(m if m is choice else _unexplained(m) for m in meshes))


def _outcome(spec: Spec, work: Work, with_remedies: bool) -> Result | HarnessError:
    """The mesh's result, with a fallback if it fits only so, or else why it has none."""
    try:
        return work(spec.without_remedies())
    except InputError as error:
        return error
    except NoFitError as error:
        for settings in fallbacks(spec):
            with suppress(InputError, NoFitError):  # the trainer or the device may lack it
                return replace(work(spec.with_train(**settings).without_remedies()), needs=settings)
        return _with_remedies(spec, work, error) if with_remedies else error.with_traceback(None)


def _with_remedies(spec: Spec, work: Work, brief: HarnessError) -> HarnessError:
    """The error of a mesh that does not fit, with what would."""
    try:
        work(spec)
    except NoFitError as error:
        return error
    return brief


def _error_of_all(specs: list[Spec], errors: list[HarnessError], work: Work | None) -> HarnessError:
    """One error for meshes that all failed. With `work`, the largest that is full gets remedies."""
    if len(set(map(str, errors))) == 1:
        return errors[0]
    failures = list(zip(specs, errors, strict=True))
    full = [index for index, error in enumerate(errors) if isinstance(error, NoFitError)]
    if full and work:
        spec, error = failures.pop(max(full, key=lambda index: specs[index].mesh.devices))
        failures.insert(0, (spec, _with_remedies(spec, work, error)))
    shown = failures[:_MOST_FAILURES] if work else failures
    lines = [f"mesh {spec.mesh.name!r}: {error}" for spec, error in shown]
    if more := len(failures) - len(shown):
        lines.append(f"... and {more:,} more meshes have no plan.")
    return (NoFitError if full else InputError)("\n".join(lines))


def _unexplained(result: Result) -> Result:
    if not (planned := result.planned):
        return result
    answers = _Unexplained(planned.answers.planning, planned.answers.planner, planned.ranking)
    return replace(result, planned=replace(planned, answers=answers))
