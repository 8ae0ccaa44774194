"""Read a Hugging Face `config.json`: as a family's sizes if `architectures.toml` covers it, and
otherwise as the model that transformers builds from it.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import tomli

from harness.errors import InputError, OpError, first_line
from harness.graph.arguments import torch_dtype
from harness.graph.capture.model import Captured
from harness.graph.capture.request import Request, captured_config
from harness.graph.family import evaluate, inherit, warnings_of
from harness.graph.quantised import METHODS, Quantised, quantised_as
from harness.spec.fields import MAX_LAYERS, is_hub_id, whole
from harness.spec.keys import spelled
from harness.spec.load import model_presets, presets
from harness.spec.schema import ModelSpec, Spec
from harness.spec.text import read_text

_AS_SAVED = "Use the config.json that transformers saves with a model."
_INSTALL = "pip install 'harness-planner[transformers]'"
_KEY = "model", "hf_config"
_ONLY_EXPORTED = ("rope_base", "rope_scaling", "aux_loss_coeff")  # they change no op


class Template(NamedTuple):
    family: str
    sizes: dict[str, Any]  # with the options and warnings to give `expand_family`


class _NotCovered(Exception):
    """The config is valid, but no template describes it."""

    def __init__(self, key: str, cause: str) -> None:
        self.key, self.cause = key, cause


def read_config(spec: Spec, model: ModelSpec) -> tuple[Template | Captured, Quantised | None]:
    """The config's model, and how its checkpoint is quantised."""
    config, origin = _config_of(spec, model.hf_config or "")
    quantised = _quantised(config)
    try:
        architecture = _architecture(config)
        keys = dict(_read_keys(config, architecture)) | {"mtp_layers": model.mtp_layers}
    except _NotCovered as why:
        if not find_spec("transformers"):
            remedy = f"Install transformers, and the model is taken from its code: {_INSTALL}"
            raise config.error(why.key, f"{why.cause} without transformers.", remedy) from None
        return _captured(spec, model, config, origin), quantised
    tables = {"activations": _data()["activations"], "rope_scaling": _rope_scaling(config)}
    sizes = evaluate(architecture["sizes"], keys | tables)
    warnings = [f"{config.path}: {text}" for text in warnings_of(architecture, keys)]
    return Template(architecture["family"], sizes | {"warnings": warnings}), quantised


def config_values(spec: Spec, written: str) -> dict[str, Any]:
    """The config that `hf_config` names, as its file has it."""
    values: dict[str, Any] = json.loads(_config_of(spec, written)[0].text)
    return values


def model_types() -> list[str]:
    return sorted(name for name, entry in _data()["types"].items() if "class" in entry)


@dataclass(frozen=True)
class _Config:
    path: Path
    text: str
    values: dict[str, Any]  # a nested key also as "outer.inner"

    def error(self, key: str, cause: str, remedy: str) -> InputError:
        """An error on the key's line. Of several, it takes the outermost: the least indented."""
        name = re.escape(key.rpartition(".")[2])
        matches = [
            (match.start(), number)
            for number, line in enumerate(self.text.split("\n"), 1)
            if key in self.values and (match := re.search(rf'"{name}"\s*:', line))
        ]
        place = f"{self.path}:{min(matches)[1]}" if matches else self.path
        return InputError(f"{place}: {key}: {cause}\n  {remedy}")


def _captured(spec: Spec, model: ModelSpec, config: _Config, origin: str) -> Captured:
    train, values = spec.train, json.loads(config.text)
    for owner in (values, values.get("text_config")):  # transformers would build them all
        for key in _data()["kinds"]["layers"].split():
            depth = owner.get(key) if isinstance(owner, dict) else None
            if isinstance(depth, int) and not (kind := _kind(key)).holds(depth):
                raise config.error(key, f"{depth} is not {kind.wanted}.", "Correct it.")
    code_from = origin if spec.source.trust_code and "auto_map" in values else ""
    settings = train.seq, train.doc_len, train.attention != "unfused", code_from
    sizes = {size: value for size, value in model.sizes.items() if size not in _ONLY_EXPORTED}
    try:
        return captured_config(Request(values, sizes, torch_dtype(train.dtype), *settings))
    except OpError as error:
        raise spec.error(_KEY, f"{config.path}: {error.cause}", error.remedy) from None


