"""Write a program out as a Triton kernel.

Only the templates, numbers and names that are made here reach the text. Sizes and strides are the
kernel's arguments, so one compilation serves every size of a region.
"""

from dataclasses import dataclass
from textwrap import indent
from typing import NamedTuple

import torch

from ._program import Access, Program, Random, register, spelled
from ._region import Shape, row_major
from ._space import Index
from ._tiling import LaunchGrid, grid_of

_HEADER = """\
import triton
import triton.language as tl

from harness_kernels._indexing import span
from harness_kernels.generated import _special as special
from harness_kernels.generated._libdevice import libdevice


@triton.jit
"""


class Partials(NamedTuple):
    """Each program's share of a broadcast operand's gradient, and where their sum belongs."""

    shape: Shape
    dtype: torch.dtype
    summed: tuple[int, ...]  # dimensions of `shape`
    tensor: str
    strides: Shape  # in that tensor, of the other dimensions
    offset: int


@dataclass(frozen=True)
class KernelSource:
    name: str
    text: str
    grid: LaunchGrid
    tensors: tuple[str, ...]  # the kernel's first arguments
    numbers: tuple[int, ...]  # the arguments after those
    partials: dict[str, Partials]


def source_of(program: Program, name: str) -> KernelSource:
    return _Printer(program).source(name)


