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
from harness.costs.model.kinds import LAWS
from harness.costs.model.ops import Array
from harness.costs.model.residual import GRID, Kernel, Residual

FOLDER = Path(__file__).parents[1] / "profiles"
MOST_BYTES = 50_000
_WEIGHT_STEP, _ERROR_STEP = 2e-4, 2e-3


@dataclass(frozen=True)
class Profile:
    """A kind with no fit is priced from the datasheet, by its law's usual constants."""

    fits: Mapping[str, Fit] = field(default_factory=dict)
    credits: Mapping[str, str] = field(default_factory=dict)  # who made each source


def profile_of(device: Device) -> Profile:
    """A spec may declare other rates under a shipped name, and that is another device."""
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
    """A line for each field, so that a rebuild's diff says what changed."""
    tables = {"credits": profile.credits} | {k: _stored(fit) for k, fit in profile.fits.items()}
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
    residual, kernel = fit.residual, fit.residual.kernel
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
        "lengths": _short(kernel.lengths),
        "kernel": _short([kernel.signal, kernel.noise, kernel.shared]),
        "centres": _packed(residual.centres[order].T * GRID),
        "groups": _packed(residual.groups[order]),
        "weights": _packed(residual.weights[order] / _WEIGHT_STEP),
        "errors": _packed(residual.errors[order] / _ERROR_STEP),
    }


def _restored(kind: str, table: Mapping[str, Any]) -> Fit:
    residual = Residual(
        Kernel(np.array(table["lengths"]), *table["kernel"]),
        _unpacked(table["centres"]).reshape(len(table["lengths"]), -1).T / GRID,
        _unpacked(table["groups"]).astype(np.intp),
        _unpacked(table["weights"]) * _WEIGHT_STEP,
        _unpacked(table["errors"]) * _ERROR_STEP,
    )
    factors = {label: (fixed, busy) for label, (fixed, busy) in table["factors"].items()}
    seen = tuple(table["variants"]), frozenset(table["families"]), np.array(table["box"])
    return Fit(LAWS[kind], Constants(table["constants"], factors), residual, *seen, table["spread"])


def _short(values: ArrayLike) -> Any:
    return np.vectorize(lambda value: float(f"{value:.6g}"))(values).tolist()


def _packed(values: ArrayLike) -> str:
    """Whole numbers. They deflate well with the sign in the lowest bit and like bytes together."""
    whole = np.round(np.asarray(values, float)).astype(np.int64).ravel()
    folded = (2 * np.abs(whole) + (whole < 0)).astype("<u4")
    return base64.b85encode(
        zlib.compress(folded.view(np.uint8).reshape(-1, 4).T.tobytes(), 9)
    ).decode()


def _unpacked(text: str) -> Array:
    planes = np.frombuffer(zlib.decompress(base64.b85decode(text)), np.uint8).reshape(4, -1)
    folded = planes.T.copy().view("<u4").ravel()
    return (folded >> 1) * np.where(folded & 1, -1.0, 1.0)
