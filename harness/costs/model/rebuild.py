"""Rebuild the shipped profiles: `python -m harness.costs.model.rebuild FOLDER`."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import ceil, log2
from pathlib import Path

import tomli

from harness.costs.device import Device, shipped
from harness.costs.importing import Imported, read_measurements
from harness.costs.model.kinds import fit_rows, is_fittable
from harness.costs.model.profile import FOLDER, MOST_BYTES, Profile, dumps
from harness.costs.roofline import Cluster
from harness.costs.rows import spans_nodes, split_passes
from harness.errors import HarnessError, InputError
from harness.measure.record import CostKey, Measurement

# Shares of the size limit. There are always fewer centres than rows.
_CENTRES = {"gemm": 1300, "attention": 1500, "pointwise": 300, "collective": 300}
_IN_A_CELL = {"gemm": 8, "attention": 8, "pointwise": 2, "collective": 1}  # half an octave wide


def read_folder(folder: Path) -> list[Imported]:
    """The measurements in a folder's CSV files, or in those of its `ops` folder."""
    paths = sorted((folder / "ops").glob("*.csv")) or sorted(folder.glob("*.csv"))
    if not paths:
        raise InputError(f"{folder}: no CSV files of measurements.")
    return [imported for path in paths for imported in read_measurements(path)]


def one_node(device: Device) -> Cluster:
    return Cluster(device, 8, 8, 8 * device.nic_gbps)


def build_profile(device: Device, measured: Iterable[Imported]) -> Profile:
    sets: dict[str, dict[CostKey, Measurement]] = defaultdict(dict)
    for imported in measured:
        # A collective across nodes measures someone's fabric, not the device.
        if imported.device == device.name and not spans_nodes(imported.row.shape):
            sets[imported.software.get("source", "")][imported.row.key] = imported.row
    kinds: dict[str, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for source, rows in sorted(sets.items()):
        for row in split_passes(rows).values():
            if is_fittable(row, device.gpu):
                kinds[row.shape.kind][source].append(row)
    fits = {}
    for kind, by_source in sorted(kinds.items()):
        pooled_rows, sources = zip(*_pooled(by_source), strict=True)
        centres = max(min(_CENTRES[kind], len(pooled_rows) * 2 // 3), 1)
        fits[kind] = fit_rows(one_node(device), pooled_rows, sources=sources, centres=centres)
    return Profile(fits, {source: _credit(source) for source in sorted(sets)})


def _pooled(sources: Mapping[str, list[Measurement]]) -> list[tuple[Measurement, str]]:
    """All rows with their sources. The widest is left unnamed, and so is the one predicted."""
    if len(sources) > 1:
        sources = {source: _thinned(rows) for source, rows in sources.items()}
    widest = max(sources, key=lambda source: len(sources[source]))
    return [(row, "" if name == widest else name) for name, rows in sources.items() for row in rows]


def _thinned(rows: list[Measurement]) -> list[Measurement]:
    """A few rows for each cell of sizes, so that a fine sweep does not outvote a wide one."""
    cells = defaultdict(list)
    for row in rows:
        kind, name, sizes = row.shape
        cells[name, *row.key[1:], *(round(2 * log2(size + 1)) for size in sizes)].append(row)
    return [row for cell in cells.values() for row in cell[:: ceil(len(cell) / _IN_A_CELL[kind])]]


def _credit(source: str) -> str:
    makers = tomli.loads((FOLDER / "credits.toml").read_text(encoding="utf-8"))
    return next((maker for name, maker in makers.items() if source.startswith(name)), source)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CSV files, as `harness costs import` takes")
    parser.add_argument("--out", type=Path, default=FOLDER)
    options = parser.parse_args(arguments)
    try:
        measured = read_folder(options.folder)
    except HarnessError as error:
        parser.error(str(error))
    options.out.mkdir(parents=True, exist_ok=True)
    for name, device in shipped().items():
        if device.like:  # it borrows that device's profile
            continue
        profile = build_profile(device, measured)
        text = dumps(profile)
        if len(text) > MOST_BYTES:
            parser.error(f"{name} needs {len(text):,} bytes, and the limit is {MOST_BYTES:,}.")
        (options.out / f"{name}.json").write_text(text, encoding="utf-8")
        print(f"{name}: {len(text):,} bytes, {', '.join(profile.fits) or 'the datasheet alone'}")


if __name__ == "__main__":
    main()
