"""A plan as a trainer's config: the winner, or else the fastest layout that the trainer runs."""

from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType

from harness.errors import InputError, suggest
from harness.layout import rules
from harness.layout.layout import Layout
from harness.search.planning import Planning
from harness.search.replanning import with_train_settings
from harness.search.search import Planner
from harness.simulate.plan import Plan
from harness.spec.framework import on_deepspeed, shipped_frameworks
from harness.trainers import TRAINERS
from harness.trainers.launch import Launch, shared_notes, shell_path, slurm_script

GIB = 2**30


@dataclass(frozen=True)
class Export:
    framework: str
    text: str
    plan: Plan  # estimated with this trainer's kernels and precisions
    refused: tuple[str, ...]  # why it is not the winner; empty if it is
    notes: tuple[str, ...]  # what the config cannot say
    launch: Launch = field(repr=False, compare=False)
    header: tuple[str, ...] = field(repr=False)  # the comments at the top of each file

    def __repr__(self) -> str:
        return f"<Export for {self.trainer.NAME} of {self.plan!r}>"

    @property
    def trainer(self) -> ModuleType:
        return TRAINERS[self.framework]

    def files(self, stem: str) -> dict[str, str]:
        """The further files by their names, for a config that is named `stem` and its suffix."""
        trainer, launch = self.trainer, self.launch
        by_suffix = trainer.files(launch, self.header) if hasattr(trainer, "files") else {}
        if launch.nodes > 1:
            by_suffix[".slurm"] = slurm_script(launch, self._command(stem), self.header)
        return {stem + suffix: text for suffix, text in by_suffix.items()}

    def _command(self, stem: str) -> str:
        """What each node runs. A shell script calls torchrun; a Python one is given to it."""
        if hasattr(self.trainer, "command"):
            return self.trainer.command(self.launch, stem)
        runner = "sh" if self.trainer.LANGUAGE == "bash" else self.launch.torchrun
        return f'{runner} {shell_path(stem + self.trainer.SUFFIX)} "$@"'


def trainer_named(name: str) -> str:
    if (known := name.lower().removesuffix("-lm")) not in TRAINERS:
        raise InputError(f"--export {name}: no such trainer.\n  {suggest(name, TRAINERS)}")
    return known


def check_recipe(planning: Planning, framework: str) -> None:
    """Refuse a job that the trainer cannot run under any layout."""
    trainer = TRAINERS[framework]
    if lacked := list(trainer.lacks(Launch(planning.spec, planning.graph, Layout()))):
        raise InputError(
            f"--export {framework}: {trainer.NAME} cannot run this job: {'; '.join(lacked)}.\n"
            "  Change the spec, or export for another trainer."
        )


def export(planning: Planning, planner: Planner, winner: Layout, framework: str) -> Export:
    """Export the winner or, if the trainer cannot run it, the fastest layout that it can."""
    check_recipe(planning, framework)
    trainer = TRAINERS[framework]
    if framework not in (planning.spec.framework.name, planning.spec.framework.like):
        own = planning.spec.framework.like or planning.spec.framework.name
        keeps_deepspeed = own == "deepspeed" and shipped_frameworks()[framework].takes_deepspeed
        engine = "deepspeed" if keeps_deepspeed else None
        planning, planner = with_train_settings(
            planning, planner, framework=framework, zero_engine=engine
        )
    refused = refusals(planning, winner, framework) or _overflow(planner, winner, framework)
    plan = _fastest(planning, planner, framework, refused) if refused else planner.plan(winner)
    cluster = planning.cluster
    launch = Launch(
        planning.spec, planning.graph, plan.layout, plan.stage_layers, cluster.node_size
    )
    notes = (*trainer.notes(launch), *shared_notes(launch))
    header = [
        f"{trainer.NAME} on {cluster.devices} × {cluster.device.name}: {plan.layout}.",
        f"Predicted: {plan.step_s:.3g} s a step, {plan.peak_gib:.1f} GiB a device.",
        *(f"Not the winner: {reason}." for reason in refused),
        *notes,
    ]
    text = trainer.write(launch, header)
    return Export(framework, text, plan, tuple(refused), notes, launch, tuple(header))


def refusals(planning: Planning, layout: Layout, framework: str) -> list[str]:
    """Why the trainer cannot run a layout: its own rules, then the limits of its config."""
    trainer, graph = TRAINERS[framework], planning.graph
    launch = Launch(planning.spec, graph, layout)
    # A trainer's `refusals` may read sizes that only the models which it can run have.
    config_limits = [] if any(trainer.lacks(launch)) else list(trainer.refusals(launch))
    if layout.sharded:
        config_limits.append("cannot shard op by op")
    shipped = shipped_frameworks()[framework]
    if planning.spec.on_deepspeed and shipped.takes_deepspeed:
        shipped = on_deepspeed(shipped)
    broken_rules = rules.refusals(shipped, graph, layout)
    return broken_rules + [f"{framework} {reason}" for reason in config_limits]


def _overflow(planner: Planner, layout: Layout, framework: str) -> list[str]:
    """A refusal if the layout does not fit under this trainer.

    A trainer may keep more than the spec's framework does, such as gradients in fp32.
    """
    peak = planner.peak_bytes(layout)
    if peak <= planner.limit_bytes:
        return []
    return [
        f"{framework} would need {peak / GIB:,.1f} GiB a device for it, over the limit of "
        f"{planner.limit_bytes / GIB:,.1f}"
    ]


def _fastest(planning: Planning, planner: Planner, framework: str, refused: list[str]) -> Plan:
    best = None
    with suppress(InputError):  # its space is empty
        best = planner.fastest(
            planning.space, allowed=lambda layout: not refusals(planning, layout, framework)
        )
    if not best:
        raise InputError(
            f"--export {framework}: {'; '.join(refused)}. No other layout that the spec allows "
            "both runs there and fits.\n  Leave more of [plan] open, use a larger mesh, or export "
            "for another trainer."
        )
    return best
