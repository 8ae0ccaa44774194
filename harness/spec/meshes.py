"""Several meshes in a spec, from `[[mesh]]` or lists. Each is checked and planned as if alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from harness.spec.explain import explain
from harness.spec.fields import MAX_DEVICES, MAX_MESHES
from harness.spec.mesh_lists import combination_name, combinations, list_problems, mesh_count
from harness.spec.schema import MeshOrigin, MeshSpec, Spec
from harness.spec.source import Key, Problem, Source, SpecError


@dataclass(frozen=True)
class _MeshSource(Source):
    """A `Source` whose errors under `mesh` point at one mesh's table, and its items of lists."""

    origin: MeshOrigin = field(default_factory=MeshOrigin)

    @classmethod
    def of(cls, source: Source, origin: MeshOrigin) -> "_MeshSource":
        fields = {name: getattr(source, name) for name in Source.__dataclass_fields__}
        return cls(**fields, origin=origin)

    def error(self, problems: Iterable[Problem]) -> SpecError:
        plain_source = Source(**{name: getattr(self, name) for name in Source.__dataclass_fields__})
        return plain_source.error(_located(problems, self.origin))


def with_meshes(
    data: dict[str, Any], source: Source, check: Callable[[dict[str, Any], Source], Spec]
) -> Spec:
    """Validate a spec that may have several meshes. `check` validates a spec with one mesh."""
    written = _written_meshes(data, source)
    meshes, problems = [], list[Problem]()
    for table, origin in written:
        try:
            meshes.append(mesh := Spec.model_validate({"mesh": table}).mesh)
            problems += _located(mesh_problems(mesh), origin)
        except ValidationError as error:
            problems += _located(explain(error, Spec), origin)
    origins = [origin for _, origin in written]
    if len(written) > 1:
        if not problems:
            meshes = list(map(_named, meshes, origins))
            problems += _name_problems(meshes, origins)
        if source.row:
            remedy = "Give the row its device, nodes and devices_per_node."
            problems.append(Problem(("mesh",), "a run has one mesh, not several.", remedy))
    try:
        spec = check(data | {"mesh": written[0][0]}, _MeshSource.of(source, origins[0]))
    except SpecError as error:
        raise source.error([*error.problems, *problems]) from None
    if problems:
        raise source.error(problems)
    spec = spec.model_copy(update={"mesh": meshes[0]})
    spec._meshes, spec._origins = tuple(meshes), tuple(origins)
    return spec


def each_mesh(spec: Spec) -> list[Spec]:
    """The spec once for each of its meshes."""
    if len(spec.meshes) == 1:
        return [spec]
    specs = [spec.model_copy(update={"mesh": mesh}) for mesh in spec.meshes]
    for mesh_spec, origin in zip(specs, spec.mesh_origins, strict=True):
        mesh_spec._source = _MeshSource.of(spec.source, origin)
        mesh_spec._meshes, mesh_spec._origins = (), (origin,)
    return specs


def mesh_problems(mesh: MeshSpec) -> Iterator[Problem]:
    if mesh.axes and mesh.nodes:
        yield Problem(
            ("mesh", "axes"),
            "nodes gives the mesh's size too.",
            "Remove one, or --set mesh.nodes=None.",
        )
    if mesh.grid and mesh.topology not in ("mesh2d", "torus2d"):
        remedy = 'Remove it, or set topology to "mesh2d" or "torus2d".'
        yield Problem(("mesh", "grid"), f"a {mesh.topology} mesh has no grid.", remedy)
    elif mesh.grid and mesh.grid[0] * mesh.grid[1] != mesh.devices:
        cause = "a grid of {:,} × {:,} does not hold the mesh's {:,} devices."
        remedy = "Write [rows, columns], with that product."
        yield Problem(("mesh", "grid"), cause.format(*mesh.grid, mesh.devices), remedy)
    if mesh.devices > MAX_DEVICES:
        cause = f"{mesh.devices:,} devices are over the limit of {MAX_DEVICES:,}."
        yield Problem(("mesh", "axes" if mesh.axes else "nodes"), cause, "Use a smaller mesh.")


def _written_meshes(data: dict[str, Any], source: Source) -> list[tuple[Any, MeshOrigin]]:
    """Each mesh's table of single values, not yet validated, and where it was written."""
    tables: dict[Key, Any] = {("mesh",): data["mesh"]}
    if isinstance(data["mesh"], list):
        tables = {("mesh", index): table for index, table in enumerate(data["mesh"])}
    declared = list(data["devices"]) if isinstance(data.get("devices"), dict) else []
    if not tables or (count := sum(map(mesh_count, tables.values()))) > MAX_MESHES:
        cause = f"it gives {count if tables else 0:,} meshes."
        remedy = f"Declare from 1 to {MAX_MESHES:,}. Lists give every combination of their values."
        raise source.error([Problem(("mesh",), cause, remedy)])
    if problems := [
        problem for key, table in tables.items() for problem in list_problems(table, key, declared)
    ]:
        raise source.error(problems)
    return [mesh for key, table in tables.items() for mesh in combinations(table, key, declared)]


def _located(problems: Iterable[Problem], origin: MeshOrigin) -> Iterator[Problem]:
    """The problems, with each key under `mesh` changed to the key that was written."""
    for problem in problems:
        if (key := problem.key)[:1] == ("mesh",):
            item = [origin.items[str(key[1])]] if key[1:] and key[1] in origin.items else []
            problem = problem._replace(key=(*origin.table, *key[1:2], *item, *key[2:]))
        yield problem


def _named(mesh: MeshSpec, origin: MeshOrigin) -> MeshSpec:
    if not origin.is_listed:
        return mesh
    return mesh.model_copy(update={"name": combination_name(mesh, origin)})


def _name_problems(meshes: list[MeshSpec], origins: list[MeshOrigin]) -> Iterator[Problem]:
    seen = set()
    for mesh, origin in zip(meshes, origins, strict=True):
        if mesh.name is None:
            yield Problem(origin.table, "each of several meshes needs a name.", 'Add name = "…".')
        elif mesh.name in seen and origin.is_listed:
            cause = f"two meshes would be named {mesh.name!r}."
            yield Problem(origin.table, cause, "Give this table another name, or drop one mesh.")
        elif mesh.name in seen:
            yield Problem((*origin.table, "name"), "another mesh has this name.", "Choose another.")
        seen.add(mesh.name)
