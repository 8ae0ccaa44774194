"""The cost model's times for the ops and the collectives of a trace."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod

from harness.costs.cost_model import CostModel, Estimate
from harness.costs.roofline import Group
from harness.costs.traced_ops import UNVECTORIZED, WHOLE, Inputs, row_of, rule_of
from harness.measure.record import COLLECTIVES, Measurement
from harness.traces.trace import Collective, Kernel, Op

# Only a kernel's name says that an fp32 matmul ran on the tensor cores.
_TF32_KERNELS = re.compile(r"tf32|tensorop_s1688|nvjet_sss|xf32")
# The values that one processor gets through in torch's unvectorized elementwise kernel, which is
# bound by its loads' latency and not by their bytes. Liger-Kernel's benchmark of transformers'
# RoPE, which is five such kernels, gives 1,800 on an A100 and 2,200 on a B200.
_UNVECTORIZED_PER_US = 2000
_HOST_COPIES = re.compile(r"Memcpy (HtoD|DtoH)")


def op_estimates(ops: Iterable[Op], cost_model: CostModel) -> dict[Op, Estimate]:
    """The device's time, in training, for each op that does work there and has a rule and shapes.

    With kernels, those are the ops that launched them. Attention or a convolution is given to the
    op within it whose kernels took longest. With none, they are the outermost ops with a rule.
    """
    ops = [op for op in ops if op.inputs or op.kernels]
    if any(op.kernels for op in ops):
        timed = {max(parts, key=_kernel_us): op for op, parts in launchers(ops).items()}
    else:
        timed = {op: op for op in ops if is_outermost(op)}
    rows = {launcher: op_row(op, launcher.kernels) for launcher, op in timed.items()}
    return estimates_of({op: row for op, row in rows.items() if row}, cost_model)


def estimates_of(rows: Mapping[Op, Measurement], cost_model: CostModel) -> dict[Op, Estimate]:
    """Each op's time in training. Ops that share a query are estimated once."""
    queries = list({id(row): row for row in rows.values()}.values())
    in_training = map(cost_model.in_training, queries, cost_model.predict_all(queries))
    estimates = {
        id(row): estimate._replace(time_us=max(estimate.time_us, _least_us(row, cost_model)))
        for row, estimate in zip(queries, in_training, strict=True)
    }
    return {op: estimates[id(row)] for op, row in rows.items()}


def _least_us(row: Measurement, cost_model: CostModel) -> float:
    processors = cost_model.cluster.device.processors
    if row.category != UNVECTORIZED or not processors:
        return 0
    return prod(row.shape.sizes) / (processors * _UNVECTORIZED_PER_US)


def is_outermost(op: Op) -> bool:
    """Whether the op has a rule, and lies within no other that has one."""
    return bool(rule_of(op.name)) and sum(bool(rule_of(one.name)) for one in op.and_parents()) == 1


def op_row(op: Op, kernels: Iterable[Kernel]) -> Measurement | None:
    """The query for an op that launched these kernels. Equal ops get the same object."""
    return _row(op.name, op.inputs, frozenset(kernel.name for kernel in kernels))


def launchers(ops: Iterable[Op]) -> dict[Op, list[Op]]:
    """Each op that is timed as one, with the ops that launched its kernels: as a rule, itself."""
    parts: dict[Op, list[Op]] = {}
    for op in ops:
        if not all(kernel.collective for kernel in op.kernels):
            wholes = [one for one in op.and_parents() if one.name in WHOLE]
            parts.setdefault(wholes[-1] if wholes else op, []).append(op)
    return parts


def _kernel_us(op: Op) -> float:
    return op.kernel_us


@lru_cache(maxsize=2**16)
def _row(name: str, inputs: Inputs, kernels: frozenset[str]) -> Measurement | None:
    row = row_of(name, inputs)
    if row and row.flops and row.dtype == "fp32" and any(map(_TF32_KERNELS.search, kernels)):
        call = row.call.replace("fp32", "tf32")
        return replace(row, key=row.key._replace(signature=call), call=call, dtype="tf32")
    if row and row.op == "copy" and any(map(_HOST_COPIES.match, kernels)):
        return replace(row, category="transfer")
    return row


def collective_estimate(collective: Collective, cost_model: CostModel) -> Estimate | None:
    """Its time if no rank is late. None if the trace does not give its kind, size or group."""
    kind, size, ranks, members = collective
    if kind not in (*COLLECTIVES, "broadcast", "reduce") or size is None or not ranks:
        return None
    return cost_model.collective(kind, group_of(ranks, members), size)


def group_of(ranks: int, members: tuple[int, ...]) -> Group:
    """A group whose members are not known is taken to be of neighbours."""
    return Group(ranks, max(abs(members[1] - members[0]), 1) if len(members) > 1 else 1)
