"""Tell a trainer's config by its content, and parse it: JSON, or a script of an export."""

import ast
import json
import re
from dataclasses import replace
from typing import Any

from harness.costs.device import shipped
from harness.costs.names import device_name
from harness.spec.text import unfenced
from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.trainers.reading import Reading

_MAX_CONFIG_BYTES = 2**22
_STRING = r'("(?:\\.|[^"\\\n])*+")'
_COMMENT = r"(?://|#)[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_COPY_AGAIN = "If the file was cut short, copy it again, whole."


def config_text(file: SavedFile) -> str:
    """A file's text, or nothing if it is too large for a config."""
    return unfenced(file.text) if len(file.data) <= _MAX_CONFIG_BYTES else ""


def is_json_object(file: SavedFile) -> bool:
    start = file.data[:4096].decode(file.encoding, errors="replace")
    return bool(re.match(rf'(?:\s|```\w*|{_COMMENT})*+\{{(?:\s|{_COMMENT})*+"', start))


def parsed_json(file: SavedFile) -> dict[str, Any]:
    """It may have comments and trailing commas, since DeepSpeed reads its JSON as Hjson."""
    text = unfenced(file.text)
    for ignored in (_COMMENT, r",(?=\s*+[}\]])"):
        text = re.sub(f"{_STRING}|{ignored}", lambda m: m[1] or re.sub(r"\S", " ", m[0]), text)
    try:
        values: dict[str, Any] = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno})"
        raise Refusal(cause, f"Correct it. {_COPY_AGAIN}").at(file.path, error.lineno) from None
    except (RecursionError, ValueError):
        raise Refusal("a value is too long or too deep", "Correct it.").at(file.path) from None
    return values


def exported_job(file: SavedFile, package: str) -> dict[str, Any] | None:
    """The `JOB` of an exported script that imports this package. The script is never run."""
    text = config_text(file)
    start = re.search(r"^JOB\b[^=\n]*= *\{", text, re.MULTILINE)
    if not (start and re.search(rf"^(from|import) {package}\b", text, re.MULTILINE)):
        return None
    line = text.count("\n", 0, start.start()) + 1
    try:
        [statement] = (node for node in ast.parse(text).body if node.lineno == line)
        job = ast.literal_eval(getattr(statement, "value", ""))
    except SyntaxError as error:
        refusal = Refusal(f"not valid Python: {error.msg}", f"Correct it. {_COPY_AGAIN}")
        raise refusal.at(file.path, error.lineno or line) from None
    except (ValueError, TypeError, RecursionError, MemoryError):
        job = None
    if not isinstance(job, dict):
        remedy = "The script is read and never run, so write each value out."
        raise Refusal("JOB holds more than plain values", remedy).at(file.path, line)
    return job


def shipped_device(name: str) -> dict[str, str]:
    """`mesh.device` for a GPU's name, if harness ships it."""
    return {"device": device_name(name)} if device_name(name) in shipped() else {}


def exported_mesh(file: SavedFile, trainer: str) -> tuple[dict[str, Any], int | None]:
    """The mesh and its devices, as far as an export's header and `torchrun` line give them."""
    text = config_text(file)
    header = re.search(rf"^# {re.escape(trainer)} on ([1-9]\d{{0,6}}) \S+ (.+?): ", text, re.M)
    if not header:
        return {}, None
    mesh: dict[str, Any] = dict(shipped_device(header[2]))
    torchrun = r"torchrun (?:--standalone|--nnodes (\d{1,7})) --nproc-per-node (\d{1,7})"
    if not (ranks := re.search(torchrun, text)):
        return mesh, int(header[1])
    nodes, node_size = int(ranks[1] or 1), int(ranks[2])
    return mesh | {"nodes": nodes, "devices_per_node": node_size}, nodes * node_size


def with_exported_mesh(reading: Reading, file: SavedFile, trainer: str) -> Reading:
    """The nodes are left out if the config has since been changed to another number of devices."""
    mesh, devices = exported_mesh(file, trainer)
    if reading.devices not in (None, devices):
        mesh = {key: mesh[key] for key in mesh.keys() & {"device"}}
    tables = reading.tables | ({"mesh": mesh} if mesh else {})
    return replace(reading, tables=tables, devices=reading.devices or devices)


def slurm_reading(file: SavedFile, framework: str, trainer: str) -> Reading | None:
    """An export's Slurm script holds the mesh alone."""
    if "\n#SBATCH " not in config_text(file) or not exported_mesh(file, trainer)[1]:
        return None
    reading = Reading(f"a Slurm script for {trainer}", {"train": {"framework": framework}})
    return with_exported_mesh(reading, file, trainer)
