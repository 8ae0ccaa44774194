"""Join what a run's files say with what the user adds, and name what is still missing."""

import os
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

from harness.costs.device import is_local, shipped
from harness.costs.names import device_name
from harness.errors import InputError, suggest
from harness.spec.load import apply_override, spec_from
from harness.spec.schema import MeshSpec, Spec
from harness.spec.source import Key, Source
from harness.spec.syntax import parse_toml, toml_of
from harness.spec.text import read_text
from harness.trainers.reading import Observed, Reading, Tables

TABLES = ("model", "train", "mesh", "plan")
_DEFINITIONS = {"family", "preset", "hf_config", "exported", "module", "ops", "blocks"}
_SIZE_OF_MESH = {"nodes", "axes"}


class Missing(NamedTuple):
    key: str  # of the spec, dotted
    what: str
    option: str  # that supplies it


@dataclass(frozen=True)
class Job:
    """A run, as far as it is known."""

    files: Mapping[Path, str]  # each with its kind
    tables: Tables
    devices: int | None
    observed: Observed
    missing: tuple[Missing, ...]
    unmodelled: tuple[str, ...]
    notes: tuple[str, ...]
    source: Source
    is_fork: bool  # of its trainer, with flags of its own

    @property
    def has_layout(self) -> bool:
        return not any(missing.key.startswith("plan") for missing in self.missing)

    def spec(self) -> Spec | None:
        """None while anything is missing but the layout."""
        if not all(missing.key.startswith("plan") for missing in self.missing):
            return None
        text = toml_of(self.tables)
        return spec_from(parse_toml(self.source.path, text), replace(self.source, text=text))


def job_of(
    readings: Mapping[Path, Reading],
    spec: str | os.PathLike[str] | Mapping[str, Any] | None,
    device: str | None,
    overrides: Sequence[str],
    trust_code: bool,
) -> Job:
    """`--set` and `--device` hold over the files, and the files over `--spec`."""
    by_authority = dict(sorted(readings.items(), key=lambda item: _authority(item[1])))
    said, disagreements = _joined(by_authority)
    sizes = (reading.devices for reading in reversed(by_authority.values()))
    typed: Tables = {"mesh": {"device": device}} if device else {}
    keys = {apply_override(typed, override): override for override in overrides}
    notes = [note for key, note in disagreements.items() if key not in keys]
    given: Tables = {name: {} for name in TABLES}
    given |= _spec_tables(spec) if spec else {}
    tables = _layered((given, said, typed), overrides)
    _check_device(tables, typed=bool(device))
    mesh, ranks = tables["mesh"], next(filter(None, sizes), None)
    if ranks and not any(_SIZE_OF_MESH & own.get("mesh", {}).keys() for own in (said, typed)):
        for key in _SIZE_OF_MESH:  # the size of another job, from `--spec`
            mesh.pop(key, None)
    notes += _place_on_nodes(mesh, ranks)
    if devices := _devices(mesh) or ranks:
        derived = (reading.given_devices(devices) for reading in by_authority.values())
        tables = _layered((given, *derived, said, typed), overrides) | {"mesh": mesh}
        _fill_dp(tables["plan"], devices)
    for reading in readings.values():
        for key, (value, note) in reading.assumed.items():
            table, name = key.split(".")
            if name not in tables[table]:
                tables[table][name] = value
                notes.append(note)
    unstated = [key for key in ("zero", "recompute") if key not in tables["plan"]]
    if "micro_batch" in tables["plan"] and unstated:
        options = " ".join(f"--set plan.{key}=VALUE" for key in unstated)
        notes.append(
            f"No file gives {' or '.join(unstated)}, so the run is taken to have none: {options}."
        )
    unknown = {key: why for reading in readings.values() for key, why in reading.unknown.items()}
    return Job(
        {path: reading.kind for path, reading in readings.items()},
        tables,
        devices,
        _observed(list(readings.values()), tables["train"], devices),
        tuple(_missing(tables, devices, unknown, "preset" in given["model"])),
        tuple(dict.fromkeys(flag for one in readings.values() for flag in one.unmodelled)),
        tuple(dict.fromkeys((*notes, *(note for one in readings.values() for note in one.notes)))),
        Source(overrides=keys, trust_code=trust_code, is_file=False),
        any(reading.is_fork for reading in readings.values()),
    )


