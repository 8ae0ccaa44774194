"""The sound part of a bad spec, so that later checks can find its other errors too."""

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
    spec: Spec | None = None
    problems: list[Problem] = field(default_factory=list)
    lost: set[Key] = field(default_factory=set)  # taken out, or stood in for
    moved: set[Key] = field(default_factory=set)  # where misspelt keys were put

    def add(self, problems: list[Problem]) -> None:
        """Leave out those that may only follow from a repair."""
        words = [str(key[-1]) for key in self.lost if isinstance(key[-1], str)]
        words += [word for key in self.lost for part in key for word in _WORDS.get(str(part), ())]
        named = re.compile("|".join(rf"\b{re.escape(word)}\b" for word in words) or r"\A(?!)")
        changed = self.lost | self.moved
        self.problems += [
            each
            for each in problems
            if not named.search(each.cause)
            if not any(each.key[: len(key)] == key for key in changed)
        ]

    def lacks(self, *names: str) -> bool:
        return any(key[-1] in names for key in self.lost)


def salvage(source: Source) -> Salvaged:
    """Validate, repair what is refused, and validate again."""
    data, found = tables_of(source), Salvaged()
    for _ in range(_ROUNDS):
        try:
            found.spec = spec_from(data, source)
            break
        except SpecError as error:
            found.add(error.problems)
            if len(error.problems) > MOST_PROBLEMS:
                break
            unknown = [each.key for each in error.problems if each.cause == "unknown key."]
            for key in unknown:
                with suppress(LookupError, TypeError, AttributeError):
                    _move(data, key, found)
            for key in {each.key for each in error.problems} - {*unknown, *found.moved}:
                with suppress(LookupError, TypeError, AttributeError):
                    _take_out(data, key or ("model",), found)
    return found


def _move(data: dict[str, Any], key: Key, found: Salvaged) -> None:
    value = _table(data, key[:-1]).pop(key[-1])
    if other := meant(Spec, key):
        if len(other) > 1:
            data.setdefault(str(other[0]), {})
        if other[-1] not in (table := _table(data, other[:-1])):
            table[other[-1]] = value
            found.moved.add(other)
            return
    _take_out(data, key, found)


def _take_out(data: dict[str, Any], key: Key, found: Salvaged) -> None:
    ops = [at + 2 for at, part in enumerate(key[:-1]) if part in ("ops", "sweeps")]
    if ops and key[0] != "categories" and isinstance(key[ops[0] - 1], int):
        items, at = _table(data, key[: ops[0] - 1]), key[ops[0] - 1]
        name = items[at].get("name") if isinstance(items[at], dict) else None
        name = name if isinstance(name, str) and name else f"{_NO_OP}{at}"
        items[at] = {"op": _NO_OP} | ({"name": name} if key[0] == "model" else {})
        found.lost.add(key[: ops[0]])
    elif key[0] == "model" and key[1:2] and key[1] in _SIZES:
        data["model"][key[1]] = _SIZES[str(key[1])]
        found.lost.add(key[:2])
    elif key[0] == "model" and not _is_spare(key):
        data["model"] = dict(_MODEL)
        found.lost.add(("model",))
    else:
        deeper = key[1:] and (key[1] == "inputs" or isinstance(key[1], int))
        found.lost.add(key := key[: 3 if deeper else 2])
        _table(data, key[:-1]).pop(key[-1], None)


def _is_spare(key: Key) -> bool:
    """The rest of the model can be checked without it."""
    return (len(key) > 2 and key[1] == "inputs") or (
        len(key) == 2 and (key[1] == "name" or not meant(Spec, key))
    )


def _table(data: Any, key: Key) -> Any:
    for part in key:
        data = data[part]
    return data
