"""Read a Hugging Face `config.json` as a family's sizes, as `architectures.toml` directs."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tomli

from harness.errors import InputError
from harness.graph.family import evaluate, inherit, warnings_of
from harness.spec.fields import MAX_LAYERS, whole
from harness.spec.keys import spelled
from harness.spec.schema import ModelSpec, Spec
from harness.spec.text import read_text

_OTHER_WAYS = "Bring the model itself with `module` or `exported`"
_AS_SAVED = "Use the config.json that transformers saves with a model."


def read_config(spec: Spec, model: ModelSpec) -> tuple[str, dict[str, Any]]:
    """The config's family, and the sizes, options and warnings to give `expand_family`."""
    config = _load(_path(spec, model.hf_config or ""))
    architecture = _architecture(config)
    keys = dict(_read_keys(config, architecture))
    sizes = evaluate(architecture["sizes"], keys | {"activations": _data()["activations"]})
    warnings = [f"{config.path}: {text}" for text in warnings_of(architecture, keys)]
    return architecture["family"], sizes | {"warnings": warnings}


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


def _path(spec: Spec, written: str) -> Path:
    path = spec.source.path.parent / os.path.expanduser(written.replace("\0", "?"))
    path = path / "config.json" if os.path.isdir(path) else path
    if not os.path.exists(path):
        remedy = "Give a config.json or its folder, relative to the spec. Nothing is downloaded."
        raise spec.error(("model", "hf_config"), f"there is no file {path}.", remedy)
    return path


def _load(path: Path) -> _Config:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        by_key = dict(pairs)
        for key, value in pairs:
            if value is not by_key[key] and value != by_key[key]:
                raise _Config(path, text, by_key).error(key[:80], "has two values.", "Keep one.")
        return by_key

    if not (text := read_text(path)).strip():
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
    if (name := spelled(config.values["model_type"], model_types())) not in model_types():
        remedy = f"These are: {', '.join(model_types())}. {_OTHER_WAYS}."
        raise config.error("model_type", f"{_shown(name)} is not supported.", remedy)
    architecture = _entry(name)
    classes, supported = config.values.get("architectures") or [], architecture["class"]
    for listed in classes if isinstance(classes, list) else [classes]:
        if not isinstance(listed, str) or listed.lower() != supported.lower():
            remedy = f"{_OTHER_WAYS}, or remove this key to estimate it as {supported}."
            raise config.error("architectures", f"{_shown(listed)} is not supported.", remedy)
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
            remedy = f"{_OTHER_WAYS}, or remove this key to estimate it as {json.dumps(covered)}."
            raise config.error(written, f"{_shown(value)} is not supported.", remedy)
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
        "activation": _Kind(
            lambda value: value in activations,
            "a supported activation",
            f"These are: {', '.join(activations)}. {_OTHER_WAYS}.",
        ),
        "attention_kinds": _Kind(
            lambda value: isinstance(value, list) and all(layer in layers for layer in value),
            f"a list of only {' and '.join(layers)}",
            f"{_OTHER_WAYS}.",
        ),
        # FP8 only changes how the same weights are stored. The others pack or prune them.
        "quantisation": _Kind(
            lambda value: isinstance(value, dict) and value.get("quant_method") == "fp8",
            "supported",
            "Use the unquantised model's config, or remove this key to estimate it in train.dtype.",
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
