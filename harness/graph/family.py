"""Expand a model family's template, for given sizes, into written ops.

`families/parts.toml` describes the template language.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tomli
from simpleeval import EvalWithCompoundTypes

from harness.errors import suggest
from harness.ops.call import map_leaves
from harness.spec.schema import GraphSpec, Spec
from harness.spec.source import Problem

_FOLDER = Path(__file__).with_name("families")
_VOCAB_MULTIPLE = 128  # for each tensor-parallel rank, as Megatron-LM pads it


@dataclass(frozen=True)
class Expanded:
    graph: GraphSpec
    sizes: dict[str, Any]
    tp_divides: dict[str, int]
    assumed: dict[str, Any]


def families() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml") if path.stem != "parts")


def expand_family(spec: Spec, name: str, given: Mapping[str, Any], tp: int = 1) -> Expanded:
    """`given` holds sizes and the family's options. A vocabulary is padded if `tp` needs it."""
    if name not in families():
        raise spec.error(("model", "family"), f"no family {name!r}.", suggest(name, families()))
    family = _template(name)
    sizes, assumed = _sizes(spec, name, dict(given))
    if sizes.get("vocab", 0) % tp:
        sizes["vocab"] += -sizes["vocab"] % (_VOCAB_MULTIPLE * tp)
    ops: list[dict[str, Any]] = []
    blocks = []
    names: dict[str, str] = {}
    for entry in family["ops"]:
        if "count" not in entry:
            ops += _ops([entry], sizes, names)
            continue
        head = evaluate({key: entry[key] for key in entry.keys() - {"ops"}}, sizes)
        source = names.get(head["input"], head["input"])
        if not head["count"]:
            names[head["name"]] = source
            continue
        inner = names | {"input": source}
        parameters: dict[str, Any] = {}
        body = list(_ops(entry["ops"], sizes | head.pop("with", {}), inner))
        for op in body:
            parameters |= op.pop("parameters", {})
        output = inner.get(entry["ops"][-1]["name"], entry["ops"][-1]["name"])
        body_keys = {"input": source, "output": output, "ops": body, "parameters": parameters}
        blocks.append(head | body_keys)
    inputs = evaluate(_present(family["inputs"], sizes), sizes)
    for op in ops:
        inputs |= {
            key: each | {"parameter": True} for key, each in op.pop("parameters", {}).items()
        }
    graph = GraphSpec.model_validate({"inputs": inputs, "ops": ops, "blocks": blocks})
    divides = {size: sizes[size] for size in evaluate(family.get("tp_divides", []), sizes)}
    return Expanded(graph, sizes, divides, assumed)


def evaluate(value: Any, names: Mapping[str, Any]) -> Any:
    """Replace each "=expression" with its value, and drop the keys whose value is None."""
    if isinstance(value, str) and value.startswith("="):
        functions = {"min": min, "max": max}
        return EvalWithCompoundTypes(names=dict(names), functions=functions).eval(value[1:])
    if isinstance(value, list):
        return [evaluate(item, names) for item in value]
    if isinstance(value, dict):
        found = {key: evaluate(item, names) for key, item in value.items()}
        return {key: item for key, item in found.items() if item is not None}
    return value


@cache
def _template(name: str) -> dict[str, Any]:
    own = tomli.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    if "like" not in own:
        return own
    base = _template(own["like"])
    merged = {key: base.get(key, {}) | own.get(key, {}) for key in ("defaults", "options")}
    return base | own | merged | {"rules": base.get("rules", []) + own.get("rules", [])}


def _sizes(spec: Spec, name: str, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    family = _template(name)
    if spec.train.seq:
        given["seq"] = spec.train.seq
    known = {*family["needs"], *family["defaults"], *family.get("options", {})}
    problems = [
        Problem(_key(size), f"the {name} family has no such size.", "Remove it.")
        for size in given.keys() - known
    ] + [
        Problem(_key(size), f"the {name} family needs this size.", f"Add {size} under [model].")
        for size in family["needs"]
        if size not in given
    ]
    if problems:
        raise spec.source.error(problems)
    batch = spec.train.global_batch or spec.mesh.devices
    sizes = given | {"batch": batch, "dtype": spec.train.dtype, "given": set(given)}
    for size, default in (family["defaults"] | family.get("options", {})).items():
        if size not in given:
            sizes[size] = evaluate(default, sizes)
    for rule in family.get("rules", []):
        if not evaluate(rule["holds"], sizes):
            cause, remedy = (rule[part].format(**sizes) for part in ("cause", "remedy"))
            raise spec.error(_key(rule["key"]), cause, remedy)
    assumed = {".".join(_key(s)): sizes[s] for s in family["defaults"] if s not in given}
    return sizes, assumed | ({} if spec.train.global_batch else {"train.global_batch": batch})


def _key(size: str) -> tuple[str, str]:
    return "train" if size == "seq" else "model", size


def _present(entries: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {key: value for key, value in entry.items() if key != "when"}
        for name, entry in entries.items()
        if evaluate(entry.get("when", True), sizes)
    }


def _ops(
    entries: list[dict[str, Any]], sizes: dict[str, Any], names: dict[str, str], prefix: str = ""
) -> Iterator[dict[str, Any]]:
    """Flatten parts. `names` maps each name in this scope to the tensor that it stands for."""

    def rename(text: str) -> str:
        owner, dot, part = text.rpartition(".")
        return names.get(text) or (names[owner] + dot + part if owner in names else text)

    for entry in entries:
        if not evaluate(entry.get("when", True), sizes):
            names[entry["name"]] = rename(evaluate(entry["inputs"][0], sizes))
            continue
        op = evaluate({key: value for key, value in entry.items() if key != "when"}, sizes)
        name = (prefix + op["name"]).removesuffix(".")
        own = op.get("parameters", {})
        names |= {f"{op['name']}.{key}": f"{name}.{key}" for key in own}
        inputs = [_as_lists(map_leaves(each, str, rename)) for each in op.get("inputs", [])]
        if "part" in op:
            part = _template("parts")[op["part"]]
            inner = dict(zip(part["inputs"], inputs, strict=True))
            yield from _ops(part["ops"], sizes | op.get("with", {}), inner, f"{name}.")
            names[op["name"]] = inner[part["ops"][-1]["name"]]
        else:
            names[op["name"]] = name
            parameters = {f"{name}.{key}": each for key, each in own.items()}
            yield op | {"name": name, "inputs": inputs, "parameters": parameters}


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
