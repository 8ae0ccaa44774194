"""A composite op as the kernels that it launches, which the cost model can price."""

from collections.abc import Iterator

from harness.measure.record import CostKey, Measurement, Shape
from harness.ops.parts import parts_of


def kernels_of(op: Measurement) -> Iterator[tuple[float, Measurement]]:
    """Each with how often it runs."""
    backward = op.key.direction == "backward"
    for runs, kind, name, sizes, dtype, *work in parts_of(*op.shape[1:], op.dtype, backward):
        key, shape = CostKey("", "forward", "eager"), Shape(kind, name, sizes)
        yield runs, Measurement(key, name, "", "", dtype, shape, work[0], work[1])
