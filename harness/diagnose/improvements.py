"""What a better layout or setting would gain, and the trainer's flags that it changes."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from harness.costs.attention_kernels import kernel_ratio
from harness.costs.cost_model import CannotRun
from harness.diagnose.findings import NOTABLE, Finding
from harness.errors import InputError
from harness.layout import rules
from harness.search.planning import Planning
from harness.search.replanning import with_train_settings
from harness.search.savings import as_toml
from harness.search.search import Planner
from harness.search.trainer_limits import config_refusals, lacked_by_trainer
from harness.simulate.plan import Plan
from harness.spec.knobs import KNOBS
from harness.trainers import TRAINERS
from harness.trainers.launch import Launch
from harness.trainers.reading import Observed

_SAME_PARAMS = 0.02  # a padded vocabulary adds less
# Keys of [train] that are worth trying. None of them changes what is trained.
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"overlap": "dp"},
    {"overlap": "all"},
    {"attention": "cudnn"},
    {"compiled": True},
    {"loss": "fused"},
    {"offload": "none"},
    {"offload_layers": 0},
    {"cuda_graphs": "partial"},
    {"dispatcher": "deepep"},
    {"dispatcher": "hybridep"},
    {"ep_overlap": True},
)


class Setup(NamedTuple):
    """A plan, with the job that it is a plan of."""

    planning: Planning
    plan: Plan

    @property
    def flags(self) -> Mapping[str, str]:
        """As its trainer names them or, if that has no export for the job, as a spec does."""
        spec, graph, plan = self.planning.spec, self.planning.graph, self.plan
        trainer = TRAINERS.get(spec.framework.like or spec.framework.name)
        launch = Launch(
            spec, graph, plan.layout, plan.stage_layers, self.planning.cluster.node_size
        )
        if trainer and not any(trainer.lacks(launch)):
            return trainer.settings(launch)
        keys = {f"plan.{knob}": getattr(plan.layout, knob) for knob in KNOBS}
        keys |= {f"train.{key}": value for key, value in spec.train}
        return {key: _as_text(value) for key, value in keys.items() if value is not None}

    @property
    def obstacles(self) -> set[str]:
        spec, graph, layout = self.planning.spec, self.planning.graph, self.plan.layout
        return {
            *lacked_by_trainer(spec, graph),
            *rules.refusals(spec.framework, graph, layout),
            *config_refusals(spec, graph)(layout),
        }

    def sanity_checks(self, observed: Observed) -> Iterator[str]:
        """Signs that this is not the job that was run."""
        params, plan = self.planning.graph.params, self.plan
        if observed.params and abs(params / observed.params - 1) > _SAME_PARAMS:
            yield (
                f"The run has {observed.params:,} parameters, but the model as it was read has "
                f"{params:,}. Correct it with --set model.KEY=VALUE."
            )
        if observed.step_s and observed.step_s < plan.step_s_range[0]:
            yield (
                "The run is faster than the plan's range. Check its batch, its seq and its GPU. If "
                "they are right, `harness predict --fit` learns your cluster from it."
            )
        if plan.memory.allocated > self.planning.cluster.device.memory_bytes:
            yield "As it was read, this layout does not fit. Check its recompute, ZeRO and GPU."


def better_layout(own: Setup, best: Setup) -> Iterator[Finding]:
    evidence = (
        f"The search's winner is {best.plan.layout}, in {best.plan.peak_gib:.1f} GiB a device."
    )
    yield from _gain("a better layout", own, best, evidence)


def better_settings(own: Setup, planner: Planner) -> list[Finding]:
    """Each at the run's own layout. Of several values of one key, the fastest."""
    train, by_key = own.planning.spec.train, dict[str, list[Finding]]()
    for setting in _SETTINGS:
        [(key, value)] = setting.items()
        if getattr(train, key) == value or not _bears_on(own, key):
            continue
        with suppress(InputError, CannotRun):
            planning, changed = with_train_settings(own.planning, planner, **setting)
            other = Setup(planning, changed.plan(own.plan.layout))
            fits = changed.fits(own.plan.layout) or other.plan.peak_gib <= own.plan.peak_gib
            if fits and other.obstacles <= own.obstacles:
                evidence = f"That is the same layout with train.{as_toml(setting)}."
                by_key.setdefault(key, []).extend(_gain("a better setting", own, other, evidence))
    return [max(found, key=lambda one: one.seconds) for found in by_key.values() if found]


def _bears_on(own: Setup, key: str) -> bool:
    spec = own.planning.spec
    if key in ("dispatcher", "ep_overlap"):
        return own.plan.layout.ep > 1
    if key == "cuda_graphs":
        return spec.train.cuda_graphs == "none" and spec.framework.name in TRAINERS
    if key == "attention":  # where the two are alike, their fitted factors differ only by chance
        kernel, architecture = spec.train.attention or "", own.planning.cluster.device.architecture
        return kernel == "unfused" or kernel_ratio(architecture, kernel) > 1
    return True


def _gain(cause: str, own: Setup, other: Setup, evidence: str) -> Iterator[Finding]:
    seconds = own.plan.step_s - other.plan.step_s
    if seconds < NOTABLE * own.plan.step_s:
        return
    before, after = own.flags, other.flags
    changes = {flag: after.get(flag) for flag in {**after, **before}}
    changes = {flag: value for flag, value in changes.items() if value != before.get(flag)}
    written = [_written(flag, value) for flag, value in changes.items() if value is not None]
    removed = [flag for flag, value in changes.items() if value is None]
    comma = " " if all(flag.startswith("--") for flag in changes) else ", "
    steps = (("Set", written), ("Remove", removed))
    if remedy := "; ".join(f"{verb}: {comma.join(flags)}" for verb, flags in steps if flags):
        yield Finding(cause, seconds, evidence, remedy, changes)


def _written(flag: str, value: str) -> str:
    """As it is pasted into a command line or a config."""
    return shlex.join([flag, *value.split()]) if flag.startswith("--") else f"{flag} = {value}"


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
