"""Where each key of a spec was written, so that any stage can point at a line."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import tomli

from harness.errors import InputError

Key = tuple[str | int, ...]

MOST_PROBLEMS = 30
_SORTED = 1_000
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|\#[^\n]*'''
    r"""|[\[\]{},=\n]|[^\s\[\]{},=#"']+""",
    re.DOTALL,
)


class Problem(NamedTuple):
    """One error in a spec: the key at fault, what is wrong, and how to fix it."""

    key: Key
    cause: str
    remedy: str


class Row(NamedTuple):
    """The row of a table whose cells give some or all of a spec's keys."""

    path: Path
    line: int
    columns: Mapping[Key, str]  # the column that can hold each key
    stated: frozenset[Key]  # the keys whose cells are filled in


@dataclass(frozen=True)
class Source:
    """Where a spec came from: its file and text, its `--set` overrides, or a row of a table."""

    path: Path = Path("spec.toml")
    text: str = ""
    overrides: Mapping[Key, str] = field(default_factory=dict)  # each --set, as it was typed
    trust_code: bool = False
    row: Row | None = None
    is_file: bool = True  # or else the text was made from a dict, and its lines mean nothing

    def error(self, problems: Iterable[Problem]) -> "SpecError":
        unique = list(dict.fromkeys(problems))
        unique[:_SORTED] = sorted(unique[:_SORTED], key=lambda problem: self._line(problem.key))
        lines = [
            f"{self._label(key)}: {cause}\n  {remedy}"
            for key, cause, remedy in unique[:MOST_PROBLEMS]
        ]
        if more := len(unique) - len(lines):
            lines.append(f"... and {more:,} more.")
        error = SpecError("\n".join(lines))
        error.source, error.problems = self, unique
        return error

    def _label(self, key: Key) -> str:
        """The start of an error's line: the place where `key` was written, then its name."""
        name = f": {dotted(key)}" if key else ""
        if not (row := self.row):
            return self._place(key) + name
        cell = next((prefix for prefix in (key[:3], key[:2]) if prefix in row.columns), None)
        if cell and (cell in row.stated or not self._index.line(cell)):
            return f"{row.path}:{row.line}: column {row.columns[cell]}"
        return f"{row.path}:{row.line}{f': {self._place(key)}' if self.text else ''}{name}"

    def _place(self, key: Key) -> str:
        """The `--set` override, or the file and line, that gave `key`."""
        bare = tuple(part for part in key if key[0] != "mesh" or isinstance(part, str))  # [[mesh]]
        for overridden, text in self.overrides.items():
            shared = bare and bare[: len(overridden)] == overridden[: len(bare)]
            if shared and (key in self.overrides or not self._index.is_table(key)):
                return f"--set {text}"
        if not self.is_file:
            return "the spec"
        line = self._line(key)
        return f"{self.path}:{line}" if line else str(self.path)

    def _line(self, key: Key) -> int:
        """The key's own line or, for a key that is missing, its table's."""
        prefixes = (key[:length] for length in range(len(key), 0, -1))
        return next(filter(None, map(self._index.line, prefixes)), 0)

    @cached_property
    def _index(self) -> "_Index":
        return _Index(self.text)


class _Index:
    """The line of each key. The text is scanned lazily, because a large spec takes seconds."""

    def __init__(self, text: str) -> None:
        self._text, self._rest = text, _keys(text)
        self._lines: dict[Key, int] = {}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return _Index, (self._text,)  # a generator cannot be copied

    def line(self, key: Key) -> int:
        if key not in self._lines:
            for scanned, line in self._rest:
                for length in range(1, len(scanned) + 1):
                    self._lines.setdefault(scanned[:length], line)
                if key in self._lines:
                    break
        return self._lines.get(key, 0)

    def is_table(self, key: Key) -> bool:
        self.line(())  # no key is empty, so this scans to the end
        return any(known[:-1] == key for known in self._lines)


class SpecError(InputError):
    """An invalid spec. It keeps its problems, so that several checks can be reported together."""

    source: Source
    problems: list[Problem]


def dotted(key: Key) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p[:100]}" for p in key)[1:]


def split_key(text: str) -> tuple[str, ...]:
    """The parts of a TOML key, which may be dotted and quoted."""
    if re.fullmatch(r"[\w.-]+", text, re.ASCII):
        return tuple(text.split("."))
    parts, table = [], tomli.loads(f"{text} = 0")
    while isinstance(table, dict):
        [(part, table)] = table.items()
        parts.append(part)
    return tuple(parts)


def _keys(text: str) -> Iterator[tuple[Key, int]]:
    """Each key and array item of a valid TOML text, with its line. Parsers keep no positions."""
    line, words = 1, ""
    table: Key = ()
    value: Key | None = None  # the key whose value is being read
    nested: list[tuple[Key, int | None]] = []  # open inline tables, and arrays with their index
    lengths: dict[Key, int] = {}  # of the arrays of tables so far
    for token in map(re.Match.group, _TOKEN.finditer(text + "\n")):
        if token[0] == "#":
            continue
        if token == "\n":
            if words.startswith("["):
                table = _header(words, lengths)
                yield table, line
            words, value = "", value if nested else None
        elif nested and token in "]}":
            value = nested.pop()[0]
        elif nested and token == ",":
            key, index = nested[-1]
            nested[-1] = key, None if index is None else index + 1
            value = None if index is None else (*key, index + 1)
        elif value is None and token == "=":
            value, words = (*(nested[-1][0] if nested else table), *split_key(words)), ""
            yield value, line
        elif value is None:
            words += token
        else:
            yield value, line
            if token in "[{":
                nested.append((value, 0 if token == "[" else None))
                value = (*value, 0) if token == "[" else None
        line += token.count("\n")


def _header(text: str, lengths: dict[Key, int]) -> Key:
    """The key of a `[table]` or `[[table]]` header. The latter is counted in `lengths`."""
    key: Key = ()
    for part in split_key(text.strip("[]")):
        key = (*key, lengths[key] - 1, part) if key in lengths else (*key, part)
    if not text.startswith("[["):
        return key
    lengths[key] = lengths.get(key, 0) + 1
    return (*key, lengths[key] - 1)
