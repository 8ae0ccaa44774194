"""Signs that the files are not of one run, or that the job was not read as it ran."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.diagnose.findings import Rank, typical
from harness.diagnose.improvements import Setup
from harness.trainers.reading import Observed, Reading

_SAME_PARAMS = 0.02  # a padded vocabulary adds less
_SAME_STEP = 1.1
_SAME_PEAK = 1.4  # beyond any trainer's range
_UNEVEN_STEPS = 1.5
_ONE_RUN = "Check that they are of one run."


def of_files(readings: Mapping[Path, Reading]) -> Iterator[str]:
    figures: dict[str, dict[Path, float | None]] = {
        "numbers of ranks": {path: one.devices for path, one in readings.items()},
        "step times": {path: one.observed.step_s for path, one in readings.items()},
        "rates": {path: one.observed.tokens_per_s_per_device for path, one in readings.items()},
    }
    for name, by_path in figures.items():
        known = sorted((figure, path.name) for path, figure in by_path.items() if figure)
        if known and known[-1][0] > _SAME_STEP * known[0][0]:
            extremes = " and ".join(
                f"{figure:,g} in {path}" for figure, path in (known[0], known[-1])
            )
            yield f"The files give different {name}: {extremes}. {_ONE_RUN}"


def of_traces(ranks: Sequence[Rank]) -> Iterator[str]:
    if not ranks:
        return
    [(name, traces)] = Counter(rank.name for rank in ranks).most_common(1)
    if traces > 1:
        yield f"{traces} traces are of {name}. {_ONE_RUN}"
    steps_ms = [step_us / 1e3 for step_us in typical(ranks).timeline.steps_us]
    if steps_ms and max(steps_ms) > _UNEVEN_STEPS * min(steps_ms):
        yield (
            f"The traced steps take from {min(steps_ms):,.1f} to {max(steps_ms):,.1f} ms. The "
            "figures are their means, so a rare stall, such as a checkpoint, counts for too much."
        )


def of_plan(own: Setup, observed: Observed) -> Iterator[str]:
    params, plan, device = own.planning.graph.params, own.plan, own.planning.cluster.device
    if observed.params and abs(params / observed.params - 1) > _SAME_PARAMS:
        yield (
            f"The run has {observed.params:,} parameters, but the model as it was read has "
            f"{params:,}. Correct it with --set model.KEY=VALUE."
        )
    if observed.step_s and observed.step_s < plan.mfu * plan.step_s / 2:  # even in FP8
        yield "No GPU is that fast. Check the step time, the batch, seq and the number of GPUs."
    elif observed.step_s and observed.step_s < plan.step_s_range[0]:
        yield (
            "The run is faster than the plan's range. Check its step time, batch, seq and GPU. If "
            "they are right, `harness predict --fit` learns your cluster from it."
        )
    room_gib = device.memory_bytes / 2**30
    if plan.peak_gib > room_gib:
        yield (
            f"This layout needs {plan.peak_gib:,.1f} GiB of a GPU's {room_gib:,.1f}, so it may not "
            "fit. If it did run, check its ZeRO stage, recompute and GPU."
        )
    elif plan.peak_gib > room_gib * (1 - own.planning.spec.plan.headroom):
        yield "This layout leaves less free than plan.headroom, so the search passes it over."
    peak_gib = plan.memory.allocated / 2**30 if observed.peak_kind == "allocated" else plan.peak_gib
    if observed.peak_gib and not 1 / _SAME_PEAK < observed.peak_gib / peak_gib < _SAME_PEAK:
        yield (
            f"The run's peak is {observed.peak_gib:,.1f} GiB and the plan's {peak_gib:,.1f}. Check "
            "its micro-batch, recompute and ZeRO stage."
        )
