"""Read `templates.toml`, and find the template that fits a call."""

import ast
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

_WORD = re.compile(r"(?<![\w.'])[A-Za-z_]\w*")  # neither an attribute nor inside quotes


@dataclass(frozen=True)
class Template:
    table: str
    signature: str
    forward: str = field(compare=False)
    derivatives: tuple[str, ...] = field(compare=False)
    numbers: bool = field(default=False, compare=False)  # all operands but the first are scalars

    @cached_property
    def name(self) -> str:
        return self.signature.partition("(")[0]

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The signature's parameters, each with its default or with an ellipsis."""
        written = (
            parameter.partition("=") for parameter in self.signature[:-1].split("(")[1].split(", ")
        )
        return {name: ast.literal_eval(default or "...") for name, _, default in written}

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names that the expressions read."""
        return tuple(name for name in (*self.parameters, "u") if name in words(self.forward))

    def derivative(self, operand: str) -> str | None:
        return dict(zip(self.parameters, self.derivatives, strict=False)).get(operand)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The value of each operand, or None if this template is for another setting of the op."""
        names = {name.lstrip("_"): name for name in self.parameters}
        if len(args) > len(names) or not kwargs.keys() <= names.keys():
            return None
        given = self.parameters | dict(zip(self.parameters, args, strict=False))
        given |= {names[name]: value for name, value in kwargs.items()}
        for name, value in given.items():
            if name in self.operands:
                if value is ... or value is None or isinstance(value, str | tuple | list | complex):
                    return None
                if self.numbers and name != self.operands[0] and not isinstance(value, int | float):
                    return None
            elif not name.startswith("_") and value != self.parameters[name]:
                return None
        return {name: given[name] for name in self.operands if name != "u"}


def words(expression: str) -> list[str]:
    return _WORD.findall(expression)


def substitute(expression: str, names: Mapping[str, str]) -> str:
    return _WORD.sub(lambda word: names.get(word[0], word[0]), expression)


@cache
def templates() -> dict[str, list[Template]]:
    """The templates, by each of torch's names for their op."""
    tables = tomllib.loads(Path(__file__).with_name("templates.toml").read_text(encoding="utf-8"))
    aliases = tables.pop("aliases")
    by_name: dict[str, list[Template]] = defaultdict(list)
    newer, signed = tables.pop("open_bounds"), tables.pop("signed_zero")
    tables["float"] |= signed if torch.tensor(-0.0, device="cpu").angle() else {}
    newer = newer if _has_open_bounds() else {}
    for table, lines in tables.items():
        for signature, (forward, *derivatives) in lines.items():
            forms = [Template(table, signature, forward, tuple(derivatives))]
            if signature in newer:
                to_numbers, *to_tensors = newer[signature]
                forms = [
                    replace(forms[0], derivatives=(to_numbers,), numbers=True),
                    replace(forms[0], derivatives=tuple(to_tensors)),
                ]
            for name in (forms[0].name, *aliases.get(forms[0].name, "").split()):
                by_name[name] += forms
    return dict(by_name)


def _has_open_bounds() -> bool:
    """Whether this torch gives `clamp` no slope at its bound, as it does from 2.14."""
    with torch.inference_mode(False), torch.enable_grad():
        at_bound = torch.zeros((), device="cpu", requires_grad=True)
        return not torch.autograd.grad(at_bound.clamp(min=0), at_bound)[0]


@cache
def candidates(name: str, result: torch.dtype) -> list[Template]:
    """The op's templates that can give this dtype, in the order to try them."""
    if result == torch.bool:
        tables = ["logical", "comparison", "number"]
    else:
        tables = ["number", "float" if result.is_floating_point else "integer"]
    return [
        template
        for table in tables
        for template in templates().get(name, ())
        if template.table == table
    ]