class _Printer:
    def __init__(self, program: Program) -> None:
        self.program, self.grid = program, grid_of(program)
        self.axes = {axis: f"i{number}" for number, axis in enumerate(self.grid.outer)}
        self.axes |= {self.grid.rows: "rows", self.grid.columns: "columns"}
        self.tall = self.grid.sizes[self.grid.rows] > 1
        self.tensors: dict[str, None] = {}
        self.numbers: dict[tuple[str, int], str] = {}
        self.partials: dict[str, Partials] = {}
        self.before: list[str] = []  # the lines around the loop down the rows
        self.after: list[str] = []

    def source(self, name: str) -> KernelSource:
        grid, looped = self.grid, self.grid.row_tiles > 1
        sizes = {"height": grid.sizes[grid.rows], "width": grid.sizes[grid.columns]}
        sizes |= {f"size{number}": grid.sizes[axis] for number, axis in enumerate(grid.outer)}
        stores = [line for store in self.program.stores for line in self._store(*store)]
        body = [
            f"rows = span({'down * STEPS + step' if looped else 'down'}, ROWS)[:, None]",
            "inside = (rows < height) & (columns < width)",
            *(f"{target} = {self._value(line)}" for target, line in self.program.lines.items()),
            *stores,
        ]
        if looped:
            body = ["for step in range(STEPS):", *(f"    {line}" for line in body)]
        lines = [*self._place(looped), *self.before, *body, *self.after]
        numbers = sizes | {text: value for (_, value), text in self.numbers.items()}
        constants = ["ROWS", "COLUMNS", "STEPS"] if looped else ["ROWS", "COLUMNS"]
        groups = self.tensors, numbers, [f"{constant}: tl.constexpr" for constant in constants]
        parameters = "".join(f"    {', '.join(group)},\n" for group in groups)
        text = f"{_HEADER}def {name}(\n{parameters}):\n" + indent("\n".join(lines), "    ") + "\n"
        return KernelSource(name, text, grid, (*self.tensors,), (*numbers.values(),), self.partials)

    def _place(self, looped: bool) -> list[str]:
        """The lines that locate a program: along the columns first, then rows, then outer axes."""
        lines = ["block = tl.program_id(0).to(tl.int64)"]
        counts = {
            "across": "(width - 1) // COLUMNS + 1",
            "down": f"(height - 1) // {'(ROWS * STEPS)' if looped else 'ROWS'} + 1",
        }
        counts |= {f"i{n}": f"size{n}" for n in reversed(range(len(self.grid.outer)))}
        *inner, last = counts
        for name in inner:
            lines += [f"count = {counts[name]}", f"{name} = block % count", "block //= count"]
        lines += [f"{last} = block", "columns = span(across, COLUMNS)[None, :]"]
        if self.program.draws:
            lines.append(f"key = tl.load({self._tensor('seed')})")
        return lines

    def _value(self, line: str | Access | Random) -> str:
        if isinstance(line, str):
            return line
        if isinstance(line, Random):
            return self._random(line)
        pointer, strides = self._pointer(line.tensor, line.index), line.index.strides
        if strides[self.grid.columns] and not strides[self.grid.rows] and self.tall:
            # Loaded for every row, it arrives in the tile's layout and skips shared memory.
            pointer = f"{pointer} + 0 * rows"
        load = f"tl.load({pointer}{self._mask(line.index)})"
        if line.dtype == torch.bool:
            return f"{load} != 0"
        held = register(line.dtype)
        return load if held == line.dtype else f"{load}.to({spelled(held)})"

    def _random(self, line: Random) -> str:
        """The expression for a random draw.

        One round of Philox gives four neighbours, if the tile's runs of four line up with it.
        """
        offset, strides = line.index
        columns = self.grid.columns
        rest = Index(offset, (*strides[:columns], 0, *strides[columns + 1 :]))
        if strides[columns] != 1 or any(
            number % 4 for number in (offset, *rest.strides, self.grid.sizes[columns])
        ):
            return f"special.uniform(key, {line.stream}, {self._position(line.index)})"
        start = " + ".join([*self._terms(rest), "across * COLUMNS"])
        return f"special.uniform_run(key, {line.stream}, {start}, COLUMNS)"

    def _store(self, store: Access, value: str) -> list[str]:
        if summed := self.program.summed(store):
            return self._sum(store, value, summed)
        pointer = self._pointer(store.tensor, store.index)
        return [f"tl.store({pointer}, {value}{self._mask(store.index)})"]

    def _sum(self, store: Access, value: str, summed: list[int]) -> list[str]:
        """The lines that write a program's partial sum of a broadcast operand's gradient."""
        grid, name = self.grid, f"partials{len(self.partials)}"
        blocks, dtype = grid.blocks(grid.tiles[0]), register(store.dtype)
        shape = tuple(blocks[axis] if axis in summed else grid.sizes[axis] for axis in self.axes)
        self.partials[name] = Partials(
            shape,
            dtype,
            tuple(dim for dim, axis in enumerate(self.axes) if axis in summed),
            store.tensor,
            tuple(store.index.strides[axis] for axis in self.axes if axis not in summed),
            store.index.offset,
        )
        down, across = grid.rows in summed, grid.columns in summed
        names = [*self.axes.values()][:-2]
        names += ["down" if down else "rows", "across" if across else "columns"]
        terms = map(self._term, names, row_major(shape))
        pointer = " + ".join([self._tensor(name), *terms])
        total, lines = f"tl.where(inside, {value}, 0.0)", []
        if down:
            running = name.replace("partials", "sum")
            self.before.append(f"{running} = tl.zeros([ROWS, COLUMNS], {spelled(dtype)})")
            lines.append(f"{running} += {total}.to({spelled(dtype)})")
            total = running if across else f"tl.sum({running}, 0, keep_dims=True)"
        if across:
            total = f"tl.sum({total})" if down else f"tl.sum({total}, 1, keep_dims=True)"
        mask = _MASKS[not down, not across]
        (self.after if down else lines).append(f"tl.store({pointer}, {total}{mask})")
        return lines

    def _pointer(self, tensor: str, index: Index) -> str:
        return f"{self._tensor(tensor)} + ({self._position(index)})"

    def _position(self, index: Index) -> str:
        """An index as an expression of a tile's rank, even if it is the same for the whole tile."""
        uniform = not (index.strides[self.grid.rows] or index.strides[self.grid.columns])
        terms = self._terms(index)
        return " + ".join([*terms, "tl.zeros([1, 1], tl.int64)"] if uniform else terms)

    def _mask(self, index: Index) -> str:
        return _MASKS[bool(index.strides[self.grid.rows]), bool(index.strides[self.grid.columns])]

    def _terms(self, index: Index) -> list[str]:
        start = [self._number("start", index.offset)] if index.offset else []
        axes = ((name, index.strides[axis]) for axis, name in self.axes.items())
        return start + [self._term(name, stride) for name, stride in axes if stride]

    def _term(self, name: str, stride: int) -> str:
        return name if stride == 1 else f"{name} * {self._number('stride', stride)}"

    def _number(self, word: str, value: int) -> str:
        count = sum(known == word for known, _ in self.numbers)
        return self.numbers.setdefault((word, value), f"{word}{count}")

    def _tensor(self, name: str) -> str:
        self.tensors[name] = None
        return name


# By whether an access varies down the rows, and along the columns.
_MASKS = {
    (True, True): ", inside",
    (True, False): ", rows < height",
    (False, True): ", columns < width",
    (False, False): "",
}
