"""Read a run of torchtitan: its TOML, its log, or a script of an export."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.spec.syntax import parse_toml
from harness.tabular.saved import SavedFile
from harness.trainers.config_files import (
    config_text,
    exported_job,
    slurm_reading,
    with_exported_mesh,
)
from harness.trainers.config_keys import Config, checked, flattened
from harness.trainers.reading import Reading
from harness.trainers.torchtitan import keys, recipe
from harness.trainers.torchtitan.config import NAME, SCRIPT
from harness.trainers.torchtitan.job import job_reading, shipped_flavor
from harness.trainers.torchtitan.log import read_log
from harness.trainers.torchtitan.sizes import sizes_of

# A line that its TOML has, and that no spec of harness's has.
_OWN_LINE = re.compile(
    r"^[ \t]*(\[ *(job|training|parallelism|activation_checkpoint|lr_scheduler) *\][ \t]*(#.*)?$"
    r"|(model\.)?flavor *= *[\"']|(training|parallelism)\.\w+ *=)",
    re.MULTILINE,
)
_STARTS_AS_TOML = re.compile(r"(?:\s|#.*+)*+(\[ *[\w.]+ *\][ \t]*(#.*)?\n|\w+\.[\w.]+ *=)")
_IN_FP32 = (
    "With dp 1 under tp or pp, torchtitan 0.2.2 trains in fp32, unless an export's script starts "
    "it. If it did: --set train.dtype=fp32."
)
_OF_0_4 = (
    "Estimates are for torchtitan 0.2.2. 0.4 has other kernels and another selective recompute."
)


def read(file: SavedFile) -> Reading | None:
    text = config_text(file)
    if job := exported_job(file, "torchtitan"):
        reading = _read_script(file, job)
    elif _STARTS_AS_TOML.match(text) and _OWN_LINE.search(text):
        reading = _read_toml(file)
    else:
        return read_log(file) or slurm_reading(file, "torchtitan", NAME)
    return with_exported_mesh(reading, file, NAME)


def _read_script(file: SavedFile, job: Mapping[str, Any]) -> Reading:
    described = checked(file, "model", job.get("model"), dict[str, Any])
    if "training" not in job:
        config = Config(file, "torchtitan", (), {})
        return job_reading("an exported script for torchtitan 0.2.2", config, described)
    values = flattened({key: value for key, value in job.items() if key != "model"})
    config = Config(file, "torchtitan", recipe.KEYS, values)
    reading = job_reading("an exported recipe for torchtitan 0.4", config, described)
    return replace(reading, notes=(*reading.notes, _OF_0_4))


def _read_toml(file: SavedFile) -> Reading:
    written = flattened(parse_toml(file.path, config_text(file)))
    values = {keys.RENAMED.get(name, name): value for name, value in written.items()}
    config = Config(file, "torchtitan", keys.KEYS, values)
    name, flavor = config["model.name"], config["model.flavor"]
    if script := _script_beside(file):
        described = (exported_job(script, "torchtitan") or {}).get("model")
        if isinstance(described, dict) and (described.get("name"), described.get("flavor")) == (
            name,
            flavor,
        ):
            reading = job_reading("a torchtitan config", config, sizes_of(script, described))
            return replace(
                reading, notes=(f"The model is read from {script.path}.", *reading.notes)
            )
    reading = job_reading("a torchtitan config", config, shipped_flavor(name, flavor))
    plan = reading.tables["plan"]
    if plan.get("dp") == plan["cp"] == 1 and config.model_ranks > 1:
        return replace(reading, notes=(*reading.notes, _IN_FP32))
    return reading


def _script_beside(file: SavedFile) -> SavedFile | None:
    """An export's TOML only names its model, which the script of the same name builds."""
    path = file.path.parent / f"{file.path.stem}{SCRIPT}"
    return SavedFile.read(path) if os.path.isfile(path) else None
