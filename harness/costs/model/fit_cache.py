"""Fit a table's rows once. Later plans, in this process or another, read the fit."""

import gzip
import hashlib
import json
import os
import zlib
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import platformdirs

from harness.costs.model.constants import Constants
from harness.costs.model.fit import Fit
from harness.costs.model.fit_names import fit_name
from harness.costs.model.kinds import fit_rows, law_of
from harness.costs.model.law import Law
from harness.costs.model.residual import Covariance, Residual
from harness.costs.roofline import Cluster
from harness.measure.record import Measurement

LEAST_ROWS = 500  # fewer are fitted in a moment
MOST_FILES = 100


def cache_folder() -> Path:
    default = platformdirs.user_cache_path("harness", appauthor=False) / "fits"
    return Path(os.environ.get("HARNESS_FITS_CACHE") or default)


def cached_fit(cluster: Cluster, rows: tuple[Measurement, ...], under: Fit | None) -> Fit:
    """`fit_rows`, unless these very rows were fitted before."""
    if rows[0].shape.kind not in ("collective", "dispatch"):  # one fit serves every mesh
        cluster = Cluster(cluster.device, 1, 1, cluster.device.nic_gbps)
    return _fitted(cluster, rows, under)


# A run plans again after each round of measuring, which leaves most kinds' rows as they were.
@lru_cache(maxsize=16)
def _fitted(cluster: Cluster, rows: tuple[Measurement, ...], under: Fit | None) -> Fit:
    if len(rows) < LEAST_ROWS:
        return fit_rows(cluster, rows, under)
    # The name covers all that the fit depends on, so no file is ever out of date.
    digest = hashlib.sha256(_code_digest())
    for part in (cluster, under and _dumps(under), *rows):
        digest.update(repr(part).encode())
    path = cache_folder() / f"{digest.hexdigest()[:32]}.fit.json.gz"
    law = law_of(fit_name(rows[0], cluster.device.gpu), cluster.device.gpu)
    with suppress(OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        return _loads(gzip.decompress(path.read_bytes()), law, under)  # gzip detects any damage
    data = _dumps(fit_rows(cluster, rows, under))
    with suppress(OSError):  # a cache is not worth an error
        _store(path, gzip.compress(data))
    return _loads(data, law, under)  # so that the first plan equals the later ones, to the bit


@cache
def _code_digest() -> bytes:
    digest = hashlib.sha256(f"{version('numpy')} {version('scipy')}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def _store(path: Path, data: bytes) -> None:
    """Write the file whole, since others may be reading, and drop the oldest beyond the limit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder, "draft")).write_bytes(data)
        draft.replace(path)
    for old in sorted(path.parent.glob("*.fit.json.gz"), key=os.path.getmtime)[:-MOST_FILES]:
        old.unlink()


def _dumps(fit: Fit) -> bytes:
    """JSON, and not a pickle, which would run the code of whoever can write to the folder."""
    data = {part.name: getattr(fit, part.name) for part in fields(fit)}
    del data["law"], data["under"]
    data |= {"constants": asdict(fit.constants), "residual": asdict(fit.residual)}
    data["families"] = sorted(fit.families)
    return json.dumps(data, default=lambda array: array.tolist()).encode()


def _loads(text: bytes, law: Law, under: Fit | None) -> Fit:
    data = json.loads(text)
    residual = _with_arrays(data["residual"])
    residual["covariance"] = Covariance(**_with_arrays(residual["covariance"]))
    return Fit(
        law,
        Constants(**data["constants"]),
        Residual(**residual),
        tuple(data["groups"]),
        frozenset(data["families"]),
        np.array(data["box"]),
        data["spread"],
        under,
        data["kept"],
    )


def _with_arrays(table: dict[str, Any]) -> dict[str, Any]:
    return {key: np.array(item) if isinstance(item, list) else item for key, item in table.items()}
