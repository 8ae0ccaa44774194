"""A CSV as people save it: any delimiter, a title above the header, blank rows, extra columns."""

import csv
import difflib
import io
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

from harness.spec.keys import squeezed
from harness.tabular import files
from harness.tabular.figures import Figures, decimal_mark
from harness.tabular.files import Refusal
from harness.tabular.synonyms import AMBIGUOUS, SYNONYMS

log = logging.getLogger(__name__)

Cells = dict[str, str]
T = TypeVar("T")

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_HEADER_WITHIN = 100  # lines
_MOST_NAMED = 100  # of the columns that are ignored


class Sheet:
    """A CSV's rows. The header is the early line that names most of the `known` columns.

    A column also goes by its names in `SYNONYMS`, unless the header has the column itself.
    """

    def __init__(self, path: Path, text: str, known: Collection[str]) -> None:
        self.path, self._text = path, text
        self._known = {squeezed(name): name for name in known}
        self._synonyms = {
            squeezed(other): name for name in known for other in SYNONYMS.get(name, "").split()
        }
        csv.field_size_limit(max(csv.field_size_limit(), 2**24))  # a signature can be long
        self.line, self._delimiter, self._header = 0, ",", list[str]()
        self.columns: dict[str, int] = {}
        for number, line in enumerate(islice(self._lines(), _HEADER_WITHIN), 1):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
                if len(columns := self._places(cells)) > max(len(self.columns), 1):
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

    def drop_synonyms(self) -> bool:
        """Keep only the columns that go by their own names, and say whether there were others."""
        before, self._synonyms = self.columns, {}
        self.columns = self._places(self._header)
        return self.columns != before

    def warn_of_ignored(self, used: Collection[str]) -> None:
        """Name each column that is not among the `used`, since it may hold a setting."""
        read = {index: name for name, index in self.columns.items() if name in used}
        absent = {squeezed(name): name for name in used if name not in self.columns}
        place, renamed, others = f"{self.path}:{self.line}", [], list[str]()
        for index, cell in enumerate(cell.strip()[:100] for cell in self._header):
            if index in read and not self._column(cell):
                renamed.append(f"{cell!r} as {read[index]}")
            elif cell and index not in read and len(others) < _MOST_NAMED:
                meant = [name for name in AMBIGUOUS.get(squeezed(cell), ()) if name in used]
                near = difflib.get_close_matches(squeezed(cell), absent, n=1, cutoff=0.75)
                if names := " or ".join(map(repr, meant or [absent[name] for name in near])):
                    message = "warning: %s: the column %r is ignored. Did you mean %s?"
                    log.warning(message, place, cell, names)
                else:
                    others.append(repr(cell))
        if others:
            log.warning("warning: %s: these columns are ignored: %s.", place, ", ".join(others))
        if renamed:
            log.info("%s: reading %s.", place, ", ".join(renamed))

    def with_rows(self, rows: Sequence[Cells]) -> str:
        """The text with these rows after its own, and any new columns of theirs after its own."""
        added = [*dict.fromkeys(name for row in rows for name in row if name not in self.columns)]
        places = self.columns | {name: len(self._header) + at for at, name in enumerate(added)}
        names, header = {index: name for name, index in places.items()}, [*self._header, *added]
        out = io.StringIO()
        out.writelines(islice(lines := self._lines(), self.line - 1))
        ending = "\r\n" if "\r\n" in self._text else "\n"
        writer = csv.writer(out, delimiter=self._delimiter, lineterminator=ending)
        for cells in csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True):
            padding = [""] * (len(header) - len(cells)) if cells else []
            writer.writerow(header if cells == self._trimmed_header else cells + padding)
        for row in rows:
            writer.writerow(row.get(names.get(index, ""), "") for index in range(len(header)))
        return out.getvalue()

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

    def _places(self, header: list[str]) -> dict[str, int]:
        places = {name: index for index, name in enumerate(map(self._column, header)) if name}
        for index, cell in enumerate(header):
            if name := self._synonyms.get(squeezed(cell)):
                places.setdefault(name, index)
        return places

    @cached_property
    def _trimmed_header(self) -> list[str]:
        """The header as a row's cells are read."""
        return [cell.lstrip(" ") for cell in self._header]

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
        header, line = self._trimmed_header, self.line + 1
        try:
            for cells in reader:
                text = "".join(cells).strip()
                if text and cells != header and not (text[0] in "#`" and text == cells[0].strip()):
                    yield line, cells
                line = self.line + reader.line_num + 1
        except csv.Error as error:
            refusal = Refusal(f"not valid CSV: {error}", "Check its quotes.")
            raise refusal.at(self.path, line) from None
