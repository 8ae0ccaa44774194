"""Rebuild the shipped profiles: `python -m harness.costs.model.rebuild FOLDER`."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import ceil, log2
from pathlib import Path

import numpy as np
import tomli

from harness.costs.device import Device, shipped
from harness.costs.importing import Imported, read_measurements
from harness.costs.model.expert_block import grouped_gemms
from harness.costs.model.fit import Fit
from harness.costs.model.fit_names import fit_name
from harness.costs.model.kinds import fit_rows, is_fittable, times_of
from harness.costs.model.profile import FOLDER, MOST_BYTES, Profile, dumps, relatives
from harness.costs.roofline import Cluster
from harness.costs.rows import spans_nodes, split_passes
from harness.errors import HarnessError, InputError
from harness.measure.record import CostKey, Measurement

# Shares of the size limit. There are always fewer centres than rows.
_CENTRES = {"gemm": 1300, "attention": 1500, "pointwise": 300, "collective": 300}
_FEW_CENTRES = 150  # for each of the other fits
_IN_A_CELL = {"gemm": 8, "attention": 8, "pointwise": 2, "collective": 1}  # half an octave wide

BySource = dict[str, list[Measurement]]


def read_folder(folder: Path) -> list[Imported]:
    """The measurements in a folder's CSV files, or in those of its `ops` folder."""
    paths = sorted((folder / "ops").glob("*.csv")) or sorted(folder.glob("*.csv"))
    if not paths:
        raise InputError(f"{folder}: no CSV files of measurements.")
    return [imported for path in paths for imported in read_measurements(path)]


def one_node(device: Device) -> Cluster:
    return Cluster(device, 8, 8, 8 * device.nic_gbps)


def build_profile(
    device: Device, measured: Iterable[Imported], relative: Profile | None = None
) -> Profile:
    """The device's profile. That of its nearest `relative` fills in what its rows cannot show."""
    cluster, theirs = one_node(device), relative.fits if relative else {}
    by_fit, fits = _rows_by_fit(device, measured), dict[str, Fit]()
    sources = {name: _chosen(name, by_source) for name, by_source in sorted(by_fit.items())}
    for name, by_source in sources.items():
        start = None
        if name == "attention latent":  # which has no rows of backward
            start = fits.get("attention") or theirs.get("attention")
        elif name == "collective" and device.nvlink_domain:  # whose rows are of one small host
            start = theirs.get(name)
        fits[name] = _fit(cluster, by_source, start)
    for name in [name for name in fits if name.startswith("expert_block")]:
        dense, [(source, blocks)] = name.replace("expert_block", "gemm"), sources[name].items()
        if rows := grouped_gemms(cluster, blocks, fits[name], fits.get(dense)):
            sources[f"grouped_{dense}"] = {source: rows}
            fits[f"grouped_{dense}"] = _fit(cluster, {source: rows})
    names = {name: sorted(by_source) for name, by_source in sources.items()}
    if relative and "attention latent" in fits.keys() & theirs.keys() and "attention" not in fits:
        [*_, latent_rows] = sources["attention latent"].values()
        fits["attention"] = _attention_like(cluster, theirs, fits["attention latent"], latent_rows)
        names["attention"] = sorted({*relative.sources["attention"], *names["attention latent"]})
    credited = sorted({source for of_fit in names.values() for source in of_fit})
    return Profile(fits, {source: _credit(source) for source in credited}, names)


def _rows_by_fit(device: Device, measured: Iterable[Imported]) -> dict[str, BySource]:
    sets: dict[str, dict[CostKey, Measurement]] = defaultdict(dict)
    for imported in measured:
        # A collective across nodes measures someone's fabric, not the device.
        if imported.device == device.name and not spans_nodes(imported.row.shape):
            sets[imported.software.get("source", "")][imported.row.key] = imported.row
    by_fit: dict[str, BySource] = defaultdict(lambda: defaultdict(list))
    for source, rows in sorted(sets.items()):
        for row in split_passes(rows).values():
            if is_fittable(row, device.gpu):
                by_fit[fit_name(row, device.gpu)][source].append(row)
    return by_fit


def _chosen(name: str, sources: BySource) -> BySource:
    """The sources to fit. Where they time different kernels, no factor relates them: take one."""
    if name.startswith("gemm fp8"):  # trainers use the fastest library's
        best = max(sources, key=lambda source: _high_rate(sources[source]))
    elif name.startswith(("dispatch", "expert_block")):
        best = max(sources, key=lambda source: len(sources[source]))
    else:
        return sources
    return {best: sources[best]}


def _high_rate(rows: list[Measurement]) -> float:
    return float(np.quantile([row.flops / (row.time_us or 1) for row in rows], 0.9))


def _fit(cluster: Cluster, sources: BySource, start: Fit | None = None) -> Fit:
    rows, names = zip(*_pooled(sources), strict=True)
    most = _CENTRES.get(fit_name(rows[0], cluster.device.gpu), _FEW_CENTRES)
    centres = max(min(most, len(rows) * 2 // 3), 1)
    return fit_rows(cluster, rows, None, names, centres, start.constants if start else None)


def _attention_like(
    cluster: Cluster, theirs: Mapping[str, Fit], latent: Fit, rows: list[Measurement]
) -> Fit:
    """A relative's attention, sped up as this device's long calls of latent attention are."""
    longest = sorted(rows, key=lambda row: row.flops)[len(rows) // 2 :]
    here, there = (
        times_of(cluster, fit, longest).time_us for fit in (latent, theirs["attention latent"])
    )
    fit = theirs["attention"]
    return replace(fit, constants=fit.constants.scaled(float(np.median(here / there))))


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
    built: dict[str, Profile] = {}
    for name in sorted(shipped(), key=lambda name: len(relatives(name))):
        if (device := shipped()[name]).like:  # it borrows that device's profile
            continue
        nearest = next((built[relative] for relative in relatives(name)), None)
        profile = built[name] = build_profile(device, measured, nearest)
        if not profile.fits:
            continue
        text = dumps(profile)
        if len(text) > MOST_BYTES:
            parser.error(f"{name} needs {len(text):,} bytes, and the limit is {MOST_BYTES:,}.")
        (options.out / f"{name}.json").write_text(text, encoding="utf-8")
        print(f"{name}: {len(text):,} bytes, {', '.join(profile.fits)}")


if __name__ == "__main__":
    main()
