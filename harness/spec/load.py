"""From a file and its `--set` overrides to a validated spec."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

import tomli
from pydantic import ValidationError

from harness.errors import InputError, suggest
from harness.spec.explain import explain
from harness.spec.fields import MAX_OPS
from harness.spec.framework import shipped_frameworks
from harness.spec.keys import spelled
from harness.spec.mesh_lists import needs_expanding
from harness.spec.meshes import mesh_problems, with_meshes
from harness.spec.schema import Impl, ModelSpec, Spec, TrainSpec
from harness.spec.source import Key, Problem, Source, split_key
from harness.spec.syntax import parse_toml, toml_of
from harness.spec.text import read_text
from harness.spec.units import UnitWarnings

SpecLike = Spec | str | os.PathLike[str] | Mapping[str, Any]


def load_spec(
    path: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    trust_code: bool = False,
) -> Spec:
    """Read and validate a spec, from a file or from a dict of its tables.

    Each override is `table.key=value`, as for `--set`. Without `trust_code`, a spec that names
    code to run is refused.
    """
    if isinstance(path, Mapping):
        source = Source(text=toml_of(path), trust_code=trust_code, is_file=False)
    else:
        source = Source(Path(path), read_text(Path(path)), trust_code=trust_code)
    data = parse_toml(source.path, source.text)
    overrides = [overrides] if isinstance(overrides, str) else overrides
    keys = {apply_override(data, override): override for override in overrides}
    return UnitWarnings().check(spec_from(data, replace(source, overrides=keys)))


def as_spec(spec: SpecLike) -> Spec:
    """A spec as it is, or loaded from its file or its tables."""
    return spec if isinstance(spec, Spec) else load_spec(spec)


def tables_of(source: Source) -> dict[str, Any]:
    """The raw tables that `load_spec` validated: the parsed file, with its overrides applied."""
    data = parse_toml(source.path, source.text)
    for override in source.overrides.values():
        apply_override(data, override)
    return data


def spec_from(data: dict[str, Any], source: Source) -> Spec:
    """Validate a spec's tables, wherever they were read from."""
    if isinstance(data.get("mesh"), list) or needs_expanding(data.get("mesh")):
        return with_meshes(data, source, _spec_with_one_mesh)
    return _spec_with_one_mesh(data, source)


def _spec_with_one_mesh(data: dict[str, Any], source: Source) -> Spec:
    spec = _validate(data, source)
    if spec.model and spec.model.preset:
        stated = spec.train.model_fields_set
        spec = _validate(_over_preset(spec, spec.model, data), source)
        spec._train_of_preset = frozenset(spec.train.model_fields_set - stated)
    if problems := [
        *_model_problems(spec),
        *_code_problems(spec),
        *_train_problems(spec),
        *mesh_problems(spec.mesh),
        *_sweep_problems(spec),
        *_name_problems(spec),
        *_device_problems(spec),
        *_framework_problems(spec),
    ]:
        raise source.error(problems)
    if spec.train.zero_engine and not spec.framework.takes_deepspeed:
        cause = f"{spec.framework.name} has no choice of ZeRO engine."
        raise spec.error(("train", "zero_engine"), cause, 'Remove it, or use "transformers".')
    return _with_framework_defaults(spec)


def presets() -> dict[str, Path]:
    """The shipped specs: inside the package in a wheel, beside it in a checkout."""
    here = Path(__file__).parent
    folders = here / "presets", here.parents[1] / "specs"
    folder = next(folder for folder in folders if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


@cache
def model_presets() -> dict[str, dict[str, Any]]:
    """The tables of the shipped specs that define a model."""
    shipped = {name: parse_toml(path, read_text(path)) for name, path in presets().items()}
    return {name: preset for name, preset in shipped.items() if "model" in preset}


def apply_override(data: dict[str, Any], text: str) -> Key:
    """Apply one `--set table.key=value` to `data` in place, and return its key."""
    name, _, written = (part.strip() for part in text.partition("="))
    try:
        value = tomli.loads(f"value = {written}")["value"]
    except (ValueError, RecursionError):
        value = written  # shells strip the quotes from text
        takes_names = name in ("mesh.device", "plan.recompute_modules")
        if takes_names and written.startswith("[") and written.endswith("]"):
            value = [word.strip() for word in written[1:-1].split(",")]
    try:
        if not written:
            raise ValueError
        *tables, last = key = split_key(name)
        several = tables[:1] == ["mesh"] and isinstance(data.get("mesh"), list)
        for target in [{"mesh": mesh} for mesh in data["mesh"]] if several else [data]:
            for table in tables:
                target = target.setdefault(table, {})
            target[last] = value
            if value == "None":  # which TOML has no way to write
                del target[last]
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            f"--set {text}: not a key and a value.\n  Write it like --set plan.tp=2."
        ) from None
    return key


def _validate(data: dict[str, Any], source: Source) -> Spec:
    try:
        spec = Spec.model_validate(data)
    except ValidationError as error:
        raise source.error(explain(error, Spec)) from None
    spec._source = source
    return spec


def _over_preset(spec: Spec, model: ModelSpec, data: dict[str, Any]) -> dict[str, Any]:
    """Merge the spec over its preset's [model] and [train]. The preset's cluster is not used."""
    shipped = model_presets()
    if (name := spelled(model.preset, shipped)) not in shipped:
        raise spec.error(("model", "preset"), f"no preset {name!r}.", suggest(name, shipped))
    if others := _definitions(model):
        raise spec.error(("model", others[0]), "the preset defines the model.", "Remove one.")
    merged = {key: shipped[name].get(key, {}) | data.get(key, {}) for key in ("model", "train")}
    del merged["model"]["preset"]
    return data | merged


