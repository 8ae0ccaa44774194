"""Parse TOML, and say what is wrong with each invalid line."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from harness.errors import InputError
from harness.spec.source import MOST_PROBLEMS

_RETRIED = 100_000  # characters; each further error costs another parse
# The parser's memory grows with the square of a key's depth.
_DEEP_KEY = re.compile(r"""(?:^|[\[{,])(?:[\w"' \t-]{1,100}+\.){40}""", re.MULTILINE)
_ONE_LINE = re.compile(r"""\s*[\w."-]+\s*=\s*(?P<value>[^\s#\[{][^#]*?)\s*(#.*)?""")


def parse_toml(path: Path, text: str) -> dict[str, Any]:
    if deep := _DEEP_KEY.search(text):
        number = text.count("\n", 0, deep.end()) + 1
        raise InputError(f"{path}:{number}: a key is nested too deeply.\n  Check its dots.")
    errors: list[str] = []
    while len(errors) < MOST_PROBLEMS:
        try:
            data = tomli.loads(text)
        except tomli.TOMLDecodeError as error:
            lines = text.split("\n")
            line = lines[error.lineno - 1][:1000]
            errors.append(
                f"{path}:{error.lineno}: not valid TOML: {error.msg} (column {error.colno}).\n"
                f"  {_remedy(line, error.colno)}"
            )
            if (
                len(text) > _RETRIED
                or not _ONE_LINE.fullmatch(line)
                or re.search("'''|\"\"\"", text)
            ):
                break  # what follows may be wrong only because of this
            lines[error.lineno - 1] = ""
            text = "\n".join(lines)
        except (RecursionError, ValueError):
            cause = "a value or a key is too long or nested too deeply"
            errors.append(f"{path}: not valid TOML: {cause}.\n  Check that it is the right file.")
            break
        else:
            if not errors:
                return data
            break
    raise InputError("\n".join(errors))


def _remedy(line: str, column: int) -> str:
    match, character = _ONE_LINE.fullmatch(line), line[column - 1 : column]
    value = match["value"] if match else ""
    if not character.isascii() and not character.isalnum():
        return (
            f"It has a {unicodedata.name(character, 'special character').lower()} there. Retype it."
        )
    if value.lower() in ("true", "false") and not value.islower():
        return f"Write {value.lower()}, in lower case."
    if re.fullmatch(r"[A-Za-z][\w./-]{0,60}|[\d.]+ ?[A-Za-z]\w*", value) and not re.fullmatch(
        "true|false", value
    ):
        return f'Put text in quotes: "{value}".'
    if re.match(r"['\"]?[A-Za-z.]*:?\\\w", value):
        return "Write a path with / between its folders, or in 'single quotes'."
    return 'Write each key once, as key = value, with bare numbers and text in straight "quotes".'


def toml_of(tables: Mapping[str, Any]) -> str:
    """A dict as a spec's text. A key whose value is None is left out."""
    try:
        return tomli_w.dumps(_plain(tables))
    except (TypeError, RecursionError) as error:
        remedy = "Use only text, numbers, bools, paths, lists and dicts."
        raise InputError(f"the spec: {str(error).rstrip('.')}.\n  {remedy}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers and arrays
