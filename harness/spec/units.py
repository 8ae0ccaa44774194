"""Figures that are valid, but so far from any real hardware's that their unit is in doubt."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel

from harness.spec.meshes import each_mesh
from harness.spec.schema import Spec
from harness.spec.source import Key, Problem

log = logging.getLogger(__name__)

_MOST_WARNINGS = 10


class _Usual(NamedTuple):
    """A range that holds real hardware, and leaves out the same figures in a neighbouring unit."""

    least: float
    most: float
    unit: str
    example: str


_USUAL = {
    "inter_node_gbps": _Usual(8, 100_000, "Gbit/s for a whole node", "8 × 400 Gbit/s is 3200"),
    "tflops": _Usual(5, 50_000, "TFLOP/s", "an H100 has 989"),
    "fp8_tflops": _Usual(10, 100_000, "TFLOP/s", "an H100 has 1979"),
    "memory_gib": _Usual(0.5, 2048, "GiB", "an H100 has about 80"),
    "memory_gb_per_s": _Usual(20, 100_000, "GB/s", "an H100 has 3350"),
    "link_gb_per_s": _Usual(2, 10_000, "GB/s, one way", "an H100 has 450"),
    "link_latency_us": _Usual(0.01, 200, "µs", "NVLink takes about 1"),
    "host_gb_per_s": _Usual(1, 2000, "GB/s, one way", "PCIe 4.0 x16 reaches 25"),
}


class UnitWarnings:
    """Warns of each doubtful figure once, however many meshes or rows of a table repeat it."""

    def __init__(self) -> None:
        self._told: set[Problem] = set()

    def check(self, spec: Spec) -> Spec:
        for mesh_spec in each_mesh(spec):
            tables: dict[Key, BaseModel] = {("mesh",): mesh_spec.mesh}
            tables |= {("devices", name): device for name, device in spec.devices.items()}
            for doubt in (doubt for item in tables.items() for doubt in _doubts(*item)):
                if doubt not in self._told and len(self._told) < _MOST_WARNINGS:
                    self._told.add(doubt)
                    log.warning("warning: %s", mesh_spec.error(*doubt))
        return spec


def _doubts(key: Key, table: BaseModel) -> Iterator[Problem]:
    for name, value in table:
        if value and (usual := _USUAL.get(name)) and not usual.least <= value <= usual.most:
            extreme = "low" if value < usual.least else "high"
            cause = f"{value:,g} is unusually {extreme}, and is used as it is."
            remedy = f"Check its unit, which is {usual.unit}: {usual.example}."
            yield Problem((*key, name), cause, remedy)
