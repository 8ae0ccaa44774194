"""The columns of a runs table: a few of its own, and the rest derived from the spec's keys."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from harness.spec.keys import leaves, tables
from harness.spec.schema import MeshSpec, ModelSpec, PlanSpec, TrainSpec
from harness.spec.source import Key
from harness.tabular.figures import Figures, truth
from harness.tabular.files import Refusal

_TABLES: dict[str, type[BaseModel]] = {
    "model": ModelSpec,
    "train": TrainSpec,
    "mesh": MeshSpec,
    "plan": PlanSpec,
}
_LISTS = {
    ("plan", "stage_layers"),
    ("plan", "recompute_modules"),
    ("train", "frozen"),
    ("train", "lora", "targets"),
}
_PEAK_KINDS = ("allocated", "reserved", "device")


class Column(NamedTuple):
    value_type: type  # bool, int, float or str
    key: Key = ()  # the spec's, if it has one

    def value(self, name: str, cell: str, figures: Figures) -> Any:
        """Parse one cell of this column, whose name is `name`."""
        if self.key in _LISTS:
            parts = re.findall(r"""[^\s,;|'"]+""", cell.removeprefix("[").removesuffix("]"))
            return [figures.whole(name, part) if self.value_type is int else part for part in parts]
        if self.value_type is bool:
            return truth(name, cell)
        if self.value_type is int:
            return figures.whole(name, cell)
        if name == "tokens" and (short := re.fullmatch(r"(.*\d)\s*([kmbgt])", cell, re.IGNORECASE)):
            return figures.plain(name, short[1]) + short[2]
        if self.value_type is float:
            return float(figures.plain(name, cell)) if self.key else figures.time(name, cell)
        if name == "peak_kind":
            if cell.lower() not in _PEAK_KINDS:
                raise Refusal(f"{name} is {cell[:40]!r}", f"Use one of: {', '.join(_PEAK_KINDS)}.")
            return cell.lower()
        return cell


def _columns(table: type[BaseModel], place: tuple[str, ...]) -> Iterator[tuple[str, Column]]:
    """A column for each key of this table of the spec, and of the tables within it."""
    for name, field in table.model_fields.items():
        key, leaf_types = (*place, name), set(leaves(field.annotation))
        if inner := next(tables(field.annotation), None):
            if key[0] != "model":  # whose tables are a written graph
                yield from _columns(inner, key)
        elif dict not in leaf_types:
            value_type = next(
                (option for option in (bool, float, int) if option in leaf_types), str
            )
            yield "_".join(key[1:]), Column(value_type, key)


COLUMNS = {name: Column(str) for name in ("id", "source", "group", "spec", "peak_kind")}
COLUMNS |= {"step_s": Column(float), "peak_gib": Column(float), "oom": Column(bool)}
for _name, _table in _TABLES.items():
    COLUMNS |= {name: column for name, column in _columns(_table, (_name,)) if name not in COLUMNS}
KEYS = {column.key: name for name, column in COLUMNS.items() if column.key}
