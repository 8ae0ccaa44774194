"""Once a spec has one error, run the remaining checks, and report all the errors together."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from harness.costs.device import is_local, named_device, shipped
from harness.errors import HarnessError
from harness.spec.meshes import each_mesh
from harness.spec.salvage import Salvaged, salvage
from harness.spec.schema import Spec
from harness.spec.source import MOST_PROBLEMS, SpecError

# Past these, the first error should not wait for the rest.
_MOST_CHARACTERS = 2**20
_MOST_OPS = 2_000  # or sweep points


def with_the_rest(error: SpecError) -> SpecError:
    """The error with the spec's other problems added. This runs none of the user's code."""
    source = error.source
    if (
        source.row
        or not 0 < len(source.text) <= _MOST_CHARACTERS
        or len(error.problems) > MOST_PROBLEMS
    ):
        return error
    if (salvaged := salvage(source)).spec:
        _check(salvaged.spec, salvaged)
    known = {problem.key for problem in error.problems}
    return source.error(
        [*error.problems, *(problem for problem in salvaged.problems if problem.key not in known)]
    )


def _check(spec: Spec, salvaged: Salvaged) -> None:
    """Run the checks that the salvaged spec still allows, and add their problems to `salvaged`."""
    from harness.api.planning import points_of
    from harness.costs.roofline import Cluster
    from harness.graph.build import build_graph
    from harness.search.trainer_limits import trainer_space

    if sum(prod(map(len, sweep.grid.values())) for sweep in spec.sweeps) <= _MOST_OPS:
        with _collecting_problems(salvaged):
            points_of(spec)
    sized = not salvaged.lacks("mesh", "nodes", "devices_per_node", "axes", "global_batch")
    pinned = spec.plan.model_fields_set - {"headroom"}
    for mesh_spec in each_mesh(spec):
        device = next(iter(shipped().values()))  # which layouts are legal does not depend on it
        if not is_local(mesh_spec.mesh.device):
            with _collecting_problems(salvaged):
                device = named_device(mesh_spec, mesh_spec.mesh.device)
        if _is_quick(spec) and not salvaged.lacks("model"):
            with _collecting_problems(salvaged):
                graph = build_graph(mesh_spec)
                if sized and pinned:
                    trainer_space(mesh_spec, graph, Cluster.of(mesh_spec.mesh, device))


def _is_quick(spec: Spec) -> bool:
    if not (model := spec.model) or model.module or model.exported:
        return False
    return len(model.ops) + sum(len(block.ops) for block in model.blocks) <= _MOST_OPS


@contextmanager
def _collecting_problems(salvaged: Salvaged) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        salvaged.add(error.problems)
    except HarnessError:
        pass  # an error in another file, which can wait
