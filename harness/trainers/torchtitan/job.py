"""The `Reading` of a torchtitan config with its model, whichever file they came from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from harness.trainers.config_keys import Config, Unknown
from harness.trainers.reading import Reading
from harness.trainers.torchtitan import model
from harness.trainers.torchtitan.config import SCRIPT
from harness.trainers.torchtitan.keys import HARMLESS, KEYS, LOCAL_BATCH
from harness.trainers.torchtitan.parallelism import has_pipeline
from harness.trainers.torchtitan.sizes import sizes_of, spec_model


def shipped_flavor(name: str, flavor: str) -> dict[str, Any] | str:
    """A flavor as described, or else why it is unknown."""
    if flavor == model.CUSTOM:
        return f"its flavor is custom, so its sizes are in the export's *{SCRIPT}"
    described = model.flavors(name.removesuffix("_ft")).get(flavor)
    return described or f"harness has no sizes for the flavor {flavor[:60]!r} of {name[:60]!r}"


def job_reading(kind: str, config: Config, described: Mapping[str, Any] | str) -> Reading:
    """`described` is the model, or why it is unknown."""
    if isinstance(described, str):
        reading = replace(config.reading(kind, HARMLESS), notes=tuple(_notes(config)))
        return replace(reading, unknown={"model": described, **reading.unknown})
    config = replace(config, sizes=sizes_of(config.file, described))
    reading = config.reading(kind, HARMLESS)
    tables = reading.tables | {"model": reading.tables.get("model", {}) | spec_model(config.sizes)}
    return replace(reading, tables=tables, notes=tuple(_notes(config)))


def _notes(config: Config) -> Iterator[str]:
    if config.sizes.get("masks_documents"):
        yield (
            "The model attends within documents, and is estimated as if each filled a sequence. "
            "For their mean length: --set train.doc_len=N."
        )
    with suppress(Unknown):
        if config.keys is KEYS and has_pipeline(config):
            steps = config.spec("train.global_batch") // (config[LOCAL_BATCH] * config.dp)
            if steps > 1:
                yield (
                    f"Under gradient accumulation, the pipeline fills and drains {steps} times a "
                    f"step. It is estimated as draining once, as it would if {LOCAL_BATCH} were "
                    f"{steps * config[LOCAL_BATCH]}."
                )
