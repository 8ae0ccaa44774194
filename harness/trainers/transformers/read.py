"""Read Trainer's `trainer_state.json`, and the script that an export writes for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import JsonValue

from harness.tabular.saved import SavedFile
from harness.trainers.config_files import (
    exported_job,
    exported_mesh,
    slurm_reading,
    with_exported_mesh,
)
from harness.trainers.config_keys import Config, checked, flattened
from harness.trainers.deepspeed.read import read_config
from harness.trainers.hf_model import model_of_config
from harness.trainers.reading import Reading
from harness.trainers.transformers.config import NAME
from harness.trainers.transformers.keys import DEEPSPEED, KEYS
from harness.trainers.transformers.state import read_state

# Patterns of the keys that bear on neither the time nor the memory of a step.
_HARMLESS = (
    "config",
    "sft.*",
    *(f"arguments.{name}" for name in ("logging_*", "save_*", "warmup_*", "lr_*", "adam_*")),
    *(f"arguments.{name}" for name in ("report_to", "seed", "weight_decay", "max_grad_norm")),
)
_DECIDED_BY_DEEPSPEED = {
    "train": ("overlap", "offload", "optimizer_state", "grad_dtype"),
    "plan": ("zero", "zero_group"),
}


def read(file: SavedFile) -> Reading | None:
    if job := exported_job(file, "transformers"):
        return _read_script(file, job)
    return read_state(file) or slurm_reading(file, "transformers", NAME)


def _read_script(file: SavedFile, job: Mapping[str, Any]) -> Reading:
    values = flattened(job, whole=(DEEPSPEED, "config"))
    config = Config(file, "transformers", KEYS, values, devices=exported_mesh(file, NAME)[1])
    reading = config.reading("an exported script for transformers' Trainer", _HARMLESS)
    model = model_of_config(checked(file, "config", job.get("config"), dict[str, JsonValue]))
    reading = replace(reading, tables={"model": model} | reading.tables)
    if isinstance(config[DEEPSPEED], dict):
        reading = _on_deepspeed(reading, read_config(file, config[DEEPSPEED]))
    return with_exported_mesh(reading, file, NAME)


def _on_deepspeed(script: Reading, engine: Reading) -> Reading:
    tables = dict(script.tables)
    for name, keys in _DECIDED_BY_DEEPSPEED.items():
        stated = engine.tables.get(name, {})
        tables[name] = tables.get(name, {}) | {key: stated[key] for key in keys if key in stated}
    unmodelled = (*script.unmodelled, *(f"{DEEPSPEED}.{key}" for key in engine.unmodelled))
    return replace(script, tables=tables, unmodelled=unmodelled)
