"""Plan for the ranks that this machine has, run the leading plans on them, and compare."""

import os
from dataclasses import replace
from functools import partial

import torch

from harness.api.calibrations import links_calibration, point_row, timed_row
from harness.api.planning import File, log, planning_of, target_of
from harness.costs.calibration import Calibration, Measured, Progress
from harness.costs.cost_model import CostModel, Estimate
from harness.costs.device import LOCAL, device_of, is_local
from harness.costs.roofline import Group
from harness.costs.table import CostTable
from harness.errors import HarnessError, InputError
from harness.layout.layout import Layout
from harness.layout.mesh import shard
from harness.measure.collectives import Point, Timed, World, measure_collectives
from harness.measure.host import cores
from harness.measure.machine import free_bytes, require_usable, this_machine
from harness.measure.record import CostKey, Measurement
from harness.report.text import duration
from harness.search.planning import Planning
from harness.shard.sharded import Sharded
from harness.simulate.memory import Memory
from harness.simulate.plan import Plan, Ranking, Solved
from harness.simulate.schedule import by_rank
from harness.simulate.simulator import Simulator
from harness.spec.load import SpecLike, as_spec
from harness.spec.schema import Spec
from harness.verify.channels import RankProcess
from harness.verify.lowering import listed_collectives, task_of
from harness.verify.preflight import (
    Limits,
    ReferenceCheck,
    reference_check,
    require_memory,
    require_resident,
    require_time,
)
from harness.verify.ranks import LocalRanks, Ranks, TorchrunRanks
from harness.verify.task import Task
from harness.verify.trial import RankTrial, run_trial
from harness.verify.verdict import Verdict, Verified
from harness_kernels.check import unusable

Rows = dict[CostKey, Measurement]
MOST_RANKS = 64  # on one CPU: each is a process with torch in it
_ROUNDS = 3  # of measuring the leading plans' ops, which may change the ranking
_LINKS_SHARE = 0.3  # of the budget, for measuring collectives
_HANG_FACTOR = 3  # times the time limit, before a rank counts as hung


def verify_plans(
    spec: SpecLike,
    *,
    ranks: int | None = None,
    top: int = 3,
    steps: int = 5,
    time_limit_s: float = 600.0,
    costs: File = None,
    device: str | None = None,
    profile: bool = True,
    progress: Progress | None = None,
) -> Verified | None:
    """Train the leading plans for a few steps, and say how they did.

    `ranks` are started here; under torchrun every rank calls this, and all but the first get None.
    With one rank for a larger mesh, that rank's share runs alone. `device` is the one whose leading
    layouts are taken, by default this machine's.
    """
    if min(top, steps, 1 if ranks is None else ranks) < 1 or not 0 < time_limit_s <= 1e7:
        raise InputError(
            "ranks, top, steps and the time limit must be positive.\n  The limit is at most 1e7 s."
        )
    spec, table = as_spec(spec), CostTable(costs)
    processes = ranks_for(spec, ranks, _HANG_FACTOR * max(time_limit_s, 20))
    if isinstance(processes, TorchrunRanks) and int(os.environ["RANK"]):
        with processes:
            processes.follow()
        return None
    verification = Verification(spec, processes, table, device, profile, time_limit_s)
    with processes:  # the ranks start up while ops are measured
        return verification.run(top, steps, progress)


