"""Plan each of a spec's meshes, so that one which fails does not lose the others."""

from collections.abc import Callable
from pathlib import Path

from harness.costs.device import is_local, named_device
from harness.errors import InputError, NoFitError
from harness.report.result import Result
from harness.spec.meshes import each_mesh
from harness.spec.schema import Spec


def over_meshes(spec: Spec, costs: Path, work: Callable[[Spec], Result]) -> Result:
    """Call `work` on each mesh of a spec. Raises only if every mesh fails."""
    specs = each_mesh(spec)
    if len(specs) == 1:
        return work(spec)
    for mesh_spec in specs:  # a misspelt device is a fault of the spec, not a finding
        if not is_local(mesh_spec.mesh.device):
            named_device(mesh_spec, mesh_spec.mesh.device)
    results, errors = [], []
    for mesh_spec in specs:
        try:
            results.append(work(mesh_spec))
        except (InputError, NoFitError) as error:
            errors.append(error)
            results.append(Result(mesh_spec, costs, failure=str(error)))
    if len(errors) < len(specs):
        return Result(spec, costs, meshes=tuple(results))
    if len({result.failure for result in results}) == 1:
        raise errors[0]
    error_type = (
        NoFitError if any(isinstance(error, NoFitError) for error in errors) else InputError
    )
    raise error_type(
        "\n".join(f"mesh {result.spec.mesh.name!r}: {result.failure}" for result in results)
    )
