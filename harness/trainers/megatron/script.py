"""Read back a launch script that `config.py` wrote. `launch_script.py` reads anyone's."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from harness.trainers.launch import Launch

# The keys of a spec that bear on the estimate, and that no flag carries.
_UNFLAGGED = {
    "train": ("doc_len", "expert_imbalance", "kernels", "compiled", "fused_optimizer"),
    "mesh": ("nvlink_domain", "inter_node_gbps", "fabric", "topology", "grid"),
}


class Script(NamedTuple):
    environment: dict[str, str]  # what it exports
    flags: dict[str, list[str]]  # Megatron's, each with the words that follow it

    @property
    def arguments(self) -> list[str]:
        return [word for flag, words in self.flags.items() for word in (flag, *words)]


def read_script(text: str) -> Script:
    script = Script({}, {})
    for line in text.splitlines():
        first, *rest = shlex.split(line.removesuffix("\\"), comments=True) or [""]
        if first == "export":
            name, _, value = rest[0].partition("=")
            script.environment[name] = value
        elif first.startswith("--"):
            script.flags[first] = rest
    return script


def planned_with(launch: Launch) -> Iterator[str]:
    """A comment for each of those keys that is not at its default."""
    for table, keys in _UNFLAGGED.items():
        values = getattr(launch.spec, table).model_dump(include=set(keys), exclude_defaults=True)
        yield from (f"Planned with {table}.{key} = {json.dumps(values[key])}" for key in values)


def commented(text: str) -> dict[str, Any]:
    """What an export's comments say of its spec, by dotted key."""
    found = {}
    if device := re.search(r"^# Megatron-LM on \d+ × (\S+): ", text, re.MULTILINE):
        found["mesh.device"] = device[1]
    for table, key, value in re.findall(r"^# Planned with (\w+)\.(\w+) = (.+)", text, re.MULTILINE):
        if key in _UNFLAGGED.get(table, ()):
            with suppress(ValueError):  # it is only a comment
                found[f"{table}.{key}"] = json.loads(value)
    return found
