"""Figures and users' text, as people read them."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate


def duration(seconds: float) -> str:
    unit, step = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    value = seconds / step
    return f"{value:,.{0 if value >= 100 or not value else 1 if value >= 10 else 2}f} {unit}"


def micros(time_us: float | None) -> str:
    return "" if time_us is None else duration(time_us / 1e6)


def size(count: float) -> str:
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= step:
            return f"{count / step:,.1f} {unit}"
    return f"{count:.0f} B"


def percent(share: float) -> str:
    return f"{share * 100:.1f} %"


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def versions(software: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in software.items())


def printable(text: object) -> str:
    """On one line, and without the control characters that a terminal would act on."""
    return "".join(each if each.isprintable() else " " for each in str(text))


def escape(text: object) -> str:
    """Text that stays text in markdown."""
    safe = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore inside a word marks nothing, and a bracket only before a link's target.
    return re.sub(r"[\\`*|$~#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])", r"\\\g<0>", safe)


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[escape(cell) for cell in row] for row in rows]
    return _table(headers, cells, "pipe")


def plain_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return _table(headers, [[printable(cell) for cell in row] for row in rows], "simple")


def _table(headers: Sequence[str], cells: list[list[str]], style: str) -> str:
    columns = zip(*cells, strict=True)
    align = ["right" if all(map(_is_figure, column)) else "left" for column in columns]
    return tabulate(cells, headers, style, disable_numparse=True, colalign=align or None)


def _is_figure(cell: str) -> bool:
    return bool(re.fullmatch(r"|[+-]?[\d,.]+(e[+-]\d+)? ?\S{0,3}", cell))
