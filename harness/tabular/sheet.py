"""A CSV as people save it: any delimiter, a title above the header, blank rows, extra columns."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from harness.spec.keys import squeezed
from harness.tabular import files
from harness.tabular.figures import Figures, decimal_mark
from harness.tabular.files import Refusal

Cells = dict[str, str]
T = TypeVar("T")

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_HEADER_WITHIN = 100  # lines


class Sheet:
    """A CSV's rows. The header is the early line that names most of the `known` columns."""

    def __init__(self, path: Path, text: str, known: Collection[str]) -> None:
        self.path, self._text = path, text
        self._known = {squeezed(name): name for name in known}
        csv.field_size_limit(max(csv.field_size_limit(), 2**24))  # a signature can be long
        self.line, self._delimiter, self._header = 0, ",", list[str]()
        self.columns: dict[str, int] = {}
        for number, line in enumerate(islice(self._lines(), _HEADER_WITHIN), 1):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
                columns = {
                    name: index for index, name in enumerate(map(self._column, cells)) if name
                }
                if len(columns) > max(len(self.columns), 1):
                    self.line, self._delimiter, self._header = number, delimiter, cells
                    self.columns = columns

    def read(self, convert: Callable[[Cells], T]) -> list[T]:
        """Convert each row, and give any refusal its line."""
        converted = []
        for line, cells, refusal in self.rows():
            try:
                if refusal:
                    raise refusal
                converted.append(convert(cells))
            except Refusal as error:
                raise error.at(self.path, line) from None
        return converted

    def rows(self) -> Iterator[tuple[int, Cells, Refusal | None]]:
        """Each row's line and cells, with what is wrong with its shape."""
        self._check()
        for line, cells in self._rows():
            cells += [""] * (len(self._header) - len(cells))
            yield (
                line,
                {name: cells[index] for name, index in self.columns.items()},
                self._excess(cells),
            )

    @property
    def unknown(self) -> list[str]:
        """The header's cells that name no known column."""
        return [cell.strip() for cell in self._header if cell.strip() and not self._column(cell)]

    def figures(self, sizes: Collection[str], times: Collection[str]) -> Figures:
        """A parser for these columns' numbers, with the decimal mark that they show."""
        self._check()
        places = [
            (self.columns[name], name in sizes) for name in (*times, *sizes) if name in self.columns
        ]
        shown = decimal_mark(
            (cells[index], whole)
            for _, cells in self._rows()
            for index, whole in places
            if index < len(cells)
        )
        return Figures(shown or ("," if self._delimiter == ";" else "."), bool(shown))

    def _column(self, cell: str) -> str | None:
        return self._known.get(squeezed(re.sub("[µμ]", "u", cell)))

    def _check(self) -> None:
        names = [name for name in map(self._column, self._header) if name]
        if twice := next((name for name in names if names.count(name) > 1), None):
            refusal = Refusal(f"two columns are named {twice}", "Rename or remove one.")
            raise refusal.at(self.path, self.line)
        may_be_over = max(map(self._text.count, "\r\n")) > files.MAX_ROWS
        if may_be_over and next(islice(self._rows(), files.MAX_ROWS, None), None):
            raise files.too_many_rows().at(self.path)

    def _excess(self, cells: list[str]) -> Refusal | None:
        width = len(self._header)
        if len(cells) > width and "".join(cells[width:]).strip():
            cause = f"the row has {len(cells)} cells, and the header has {width}"
            return Refusal(cause, f"Put quotes round any cell that holds {self._delimiter!r}.")
        return None

    def _lines(self) -> Iterator[str]:
        return map(re.Match.group, _LINE.finditer(self._text))

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line and cells, without blank rows, comments, fences or repeated headers."""
        lines = islice(self._lines(), self.line, None)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        header = [cell.lstrip(" ") for cell in self._header]
        line = self.line + 1
        try:
            for cells in reader:
                text = "".join(cells).strip()
                if text and cells != header and not (text[0] in "#`" and text == cells[0].strip()):
                    yield line, cells
                line = self.line + reader.line_num + 1
        except csv.Error as error:
            refusal = Refusal(f"not valid CSV: {error}", "Check its quotes.")
            raise refusal.at(self.path, line) from None
