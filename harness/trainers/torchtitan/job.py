"""The `Reading` of a torchtitan config with its model, whichever file they came from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.trainers.config_keys import Config
from harness.trainers.reading import Reading
from harness.trainers.torchtitan import model
from harness.trainers.torchtitan.config import SCRIPT
from harness.trainers.torchtitan.keys import HARMLESS
from harness.trainers.torchtitan.sizes import sizes_of, spec_model

_DOCUMENTS = (
    "The model attends within documents, and is estimated as if each filled a sequence. For their "
    "mean length: --set train.doc_len=N."
)


def shipped_flavor(name: str, flavor: str) -> dict[str, Any] | str:
    """A flavor as described, or else why it is unknown."""
    if flavor == model.CUSTOM:
        return f"its flavor is custom, so its sizes are in the export's *{SCRIPT}"
    described = model.flavors(name.removesuffix("_ft")).get(flavor)
    return described or f"harness has no sizes for the flavor {flavor[:60]!r} of {name[:60]!r}"


def job_reading(kind: str, config: Config, described: Mapping[str, Any] | str) -> Reading:
    """`described` is the model, or why it is unknown."""
    if isinstance(described, str):
        reading = config.reading(kind, HARMLESS)
        return replace(reading, unknown={"model": described, **reading.unknown})
    sizes = sizes_of(config.file, described)
    reading = replace(config, sizes=sizes).reading(kind, HARMLESS)
    tables = reading.tables | {"model": reading.tables.get("model", {}) | spec_model(sizes)}
    return replace(reading, tables=tables, notes=(_DOCUMENTS,) if sizes["masks_documents"] else ())
