"""Format figures, tables and users' text for the terminal and for markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit that suits this time, and the seconds in that unit."""
    return ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)


def duration(seconds: float) -> str:
    unit, scale = time_unit(seconds)
    value = seconds / scale
    decimals = 0 if value >= 100 or not value else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f} {unit}"


def micros(time_us: float | None) -> str:
    return "" if time_us is None else duration(time_us / 1e6)


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def days(count: float) -> str:
    if count * 24 < 1:
        return f"{count * 1440:.1f} minutes" if count * 1440 >= 1 else duration(count * 86400)
    figure, unit = (rate(count * 24), "hour") if count < 1 else (rate(count), "day")
    return f"{figure} {unit}" if figure == "1" else f"{figure} {unit}s"


def dollars(usd: float) -> str:
    """Dollars to three significant figures, which is more precision than a prediction has."""
    unit, scale = (" M", 1e6) if usd >= 999_500 else ("", 1)
    return f"${rate(float(f'{usd / scale:.3g}'))}{unit}"


def amount(number: float) -> str:
    """A number of tokens, as in 1.4T."""
    units = (("T", 1e12), ("B", 1e9), ("M", 1e6))
    unit, scale = next(((unit, scale) for unit, scale in units if number >= scale), ("", 1))
    return f"{rate(number / scale)}{unit}"


def percent(share: float) -> str:
    return f"{share * 100:.1f} %"


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def versions(software: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in software.items())


def printable(text: object) -> str:
    """The text on one line, without the control characters that a terminal would act on."""
    return "".join(char if char.isprintable() else " " for char in str(text))


def escape(text: object) -> str:
    """The text with its markup escaped, so that markdown shows it as it is."""
    safe = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore inside a word marks nothing, and a bracket only before a link's target.
    return re.sub(r"[\\`*|$~#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])", r"\\\g<0>", safe)


def fenced(text: str, language: str = "", user_text: str | None = None) -> str:
    """A code block. `user_text` is the part of the text that a user wrote; by default, all of it.

    Renderers differ in what they act on within a fence, so markup goes into HTML, as entities.
    """
    lines = "\n".join(map(printable, text.rstrip().split("\n")))
    if not re.search(r"[<|$]|```|\]\(", text if user_text is None else user_text):
        return f"```{language}\n{lines}\n```"
    return "<pre>\n" + re.sub(r"[&<>|$`\]]", lambda m: f"&#{ord(m[0])};", lines) + "\n</pre>"


def folded(caption: str, markdown: str) -> str:
    """A collapsed section that a reader can open. The caption is not escaped."""
    return f"<details><summary>{caption}</summary>\n\n{markdown}\n\n</details>"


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
    return bool(re.fullmatch(r"|[+-]?[\d,.]+(e[+-]\d+)? ?\S{0,3}|\\?\$[\d,.]+( M)?", cell))
