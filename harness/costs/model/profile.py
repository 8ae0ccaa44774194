"""Shipped profiles: for each device, one JSON file of fitted parameters."""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tomli
from numpy.typing import ArrayLike

from harness.costs.device import Device, shipped
from harness.costs.model.constants import Constants
from harness.costs.model.fit import Fit
from harness.costs.model.kinds import law_of
from harness.costs.model.ops import Array
from harness.costs.model.residual import GRID, Covariance, Residual

FOLDER = Path(__file__).parents[1] / "profiles"
MOST_BYTES = 100_000
_WEIGHT_STEP, _ERROR_STEP = 2e-4, 2e-3
_BORROWED_SPREAD = 2.0  # assumed: a relative's fit errs so many times as much as it does at home


@dataclass(frozen=True)
class Profile:
    """A device's fits, by name. An op with none uses the datasheet and the usual constants."""

    fits: Mapping[str, Fit] = field(default_factory=dict)
    credits: Mapping[str, str] = field(default_factory=dict)  # who made each source
    sources: Mapping[str, list[str]] = field(default_factory=dict)  # those of each fit


class _StoredFits(Mapping[str, Fit]):
    """Fits that are unpacked on first use, since a plan needs only a few of them."""

    def __init__(self, tables: Mapping[str, Any]) -> None:
        self._tables, self._fits = tables, dict[str, Fit]()

    def __getitem__(self, name: str) -> Fit:
        if name not in self._fits:
            self._fits[name] = _restored(name, self._tables[name])
        return self._fits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)


def profile_of(device: Device) -> Profile:
    """The device's shipped profile. Empty if a spec declares other rates under a shipped name."""
    if device.like:
        return _shipped(device.like)
    known = shipped().get(name := device.name)
    rates = "tflops", "memory_gb_per_s", "link_gb_per_s"
    same = known and all(getattr(known, rate) == getattr(device, rate) for rate in rates)
    return _shipped(name) if same else Profile()


@cache
def relatives(name: str) -> tuple[str, ...]:
    """The devices whose fits this one may take, the nearest first."""
    nearest = tomli.loads((FOLDER / "relatives.toml").read_text(encoding="utf-8")).get(name)
    return (nearest, *relatives(nearest)) if nearest else ()


@cache
def _shipped(name: str) -> Profile:
    if not (FOLDER / f"{name}.json").exists():
        return Profile()
    tables = _tables(name)
    for relative in relatives(name):
        theirs = _tables(relative)
        for fit, sources in theirs["sources"].items():
            if fit not in tables and _carries_over(fit, shipped()[name], shipped()[relative]):
                tables[fit] = theirs[fit] | {"spread": _BORROWED_SPREAD * theirs[fit]["spread"]}
                tables["sources"][fit] = sources
                tables["credits"] |= {source: theirs["credits"][source] for source in sources}
    return _profile(tables)


def _tables(name: str) -> dict[str, Any]:
    return dict(json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8")))


def _carries_over(fit: str, device: Device, relative: Device) -> bool:
    if fit.startswith(("collective", "dispatch")):
        return device.is_on_pcie == relative.is_on_pcie
    if "fp8" in fit:
        return device.fp8_tflops is not None
    return fit != "attention latent"  # the device's own attention is nearer


def dumps(profile: Profile) -> str:
    """The profile as JSON with a line for each field, so that a diff shows what changed."""
    tables = {"credits": profile.credits, "sources": profile.sources} | {
        kind: _stored(fit) for kind, fit in profile.fits.items()
    }
    blocks = (
        f'"{name}": {{'
        + ",".join(f"\n  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        + "\n}"
        for name, table in tables.items()
    )
    return "{" + ",\n".join(blocks) + "}\n"


def loads(text: str) -> Profile:
    return _profile(json.loads(text))


def _profile(tables: dict[str, Any]) -> Profile:
    credits, sources = tables.pop("credits"), tables.pop("sources")
    return Profile(_StoredFits(tables), credits, sources)


def _stored(fit: Fit) -> dict[str, Any]:
    residual, covariance = fit.residual, fit.residual.covariance
    order = np.lexsort((*residual.centres.T[::-1], residual.groups))
    sources = f"{len(fit.law.levels)} "
    return {
        "constants": {name: _short(value) for name, value in fit.constants.values.items()},
        "factors": {
            label: np.round(pair, 3).tolist()
            for label, pair in fit.constants.factors.items()
            if not label.startswith(sources)
        },
        "variants": fit.groups,
        "families": sorted(fit.families),
        "box": np.round(fit.box, 2).tolist(),
        "spread": _short(fit.spread),
        "lengths": _short(covariance.lengths),
        "kernel": _short([covariance.signal, covariance.noise, covariance.shared]),
        "centres": _packed(residual.centres[order].T * GRID),
        "groups": _packed(residual.groups[order]),
        "weights": _packed(residual.weights[order] / _WEIGHT_STEP),
        "errors": _packed(residual.errors[order] / _ERROR_STEP),
    }


def _restored(kind: str, table: Mapping[str, Any]) -> Fit:
    residual = Residual(
        Covariance(np.array(table["lengths"]), *table["kernel"]),
        _unpacked(table["centres"]).reshape(len(table["lengths"]), -1).T / GRID,
        _unpacked(table["groups"]).astype(np.intp),
        _unpacked(table["weights"]) * _WEIGHT_STEP,
        _unpacked(table["errors"]) * _ERROR_STEP,
    )
    factors = {label: (fixed, busy) for label, (fixed, busy) in table["factors"].items()}
    seen = tuple(table["variants"]), frozenset(table["families"]), np.array(table["box"])
    return Fit(
        law_of(kind), Constants(table["constants"], factors), residual, *seen, table["spread"]
    )


def _short(values: ArrayLike) -> Any:
    return np.vectorize(lambda value: float(f"{value:.6g}"))(values).tolist()


def _packed(values: ArrayLike) -> str:
    """Round to integers and compress. The sign goes in the lowest bit, and like bytes together."""
    whole = np.round(np.asarray(values, float)).astype(np.int64).ravel()
    folded = (2 * np.abs(whole) + (whole < 0)).astype("<u4")
    return base64.b85encode(
        zlib.compress(folded.view(np.uint8).reshape(-1, 4).T.tobytes(), 9)
    ).decode()


def _unpacked(text: str) -> Array:
    planes = np.frombuffer(zlib.decompress(base64.b85decode(text)), np.uint8).reshape(4, -1)
    folded = planes.T.copy().view("<u4").ravel()
    return (folded >> 1) * np.where(folded & 1, -1.0, 1.0)