def _authority(reading: Reading) -> tuple[bool, bool]:
    """A log says what really ran, so it holds over a config. DeepSpeed's serves another trainer."""
    return _framework(reading) != "deepspeed", reading.observed != Observed()


def _joined(readings: Mapping[Path, Reading]) -> tuple[Tables, dict[Key, str]]:
    """Each holds over those before it. Also gives a note for each key on which two disagree."""
    tables: Tables = {}
    origins, notes = dict[Key, Path](), dict[Key, str]()
    for path, reading in readings.items():
        for name, table in reading.tables.items():
            for key, value in table.items():
                if (earlier := tables.setdefault(name, {}).get(key, value)) != value:
                    notes[name, key] = (
                        f"{name}.{key} is {earlier} in {origins[name, key]} but {value} in {path}, "
                        "which is used."
                    )
                tables[name][key], origins[name, key] = value, path
    frameworks = set(map(_framework, readings.values()))
    if "deepspeed" in frameworks and len(frameworks - {None}) == 2:
        del notes["train", "framework"]
        tables["train"] |= {"zero_engine": "deepspeed"} if "transformers" in frameworks else {}
    return tables, notes


def _framework(reading: Reading) -> str | None:
    return reading.tables.get("train", {}).get("framework")


def _spec_tables(spec: str | os.PathLike[str] | Mapping[str, Any]) -> Tables:
    """A spec's tables, with its paths made absolute. A choice of pins says nothing of a run."""
    path = Source().path if isinstance(spec, Mapping) else Path(spec)
    tables = parse_toml(path, toml_of(spec) if isinstance(spec, Mapping) else read_text(path))
    if wrong := [name for name in TABLES if not isinstance(tables.get(name, {}), dict)]:
        raise InputError(
            f"{path}: a run has one [{wrong[0]}] table.\n  Keep the one that it ran on."
        )
    model, plan = tables.get("model", {}), tables.get("plan", {})
    for key in {"hf_config", "exported", "module"} & model.keys():
        if (path.parent / str(model[key]).partition(":")[0]).exists():
            model[key] = str(path.absolute().parent / model[key])
    for key in plan.keys() - {"stage_layers", "recompute_modules"}:
        if isinstance(plan[key], list) and len(plan[key]) > 1:
            del plan[key]
    return tables


def _layered(layers: Sequence[Tables], overrides: Sequence[str]) -> Tables:
    tables = reduce(_over, layers)
    for override in overrides:  # again, for those that remove a key
        apply_override(tables, override)
    return tables


def _over(lower: Tables, upper: Tables) -> Tables:
    """A model that `upper` defines in another way replaces the whole of `lower`'s."""
    tables = deepcopy(lower)
    for name, table in upper.items():
        old = tables.get(name, {})
        is_another = name == "model" and any(
            old.get(key) != table[key] for key in _DEFINITIONS & table.keys()
        )
        if not (isinstance(old, dict) and isinstance(table, dict)):
            raise InputError(f"--set {name}: it is a table.\n  Write it like --set plan.tp=2.")
        tables[name] = ({} if is_another and _DEFINITIONS & old.keys() else old) | table
    return tables


def _check_device(tables: Tables, typed: bool) -> None:
    """Give a shipped device its own name. The spec's checks come only once there is a model."""
    if not isinstance(name := tables["mesh"].get("device"), str) or tables.get("devices"):
        return
    if device_name(name) in shipped():
        tables["mesh"]["device"] = device_name(name)
    elif typed and not is_local(name):
        raise InputError(f"--device: no device {name!r}.\n  {suggest(name, shipped())}")


