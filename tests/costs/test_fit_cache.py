"""A table's rows are fitted once, and a stored fit is never used for anything else."""

from dataclasses import replace
from pathlib import Path

import pytest

from harness.costs.cost_model import CostModel
from harness.costs.device import shipped
from harness.costs.importing.op_rows import gemm_row
from harness.costs.model import fit_cache
from harness.costs.roofline import Cluster
from harness.costs.rows import collective_row

CLUSTER = Cluster(shipped()["h100-sxm-80gb"], devices=16, node_size=8, inter_node_gbps=3200)
GEMMS = [
    gemm_row((1, m, 4096, 4096), "bf16", "forward", "eager", status="measured", time_us=9 + m / 15)
    for m in range(256, 3000, 256)
]
COLLECTIVES = [
    collective_row("all_gather", 16, 8, 2**n, time_us=40 + 2**n / 1e5) for n in range(20, 28)
]


@pytest.fixture(autouse=True)
def fits(monkeypatch):
    """The number of rows in each fit that is made."""
    made, fit_rows = [], fit_cache.fit_rows
    monkeypatch.setenv("HARNESS_FITS_CACHE", "fits")
    monkeypatch.setattr(fit_cache, "LEAST_ROWS", 5)
    monkeypatch.setattr(
        fit_cache, "fit_rows", lambda *args: made.append(len(args[1])) or fit_rows(*args)
    )
    return made


def estimate(rows=GEMMS, cluster=CLUSTER, profile=True):
    """The first row's time from the others, as a new process would estimate it."""
    fit_cache._fitted.cache_clear()
    return CostModel(cluster, {row.key: row for row in rows[1:]}, profile).predict(rows[0])


@pytest.mark.parametrize("rows", [GEMMS, COLLECTIVES])
def test_a_stored_fit_estimates_as_a_fresh_one(rows, fits, monkeypatch):
    first, second = estimate(rows), estimate(rows)
    assert (first, first.provenance, fits) == (second, "fitted", [len(rows) - 1])
    monkeypatch.setattr(fit_cache, "LEAST_ROWS", 100)
    assert estimate(rows) == pytest.approx(first)


def test_only_collectives_are_fitted_again_for_another_mesh(fits):
    for cluster in (CLUSTER, replace(CLUSTER, devices=64, inter_node_gbps=800)):
        estimate(GEMMS, cluster), estimate(COLLECTIVES, cluster)
    assert fits == [10, 7, 7]


def test_any_change_to_a_fits_input_gives_another(fits, monkeypatch):
    estimate()
    estimate([*GEMMS[:-1], replace(GEMMS[-1], time_us=GEMMS[-1].time_us + 1e-6)])
    estimate([*GEMMS[:-1], replace(GEMMS[-1], flags="noisy")])
    estimate(cluster=replace(CLUSTER, device=replace(CLUSTER.device, processors=100)))
    estimate(profile=False)
    monkeypatch.setattr(fit_cache, "_code_digest", lambda: b"a later release")
    monkeypatch.setattr(fit_cache, "MOST_FILES", 3)
    estimate()
    assert (len(fits), len(list(Path("fits").iterdir()))) == (6, 3)


def test_a_damaged_or_unwritable_cache_changes_nothing(fits, monkeypatch):
    right, [path] = estimate(), Path("fits").iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-20], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]):
        path.write_bytes(damaged)
        assert estimate() == right
    assert (estimate(), len(fits)) == (right, 4)
    monkeypatch.setenv("HARNESS_FITS_CACHE", str(path / "within a file"))
    assert (estimate(), len(fits)) == (right, 5)
