"""Pydantic's errors, reworded as a cause and a remedy."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from harness.errors import suggest
from harness.spec.source import Key, Problem

_EXPECTED = {
    "int_type": ("a whole number", "Write it like 8: no quotes, no decimal point."),
    "float_type": ("a number", "Write it like 1.5, with no quotes."),
    "finite_number": ("a finite number", "Write it like 1.5."),
    "bool_type": ("true or false", "Write it in lower case, with no quotes."),
    "string_type": ("text", "Put it in quotes."),
    "list_type": ("a list", "Write it like [a, b], or as [[tables]] with double brackets."),
    "dict_type": ("a table", "Write it like { name = value }."),
    "model_type": ("a table", "Write it as one [table], or like { name = value }."),
}


def explain(error: ValidationError, root: type[BaseModel]) -> list[Problem]:
    return [_problem(details, root) for details in error.errors()]


def _problem(details: ErrorDetails, root: type[BaseModel]) -> Problem:
    key, kind, got = details["loc"], details["type"], reprlib.repr(details["input"])
    if kind == "extra_forbidden":
        return Problem(key, "unknown key.", _nearest(root, key))
    if kind == "missing":
        return Problem(key, "this key is required.", f"Add {key[-1]!r}.")
    if kind == "literal_error":
        choices = re.findall(r"'(.*?)'", details["ctx"]["expected"])
        return Problem(key, f"{got} is not supported.", suggest(str(details["input"]), choices))
    if kind in _EXPECTED:
        expected, remedy = _EXPECTED[kind]
        return Problem(key, f"expected {expected}, got {got}.", remedy)
    return Problem(key, f"{got} is out of range.", details["msg"].replace("Input", "It") + ".")


def _nearest(root: type[BaseModel], key: Key) -> str:
    table, name = root, str(key[-1])
    for part in key[:-1]:  # indices and users' own names leave the table as it is
        if isinstance(part, str) and part in table.model_fields:
            table = next(_tables(table.model_fields[part].annotation), table)
    for home, field in root.model_fields.items():
        if any(name in other.model_fields for other in _tables(field.annotation)):
            return f"It belongs under [{home}]."
    return suggest(name, table.model_fields)


def _tables(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _tables(argument)
