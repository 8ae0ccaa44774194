"""Expand a model family's template, for given sizes, into written ops.

`families/README.md` describes the template language.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from math import ceil, gcd, lcm, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import tomli
from pydantic import ValidationError
from simpleeval import EvalWithCompoundTypes

from harness.errors import suggest
from harness.ops.call import map_leaves
from harness.spec.schema import GraphSpec, Spec
from harness.spec.source import Key, Problem

_FOLDER = Path(__file__).with_name("families")
_FUNCTIONS = {
    "min": min,
    "max": max,
    "int": int,
    "len": len,
    "ceil": ceil,
    "gcd": gcd,
    "sqrt": sqrt,
    "cycled": lambda pattern, length: list(islice(cycle(pattern), length)),
}
_parsed = cache(EvalWithCompoundTypes.parse)  # only the shipped templates have expressions
_VOCAB_MULTIPLE = 128  # for each tensor-parallel rank, as Megatron-LM pads it

_TRAINING = ("seq", "doc_len", "expert_imbalance")  # sizes that [train] gives
# Parts that compute the same function, so that a trainer may prefer either.
_ALIKE = ({"separate_qkv", "packed_qkv"}, {"gated_mlp", "packed_gated_mlp"})


class Cuts(NamedTuple):
    """The numbers of equal shards that a layout splits a model into."""

    tp: int = 1
    seq_shards: int = 1
    routing_shards: int = 1  # of a sequence, which each pick their experts alone
    ep: int = 1  # matters only as the most that one rank can take of the mean load


UNCUT = Cuts()


@dataclass(frozen=True)
class Expanded:
    """A family at given sizes: its written graph, all its sizes, and the defaults assumed."""

    graph: GraphSpec
    sizes: dict[str, Any]
    tp_divides: dict[str, int]
    assumed: dict[str, Any]
    warnings: tuple[str, ...]


def families() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def expand_family(spec: Spec, name: str, given: Mapping[str, Any], cuts: Cuts = UNCUT) -> Expanded:
    """Expand the family `name` into a written graph, with sizes padded where `cuts` need it.

    `given` holds sizes, the family's options, and any `warnings` to pass on.
    """
    if name not in families():
        raise spec.error(("model", "family"), f"no family {name!r}.", suggest(name, families()))
    family, given = _template(name), dict(given)
    inherited = given.pop("warnings", ())
    sizes, assumed = _sizes(spec, name, given)
    if sizes.get("heads", 1) % cuts.tp:
        cause = f"tp = {cuts.tp} does not divide the model's heads ({sizes.get('heads', 1)})."
        raise spec.error(("plan", "tp"), cause, "Use a divisor of them.")
    warnings = *inherited, *warnings_of(family, sizes)
    fixed = {size: sizes[size] for size in sizes.keys() - {*family["defaults"], *family["options"]}}
    changed = _preferred(spec, family, sizes) | padded(sizes, cuts)
    sizes = _filled(family, fixed | given | changed | cuts._asdict())
    try:
        graph = GraphSpec.model_validate(_written(family, sizes))
    except ValidationError:  # sizes that are each within the limit, but whose product is not
        raise spec.error(("model",), "a tensor is too large.", "Check the model's sizes.") from None
    divides = {size: sizes[size] for size in evaluate(family.get("tp_divides", []), sizes)}
    return Expanded(graph, sizes, divides, assumed, warnings)


def routing_sizes(
    spec: Spec, given: Mapping[str, Any], cuts: Cuts
) -> tuple[dict[str, Any], list[str]]:
    """The `moe` family's sizes for routing alone, with its warnings about them."""
    family, imbalance = _template("moe"), spec.train.expert_imbalance
    dense = {"layers": 1, "heads": 1, "head_dim": 2, "unfused": False, "given": set()}
    known = dense | {"expert_imbalance": imbalance} | dict(given)
    _check_rules(spec, family, uncut := _filled(family, known | UNCUT._asdict()))
    return _filled(family, known | cuts._asdict()), warnings_of(family, uncut)


def routing_part(part: str, inputs: Mapping[str, Any], sizes: dict[str, Any]) -> GraphSpec:
    """One of the parts as a written graph, whose inputs have the part's own names."""
    use = {"name": "", "part": part, "inputs": list(inputs)}
    ops = list(_ops([use], sizes, {}))
    return GraphSpec.model_validate({"inputs": dict(inputs) | _weights(ops), "ops": ops})


