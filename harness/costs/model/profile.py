"""Shipped profiles: for each device, one JSON file of fitted parameters."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from harness.costs.device import Device, shipped
from harness.costs.model.constants import Constants
from harness.costs.model.fit import Fit
from harness.costs.model.kinds import law_of
from harness.costs.model.ops import Array
from harness.costs.model.residual import GRID, Covariance, Residual

FOLDER = Path(__file__).parents[1] / "profiles"
MOST_BYTES = 50_000
_WEIGHT_STEP, _ERROR_STEP = 2e-4, 2e-3


@dataclass(frozen=True)
class Profile:
    """A device's fits, by kind. A kind with none uses the datasheet and the usual constants."""

    fits: Mapping[str, Fit] = field(default_factory=dict)
    credits: Mapping[str, str] = field(default_factory=dict)  # who made each source


def profile_of(device: Device) -> Profile:
    """The device's shipped profile. Empty if a spec declares other rates under a shipped name."""
    if device.like:
        return _shipped(device.like)
    known = shipped().get(name := device.name)
    rates = "tflops", "memory_gb_per_s", "link_gb_per_s"
    same = known and all(getattr(known, rate) == getattr(device, rate) for rate in rates)
    return _shipped(name) if same else Profile()


@cache
def _shipped(name: str) -> Profile:
    path = FOLDER / f"{name}.json"
    return loads(path.read_text(encoding="utf-8")) if path.exists() else Profile()


def dumps(profile: Profile) -> str:
    """The profile as JSON with a line for each field, so that a diff shows what changed."""
    tables = {"credits": profile.credits} | {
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
    tables = json.loads(text)
    credits = tables.pop("credits")
    return Profile({kind: _restored(kind, table) for kind, table in tables.items()}, credits)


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
