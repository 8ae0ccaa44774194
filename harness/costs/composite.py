"""A composite op as the kernels that it launches, whose times the cost model can estimate."""

from collections.abc import Iterator

from harness.measure.record import CostKey, Measurement, Shape
from harness.ops.composite_parts import parts_of


def kernels_of(op: Measurement) -> Iterator[tuple[float, Measurement]]:
    """The composite op's kernels, as pairs of how often one runs and a query for its time."""
    backward = op.key.direction == "backward"
    for part in parts_of(op.shape.name, op.shape.sizes, op.dtype, backward):
        key, shape = CostKey("", "forward", "eager"), Shape(part.kind, part.name, part.sizes)
        about = part.name, "", part.category, part.dtype
        yield part.runs, Measurement(key, *about, shape, part.flops, part.bytes)
