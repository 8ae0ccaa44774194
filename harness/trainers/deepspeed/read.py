"""Read DeepSpeed's JSON, which holds a layout and a recipe but no model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.tabular.saved import SavedFile
from harness.trainers.config_files import config_text, is_json_object, parsed_json, slurm_reading
from harness.trainers.config_keys import Config, flattened
from harness.trainers.deepspeed.config import NAME
from harness.trainers.deepspeed.keys import HARMLESS, KEYS, RENAMED
from harness.trainers.reading import Reading

_OWN_KEY = re.compile(
    r'"(zero_optimization|train_micro_batch_size_per_gpu|train_batch_size|steps_per_print)"\s*:'
    r'|"(bf16|bfloat16|fp16)"\s*:\s*\{'
)
_OF_OTHERS = ('"log_history"', '"traceEvents"')  # Trainer's state, and a profiler's trace
_IN_CODE = (
    "DeepSpeed's JSON does not say whether layers are checkpointed. If they are: "
    "--set plan.recompute=full."
)


def read(file: SavedFile) -> Reading | None:
    if not is_json_object(file):
        return slurm_reading(file, "deepspeed", NAME)
    text = config_text(file)
    if not _OWN_KEY.search(text) or any(key in text for key in _OF_OTHERS):
        return None
    tables = parsed_json(file)
    top = (f'"{key}": {"{" if isinstance(value, dict) else ""}' for key, value in tables.items())
    if not any(map(_OWN_KEY.match, top)):
        return None
    return replace(read_config(file, tables), notes=(_IN_CODE,))


def read_config(file: SavedFile, tables: Mapping[str, Any]) -> Reading:
    """`tables` is the JSON's object, which may be a part of the file."""
    values = {RENAMED.get(name, name): value for name, value in flattened(tables).items()}
    return Config(file, "deepspeed", KEYS, values).reading("a DeepSpeed config", HARMLESS)