def padded(sizes: Mapping[str, Any], cuts: Cuts) -> dict[str, int]:
    """The sizes that must grow to be divisible by `cuts`. KV heads grow by being replicated."""
    needed = dict.fromkeys(("ffn", "dense_ffn", "vocab"), cuts.tp) | {"seq": cuts.seq_shards}
    multiples = needed | {"vocab": _VOCAB_MULTIPLE * cuts.tp}
    grown = {
        size: sizes[size] + -sizes[size] % multiples[size]
        for size, parts in needed.items()
        if sizes.get(size, 0) % parts
    }
    if sizes.get("kv_heads", 0) % cuts.tp:
        grown["kv_heads"] = lcm(sizes["kv_heads"], cuts.tp)
    return grown


def _preferred(spec: Spec, family: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer's model options that the spec leaves open and that keep the model equivalent."""
    wanted = getattr(getattr(spec, "framework", None), "model_options", {})
    named = spec.train.lora or spec.train.frozen  # both go by the projections' names
    return {
        option: value
        for option, value in wanted.items()
        if option in family["options"] and option not in sizes["given"]
        if not isinstance(value, str)
        or (not named and any({value, sizes[option]} <= alike for alike in _ALIKE))
    }


def evaluate(value: Any, names: Mapping[str, Any]) -> Any:
    """Replace each "=expression" with its value, and drop the keys whose value is None."""
    evaluator = cache(lambda: EvalWithCompoundTypes(names=dict(names), functions={**_FUNCTIONS}))

    def filled(value: Any) -> Any:
        if isinstance(value, str) and value.startswith("="):
            return evaluator().eval(value[1:], _parsed(value[1:]))
        if isinstance(value, list):
            return [filled(item) for item in value]
        if isinstance(value, dict):
            evaluated = {key: filled(item) for key, item in value.items()}
            return {key: item for key, item in evaluated.items() if item is not None}
        return value

    return filled(value)


def inherit(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a template over its base: tables merge, rules and warnings add up, the rest replace."""
    merged = {**base, **overrides}
    for key in base.keys() & overrides.keys():
        if isinstance(overrides[key], dict):
            merged[key] = base[key] | overrides[key]
        elif key in ("rules", "warnings"):
            merged[key] = base[key] + overrides[key]
    return merged


def warnings_of(template: Mapping[str, Any], names: Mapping[str, Any]) -> list[str]:
    raised = (
        warning for warning in template.get("warnings", []) if evaluate(warning["when"], names)
    )
    return [warning["text"].format_map(names) for warning in raised]


@cache
def _template(name: str) -> dict[str, Any]:
    template = tomli.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    return inherit(_template(template["like"]), template) if "like" in template else template


@cache
def _parts() -> dict[str, Any]:
    files = (_template(f"parts/{path.stem}") for path in (_FOLDER / "parts").glob("*.toml"))
    return {name: part for file in files for name, part in file.items()}


def _sizes(spec: Spec, name: str, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check the given sizes. Returns all the sizes, and the defaults assumed, by dotted key."""
    family = _template(name)
    given |= spec.train.model_dump(include=set(_TRAINING), exclude_defaults=True)
    known = {*family["needs"], *family["defaults"], *family["options"]}
    problems = [
        Problem(_key(size), f"the {name} family has no such size.", "Remove it.")
        for size in sorted(given.keys() - known)
    ] + [
        Problem(_key(size), f"the {name} family needs this size.", f"Add {size} under [model].")
        for size in family["needs"]
        if size not in given
    ]
    if problems:
        raise spec.source.error(problems)
    batch = spec.train.global_batch or spec.mesh.devices
    job = {"batch": batch, "dtype": spec.train.dtype, "given": set(given)}
    job["unfused"] = spec.train.attention == "unfused"
    sizes = _filled(family, given | job | UNCUT._asdict())
    _check_rules(spec, family, sizes)
    assumed = {
        ".".join(_key(size)): sizes[size] for size in family["defaults"] if size not in given
    }
    if "expert_imbalance" in sizes:  # given or not, it is only a guess at the router
        assumed["train.expert_imbalance"] = sizes["expert_imbalance"]
    return sizes, assumed | ({} if spec.train.global_batch else {"train.global_batch": batch})


def _check_rules(spec: Spec, family: Mapping[str, Any], sizes: Mapping[str, Any]) -> None:
    for rule in family["rules"]:
        if not evaluate(rule["holds"], sizes):
            cause, remedy = (rule[part].format_map(sizes) for part in ("cause", "remedy"))
            raise spec.error(_blamed(spec, rule["key"]), cause, remedy)


def _filled(family: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    sizes = dict(known)
    for size, default in (family["defaults"] | family["options"]).items():
        if size not in known:
            sizes[size] = evaluate(default, sizes)
    return sizes


def _key(size: str) -> tuple[str, str]:
    return "train" if size in _TRAINING else "model", size


def _blamed(spec: Spec, size: str) -> Key:
    """The key that an error in a size points at: `hf_config` if the size came from there."""
    imported = spec.model and spec.model.hf_config and size not in (*spec.model.sizes, *_TRAINING)
    return _key("hf_config" if imported else size)


def _written(family: Mapping[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    """The family as a hand-written graph."""
    ops: list[dict[str, Any]] = []
    blocks = []
    names: dict[str, str] = {}
    for entry in family["ops"]:
        if "count" not in entry:
            ops += _ops([entry], sizes, names)
            continue
        block = evaluate(entry, sizes)
        block["input"] = names.get(block["input"], block["input"])
        if not block["count"]:
            names[block["name"]] = block["input"]
            continue
        use = {key: block.pop(key) for key in ("part", "with") if key in block}
        inner: dict[str, str] = {}
        body = list(_ops([use | {"name": "", "inputs": [block["input"]]}], sizes, inner))
        blocks.append(block | {"output": inner[""], "parameters": _weights(body), "ops": body})
    return {
        "inputs": _present(family["inputs"], sizes) | _weights(ops),
        "ops": ops,
        "blocks": blocks,
    }


def _weights(ops: list[dict[str, Any]]) -> dict[str, Any]:
    """Take the parameters out of the ops that declare them."""
    declared = (pair for op in ops for pair in op.pop("parameters").items())
    return {name: tensor | {"parameter": True} for name, tensor in declared}


def _present(tensors: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The evaluated tensors whose `when` holds."""
    evaluated = evaluate(tensors, sizes)
    return {name: tensor for name, tensor in evaluated.items() if tensor.pop("when", True)}


def _ops(
    entries: list[dict[str, Any]], sizes: dict[str, Any], names: dict[str, str], prefix: str = ""
) -> Iterator[dict[str, Any]]:
    """Flatten parts. `names` maps each name in this scope to the tensor that it stands for."""

    def full_name(local: str) -> str:
        words = (sizes.get("renamed", {}).get(word, word) for word in local.split("."))
        return ".".join(filter(None, (prefix, *words)))

    def tensor(text: str) -> str:
        owner, dot, part = text.rpartition(".")
        return names.get(text) or (f"{names[owner]}.{part}" if dot and owner in names else text)

    for entry in entries:
        op, local = evaluate(entry, sizes), entry["name"]
        if not (op.pop("when", True) and op.keys() & {"op", "part"}):
            names[local] = tensor(op["inputs"][0])
            continue
        weights = _present(op.get("parameters", {}), sizes)
        names |= {key: full_name(key) for key in weights}
        inputs = _as_lists(map_leaves(op["inputs"], str, tensor))
        if "part" in op:
            part = _parts()[op["part"]]
            inner = dict(zip(part["inputs"], inputs, strict=True))
            role = {"role": op["role"]} if "role" in op else {}
            inserted = _ops(part["ops"], sizes | op.get("with", {}), inner, full_name(local))
            yield from (role | member for member in inserted)
            made = inner.keys() - part["inputs"]
            names |= {f"{local}.{key}" if local else key: inner[key] for key in made}
            names[local] = inner[part["ops"][-1]["name"]]
        else:
            names[local] = full_name(local)
            parameters = {names[key]: weight for key, weight in weights.items()}
            yield op | {"name": names[local], "inputs": inputs, "parameters": parameters}


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
