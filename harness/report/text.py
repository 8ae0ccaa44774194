"""Format figures, tables and users' text for the terminal and for markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate

MILLIONS_FROM = 999_500  # dollars, which round to a million


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit that suits this time, and the seconds in that unit."""
    return ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)


def duration(seconds: float, like: float | None = None) -> str:
    """A time, in the unit that suits `like`, which is by default itself."""
    unit, scale = time_unit(like or seconds)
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


def days_unit(count: float) -> tuple[str, float]:
    """The unit that suits a training run of so many days, and the days in that unit."""
    units = (("days", 1), ("hours", 1 / 24), ("minutes", 1 / 1440))
    return next(((unit, scale) for unit, scale in units if count >= scale), ("seconds", 1 / 86400))


def days(count: float, like: float | None = None) -> str:
    """A run's length, in the unit that suits `like`, which is by default itself."""
    unit, scale = days_unit(like or count)
    figure = rate(count / scale)
    return f"{figure} {unit.removesuffix('s') if figure == '1' else unit}"


def dollars(usd: float, like: float | None = None) -> str:
    """Dollars to three significant figures, which is more precision than a prediction has."""
    unit, scale = (" M", 1e6) if (like or usd) >= MILLIONS_FROM else ("", 1)
    rounded = float(f"{usd / scale:.3g}")
    has_cents = not unit and 0.1 <= rounded < 100 and rounded % 1
    return f"${rounded:.2f}" if has_cents else f"${rate(rounded)}{unit}"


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


def bullets(items: Iterable[str]) -> str:
    """A markdown list. The items are not escaped."""
    return "\n".join(f"- {item}" for item in items)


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
    return bool(
        re.fullmatch(
            r"|[+-]?[\d,.]+(e[+-]\d+)?( ?\S{0,3}| (day|hour|minute|second)s?)|\\?\$[\d,.]+( M)?",
            cell,
        )
    )
