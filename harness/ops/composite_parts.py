"""The kernels that each composite op launches. The op's work and estimate are sums over them.

This imports no torch, so the cost model can take apart a stored measurement by its sizes alone.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

ITEM_BYTES = {"fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4, "fp64": 8}
# So that a chunk's matmuls run at full speed, and no input is so short that it is one chunk.
_MOST_CHUNK_ROWS, _FEWEST_CHUNKS = 1024, 8
NEWTON_SCHULZ_STEPS = 5  # torch's default
# In a shape: the cast to FP8 with a known scale, and the pass that finds the scale.
FP8_CAST, FP8_SCALE = "scale_matrix", "compute_scale"


class MatmulSizes(NamedTuple):
    """The sizes of a composite op: `batch` matmuls of [m, k] inputs with [k, n] weights."""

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
    """One kernel of a composite op, with the FLOPs and bytes of one of its `runs`."""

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
    """Whether `parts_of` takes these. A stored row may be from another version, or edited."""
    fields = UpdateSizes._fields if name in _UPDATES else MatmulSizes._fields
    return name in (*_UPDATES, *_PARTS) and len(sizes) == len(fields)


def gemm_kind(groups: int) -> str:
    """The kind of shape of a GEMM for each of so many experts."""
    return "grouped_gemm" if groups > 1 else "gemm"


def chunk_rows(rows: int) -> int:
    """The rows that the fused loss takes at a time."""
    return max(min(_MOST_CHUNK_ROWS, -(-rows // _FEWEST_CHUNKS)), 1)


def _gemm(runs: float, batch: int, m: int, n: int, k: int, dtype: str, result: str = "") -> Part:
    moved = ITEM_BYTES[dtype] * (m + n) * k + ITEM_BYTES[result or dtype] * m * n
    sizes = batch, m, n, k
    flops = 2 * batch * m * n * k
    return Part(runs, gemm_kind(batch), "matmul", sizes, dtype, flops, batch * moved)


def _pointwise(runs: float, name: str, rows: int, cols: int, dtype: str, per_value: float) -> Part:
    return Part(runs, "pointwise", name, (rows, cols), dtype, 0, rows * cols * per_value)


def _gradients(
    op: MatmulSizes, rows: int, runs: float, dtype: str, result: str = ""
) -> Iterator[Part]:
    """The two backward GEMMs, for the input's gradient and the weight's."""
    yield _gemm(runs * op.input_grad, op.batch, rows, op.k, op.n, dtype, result)
    yield _gemm(runs * op.weight_grad, op.batch, op.n, op.k, rows, dtype, result)


def _linear_cross_entropy(op: MatmulSizes, dtype: str, backward: bool) -> Iterator[Part]:
    itemsize = ITEM_BYTES[dtype]
    if backward:  # scales the gradients that forward left
        yield _pointwise(op.input_grad, "mul", op.m, op.k, dtype, 2 * itemsize)
        yield _pointwise(op.weight_grad, "mul", op.n, op.k, dtype, 2 * itemsize)
        return
    chunks = op.m / (rows := chunk_rows(op.m))
    yield _gemm(chunks, 1, rows, op.n, op.k, dtype)
    yield _pointwise(chunks, "logsumexp", rows, op.n, dtype, itemsize)
    yield _pointwise(
        chunks * (op.input_grad or op.weight_grad), "exp", rows, op.n, dtype, 2 * itemsize
    )
    yield from _gradients(op, rows, chunks, dtype)


def _fp8_matmul(op: MatmulSizes, dtype: str, backward: bool) -> Iterator[Part]:
    """FP8's kernels: a scale reads its tensor once, and backward casts again to its own layouts."""
    itemsize, rows = ITEM_BYTES[dtype], op.batch * op.m
    if not backward:
        for sizes in ((rows, op.k), (op.batch * op.n, op.k)):
            yield _pointwise(1, FP8_SCALE, *sizes, dtype, itemsize)
            yield _pointwise(1, FP8_CAST, *sizes, dtype, itemsize + 1)
        yield _gemm(1, op.batch, op.m, op.n, op.k, "fp8", dtype)
        return
    yield _pointwise(1, FP8_SCALE, rows, op.n, dtype, itemsize)
    yield _pointwise(op.input_grad + op.weight_grad, FP8_CAST, rows, op.n, dtype, itemsize + 1)
    yield _pointwise(op.input_grad, FP8_CAST, op.batch * op.n, op.k, dtype, itemsize + 1)
    yield _pointwise(op.weight_grad, FP8_CAST, rows, op.k, dtype, itemsize + 1)
    yield from _gradients(op, op.m, 1, "fp8", dtype)


def _unpacking_matmul(op: MatmulSizes, dtype: str, backward: bool) -> Iterator[Part]:
    moved = op.weight_bits / 8 + ITEM_BYTES[dtype]
    yield _pointwise(1, "to", op.batch * op.n, op.k, dtype, moved)
    if backward:
        yield from _gradients(op, op.m, 1, dtype)
    else:
        yield _gemm(1, op.batch, op.m, op.n, op.k, dtype)


def _muon(op: UpdateSizes, dtype: str) -> Iterator[Part]:
    """Muon's kernels. A Newton-Schulz iteration is X ← aX + (bG + cG²)X, with G = XXᵀ, in bf16."""
    short, long = op.short, op.long
    for sizes in ((short, short, long), (short, short, short), (short, long, short)):
        yield _gemm(NEWTON_SCHULZ_STEPS, 1, *sizes, "bf16")
    yield _pointwise(
        NEWTON_SCHULZ_STEPS, "clone", short, long + short, "bf16", 4
    )  # addmm's addends
    # Two blends of the momentum, a cast, a norm and its quotient, the decay and the update.
    for moved in (12, 12, 6, 2, 4, 8, 10):
        yield _pointwise(1, "mul", short, long, "fp32", moved)
    yield _pointwise((op.grad_bytes != 4) + (dtype != "fp32"), "to", short, long, dtype, 6)


def _offloaded(op: UpdateSizes, dtype: str) -> Iterator[Part]:
    itemsize = ITEM_BYTES[dtype]
    for size in (op.grad_bytes, itemsize):  # a transfer's bytes count both ends
        yield _pointwise(1, "cpu", 1, op.long, dtype, 2 * size)._replace(category="transfer")
    moved = op.grad_bytes + 2 * (op.moment_bytes + 4) + itemsize
    yield _pointwise(1, "update", 1, op.long, dtype, moved)._replace(category="host")


_UPDATES = {"muon": _muon, "offloaded": _offloaded}
_PARTS: dict[str, Callable[[MatmulSizes, str, bool], Iterator[Part]]] = {
    "linear_cross_entropy": _linear_cross_entropy,
    "fp8_matmul": _fp8_matmul,
    "unpacking_matmul": _unpacking_matmul,
}
