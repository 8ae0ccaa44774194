"""How well each kind of job has been predicted, on clusters that the fit had not seen."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import tomli

from harness.costs.device import Device
from harness.spec.schema import Spec

if TYPE_CHECKING:  # `dry-run` needs the constants, and no torch
    from harness.graph.graph import Graph

RECORD = Path(__file__).with_name("track_record.toml")
_DESCRIBED = {
    "dense": "dense transformers in 16 bits",
    "fp8": "dense transformers in FP8",
    "experts": "mixtures of experts",
    "adapters": "LoRA fine-tuning",
}


class TrackRecord(NamedTuple):
    runs: int
    sources: int
    mean_error: float  # of the step time, with each source weighing the same
    architectures: list[str]  # of the GPUs that the runs had


def job_kind(spec: Spec, graph: "Graph") -> str | None:
    """None for a job that is unlike every published run."""
    is_language_model = bool(spec.model and (spec.model.family or spec.model.hf_config))
    mixers = {node.instance.call.op.category for node in graph.nodes if node.role == "mixer"}
    if not (is_language_model and graph.has_layouts and graph.sizes.get("causal", True)):
        return None
    if "scan" in mixers or spec.train.dtype == "fp32":
        return None
    if spec.train.lora:
        return "adapters"
    return "experts" if graph.experts else "fp8" if spec.train.matmul_dtype else "dense"


def track_record(spec: Spec, graph: "Graph", device: Device) -> TrackRecord | None:
    record = _records().get(job_kind(spec, graph) or "")
    return record if record and device.architecture in record.architectures else None


def track_record_sentence(spec: Spec, graph: "Graph", device: Device) -> str:
    kind = job_kind(spec, graph)
    if not (kind and (record := track_record(spec, graph, device))):
        jobs = (
            f"{_DESCRIBED[kind]} on a device like {device.name}" if kind else "a job of this kind"
        )
        return f"No published run is of {jobs}, so the error of this prediction is not known."
    return (
        f"For {_DESCRIBED[kind]}, the step time has been {record.mean_error:.0%} off on average on "
        f"a cluster that was not seen before, over {record.runs:,} published runs from "
        f"{record.sources} sources."
    ).replace("%", " %")


@cache
def _records() -> dict[str, TrackRecord]:
    tables = tomli.loads(RECORD.read_text(encoding="utf-8"))
    return {kind: TrackRecord(**fields) for kind, fields in tables.items()}
