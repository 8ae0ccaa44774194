"""`[[mesh]]`: several meshes in a spec. Each is checked, and later planned, as if it were alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from harness.spec.schema import Spec
from harness.spec.source import MOST_PROBLEMS, Problem, Source, SpecError

MAX_MESHES = 32


@dataclass(frozen=True)
class _MeshSource(Source):
    """A `Source` whose errors under `mesh` point at the file's `[[mesh]]` number `index`."""

    index: int = 0

    @classmethod
    def of(cls, source: Source, index: int) -> "_MeshSource":
        fields = {name: getattr(source, name) for name in Source.__dataclass_fields__}
        return cls(**fields, index=index)

    def error(self, problems: Iterable[Problem]) -> SpecError:
        plain_source = Source(**{name: getattr(self, name) for name in Source.__dataclass_fields__})
        return plain_source.error(
            problem._replace(key=("mesh", self.index, *problem.key[1:]))
            if problem.key[:1] == ("mesh",)
            else problem
            for problem in problems
        )


def with_meshes(
    data: dict[str, Any], source: Source, check: Callable[[dict[str, Any], Source], Spec]
) -> Spec:
    """Validate a spec whose `data["mesh"]` is a list. `check` validates a spec with one mesh."""
    meshes, specs = data["mesh"], []
    if not 0 < len(meshes) <= MAX_MESHES:
        cause, remedy = f"{len(meshes):,} meshes.", f"Declare from 1 to {MAX_MESHES}."
        raise source.error([Problem(("mesh",), cause, remedy)])
    problems = list(_name_problems(meshes))
    for index, mesh in enumerate(meshes):
        try:
            specs.append(check(data | {"mesh": mesh}, _MeshSource.of(source, index)))
        except SpecError as error:
            problems += error.problems
            if len(problems) > MOST_PROBLEMS * MAX_MESHES:
                break
    if problems:
        raise source.error(problems)
    specs[0]._meshes = tuple(spec.mesh for spec in specs)
    return specs[0]


def each_mesh(spec: Spec) -> list[Spec]:
    """The spec once for each of its meshes."""
    if len(spec.meshes) == 1:
        return [spec]
    specs = [spec.model_copy(update={"mesh": mesh}) for mesh in spec.meshes]
    for index, mesh_spec in enumerate(specs):
        mesh_spec._source, mesh_spec._meshes = _MeshSource.of(spec.source, index), ()
    return specs


def _name_problems(meshes: list[Any]) -> Iterator[Problem]:
    seen = []
    for index, mesh in enumerate(meshes):
        if not isinstance(mesh, dict) or len(meshes) == 1:
            continue
        if (name := mesh.get("name")) is None:
            yield Problem(
                ("mesh", index), "each of several meshes needs a name.", 'Add name = "…".'
            )
        elif name in seen:
            yield Problem(("mesh", index, "name"), "another mesh has this name.", "Choose another.")
        seen.append(name)
