"""JSON from outside, in which anything may be missing or of another type."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from harness.costs.table import timestamp
from harness.tabular.files import Refusal

T = TypeVar("T")

_REMEDY = "Import the file as its tool wrote it."
_TYPES = {str: "text", int: "a whole number", float: "a number", list: "a list", dict: "an object"}


def parse(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Refusal(f"not valid JSON: {error.msg}", _REMEDY).at(path, error.lineno) from None
    except (RecursionError, ValueError):
        raise Refusal("its JSON is nested too deep, or has an endless number", _REMEDY) from None


def member(document: Any, place: str, expected: type[T], default: T | None = None) -> T:
    """The value at `place`, a path of keys with dots between. Without a default it must exist."""
    value = document
    for key in place.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if value is None and default is not None:
        return default
    if expected is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    elif expected is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not expected:
        raise Refusal(
            f"{place} is {'missing' if value is None else f'not {_TYPES[expected]}'}", _REMEDY
        )
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise Refusal(f"{place} is not valid Unicode", _REMEDY)
    return value


def versions(software: Any) -> dict[str, str]:
    if not isinstance(software, dict) or not all(type(v) is str for v in software.values()):
        raise Refusal("software must be a JSON object of names and versions, as text", _REMEDY)
    return software


def moment(name: str, text: str) -> str:
    """An ISO time as the table writes it. With no zone it is in UTC, and empty text stays empty."""
    if not text.strip():
        return ""
    try:
        parsed = datetime.fromisoformat(text.strip())
        return timestamp(parsed.replace(tzinfo=parsed.tzinfo or UTC))
    except (ValueError, OverflowError):
        raise Refusal(f"{name} is {text[:40]!r}", "Write it as 2026-01-31T12:00:00Z.") from None
