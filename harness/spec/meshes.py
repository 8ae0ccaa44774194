"""`[[mesh]]`: several meshes in a spec. Each is checked, and later planned, as if it were alone."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.errors import InputError
from harness.spec.schema import Spec
from harness.spec.source import Key, Problem, Source

MAX_MESHES = 32


@dataclass(frozen=True)
class _MeshSource(Source):
    """Finds the keys of `mesh` in one of the file's meshes."""

    index: int = 0

    @classmethod
    def of(cls, source: Source, index: int) -> "_MeshSource":
        own = {name: getattr(source, name) for name in Source.__dataclass_fields__}
        return cls(**own, index=index)

    @cached_property
    def _lines(self) -> dict[Key, int]:
        lines = super()._lines
        own = {("mesh", *key[2:]): lines[key] for key in lines if key[:2] == ("mesh", self.index)}
        return lines | own


def with_meshes(
    data: dict[str, Any], source: Source, check: Callable[[dict[str, Any], Source], Spec]
) -> Spec:
    """`data["mesh"]` is a list, and `check` validates a spec that has one mesh."""
    meshes, specs = data["mesh"], []
    if not 0 < len(meshes) <= MAX_MESHES:
        cause, remedy = f"{len(meshes):,} meshes.", f"Declare from 1 to {MAX_MESHES}."
        raise source.error([Problem(("mesh",), cause, remedy)])
    errors = [source.error(problems)] if (problems := list(_name_problems(meshes))) else []
    for index, mesh in enumerate(meshes):
        try:
            specs.append(check(data | {"mesh": mesh}, _MeshSource.of(source, index)))
        except InputError as error:
            errors.append(error)
    if errors:  # what is wrong outside the meshes was found once for each
        messages = (each for error in errors for each in re.split(r"\n(?=\S)", str(error)))
        raise InputError("\n".join(dict.fromkeys(messages)))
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