def _rope_scaling(config: _Config) -> dict[str, Any]:
    """The rotary scaling with its `rope_type`, from any version's spelling. Empty if none."""
    written = config.values.get("rope_scaling") or config.values.get("rope_parameters")
    if not isinstance(written, dict):
        return {}
    rope_type = written.get("rope_type") or written.get("type") or "default"
    if rope_type == "default":
        return {}
    others = ("type", "rope_theta", "partial_rotary_factor")
    scaling = {key: value for key, value in written.items() if key not in others}
    if rope_type == "yarn" and (positions := config.values.get("max_position_embeddings")):
        scaling.setdefault("original_max_position_embeddings", positions)
    return scaling | {"rope_type": rope_type}


def _quantised(config: _Config) -> Quantised | None:
    text = config.values.get("text_config")
    owner = text if isinstance(text, dict) and text.get("quantization_config") else config.values
    remedy = (
        f"These are: {', '.join(METHODS)}. Use the unquantised model's config, or remove this key "
        "and set train.base_dtype."
    )
    for key in ("quantization_config", "compression_config", "quantization"):
        if owner.get(key) and not quantised_as(owner[key]):
            raise config.error(key, f"{_shown(owner[key])} is not supported.", remedy)
    return quantised_as(owner.get("quantization_config"))


def _config_of(spec: Spec, written: str) -> tuple[_Config, str]:
    """The config, and the folder or the hub id that it is from, unless the spec holds its JSON."""
    if re.match(r'\s*\{\s*"', written):
        return _load(Path(".".join(_KEY)), written), ""
    path, origin = _located(spec, written)
    return _load(path, read_text(path)), origin


def _located(spec: Spec, written: str) -> tuple[Path, str]:
    """The config's file, and the folder or the hub id that it is from."""
    path = spec.source.path.parent / os.path.expanduser(written.replace("\0", "?"))
    if not os.path.exists(path):  # a preset's own config, named by a spec that began as the preset
        for name, preset in model_presets().items():
            if preset["model"].get("hf_config") == written:
                path = presets()[name].parent / written
    is_absent = not os.path.exists(path)
    path = path / "config.json" if os.path.isdir(path) else path
    if os.path.exists(path):
        return path, str(path.parent)
    cause = f"there is no file {path}"
    remedy = (
        "Give a config.json or its folder, relative to the spec; or a hub id, as Qwen/Qwen3-8B."
    )
    if is_absent and is_hub_id(written):
        try:
            return _downloaded(written), written
        except ImportError:
            remedy = f"To fetch a config from the Hugging Face hub, {_INSTALL}"
        except Exception as error:  # of the network, or of the hub
            why = first_line(error)[:200].rstrip(".")
            cause += f", and the hub gave no config for {written!r} ({why})"
            remedy += " A gated model needs `hf auth login`."
    raise spec.error(_KEY, f"{cause}.", remedy)


@cache
def _downloaded(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(hub_id, "config.json"))


def _load(path: Path, text: str) -> _Config:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        by_key = dict(pairs)
        for key, value in pairs:
            if value is not by_key[key] and value != by_key[key]:
                raise _Config(path, text, by_key).error(key[:80], "has two values.", "Keep one.")
        return by_key

    if not text.strip():
        raise InputError(f"{path}:1: not valid JSON: the file is empty.\n  {_AS_SAVED}")
    try:
        values = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg} (column {error.colno})."
        remedy = 'JSON has straight "quotes", no comments, and no comma after the last item.'
        raise InputError(f"{path}:{error.lineno}: {cause}\n  {remedy}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: a value is too long or too deep.\n  {_AS_SAVED}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected an object, got {_shown(values)}.\n  {_AS_SAVED}")
    for outer in ("rope_parameters", "rope_scaling"):
        if isinstance(nested := values.get(outer), dict):
            values |= {f"{outer}.{inner}": value for inner, value in nested.items()}
    return _Config(path, text, values)


def _architecture(config: _Config) -> dict[str, Any]:
    if "model_type" not in config.values:
        raise config.error("model_type", "this key is required.", _AS_SAVED)
    classes = config.values.get("architectures") or []
    classes = classes if isinstance(classes, list) else [classes]
    name = spelled(config.values["model_type"], model_types())
    if name not in model_types():  # a known architecture may go by another model_type
        name = next((known for known in model_types() if classes == [_entry(known)["class"]]), name)
    if name not in model_types():
        raise _NotCovered("model_type", f"{_shown(name)} is not supported")
    architecture = _entry(name)
    for listed in classes:
        if not isinstance(listed, str):
            raise config.error(
                "architectures", f"{_shown(listed)} is not a class's name.", _AS_SAVED
            )
        if listed.lower() != architecture["class"].lower():
            raise _NotCovered("architectures", f"{_shown(listed)} is not supported")
    return architecture


