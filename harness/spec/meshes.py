"""`[[mesh]]`: several meshes in a spec. Each is checked, and later planned, as if it were alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from harness.spec.schema import Spec
from harness.spec.source import MOST_PROBLEMS, Problem, Source, SpecError

MAX_MESHES = 32


@dataclass(frozen=True)
class _MeshSource(Source):
    """Finds the keys of `mesh` in one of the file's meshes."""

    index: int = 0

    @classmethod
    def of(cls, source: Source, index: int) -> "_MeshSource":
        own = {name: getattr(source, name) for name in Source.__dataclass_fields__}
        return cls(**own, index=index)

    def error(self, problems: Iterable[Problem]) -> SpecError:
        whole = Source(**{name: getattr(self, name) for name in Source.__dataclass_fields__})
        return whole.error(
            each._replace(key=("mesh", self.index, *each.key[1:]))
            if each.key[:1] == ("mesh",)
            else each
            for each in problems
        )


def with_meshes(
    data: dict[str, Any], source: Source, check: Callable[[dict[str, Any], Source], Spec]
) -> Spec:
    """`data["mesh"]` is a list, and `check` validates a spec that has one mesh."""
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
    specs[0]._meshes = tuple(each.mesh for each in specs)
    return specs[0]


def each_mesh(spec: Spec) -> list[Spec]:
    """The spec once for each of its meshes."""
    if len(spec.meshes) == 1:
        return [spec]
    found = [spec.model_copy(update={"mesh": mesh}) for mesh in spec.meshes]
    for index, each in enumerate(found):
        each._source, each._meshes = _MeshSource.of(spec.source, index), ()
    return found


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
