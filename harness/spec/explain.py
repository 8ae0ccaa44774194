"""Pydantic's errors, reworded as a cause and a remedy."""

import re
import reprlib

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from harness.errors import nearest, suggest
from harness.spec.keys import tables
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
_EXPLAINED = 1_000  # a suggestion takes time, and nobody reads more errors than this


def explain(error: ValidationError, root: type[BaseModel]) -> list[Problem]:
    errors = error.errors(include_url=False)
    problems = [_problem(details, root) for details in errors[:_EXPLAINED]]
    return problems + [
        Problem(details["loc"], f"{details['msg']}.", "") for details in errors[_EXPLAINED:]
    ]


def _problem(details: ErrorDetails, root: type[BaseModel]) -> Problem:
    key, error_type, got = details["loc"], details["type"], reprlib.repr(details["input"])
    context = details.get("ctx", {})
    if error_type == "extra_forbidden":
        return Problem(key, "unknown key.", _unknown_key_remedy(root, key))
    if error_type == "missing":
        return Problem(key, "this key is required.", f"Add {key[-1]!r}.")
    if error_type == "literal_error":
        choices = re.findall(r"(?!or\b)\b\w+", context["expected"])
        return Problem(key, f"{got} is not supported.", suggest(str(details["input"]), choices))
    if error_type == "value_error":
        return Problem(key, f"cannot read {got}.", str(context["error"]))
    if error_type in ("string_too_short", "too_short") and not details["input"]:
        return Problem(key, "it is empty.", "Fill it in, or remove the key.")
    if error_type == "too_long":
        cause = f"{len(details['input']):,} items are over the limit of {context['max_length']:,}."
        remedy = "Write repeated ops once, as a block." if key[-1] == "ops" else "Use fewer."
        return Problem(key, cause, remedy)
    if error_type in _EXPECTED:
        expected, remedy = _EXPECTED[error_type]
        return Problem(key, f"expected {expected}, got {got}.", remedy)
    if error_type == "less_than_equal" and context["le"] >= 1000:
        return Problem(key, f"{got} is out of range.", f"The limit is {context['le']:,.0f}.")
    return Problem(key, f"{got} is out of range.", details["msg"].replace("Input", "It") + ".")


def meant(root: type[BaseModel], key: Key) -> Key | None:
    """The key that an unknown one most likely stands for: misplaced, or misspelt."""
    name = str(key[-1])
    for home, field in root.model_fields.items():
        if any(name in other.model_fields for other in tables(field.annotation)):
            return home, name
    near = nearest(name, _table_of(root, key).model_fields)
    return (*key[:-1], near) if near else None


def _unknown_key_remedy(root: type[BaseModel], key: Key) -> str:
    if (other := meant(root, key)) and other[-1] == key[-1]:
        return f"It belongs under [{other[0]}]."
    return suggest(str(key[-1]), _table_of(root, key).model_fields)


def _table_of(root: type[BaseModel], key: Key) -> type[BaseModel]:
    """The schema of the table that holds `key`."""
    table = root
    for part in key[:-1]:  # indices and users' own names leave the table as it is
        if isinstance(part, str) and part in table.model_fields:
            table = next(tables(table.model_fields[part].annotation), table)
    return table
