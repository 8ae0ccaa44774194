"""The kernels that each composite op launches. Its work and its estimate are the sums of theirs.

This imports no torch, so the cost model can take apart a stored measurement by its sizes alone.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

ITEM_BYTES = {"fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4, "fp64": 8}
# So that a chunk's products run at full speed, and no input is so short that it is one chunk.
_MOST_CHUNK_ROWS, _FEWEST_CHUNKS = 1024, 8
NEWTON_SCHULZ_STEPS = 5  # torch's default


class MatmulSizes(NamedTuple):
    """The sizes of a composite op: `batch` products of [m, k] inputs with [k, n] weights."""

    batch: int
    m: int
    n: int
    k: int
    weight_bits: int  # as it is stored
    input_grad: int  # 1 if it needs a gradient
    weight_grad: int


class UpdateSizes(NamedTuple):
    """The sizes of an optimizer's op, on a matrix or on a flat bucket as one row."""

    short: int
    long: int
    grad_bytes: int  # for each parameter
    moment_bytes: int


class Part(NamedTuple):
    runs: float
    kind: str  # with `name` and `sizes`, a measurement's shape
    name: str
    sizes: tuple[int, ...]
    dtype: str
    flops: float
    bytes: float
    category: str = ""  # "transfer" to or from the host, or "host" for what runs there


def parts_of(name: str, sizes: tuple[int, ...], dtype: str, backward: bool) -> list[Part]:
    if name in _UPDATES:
        return list(_UPDATES[name](UpdateSizes(*sizes), dtype))
    return [part for part in _PARTS[name](MatmulSizes(*sizes), dtype, backward) if part.runs]


def is_known(name: str, sizes: tuple[int, ...]) -> bool:
    """A stored row may come from another version, or from an edited file."""
    fields = UpdateSizes._fields if name in _UPDATES else MatmulSizes._fields
    return name in (*_UPDATES, *_PARTS) and len(sizes) == len(fields)


def chunk_rows(rows: int) -> int:
    return max(min(_MOST_CHUNK_ROWS, -(-rows // _FEWEST_CHUNKS)), 1)


def _gemm(runs: float, batch: int, m: int, n: int, k: int, dtype: str, result: str = "") -> Part:
    moved = ITEM_BYTES[dtype] * (m + n) * k + ITEM_BYTES[result or dtype] * m * n
    sizes = batch, m, n, k
    return Part(runs, "gemm", "matmul", sizes, dtype, 2 * batch * m * n * k, batch * moved)


def _sweep(runs: float, name: str, rows: int, cols: int, dtype: str, per_value: float) -> Part:
    return Part(runs, "pointwise", name, (rows, cols), dtype, 0, rows * cols * per_value)


def _gradients(
    of: MatmulSizes, rows: int, runs: float, dtype: str, result: str = ""
) -> Iterator[Part]:
    yield _gemm(runs * of.input_grad, of.batch, rows, of.k, of.n, dtype, result)
    yield _gemm(runs * of.weight_grad, of.batch, of.n, of.k, rows, dtype, result)


def _linear_cross_entropy(of: MatmulSizes, dtype: str, backward: bool) -> Iterator[Part]:
    item = ITEM_BYTES[dtype]
    if backward:  # scales the gradients that forward left
        yield _sweep(of.input_grad, "mul", of.m, of.k, dtype, 2 * item)
        yield _sweep(of.weight_grad, "mul", of.n, of.k, dtype, 2 * item)
        return
    chunks = of.m / (rows := chunk_rows(of.m))
    yield _gemm(chunks, 1, rows, of.n, of.k, dtype)
    yield _sweep(chunks, "logsumexp", rows, of.n, dtype, item)
    yield _sweep(chunks * (of.input_grad or of.weight_grad), "exp", rows, of.n, dtype, 2 * item)
    yield from _gradients(of, rows, chunks, dtype)


def _fp8_matmul(of: MatmulSizes, dtype: str, backward: bool) -> Iterator[Part]:
    """A scale takes one read of its tensor. Backward casts again, to the layouts that it needs."""
    item, rows = ITEM_BYTES[dtype], of.batch * of.m
    if not backward:
        for sizes in ((rows, of.k), (of.batch * of.n, of.k)):
            yield _sweep(1, "amax", *sizes, dtype, item)
            yield _sweep(1, "to", *sizes, dtype, item + 1)
        yield _gemm(1, *of[:4], "fp8", dtype)
        return
    yield _sweep(1, "amax", rows, of.n, dtype, item)
    yield _sweep(of.input_grad + of.weight_grad, "to", rows, of.n, dtype, item + 1)
    yield _sweep(of.input_grad, "to", of.batch * of.n, of.k, dtype, item + 1)
    yield _sweep(of.weight_grad, "to", rows, of.k, dtype, item + 1)
    yield from _gradients(of, of.m, 1, "fp8", dtype)


def _unpacking_matmul(of: MatmulSizes, dtype: str, backward: bool) -> Iterator[Part]:
    moved = of.weight_bits / 8 + ITEM_BYTES[dtype]
    yield _sweep(1, "to", of.batch * of.n, of.k, dtype, moved)
    yield from _gradients(of, of.m, 1, dtype) if backward else [_gemm(1, *of[:4], dtype)]


def _muon(of: UpdateSizes, dtype: str) -> Iterator[Part]:
    """Each Newton-Schulz step is X ← aX + (bG + cG²)X, with G = XXᵀ, in bf16."""
    short, long = of[:2]
    for sizes in ((short, short, long), (short, short, short), (short, long, short)):
        yield _gemm(NEWTON_SCHULZ_STEPS, 1, *sizes, "bf16")
    yield _sweep(NEWTON_SCHULZ_STEPS, "clone", short, long + short, "bf16", 4)  # addmm's addends
    # Two blends of the momentum, a cast, a norm and its quotient, the decay and the step.
    for moved in (12, 12, 6, 2, 4, 8, 10):
        yield _sweep(1, "mul", short, long, "fp32", moved)
    yield _sweep((of.grad_bytes != 4) + (dtype != "fp32"), "to", short, long, dtype, 6)


def _offloaded(of: UpdateSizes, dtype: str) -> Iterator[Part]:
    item = ITEM_BYTES[dtype]
    for size in (of.grad_bytes, item):  # a transfer's bytes count both ends
        yield _sweep(1, "cpu", 1, of.long, dtype, 2 * size)._replace(category="transfer")
    moved = of.grad_bytes + 2 * (of.moment_bytes + 4) + item
    yield _sweep(1, "update", 1, of.long, dtype, moved)._replace(category="host")


_UPDATES = {"muon": _muon, "offloaded": _offloaded}
_PARTS: dict[str, Callable[[MatmulSizes, str, bool], Iterator[Part]]] = {
    "linear_cross_entropy": _linear_cross_entropy,
    "fp8_matmul": _fp8_matmul,
    "unpacking_matmul": _unpacking_matmul,
}
