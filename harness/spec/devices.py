"""The shipped devices' files, and the names that a spec may call each device by."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import tomli


@cache
def datasheets() -> dict[str, dict[str, Any]]:
    """The fields of each file in `costs/devices/`, by the device's name."""
    paths = sorted(Path(__file__).parents[1].glob("costs/devices/*.toml"))
    return {path.stem: tomli.loads(path.read_text(encoding="utf-8")) for path in paths}


@cache
def shipped_names() -> dict[str, str]:
    """The shipped device that each name, alias and driver's name stands for, by `plain_name`."""
    return {
        plain_name(word): name
        for name, sheet in datasheets().items()
        for word in (name, *sheet["aliases"], *sheet["driver_names"])
    }


def plain_name(name: str) -> str:
    """A device's name in lower case, with hyphens for its spaces and punctuation."""
    return re.sub(r"[\W_]+", "-", re.sub(r"\((r|tm)\)", "", name.lower())).strip("-")
