"""Read back a launch script that `config.py` wrote."""

import shlex
from typing import NamedTuple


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
