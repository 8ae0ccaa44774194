"""Read a CSV of training runs. Each row becomes a spec whose layout is pinned."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import starmap
from math import prod
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.runs.columns import COLUMNS, KEYS
from harness.runs.on_disk import SortedOnDisk
from harness.spec.fields import is_hub_id
from harness.spec.knobs import Affects, knobs_affecting
from harness.spec.load import spec_from
from harness.spec.schema import MeshSpec, Spec
from harness.spec.source import Key, Row, Source
from harness.spec.syntax import parse_toml
from harness.spec.text import read_text
from harness.spec.units import UnitWarnings
from harness.tabular.figures import Figures
from harness.tabular.files import Refusal, decoded, read_bytes, uncoloured
from harness.tabular.sheet import Cells, Sheet

_MODELS = ("family", "preset", "hf_config", "spec", "exported", "module")
_UNSTATED = {"", "-", "–", "—", "na", "n/a", "#n/a", "null"}
_TEXT_MARK = re.compile(r"\A'(?=[-=+@'])")  # which keeps a spreadsheet from running a cell
_SHARING_ORDER = (
    "spec",
    *(name for key, name in KEYS.items() if key[0] in ("model", "train")),
    "device",
    *knobs_affecting(Affects.SHARDING),
    *(name for key, name in KEYS.items() if key[0] == "mesh"),
)


@dataclass(frozen=True)
class Run:
    """One row of a runs table. One of `spec` and `error` is set.

    The last four fields are what was measured, if stated.
    """

    id: str
    line: int
    source: str = ""
    group: str = ""
    spec: Spec | None = None
    error: str | None = None
    step_s: float | None = None
    peak_gib: float | None = None
    peak_kind: str | None = None  # allocated, reserved or device
    oom: bool | None = None


def read_runs(path: str | os.PathLike[str], *, trust_code: bool = False) -> list[Run]:
    """The runs of a CSV, in its order. A bad row gets an `error`, and the others are still read."""
    return list(RunsTable(Path(path), trust_code))


def figures_of(sheet: Sheet) -> Figures:
    """The parser for a runs table's numbers."""
    sizes, times = (
        [name for name, column in COLUMNS.items() if column.value_type is number_type]
        for number_type in (int, float)
    )
    return sheet.figures([name for name in sizes if name != "stage_layers"], times)