def ranks_for(spec: Spec, ranks: int | None, hang_timeout_s: float) -> Ranks:
    """The ranks to run on: those that torchrun started, or else new local processes."""
    mesh_is_given = bool(spec.mesh.model_fields_set & {"nodes", "devices_per_node", "axes"})
    devices, gpus = spec.mesh.devices, torch.cuda.device_count()
    if launched := "TORCHELASTIC_RUN_ID" in os.environ:
        size, node_size = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        if ranks not in (None, size):
            raise InputError(f"--ranks {ranks}: torchrun has started {size}.\n  Leave it out.")
    else:
        present = gpus or len(cores())
        size = node_size = ranks or (devices if devices <= present else 1)
    if node_size > (gpus or MOST_RANKS):
        has = f"has {gpus} GPUs" if gpus else f"runs at most {MOST_RANKS} ranks on its CPU"
        raise InputError(
            f"{node_size} ranks were asked for, and this machine {has}.\n"
            "  Use fewer, or --ranks 1 to run one rank's share of the mesh."
        )
    if mesh_is_given and size not in (1, devices):
        noun = "devices" if devices > 1 else "device"
        raise spec.error(
            ("mesh",),
            f"it has {devices:,} {noun}, and the run has {size} ranks.",
            "Start a rank for each device, or one rank to run a single device's share.",
        )
    if launched:
        machine = this_machine(int(os.environ["LOCAL_RANK"]) if gpus else None)
        return TorchrunRanks(machine, size, node_size, hang_timeout_s)
    machine = this_machine(0, max(1, torch.get_num_threads() // size))
    return LocalRanks(machine, size, size, hang_timeout_s)


class Verification:
    """One spec on one set of ranks. The constructor raises if the spec has no plan.

    `leading` is the planning that chooses the layouts, and `running` the one that estimates them as
    they run here. They differ if the spec names another device or framework.
    """

    def __init__(
        self,
        spec: Spec,
        ranks: Ranks,
        table: CostTable,
        device: str | None = None,
        profile: bool = True,
        time_limit_s: float = 600.0,
    ) -> None:
        require_resident(spec)
        self.ranks, self.table, self.machine = ranks, table, ranks.machine
        self.alone = spec.mesh.devices > ranks.size
        self.spec = spec if self.alone else _on_ranks(spec, ranks)
        here = self.machine
        running = planning_of(_as_run(self.spec), LOCAL, profile, here)
        require_usable(here)
        self.no_kernels = unusable(here.torch_device) if here.gpu else None

        def with_usable_kernels(planning: Planning) -> Planning:
            return replace(planning, impls=()) if self.no_kernels else planning

        self.running = self.leading = with_usable_kernels(replace(running, as_timed=True))
        if (device and not is_local(device)) or spec.framework != running.spec.framework:
            self.leading = with_usable_kernels(
                planning_of(self.spec, device or LOCAL, profile, here)
            )
        free = here.memory_bytes if here.gpu else free_bytes(here) / ranks.node_size
        self.limits = Limits(free, time_limit_s)
        self.notes = tuple(self._notes(spec, device))
        for note in self.notes:
            log.info(note)
        first = self.rank({}, 1).plans[0]
        require_memory(first, first.memory, self.limits)

    def run(self, top: int, steps: int, progress: Progress | None = None) -> Verified:
        ranking, rows, measured = self.measure(top, progress)
        verdicts, stopped = list[Verdict](), None
        for place, plan in enumerate(ranking.plans, 1):
            try:
                verdicts.append(self.verdict(plan, rows, steps))
            except HarnessError as error:
                if not verdicts:
                    raise
                stopped = type(error)(f"plan {place} was not verified, nor any after it: {error}")
                break
        spec, assumed = self.running.spec, self.running.assumed
        notes = self.notes + self.running.graph.warnings
        return Verified(
            spec=spec,
            device=measured.device,
            searched=ranking.searched,
            assumed=assumed,
            measured=measured,
            verdicts=tuple(verdicts),
            notes=notes,
            stopped=stopped,
        )

    def measure(self, top: int, progress: Progress | None = None) -> tuple[Ranking, Rows, Measured]:
        """Measure what the table lacks for the leading plans, and rank them again.

        If the ranks share a CPU, as many workers measure each op at once.
        """
        workers = 1 if self.machine.gpu else min(self.ranks.node_size, len(cores()))
        spec, machines = self.running.spec, [self.machine] * workers
        with Calibration(spec, self.table, machines, "", progress, workers > 1) as calibration:
            calibration.ensure_sustained()
            links: Rows = {}
            settled = None
            for round_number in range(_ROUNDS + 1):
                ranking = self.rank(links | calibration.rows, top, settled)
                jobs = [job for plan in ranking.plans for job in self.running.jobs(plan.layout)]
                if round_number == _ROUNDS or (
                    round_number and not any(map(calibration.lacks, jobs))
                ):
                    break
                calibration.ensure(jobs, 1.0 if len(self.leading.space) == 1 else 0.7)
                links = self._measure_links(ranking)
                settled = ranking.solved if round_number else None  # so per-op solves twice at most
            calibration.ensure(jobs, 0.0)
            return ranking, links | calibration.rows, calibration.summary()

    def verdict(self, plan: Plan, rows: Rows, steps: int) -> Verdict:
        """Run one plan on the ranks, and compare the outcome with the predictions."""
        task, stage, step_s = self.task(plan), plan.stage_memory.index(plan.memory), plan.step_s
        check, memory = ReferenceCheck(refusal="one rank ran alone"), plan.memory
        if self.alone:
            step_s, memory = self._lone_rank_prediction(plan, rows, stage)
        require_memory(plan, memory, self.limits)
        require_time(plan, step_s, steps, self.limits)
        if not self.alone:
            slices = partial(self._sliced, task)
            check = reference_check(plan, task.whole, slices, self.ranks.size, self.limits)
        log.info("Running %s: about %s a step.", plan.layout, duration(step_s))
        rank = stage * task.grid.stride("pp") if self.alone else None
        trial = RankTrial(task, steps, not check.refusal, check.sliced, rank)
        outcomes = self.ranks.run(partial(run_trial, trial), self.ranks.hang_timeout_s)
        planned = [
            listed_collectives(plan, task, task.grid.index(outcome.rank, "pp"))
            for outcome in outcomes
        ]
        refusal = "the dry GPU computes no values" if self.machine.dry else check.refusal
        verdict = Verdict(plan, self.alone, step_s, memory, outcomes, planned, refusal)
        if verdict.unchecked and not self.alone:
            log.warning("warning: loss and gradients were not checked: %s.", verdict.unchecked)
        return verdict

    def rank(self, rows: Rows, top: int, settled: Solved | None = None) -> Ranking:
        """The leading layouts, each with its estimates for this machine."""
        if self.leading is self.running:
            return self.running.rank(rows, top, settled)
        target, known = self.leading.cluster.device.name, rows
        if target != device_of(self.machine).name:
            known = dict(self.table.known(target, None, self.spec.mesh.fabric)[1])
        ranking, planner = self.leading.rank(known, top, settled), self.running.planner(rows)
        plans = tuple(planner.plan(plan.layout) for plan in ranking.plans)
        return replace(ranking, plans=plans, limit_bytes=planner.limit_bytes, fusions=())

    def _measure_links(self, ranking: Ranking) -> Rows:
        """Measure these ranks' collectives, at sizes up to the largest that the plans issue."""
        if self.ranks.size == 1:
            return {}
        ranks, seconds = self.ranks, _LINKS_SHARE * self.spec.calibrate.budget_s
        issued = [
            collective
            for plan in ranking.plans
            for collective in listed_collectives(plan, self.task(plan), 0)
        ]
        largest = max((collective.bytes for collective in issued), default=0)
        with links_calibration(self.spec, self.table, self.machine) as calibration:
            points = World(0, ranks.size, ranks.node_size, self.machine).points
            lacking = [
                point
                for point in points
                if point[0] < 4 * max(largest, 1024)  # its size in bytes
                and point_row(*point).key not in calibration.rows
            ]
            if lacking:
                for timed in ranks.run(
                    partial(_time_collectives, lacking, seconds), ranks.hang_timeout_s
                )[0]:
                    calibration.record(timed_row(timed))
            return calibration.stored()

    def task(self, plan: Plan) -> Task:
        whole = self.running.programs.get(plan.layout).graph
        return task_of(plan, whole, self.machine.gpu and plan.step.work.overlaps_data)

    def _sliced(self, task: Task, count: int) -> Sharded:
        graph = self.running.programs.get(task.layout).graph
        return shard(self.running.spec, graph, Layout(micro_batch=graph.batch // count))

    def _lone_rank_prediction(self, plan: Plan, rows: Rows, stage: int) -> tuple[float, Memory]:
        """The step time and the memory of one rank of that stage, if it waits for no other."""
        planning, layout = self.running, plan.layout
        cost_model = _FreeCollectives(planning.cluster, rows, planning.profile, as_timed=True)
        step = Simulator(planning.programs, cost_model, planning.impls, planning.refused).step(
            layout
        )
        passes_us = by_rank(layout, step.times)[stage].sum() * step.work.micro_batches
        return float(passes_us + step.finish[stage]) / 1e6, plan.stage_memory[stage]

    def _notes(self, spec: Spec, device: str | None) -> list[str]:
        here, rank_count = device_of(self.machine).name, self.ranks.size
        is_for_other_device = not device and target_of(spec, None, self.machine).name != here
        notes = {
            f"The plans are for this machine's {here}, not for {spec.mesh.device}. "
            f"--device {spec.mesh.device} runs the layouts that lead there.": is_for_other_device,
            f"One rank runs its share of {spec.mesh.devices:,} devices, with a fake process group. "
            "That checks memory and compute time, "
            "but no communication, loss or gradient.": self.alone,
            f"The layouts are those of {spec.framework.name}. They run, and are estimated, as the "
            'framework "other" runs them.': spec.framework != self.running.spec.framework,
            'Only data-parallel communication overlaps compute here, as with overlap = "dp".': (
                spec.train.overlap == "all" and self.machine.gpu
            ),
            f"The plans use no fused kernels: {self.no_kernels}.": bool(self.no_kernels),
            "This is the dry GPU. Memory is what torch's allocator took, and nothing is timed.": (
                self.machine.dry
            ),
            f"{rank_count} ranks share {len(cores())} cores, so their times say little.": (
                not self.machine.gpu and self.ranks.node_size > len(cores())
            ),
        }
        return [note for note, holds in notes.items() if holds]


class _FreeCollectives(CostModel):
    def collective(self, kind: str, group: Group, size: float) -> Estimate:
        return Estimate(0.0, "datasheet", 0.0)


def _time_collectives(points: list[Point], seconds: float, process: RankProcess) -> list[Timed]:
    return list(measure_collectives(process, points, seconds))


def _on_ranks(spec: Spec, ranks: Ranks) -> Spec:
    """The spec, with a mesh of the nodes that the ranks are on."""
    nodes = {} if spec.mesh.axes else {"nodes": ranks.size // ranks.node_size}
    mesh = spec.mesh.model_copy(update=nodes | {"devices_per_node": ranks.node_size})
    return spec.model_copy(update={"mesh": mesh})


def _as_run(spec: Spec) -> Spec:
    """The spec as `verify` runs it: under the framework `other`, on this machine's links."""
    train = {"framework": "other"} if spec.train.framework != "other" else {}
    train |= {"overlap": "dp"} if spec.train.overlap == "all" else {}
    train |= {"routing": "balanced"} if spec.train.routing == "real" else {}
    mesh: dict[str, object] = {} if is_local(spec.mesh.device) else {"device": LOCAL}
    mesh |= {"topology": "switched", "grid": None} if spec.mesh.topology != "switched" else {}
    changes = {
        "train": spec.train.model_copy(update=train),
        "mesh": spec.mesh.model_copy(update=mesh),
    }
    return spec.model_copy(update=changes | {"frameworks": {}})
