"""Once a spec has one error, run the checks that were still to come, and tell of all together."""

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
_SHORT = 2**20  # characters
_QUICK = 2_000  # ops or sweep points


def with_the_rest(error: SpecError) -> SpecError:
    """It runs none of the user's code."""
    source = error.source
    if source.row or not 0 < len(source.text) <= _SHORT or len(error.problems) > MOST_PROBLEMS:
        return error
    if (found := salvage(source)).spec:
        _check(found.spec, found)
    known = {each.key for each in error.problems}
    return source.error([*error.problems, *(p for p in found.problems if p.key not in known)])


def _check(spec: Spec, found: Salvaged) -> None:
    from harness.api.planning import points_of
    from harness.costs.roofline import Cluster
    from harness.graph.build import build_graph
    from harness.layout.pins import layout_space

    if sum(prod(map(len, sweep.grid.values())) for sweep in spec.sweeps) <= _QUICK:
        with _noted(found):
            points_of(spec)
    sized = not found.lacks("mesh", "nodes", "devices_per_node", "axes", "global_batch")
    pinned = spec.plan.model_fields_set - {"headroom"}
    for each in each_mesh(spec):
        device = next(iter(shipped().values()))  # which layouts are legal does not depend on it
        if not is_local(each.mesh.device):
            with _noted(found):
                device = named_device(each, each.mesh.device)
        if _is_quick(spec) and not found.lacks("model"):
            with _noted(found):
                graph = build_graph(each)
                if sized and pinned:
                    layout_space(each, graph, Cluster.of(each.mesh, device))


def _is_quick(spec: Spec) -> bool:
    if not (model := spec.model) or model.module or model.exported:
        return False
    return len(model.ops) + sum(len(block.ops) for block in model.blocks) <= _QUICK


@contextmanager
def _noted(found: Salvaged) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        found.add(error.problems)
    except HarnessError:
        pass  # of another file, which can wait