class RunsTable:
    """A CSV's runs, each made when it is asked for. A spec takes far more memory than its row."""

    def __init__(self, path: Path, trust_code: bool = False) -> None:
        self.path, self.trust_code = path, trust_code
        try:
            self.sheet = Sheet(path, decoded(read_bytes(path)), COLUMNS)
            if not any(name in self.sheet.columns for name in _MODELS):
                raise Refusal(
                    "no header of a runs table was found",
                    "It needs a column that gives each run's model (family with its sizes, preset, "
                    "hf_config or spec) beside others such as device, nodes, seq, dp and tp.",
                )
            if not next(self.sheet.rows(), None):
                raise Refusal("it holds no rows", "Check that it is the right file, and whole.")
        except Refusal as refusal:
            raise refusal.at(path) from None
        self.sheet.warn_of_ignored(COLUMNS)
        self.figures, self.units = figures_of(self.sheet), UnitWarnings()
        # Rows repeat each other.
        self.value, self.base = lru_cache(2**12)(self._value), lru_cache(2**6)(self._base)

    def __iter__(self) -> Iterator[Run]:
        return starmap(self.run, self.sheet.rows())

    def by_model(self, without: Collection[int] = ()) -> Iterator[Run]:
        """The runs but those on the lines `without`. Any that can share a graph are together."""
        names = [name for name in _SHARING_ORDER if name in self.sheet.columns]
        keyed = (
            ("\t".join(cells[name] for name in names), (line, cells, excess))
            for line, cells, excess in self.sheet.rows()
            if line not in without
        )
        return starmap(self.run, SortedOnDisk(keyed))

    def run(self, line: int, cells: Cells, excess: Refusal | None) -> Run:
        values: dict[str, Any] = {}
        refusals = []
        for name, cell in cells.items():
            try:
                if (value := self.value(name, cell)) is not None:
                    values[name] = value
            except Refusal as refusal:
                refusals.append(Refusal(f"column {refusal.cause}", refusal.remedy))
        fields = {"id": str(line), "line": line}
        fields |= {name: values[name] for name in Run.__dataclass_fields__ if name in values}
        fields.pop("spec", None)
        errors = [
            str(refusal.at(self.path, line)) for refusal in ([excess] if excess else refusals)
        ]
        if not errors:
            try:
                fields["spec"] = self._spec(line, values)
            except InputError as error:
                errors = [str(error)]
        return Run(**fields, error="\n".join(errors) or None)  # type: ignore[arg-type]

    def _value(self, name: str, cell: str) -> Any:
        cell = uncoloured(cell).strip().strip("\u200b\ufeff")
        if cell.lower() in _UNSTATED:
            return None
        return COLUMNS[name].value(name, _TEXT_MARK.sub("", cell), self.figures)

    def _base(self, written: str) -> tuple[Path, str, dict[str, Any]]:
        text = read_text(path := self._beside(written))
        return path, text, parse_toml(path, text)

    def _beside(self, written: str) -> Path:
        return self.path.parent / os.path.expanduser(written.replace("\0", "?"))

    def _spec(self, line: int, values: dict[str, Any]) -> Spec:
        """The spec that the row names, or an empty one, with the row's cells written over it."""
        path, text, data = self.path, "", dict[str, Any]()
        if "spec" in values:
            try:
                path, text, base = self.base(values["spec"])
            except InputError as error:
                raise InputError(f"{self.path}:{line}: column spec: {error}") from None
            data = dict(base)
            for name in ("hf_config", "exported", "module"):  # the spec may be in another folder
                if name in values and (name != "module" or ".py:" in values[name]):
                    beside = self._beside(values[name])
                    if beside.exists() or name != "hf_config" or not is_hub_id(values[name]):
                        values[name] = str(beside.absolute())
        cells = {COLUMNS[name].key: value for name, value in values.items() if COLUMNS[name].key}
        row = Row(self.path, line, KEYS, frozenset(cells))
        source = Source(path, text, trust_code=self.trust_code, row=row)
        if not any(name in values for name in _MODELS):
            cause, remedy = "the row names no model", "Fill in family, preset, hf_config or spec."
            raise Refusal(cause, remedy).at(self.path, line)
        try:
            for key, value in cells.items():
                _copied_table(data, key[:-1])[str(key[-1])] = value
            _complete_mesh(_copied_table(data, ("mesh",)), values)
        except Refusal as refusal:
            raise refusal.within(f"column spec: {path}").at(self.path, line) from None
        return self.units.check(spec_from(data, source))


def _copied_table(data: dict[str, Any], key: Key) -> dict[str, Any]:
    """The table at `key`, replaced in `data` by a copy, because other rows share the original."""
    for name in map(str, key):
        if not isinstance(table := data.get(name, {}), dict):
            raise Refusal(f"a row needs a single [{name}] table", "Name a spec that has one.")
        data[name] = dict(table)
        data = data[name]
    return data


def _complete_mesh(mesh: dict[str, Any], values: dict[str, Any]) -> None:
    """Derive the node count from a row that gives its whole layout but no `nodes`."""
    if "nodes" in values:
        mesh.pop("axes", None)
    elif "dp" in values and not mesh.keys() & {"nodes", "axes"}:
        devices = prod(values.get(name, 1) for name in ("dp", "tp", "pp", "cp"))
        size = mesh.get("devices_per_node", min(devices, MeshSpec().node_size))
        if isinstance(size, int) and devices >= size > 0 == devices % size:
            mesh |= {"nodes": devices // size, "devices_per_node": size}
