"""A sweep's `impls`: the user's own kernels, and the jobs that time them beside the op."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.graph.swept_ops import Reference, SweptOp
from harness.measure.job import Function, Job, compiled, jobs_of
from harness.ops.instance import Instance
from harness.spec.functions import user_function
from harness.spec.schema import Spec
from harness.spec.source import SpecError


class OwnKernel(NamedTuple):
    name: str
    swept: SweptOp  # what it computes
    impl: str  # in the cost table: its name, "@" and a hash of its source
    load: Callable[[], Any] | None
    fault: str = ""  # why it cannot be loaded here


def own_kernels(spec: Spec, swept: Iterable[SweptOp], required: bool = True) -> Iterator[OwnKernel]:
    """The sweeps' kernels. Unless they are `required`, one that does not import has a `fault`."""
    for swept_op in swept:
        reference = swept_op.op.digest if isinstance(swept_op.op, Reference) else ""
        for name, text in spec.sweeps[swept_op.sweep].impls.items():
            key = "sweeps", swept_op.sweep, "impls", name
            try:
                load, digest = user_function(spec, key, text, reference)
            except InputError as error:
                if required or not isinstance(error, SpecError):
                    raise
                yield OwnKernel(name, swept_op, name, None, error.problems[0].cause.rstrip("."))
            else:
                yield OwnKernel(name, swept_op, f"{name}@{digest}", load)


def sweep_jobs(
    spec: Spec, sweep: int, instance: Instance, kernels: Iterable[OwnKernel]
) -> Iterator[Job]:
    """One point of a sweep, in every implementation."""
    op = instance.call.op
    impls: dict[str, Callable[[], Any] | None] = {"eager": None, "compile": None}
    if isinstance(op, Reference):  # under its hash, so that an edit is timed again
        impls = {f"eager@{op.digest}": op.load}
        if "compile" in spec.impls:
            impls[f"compile@{op.digest}"] = partial(_compiled, op.load)
    if op.kernel:
        impls["triton"] = None
    impls |= {k.impl: k.load for k in kernels if k.swept.sweep == sweep and not k.fault}
    for impl, load in impls.items():
        yield from jobs_of(instance, impl, load)


def _compiled(load: Callable[[], Function]) -> Function:
    return compiled(load())
