"""The cost model's times for the ops and the collectives of a trace."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from harness.costs.cost_model import CostModel, Estimate
from harness.costs.roofline import Group
from harness.costs.traced_ops import WHOLE, Inputs, row_of, rule_of
from harness.measure.record import COLLECTIVES, Measurement
from harness.traces.trace import Collective, Op

# Only a kernel's name says that an fp32 matmul ran on the tensor cores.
_TF32_KERNELS = re.compile(r"tf32|tensorop_s1688|nvjet_sss|xf32")
_HOST_COPIES = re.compile(r"Memcpy (HtoD|DtoH)")


def op_estimates(ops: Iterable[Op], cost_model: CostModel) -> dict[Op, Estimate]:
    """The device's time, in training, for each of the ops that `op_rows` has a query for."""
    rows = op_rows(ops)
    distinct = {id(row): row for row in rows.values()}
    queries = list(distinct.values())
    in_training = map(cost_model._in_training, queries, cost_model.predict_all(queries))
    estimates = dict(zip(distinct, in_training, strict=True))
    return {op: estimates[id(row)] for op, row in rows.items()}


def op_rows(ops: Iterable[Op]) -> dict[Op, Measurement]:
    """A query for each op that does device work itself, and has a rule and shapes.

    With kernels, those are the ops that launched them. Attention or a convolution is given to the
    op within it whose kernels took longest. With none, they are the outermost ops with a rule.
    """
    ops = [op for op in ops if op.inputs or op.kernels]
    if any(op.kernels for op in ops):
        timed = {max(parts, key=_kernel_us): op for op, parts in launchers(ops).items()}
    else:
        has_rule = lru_cache(maxsize=None)(rule_of)
        timed = {
            op: op
            for op in ops
            if has_rule(op.name) and sum(bool(has_rule(one.name)) for one in op.and_parents()) == 1
        }
    row = lru_cache(maxsize=None)(_row)
    rows = {
        launcher: row(op.name, op.inputs, tuple(kernel.name for kernel in launcher.kernels))
        for launcher, op in timed.items()
    }
    return {op: row for op, row in rows.items() if row}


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


def _row(name: str, inputs: Inputs, kernels: tuple[str, ...]) -> Measurement | None:
    row = row_of(name, inputs)
    if row and row.dtype == "fp32" and any(map(_TF32_KERNELS.search, kernels)):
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
    stride = abs(members[1] - members[0]) if len(members) > 1 else 1
    return cost_model.collective(kind, Group(ranks, max(stride, 1)), size)
