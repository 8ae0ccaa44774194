"""The ops that a spec may name, read from `ops.toml`. Nothing else is ever resolved."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import tomli
import torch

from harness.errors import OpError, suggest
from harness.ops import layers, optimizers, recipes, scans

NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "operator": operator,
    "torch.special": torch.special,
    "torch.linalg": torch.linalg,
    "nn": torch.nn,
    "optim": optimizers,
    "layers": layers,
    "scans": scans,
    "recipe": recipes,
}
FUSED = "fused."  # begins the name of an op that a kernel computes in place of several
_SEARCHED = ("torch", "Tensor", "F", "operator")
_LONG_FORMS = {"torch.nn.functional.": "F.", "torch.nn.": "nn.", "torch.Tensor.": "Tensor."}


@dataclass(frozen=True)
class Op:
    """One entry of `ops.toml`, whose header explains each field."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    category: str
    rule: str
    params: tuple[str, ...] = ("input",)
    variadic: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict, compare=False)
    linear: str = ""
    combine: str = ""
    random: bool = False
    factory: bool = False
    in_place: bool = False
    domain: Mapping[str, Any] = field(default_factory=dict, compare=False)
    saves: tuple[str, ...] | None = None
    passes_gradient: bool = False
    scratch: int = 0
    traffic: float = 1.0
    overwrites: bool = False
    composite: bool = False
    compiles: bool = False
    stands_in: bool = False
    # Gives the Triton kernel of a fused op, whose `function` is the eager ops that it replaces.
    kernel: Callable[[], Callable[..., Any]] | None = field(default=None, compare=False)
    # Counts a call's FLOPs, where its category has no formula for them.
    count_flops: Callable[[Any], int] | None = field(default=None, compare=False)
    declared: str = ""  # the spec's own category, if that is where the op comes from
    linear_in: frozenset[int] = field(default=frozenset(), compare=False)  # a fused op's operands

    @property
    def kernel_name(self) -> str:
        """A fused op's kernel: `rope`, for `fused.rope`."""
        return self.name.removeprefix(FUSED)


@dataclass(frozen=True)
class Module:
    """An `nn.` class: its constructor makes the parameters, and a function does the work."""

    name: str
    constructor: Callable[..., torch.nn.Module]
    op: Op
    attributes: tuple[str, ...]


@dataclass(frozen=True)
class Registry:
    entries: Mapping[str, Op | Module]
    rules: Mapping[str, str]  # each category's default rule
    define_custom_ops: Callable[[], None] | None = None  # in a process that lacks the model's code

    def find(self, name: str) -> Op | Module:
        if entry := self.entries.get(short_name(name)):
            return entry
        remedy = suggest(short_name(name), self.entries)
        if name.startswith(("nn.", "torch.nn.")) and "functional" not in name:
            remedy += " Or write it with functions, or import the model through `module`."
        elif look_up(short_name(name)):
            remedy = "Torch has it, but harness has no rule for it: declare it under [categories]."
        raise OpError(f"unknown op {name!r}.", remedy)

    def op(self, name: str) -> Op:
        entry = self.find(name)
        return entry.op if isinstance(entry, Module) else entry


def short_name(name: str) -> str:
    for long, short in _LONG_FORMS.items():
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name


def look_up(name: str) -> Callable[..., Any] | None:
    """The function of this name in one of `NAMESPACES`, whether or not it is registered."""
    space, _, attribute = name.rpartition(".")
    function = getattr(NAMESPACES[space], attribute, None) if space in NAMESPACES else None
    return function if callable(function) else None


@cache
def builtin() -> Registry:
    data = tomli.loads(Path(__file__).with_name("ops.toml").read_text(encoding="utf-8"))
    rules = data["categories"]
    ops = {
        op.name: op
        for category, rule in rules.items()
        for group in data[category]
        for op in _group({"category": category, "rule": rule} | group)
    }
    modules = {}
    for name, written in data["modules"].items():
        function, *attributes = written.split()
        modules[f"nn.{name}"] = Module(
            f"nn.{name}", getattr(torch.nn, name), ops[function], tuple(attributes)
        )
    return Registry(ops | modules, rules)


def _group(fields: dict[str, Any]) -> Iterator[Op]:
    """The ops of one `ops.toml` group, each followed by its in-place form if torch has one."""
    names = fields.pop("names").split()
    fields |= {key: tuple(fields[key].split()) for key in ("params", "saves") if key in fields}
    for written in names:
        for name in [written] if "." in written else [f"{s}.{written}" for s in _SEARCHED]:
            if function := look_up(name):
                yield (op := Op(name, function, **fields))
                if (in_place_name := _in_place_name(name)) and (function := look_up(in_place_name)):
                    yield replace(op, name=in_place_name, function=function, in_place=True)


def _in_place_name(name: str) -> str | None:
    space, _, function = name.partition(".")
    if space != "operator":
        return f"{name}_"
    in_place = f"i{function.rstrip('_')}"
    return f"operator.{in_place}" if hasattr(torch.Tensor, f"__{in_place}__") else None
