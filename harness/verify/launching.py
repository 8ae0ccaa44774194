"""Launch an export in the real trainer on the dry GPU, and set what it did beside the plan."""

import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from harness.costs.cost_model import CostModel
from harness.dry.record import DryRun, DryStep
from harness.dry.run import dry_run
from harness.errors import InputError
from harness.layout.mesh import groups_of
from harness.program.work import Lane, Message, Phase
from harness.search.answers.export import Export
from harness.simulate.dry_step import estimate_step
from harness.simulate.memory import GIB, Memory, peak_range
from harness.simulate.plan import Plan

Traffic = dict[str, float]  # a step's bytes by kind of collective, as whole buffers
_NEGLIGIBLE = 0.002  # of all the bytes: losses and norms, which a plan leaves out


@dataclass(frozen=True)
class Launched:
    export: Export
    rank: int
    run: DryRun
    step: DryStep

    @property
    def plan(self) -> Plan:
        return self.export.plan

    @property
    def memory(self) -> Memory:
        """The plan's, for the stage that ran."""
        return self.plan.stage_memory[_stage(self.plan)]

    @property
    def peak_gib_range(self) -> tuple[float, float]:
        return peak_range(self.memory.total / GIB, self.plan.program.framework)

    @property
    def traffic(self) -> dict[str, tuple[float, float]]:
        """By kind of collective, the planned bytes of a step and the observed ones."""
        planned, observed = planned_traffic(self.plan), Counter[str]()
        for total in self.run.usage.collectives:
            observed[total.kind] += total.bytes * (total.ranks > 1)
        observed["send_recv"] //= 2  # the dry GPU counts what is received too
        least = max(_NEGLIGIBLE * max(sum(planned.values()), observed.total()), 2**16)
        both = {kind: (planned.get(kind, 0), observed[kind]) for kind in {*planned, *observed}}
        return {kind: sizes for kind, sizes in sorted(both.items()) if max(sizes) > least}


def launch_dry(
    export: Export, cost_model: CostModel, time_limit_s: float, python: str = ""
) -> Launched:
    """Run the first rank of one of the plan's stages, on generated data.

    `python` is one that has the trainer, if this one has not.
    """
    trainer, layout = export.trainer, export.plan.layout
    missing = [name for name in trainer.REQUIRES if not find_spec(name.partition(".")[0])]
    if missing and not python:
        raise InputError(
            f"--dry runs {trainer.NAME}, and {', '.join(missing)} cannot be imported here.\n"
            "  Install the trainer beside harness."
        )
    rank, ranks = _stage(export.plan) * layout.stride("pp"), export.launch.spec.mesh.devices
    with tempfile.TemporaryDirectory(prefix="harness-") as name:
        folder = Path(name)
        config = folder / f"job{trainer.SUFFIX}"
        for file, text in {config.name: export.text, **export.files("job")}.items():
            (folder / file).write_text(text, encoding="utf-8")
        command = [python or sys.executable, *trainer.dry_command(export.launch, config, folder)]
        run = dry_run(command, cost_model.cluster.device, ranks, rank, 3, time_limit_s)
    return Launched(
        export, rank, run, estimate_step(run, cost_model, export.launch.spec.mesh.fabric)
    )


def planned_traffic(plan: Plan) -> Traffic:
    """What that stage's collectives carry in one step."""
    work, layout, sizes = plan.step.work, plan.layout, plan.program.sizes
    counts = work.counts[_stage(plan) :: layout.pp].sum(0)
    groups, traffic = groups_of(sizes.graph, sizes.mesh, layout), Traffic()
    # The first chunk sends no gradients, and the last no activations.
    unsent = {0: Phase.BACKWARD, layout.pp - 1: Phase.FORWARD}.get(_stage(plan))
    for item in work.estimates.work:
        sent = item.task.sized(sizes, groups)
        if isinstance(sent, Message) and sent.group.ranks > 1:
            runs = counts[item.owner] - (item.lane == Lane.PIPELINE and item.phase == unsent)
            runs *= work.micro_batches if item.phase < Phase.STEP_START else 1
            traffic[sent.kind] = traffic.get(sent.kind, 0) + float(runs * sent.bytes)
    return traffic


def _stage(plan: Plan) -> int:
    """The fullest, unless later stages learn their shapes from the first, as torch's do."""
    return 0 if plan.program.framework.runs_in_rounds else plan.stage_memory.index(plan.memory)
