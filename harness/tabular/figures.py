"""Numbers, and true and false, as any locale writes them."""

import re
from collections.abc import Iterable
from decimal import Decimal
from math import isinf, isnan

from harness.tabular.files import Refusal

_OTHER = {".": ",", ",": "."}
_SPACES = re.compile(r"(?<=\d)[\s'’_](?=\d{3}(?!\d))")  # 1 024 and 1'024
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1,024: a thousand, or about one
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}(\{other}\d{{2,3}})*\{other}\d{{3}}|\d+)(\{mark}\d*)?|\{mark}\d+)"
        r"(e[+-]?\d{1,4})?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in _OTHER.items()
}
_LONGEST = 100
_ASCII = {ord("−"): "-"} | {
    0xFEE0 + ord(character): character for character in "0123456789+-.,"
}  # full width
# A spreadsheet saves these in its own language.
_TRUE = "1 1.0 1,0 true t yes y wahr vrai verdadero verdadeiro vero waar"
_FALSE = "0 0.0 0,0 false f no n falsch faux falso onwaar"
_TRUTHS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)


def decimal_mark(cells: Iterable[tuple[str, bool]]) -> str | None:
    """The decimal mark of the first cell that shows one.

    Each cell comes with whether it must be a whole number.
    """
    for cell, whole in cells:
        if cell.isdigit() or len(cell) > _LONGEST:
            continue
        text = _SPACES.sub("", cell.strip())
        marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
        if len(marks) == 1:
            return marks[0]
        if whole and (either := _EITHER.fullmatch(text)) and not text.endswith("000"):
            return _OTHER[either[1]]
    return None


class Figures:
    """Parses a file's numbers. `mark` is its decimal mark: `shown` by a cell, or else assumed."""

    def __init__(self, mark: str, shown: bool = True) -> None:
        self.mark, self.shown = mark, shown

    def time(self, name: str, cell: str) -> float:
        return positive(name, float(self.plain(name, cell)))

    def size(self, name: str, cell: str) -> int:
        if len(cell) < 16 and cell.isascii() and cell.isdigit() and (whole := int(cell)):
            return whole
        positive(name, float(self.plain(name, cell)))
        return self.whole(name, cell)

    def whole(self, name: str, cell: str) -> int:
        """A whole number, which unlike a size may be zero or negative."""
        if number := abs(float(text := self.plain(name, cell))):
            positive(name, number)
        if (value := Decimal(text)) != int(value):
            raise Refusal(f"{name} is {cell.strip()!r}, and must be a whole number")
        if "." in text and int(value.as_tuple().exponent) > 0:
            cause = f"{name} is {cell.strip()!r}, which may have lost digits"
            raise Refusal(cause, "Write the whole number out.")
        return int(value)

    def plain(self, name: str, cell: str) -> str:
        """The cell's number as Python writes it, with no thousands marks and a decimal point."""
        text = _SPACES.sub("", cell.strip().translate(_ASCII))
        if text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
            return text
        if len(text) > _LONGEST or not _NUMBER[self.mark].fullmatch(text):
            cause = f"{name} is {cell.strip()[:40]!r}, not a number" if text else f"{name} is empty"
            raise Refusal(cause, f"Write a bare number, with {self.mark!r} before any decimals.")
        if not self.shown and _OTHER[self.mark] in text:
            whole, rest = re.split("[.,]", text, maxsplit=1)
            cause = f"{name} is {text!r}, which is ambiguous: its mark may be for thousands"
            raise Refusal(cause, f"Write {whole}{rest} or {whole}{self.mark}{rest}0.")
        return text.replace(_OTHER[self.mark], "").replace(self.mark, ".")


def positive(name: str, value: float) -> float:
    if 1e-15 < value < 1e15:
        return value
    if isnan(value) or isinf(value) or value <= 0:
        fault = "NaN" if isnan(value) else "infinite" if isinf(value) else "negative"
        raise Refusal(f"{name} is {fault if value else 'zero'}, and must be a positive number")
    raise Refusal(f"{name} is {value:g}, which is too {'large' if value > 1 else 'small'}")


def truth(name: str, cell: str) -> bool:
    if (value := _TRUTHS.get(cell.lower())) is None:
        raise Refusal(f"{name} is {cell[:40]!r}", "Write 1 or 0, or true or false.")
    return value
