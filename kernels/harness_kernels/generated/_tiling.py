"""Which two axes of a program make its tile, and the tile shapes worth trying."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ._program import Program

# A program that sums a gradient down the rows walks this many, so that its fp32 partial sums,
# written and read once, add about 2 % to the memory traffic of a bf16 kernel.
SUMMED_ROWS = 64
# This many values fit in registers at sixteen elements a thread, with their temporaries.
FEW_VALUES = 7


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


@dataclass(frozen=True)
class LaunchGrid:
    """A program takes one value of each outer axis, and `row_tiles` tiles down the rows."""

    outer: tuple[int, ...]
    rows: int
    columns: int
    sizes: tuple[int, ...]
    tiles: tuple[Tile, ...]
    row_tiles: int = 1

    def blocks(self, tile: Tile) -> dict[int, int]:
        """The programs along each axis."""
        spans = dict.fromkeys(self.outer, 1)
        spans |= {self.rows: tile.rows * self.row_tiles, self.columns: tile.columns}
        return {axis: -(-self.sizes[axis] // span) for axis, span in spans.items()}

    def programs(self, tile: Tile) -> int:
        return prod(self.blocks(tile).values())


def grid_of(program: Program) -> LaunchGrid:
    sizes = program.sizes
    live = [axis for axis, size in enumerate(sizes) if size > 1]
    accesses = [*(store for store, _ in program.stores), *program.loads]
    # For each tensor that is not broadcast, its axes from the fastest in memory.
    orders = [
        sorted(live, key=access.index.strides.__getitem__)
        for access in accesses
        if live and all(access.index.strides[axis] for axis in live)
    ] or [live[::-1] or [1]]
    columns, *others = orders[0]
    crossing = [order[0] for order in orders if order[0] != columns]
    summed = [axis for store, _ in program.stores for axis in program.summed(store)]
    downward = [axis for axis in others if axis in summed]
    # Neighbouring rows share cache lines and pages, but a short axis would leave the tile empty.
    filling = [axis for axis in others[:1] if sizes[axis] * sizes[columns] >= 1024]
    rows = max(crossing[:1] or downward or filling or others or [0], key=sizes.__getitem__)
    outer = tuple(axis for axis in live if axis not in (rows, columns))

    # Eight elements a thread are one 16-byte access to bf16; a bool or an int8 needs sixteen.
    least = 16 if min(access.dtype.itemsize for access in accesses) == 1 else 8
    if summed:  # the partial sums' shape follows from the tile, so it is not tuned
        choices = [(2048, 64 // least)]
    elif program.most_live > FEW_VALUES:
        choices = [(2048, 64 // least)] if crossing else [(128 * least, 4)]
    elif crossing:  # nearly square, so that both ways round it spans whole cache lines
        choices = [(4096, 8), (2048, 4)]
    else:  # as for the hand-written kernels
        choices = [(2048, 4), (4096, 8)] if least > 8 else [(1024, 4), (2048, 4), (4096, 8)]
    widest = 64 if crossing else 256
    tiles = [
        Tile(*_shape(sizes[rows], sizes[columns], elements, widest), warps)
        for elements, warps in choices
    ]
    row_tiles = -(-min(SUMMED_ROWS, sizes[rows]) // tiles[0].rows) if rows in summed else 1
    return LaunchGrid(outer, rows, columns, sizes, tuple(dict.fromkeys(tiles)), row_tiles)


def _shape(height: int, width: int, elements: int, widest: int) -> tuple[int, int]:
    height, width = (1 << (size - 1).bit_length() for size in (height, width))
    rows = min(height, elements // min(width, widest))
    return rows, min(width, elements // rows)