def _definitions(model: ModelSpec) -> list[str]:
    """The keys that are set and that each define the whole model. A valid spec has one."""
    written = "ops" if model.ops else "blocks"
    return [
        key for key in ("family", "hf_config", "exported", "module", written) if getattr(model, key)
    ]


def _code_problems(spec: Spec) -> Iterator[Problem]:
    if spec.source.trust_code:
        return
    keys: list[Key] = [("model", k) for k in ("module", "exported") if getattr(spec.model, k, None)]
    for index, sweep in enumerate(spec.sweeps):
        keys += [("sweeps", index, key) for key in ("reference", "impls") if getattr(sweep, key)]
    for key in keys:
        remedy = "If you trust where it came from, pass --trust-code."
        yield Problem(key, "loading this runs code.", remedy)


def _model_problems(spec: Spec) -> Iterator[Problem]:
    if (model := spec.model) is None:
        if not spec.sweeps:
            yield Problem((), "the spec has nothing to run.", "Add a [model] or [[sweeps]].")
        return
    given = _definitions(model)
    if not given:
        remedy = 'Give it a family (such as "llama"), a preset, an hf_config, or inputs and ops.'
        yield Problem(("model",), "the model is not defined.", remedy)
    elif len(given) > 1:
        yield Problem(("model", given[1]), f"{given[0]} defines the model too.", "Remove one.")
    elif given[0] not in ("family", "hf_config"):
        for size in model.sizes:
            yield Problem(("model", size), "only a family has sizes.", "Remove it.")
    if model.inputs and given[:1] in (["family"], ["hf_config"], ["exported"]):
        yield Problem(("model", "inputs"), f"{given[0]} gives the inputs.", "Remove them.")
    if len(model.ops) + sum(len(block.ops) for block in model.blocks) > MAX_OPS:
        yield Problem(("model",), f"over {MAX_OPS:,} ops.", "Write repeated ops once, as a block.")


def _train_problems(spec: Spec) -> Iterator[Problem]:
    if spec.train.deadline and not spec.train.tokens:
        cause = "a deadline needs the tokens that must be trained on by then."
        yield Problem(("train", "deadline"), cause, 'Add them under [train], like tokens = "10B".')
    if spec.train.fp8_recipe != TrainSpec().fp8_recipe and not spec.train.matmul_dtype:
        remedy = 'Add matmul_dtype = "fp8", or remove it.'
        yield Problem(("train", "fp8_recipe"), "no matmul runs in FP8.", remedy)
    if spec.train.expert_imbalance > 1 and spec.train.routing != "real":
        cause = f"{spec.train.routing} routing loads every expert alike."
        yield Problem(("train", "expert_imbalance"), cause, 'Remove it, or use routing = "real".')


def _framework_problems(spec: Spec) -> Iterator[Problem]:
    shipped, name = shipped_frameworks(), spec.train.framework
    if name not in spec.frameworks and name.lower() not in shipped:
        remedy = (
            suggest(name, [*shipped, *spec.frameworks]) + " Or declare it under [frameworks.NAME]."
        )
        yield Problem(("train", "framework"), f"no framework {name!r}.", remedy)
    for name, declared in spec.frameworks.items():
        if declared.like not in (None, *shipped):
            cause, remedy = (
                f"no shipped framework {declared.like!r}.",
                suggest(declared.like or "", shipped),
            )
            yield Problem(("frameworks", name, "like"), cause, remedy)
        if any(sorted(order) != ["cp", "dp", "pp", "tp"] for order in declared.orders or ()):
            remedy = 'Write it like [["tp", "cp", "dp", "pp"]], innermost first.'
            yield Problem(("frameworks", name, "orders"), "each must have all four once.", remedy)


def _with_framework_defaults(spec: Spec) -> Spec:
    """Fill [train] with the trainer's defaults. The keys filled in still count as unset."""
    given = set(spec.train.model_fields_set)
    defaults = spec.framework.train.model_dump(exclude=given, exclude_none=True)
    if spec.train.lora and spec.framework.fp32_adapters:
        defaults.pop("optimizer_state", None)
    if defaults.get("optimizer_state", spec.train.optimizer_state) == "bf16":
        defaults.pop("grad_dtype", None)  # a trainer's fp32 gradients are those of its master
    train = spec.train.model_construct(given, **dict(spec.train) | defaults)
    return spec.model_copy(update={"train": train})


def _device_problems(spec: Spec) -> Iterator[Problem]:
    for name, device in spec.devices.items():
        for key in ("tflops", "memory_gib", "memory_gb_per_s"):
            if not (device.like or getattr(device, key)):
                remedy = f"Add {key!r}, or start from a shipped device with `like`."
                yield Problem(("devices", name, key), "this key is required.", remedy)


def _sweep_problems(spec: Spec) -> Iterator[Problem]:
    for index, sweep in enumerate(spec.sweeps):
        if not (sweep.op or sweep.reference):
            remedy = "Add 'op', or your own function as 'reference'."
            yield Problem(("sweeps", index, "op"), "this key is required.", remedy)
        elif sweep.op and sweep.reference:
            cause = "the sweep has an op, which is its reference."
            yield Problem(("sweeps", index, "reference"), cause, "Remove one of the two.")
        elif sweep.op and sweep.random:
            cause = "this describes a reference function."
            yield Problem(("sweeps", index, "random"), cause, "Remove it.")


def _name_problems(spec: Spec) -> Iterator[Problem]:
    keys: list[Key] = [("devices", name) for name in spec.devices if name.lower() == "local"]
    for index, sweep in enumerate(spec.sweeps):
        keys += [("sweeps", index, "impls", name) for name in sweep.impls if name in get_args(Impl)]
    return (Problem(key, "this name has a meaning already.", "Choose another.") for key in keys)
