"""Repair an invalid spec enough that later checks can find its other errors too."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from harness.spec.explain import meant
from harness.spec.load import spec_from, tables_of
from harness.spec.schema import Spec
from harness.spec.source import MOST_PROBLEMS, Key, Problem, Source, SpecError

_ROUNDS = 6
_MODEL = {"preset": "llama2_7b"}  # stands in for a model that is beyond repair
_SIZES = {"layers": 50, "ffn": 2**16, "vocab": 2**16}  # no other size's rule depends on these
_NO_OP = "?"  # an op that fails, so that those that read it are not checked
# What other messages call a key, where that is not its name.
_WORDS = {
    "model": ("family", "experts"),
    "global_batch": ("batch",),
    "axes": ("axis",),
    "categories": ("unknown op",),
}


@dataclass
class Salvaged:
    """A repaired spec, the problems found so far, and the keys that the repairs changed."""

    spec: Spec | None = None
    problems: list[Problem] = field(default_factory=list)
    lost: set[Key] = field(default_factory=set)  # removed, or replaced by a placeholder
    moved: set[Key] = field(default_factory=set)  # where misspelt keys were put

    def add(self, problems: list[Problem]) -> None:
        """Record problems, except those that a repair may have caused."""
        words = [str(key[-1]) for key in self.lost if isinstance(key[-1], str)]
        words += [word for key in self.lost for part in key for word in _WORDS.get(str(part), ())]
        named = re.compile("|".join(rf"\b{re.escape(word)}\b" for word in words) or r"\A(?!)")
        changed = self.lost | self.moved
        self.problems += [
            problem
            for problem in problems
            if not named.search(problem.cause)
            if not any(problem.key[: len(key)] == key for key in changed)
        ]

    def lacks(self, *names: str) -> bool:
        return any(key[-1] in names for key in self.lost)


def salvage(source: Source) -> Salvaged:
    """Validate, repair what is refused, and validate again."""
    data, salvaged = tables_of(source), Salvaged()
    for _ in range(_ROUNDS):
        try:
            salvaged.spec = spec_from(data, source)
            break
        except SpecError as error:
            salvaged.add(error.problems)
            if len(error.problems) > MOST_PROBLEMS:
                break
            unknown = [problem.key for problem in error.problems if problem.cause == "unknown key."]
            for key in unknown:
                with suppress(LookupError, TypeError, AttributeError):
                    _move(data, key, salvaged)
            for key in {problem.key for problem in error.problems} - {*unknown, *salvaged.moved}:
                with suppress(LookupError, TypeError, AttributeError):
                    _take_out(data, key or ("model",), salvaged)
    return salvaged


def _move(data: dict[str, Any], key: Key, salvaged: Salvaged) -> None:
    """Move an unknown key's value to the key that was probably meant, or else remove it."""
    value = _table(data, key[:-1]).pop(key[-1])
    if intended := meant(Spec, key):
        if len(intended) > 1:
            data.setdefault(str(intended[0]), {})
        if intended[-1] not in (table := _table(data, intended[:-1])):
            table[intended[-1]] = value
            salvaged.moved.add(intended)
            return
    _take_out(data, key, salvaged)


def _take_out(data: dict[str, Any], key: Key, salvaged: Salvaged) -> None:
    """Remove an invalid key, or put a placeholder for the op, size or model that it belongs to."""
    # Where `key` lies in a list of ops or sweeps: the length of the prefix that names the entry.
    ends = [depth + 2 for depth, part in enumerate(key[:-1]) if part in ("ops", "sweeps")]
    if ends and key[0] != "categories" and isinstance(key[ends[0] - 1], int):
        entries, index = _table(data, key[: ends[0] - 1]), key[ends[0] - 1]
        name = entries[index].get("name") if isinstance(entries[index], dict) else None
        name = name if isinstance(name, str) and name else f"{_NO_OP}{index}"
        entries[index] = {"op": _NO_OP} | ({"name": name} if key[0] == "model" else {})
        salvaged.lost.add(key[: ends[0]])
    elif key[0] == "model" and key[1:2] and key[1] in _SIZES:
        data["model"][key[1]] = _SIZES[str(key[1])]
        salvaged.lost.add(key[:2])
    elif key[0] == "model" and not _is_spare(key):
        data["model"] = dict(_MODEL)
        salvaged.lost.add(("model",))
    else:
        deeper = key[1:] and (key[1] == "inputs" or isinstance(key[1], int))
        salvaged.lost.add(key := key[: 3 if deeper else 2])
        _table(data, key[:-1]).pop(key[-1], None)


def _is_spare(key: Key) -> bool:
    """Whether the rest of the model can be checked without this key."""
    return (len(key) > 2 and key[1] == "inputs") or (
        len(key) == 2 and (key[1] == "name" or not meant(Spec, key))
    )


def _table(data: Any, key: Key) -> Any:
    for part in key:
        data = data[part]
    return data
