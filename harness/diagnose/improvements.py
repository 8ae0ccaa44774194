"""What a better layout or setting would gain, and the trainer's flags that it changes."""

import json
import re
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
    is_fork: bool = False  # of its trainer, with flags of its own

    @property
    def flags(self) -> Mapping[str, str]:
        """As its trainer names them or, if that has no export for the job, as a spec does."""
        spec, graph, plan = self.planning.spec, self.planning.graph, self.plan
        trainer = TRAINERS.get(spec.framework.like or spec.framework.name)
        launch = Launch(
            spec, graph, plan.layout, plan.stage_layers, self.planning.cluster.node_size
        )
        if trainer and not (self.is_fork or any(trainer.lacks(launch))):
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
        if getattr(train, key) == value or not _bears_on(own, key, value):
            continue
        with suppress(InputError, CannotRun):
            planning, changed = with_train_settings(own.planning, planner, **setting)
            other = Setup(planning, changed.plan(own.plan.layout), own.is_fork)
            fits = changed.fits(own.plan.layout) or other.plan.peak_gib <= own.plan.peak_gib
            if fits and other.obstacles <= own.obstacles:
                evidence = f"That is the same layout with train.{as_toml(setting)}."
                by_key.setdefault(key, []).extend(_gain("a better setting", own, other, evidence))
    return [max(found, key=lambda one: one.seconds) for found in by_key.values() if found]


def _bears_on(own: Setup, key: str, value: object) -> bool:
    spec = own.planning.spec
    if own.is_fork:  # whose other settings are not known
        return key == "offload"
    if (key, value) == ("overlap", "all"):  # the trainers overlap only what sp gathers and scatters
        return own.plan.layout.sp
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
    steps = (("Set", written), ("Remove, if present", removed))
    if remedy := "; ".join(f"{verb}: {comma.join(flags)}" for verb, flags in steps if flags):
        yield Finding(cause, seconds, evidence, remedy, changes)


def _written(flag: str, value: str) -> str:
    """As it is pasted into a command line or a config."""
    if flag.startswith("--"):
        return shlex.join([flag, *value.split()])
    is_word = re.fullmatch(r"(?!true$|false$)(1F|[A-Za-z_])[\w-]*", value)
    return f"{flag} = {json.dumps(value) if is_word else value}"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
