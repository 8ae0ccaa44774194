"""Plan each of a spec's meshes, so that one which fails does not lose the others."""

from collections.abc import Callable
from pathlib import Path

from harness.costs.device import is_local, named_device
from harness.errors import InputError, NoFitError
from harness.report.result import Result
from harness.spec.meshes import each_mesh
from harness.spec.schema import Spec


def over_meshes(spec: Spec, costs: Path, work: Callable[[Spec], Result]) -> Result:
    specs = each_mesh(spec)
    if len(specs) == 1:
        return work(spec)
    for each in specs:  # a misspelt device is a fault of the spec, not a finding
        if not is_local(each.mesh.device):
            named_device(each, each.mesh.device)
    results, errors = [], []
    for each in specs:
        try:
            results.append(work(each))
        except (InputError, NoFitError) as error:
            errors.append(error)
            results.append(Result(each, costs, failure=str(error)))
    if len(errors) < len(specs):
        return Result(spec, costs, meshes=tuple(results))
    if len({each.failure for each in results}) == 1:
        raise errors[0]
    kind = NoFitError if any(isinstance(each, NoFitError) for each in errors) else InputError
    raise kind("\n".join(f"mesh {each.spec.mesh.name!r}: {each.failure}" for each in results))