def _place_on_nodes(mesh: dict[str, Any], ranks: int | None) -> list[str]:
    """Fill in `nodes` and `devices_per_node` from the ranks and, failing that, a usual host."""
    nodes, size, notes = mesh.get("nodes"), mesh.get("devices_per_node"), []
    if "axes" in mesh or not all(count is None or _is_count(count) for count in (nodes, size)):
        return []
    if not size and nodes and ranks and ranks % nodes == 0:
        size = ranks // nodes
    elif not size and "device" in mesh and (nodes or ranks):
        device = shipped().get(str(mesh["device"]))
        size = min(device.host_size if device else MeshSpec().node_size, ranks or inf)
        if ranks != 1:
            notes.append(f"A node is taken to have {size} devices: --set mesh.devices_per_node=N.")
    if size and not nodes and ranks and ranks % (size := min(size, ranks)) == 0:
        nodes = ranks // size
    mesh |= {"nodes": nodes, "devices_per_node": size} if nodes and size else {}
    return notes if nodes else []


def _fill_dp(plan: dict[str, Any], devices: int) -> None:
    degrees = [plan.get(key, 1) for key in ("tp", "pp", "cp")]
    if "micro_batch" in plan and all(map(_is_count, degrees)) and devices % prod(degrees) == 0:
        plan.setdefault("dp", devices // prod(degrees))


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _devices(mesh: Mapping[str, Any]) -> int | None:
    size = {key: mesh[key] for key in (*_SIZE_OF_MESH, "devices_per_node") if key in mesh}
    try:
        return MeshSpec(**size).devices if _SIZE_OF_MESH & size.keys() else None
    except ValueError:  # which the spec's own checks then explain
        return None


def _observed(
    readings: Sequence[Reading], train: Mapping[str, Any], devices: int | None
) -> Observed:
    """The first figure of each kind, but the largest peak: several logs may be of several ranks."""
    seen = [reading.observed for reading in readings]
    step_s, rate, params = (
        next(filter(None, (getattr(one, name) for one in seen)), None)
        for name in ("step_s", "tokens_per_s_per_device", "params")
    )
    batch, seq = train.get("global_batch"), train.get("seq")
    if devices and isinstance(batch, int) and isinstance(seq, int):
        step_s = step_s or (rate and batch * seq / devices / rate)
        rate = rate or (step_s and batch * seq / devices / step_s)
    fullest = max(seen, key=lambda one: one.peak_gib or 0)
    return Observed(step_s, rate, fullest.peak_gib, fullest.peak_kind, params)


def _missing(
    tables: Tables, devices: int | None, unknown: Mapping[str, str], has_preset: bool
) -> Iterator[Missing]:
    model, mesh, plan = tables["model"], tables["mesh"], tables["plan"]
    needed = {}
    if not _DEFINITIONS & model.keys():
        needed["model"] = "the model", "--spec FILE, or --set model.hf_config=config.json"
    if not (has_preset or model.keys() & {"exported", "module", "ops", "blocks"}):
        needed["train.seq"] = "the sequence length", "--set train.seq=N"
        needed["train.global_batch"] = "the global batch", "--set train.global_batch=N"
    needed["mesh.device"] = "the GPU", "--device NAME"
    if not _SIZE_OF_MESH & mesh.keys() and (not devices or "device" in mesh):
        what = f"how its {devices} devices lie on nodes" if devices else "the number of GPUs"
        needed["mesh.nodes"] = what, "--set mesh.nodes=N --set mesh.devices_per_node=N"
    pins = "--set plan.micro_batch=N, and likewise tp, pp, zero and recompute"
    needed["plan.micro_batch"] = "the micro-batch" if plan else "the layout", pins
    for key in {**needed, **unknown}:
        name, _, inner = key.partition(".")
        is_given = inner in tables.get(name, {}) if inner else key not in needed
        if not is_given and (key in needed or not (name == "mesh" and _devices(mesh))):
            what, option = needed.get(key, (key, f"--set {key}=VALUE"))
            yield Missing(key, f"{what} ({unknown[key]})" if key in unknown else what, option)
