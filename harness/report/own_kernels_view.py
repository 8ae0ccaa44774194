"""What the user's own kernels gain in the plan: in the terminal, the report and the JSON."""

from collections.abc import Iterator
from typing import Any

from harness.report.text import duration, escape, markdown_table, percent, size
from harness.search.kernel_gains import KernelGains, KernelOutcome
from harness.simulate.plan import Plan

_NOTABLE_BYTES = 2**20  # an allocator's rounding stays under this


def own_kernel_lines(gains: KernelGains | None, plan: Plan) -> Iterator[str]:
    """A sentence or two on each kernel, and on the plan without them."""
    if gains is None:
        return
    for kernel in gains.kernels:
        yield from _sentences(kernel, gains.step_s_without)
    if any(not kernel.refusal for kernel in gains.kernels):
        sentence = (
            f"With your kernels this layout takes {duration(plan.step_s)} a step, and without "
            f"them {duration(gains.step_s_without)}."
        )
        if other := gains.fastest_without:
            sentence += f" The fastest without them is {other.layout}, at {duration(other.step_s)}."
        yield f"{sentence} An export does not call them, so add them to the model yourself."


def _sentences(kernel: KernelOutcome, without_s: float) -> Iterator[str]:
    if kernel.refusal:
        yield f"Your kernel {kernel.name} does not stand in for {kernel.op}: {kernel.refusal}."
        if "checked and timed" in kernel.refusal:
            yield "`harness run` on that device does both, for a sweep that has no `inputs`."
        return
    used = sum(call.repeats for call in kernel.calls if not call.refusal)
    calls = sum(call.repeats for call in kernel.calls)
    where = f" in {used:,} of its {calls:,} calls" if used < calls else ""
    change = abs(kernel.gain_s)
    yield (
        f"Your kernel {kernel.name} stands in for {kernel.op}{where}, and "
        f"{'saves' if kernel.gain_s >= 0 else 'costs'} {duration(change)} a step "
        f"({percent(change / without_s)})."
    )
    if refusals := dict.fromkeys(call.refusal for call in kernel.calls if call.refusal):
        yield f"In the other calls, {'; or '.join(refusals)}."
    if kernel.uncounted_bytes > _NOTABLE_BYTES:
        yield (
            f"Its forward allocates up to {size(kernel.uncounted_bytes)} a call that the plan does "
            "not count. If it saves that for backward, the peak memory is higher."
        )


def own_kernels_section(gains: KernelGains | None, plan: Plan) -> Iterator[str]:
    if gains is None:
        return
    yield from ("## Your kernels", escape(" ".join(own_kernel_lines(gains, plan))))
    rows = [
        (
            *(kernel.name, kernel.op, call.inputs, call.repeats),
            f"{call.speedup:.2f}×" if call.speedup else "",
            f"no: {call.refusal}" if call.refusal else "yes",
        )
        for kernel in gains.kernels
        for call in kernel.calls
    ]
    if rows:
        yield markdown_table(("kernel", "for", "inputs", "calls", "speedup", "stands in"), rows)


def own_kernels_data(gains: KernelGains | None) -> dict[str, Any]:
    """The keys to add to a result's JSON."""
    if gains is None:
        return {}
    other = gains.fastest_without
    kernels = [
        kernel._asdict()
        | {"stands_in": not kernel.refusal, "calls": [call._asdict() for call in kernel.calls]}
        for kernel in gains.kernels
    ]
    return {
        "own_kernels": {
            "kernels": kernels,
            "step_s_without": gains.step_s_without,
            "fastest_without": other and {"layout": str(other.layout), "step_s": other.step_s},
        }
    }