def _read_keys(config: _Config, architecture: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each key that the architecture reads, checked, under its usual name."""
    defaults = {key: evaluate(value, {}) for key, value in architecture["defaults"].items()}
    read = [*architecture["needs"].split(), *defaults]
    for key, covered in architecture["only"].items():
        written = _spelling(config, architecture, key)
        if key not in read and (value := config.values.get(written)) not in (None, covered):
            if value == json.dumps(covered):
                raise config.error(written, f"{_shown(value)} is text.", "Remove its quotes.")
            raise _NotCovered(written, f"{_shown(value)} is not supported")
    for key in read:
        if (written := _spelling(config, architecture, key)) not in config.values:
            if key not in defaults:
                raise config.error(key, "this key is required.", _AS_SAVED)
            yield key, defaults[key]
            continue
        value, kind = config.values[written], _kind(key)
        if isinstance(value, str):
            value = spelled(value, _data()["activations"])
        elif not kind.holds(value):
            value = whole(value)
        nullable = defaults.get(key, 0) is None or key in _data()["kinds"]["nullable"].split()
        if not (nullable if value is None else kind.holds(value)):
            if isinstance(value, kind.others):
                raise _NotCovered(written, f"{_shown(value)} is not supported")
            raise config.error(written, f"{_shown(value)} is not {kind.wanted}.", kind.remedy)
        yield key, value


def _spelling(config: _Config, architecture: Mapping[str, Any], key: str) -> str:
    """The name under which the config holds `key`: the key itself, or one of its aliases."""
    others = [alias for alias, usual in architecture.get("aliases", {}).items() if usual == key]
    first, *rest = [name for name in (key, *others) if name in config.values] or [key]
    for other in rest:
        if config.values[other] != config.values[first]:
            raise config.error(other, f"disagrees with {first}, which means the same.", "Keep one.")
    return first


class _Kind(NamedTuple):
    """A kind of config value: its test, its description in errors, and the remedy."""

    holds: Callable[[Any], bool]
    wanted: str
    remedy: str = "Correct it, and write it with no quotes."
    others: tuple[type, ...] = ()  # values of these types that fail the test may suit transformers


def _within(low: float, high: float, *types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types and low <= value <= high


def _kind(key: str) -> _Kind:
    activations, layers = list(_data()["activations"]), ("full_attention", "sliding_attention")
    kinds = {
        "layers": _Kind(_within(1, MAX_LAYERS, int), f"a whole number from 1 to {MAX_LAYERS:,}"),
        "count": _Kind(_within(0, MAX_LAYERS, int), f"a whole number from 0 to {MAX_LAYERS:,}"),
        "flag": _Kind(_within(False, True, bool), "true or false"),
        "share": _Kind(_within(0, 1, int, float), "a number from 0 to 1"),
        "number": _Kind(_within(1e-30, 1e12, int, float), "a number from 1e-30 to 1e12"),
        "activation": _Kind(lambda value: value in activations, "a name", _AS_SAVED, (str,)),
        "attention_kinds": _Kind(
            lambda value: isinstance(value, list) and all(layer in layers for layer in value),
            "a list of names",
            _AS_SAVED,
            (list,),
        ),
    }
    listed = (kind for name, kind in kinds.items() if key in _data()["kinds"][name].split())
    return next(listed, _Kind(_within(1, 2**40 - 1, int), "a positive whole number below 2^40"))


def _shown(value: Any) -> str:
    if isinstance(value, dict) and isinstance(method := value.get("quant_method"), str):
        return _shown(method)
    if isinstance(value, dict | list):
        return "this object" if isinstance(value, dict) else "this list"
    return text if len(text := json.dumps(value)) <= 60 else f"{text[:57]}..."


@cache
def _data() -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_name("architectures.toml").read_text(encoding="utf-8"))


def _entry(name: str) -> dict[str, Any]:
    entry = _data()["types"][name]
    return inherit(_entry(entry["like"]), entry) if "like" in entry else entry
