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
from harness.spec.schema import Spec
from harness.verify.channels import Seat
from harness.verify.lowering import listed, task_of
from harness.verify.preflight import Check, Room, check_of, require_memory, require_time
from harness.verify.ranks import LaunchedTeam, LocalTeam, Team
from harness.verify.task import Task
from harness.verify.trial import RankTrial, run_trial
from harness.verify.verdict import Verdict, Verified
from harness_kernels.check import unusable

Rows = dict[CostKey, Measurement]
MOST_RANKS = 64  # on one CPU: each is a process with torch in it
_ROUNDS = 3  # of measuring the leaders' ops, which may change who leads
_LINKS_SHARE = 0.3  # of the budget
_PATIENCE = 3  # times the time limit, before a rank counts as hung


def verify_plans(
    spec: Spec,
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
    table, team = CostTable(costs), team_for(spec, ranks, _PATIENCE * max(time_limit_s, 20))
    if isinstance(team, LaunchedTeam) and int(os.environ["RANK"]):
        with team:
            team.follow()
        return None
    verification = Verification(spec, team, table, device, profile, time_limit_s)
    with team:  # whose ranks start while ops are measured
        return verification.run(top, steps, progress)


def team_for(spec: Spec, ranks: int | None, patience_s: float) -> Team:
    sized = bool(spec.mesh.model_fields_set & {"nodes", "devices_per_node", "axes"})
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
    if sized and size not in (1, devices):
        raise spec.error(
            ("mesh",),
            f"it has {devices:,} device{'s' * (devices > 1)}, and the run has {size} ranks.",
            "Start a rank for each device, or one rank to run a single device's share.",
        )
    if launched:
        machine = this_machine(int(os.environ["LOCAL_RANK"]) if gpus else None)
        return LaunchedTeam(machine, size, node_size, patience_s)
    machine = this_machine(0, max(1, torch.get_num_threads() // size))
    return LocalTeam(machine, size, size, patience_s)


class Verification:
    """One spec on one team. Making it raises if the spec has no plan."""

    def __init__(
        self,
        spec: Spec,
        team: Team,
        table: CostTable,
        device: str | None = None,
        profile: bool = True,
        time_limit_s: float = 600.0,
    ) -> None:
        self.team, self.table, self.machine = team, table, team.machine
        self.alone = spec.mesh.devices > team.size
        self.spec = spec if self.alone else _on_ranks(spec, team)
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
        free = here.memory_bytes if here.gpu else free_bytes(here) / team.node_size
        self.room = Room(free, time_limit_s)
        self.notes = tuple(self._notes(spec, device))
        for each in self.notes:
            log.info(each)
        first = self.rank({}, 1).plans[0]
        require_memory(first, first.memory, self.room)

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
        about = spec, measured.device, ranking.searched, assumed, measured
        return Verified(*about, tuple(verdicts), notes, stopped)

    def measure(self, top: int, progress: Progress | None = None) -> tuple[Ranking, Rows, Measured]:
        """What the table lacks for the leading plans. Ranks that share a CPU measure at once."""
        ranks = 1 if self.machine.gpu else min(self.team.node_size, len(cores()))
        spec, machines = self.running.spec, [self.machine] * ranks
        with Calibration(spec, self.table, machines, "", progress, ranks > 1) as calibration:
            calibration.ensure_sustained()
            links: Rows = {}
            settled = None
            for turn in range(_ROUNDS + 1):
                ranking = self.rank(links | calibration.rows, top, settled)
                jobs = [job for plan in ranking.plans for job in self.running.jobs(plan.layout)]
                if turn == _ROUNDS or (turn and not any(map(calibration.lacks, jobs))):
                    break
                calibration.ensure(jobs, 1.0 if len(self.leading.space) == 1 else 0.7)
                links = self._links(ranking)
                settled = ranking.solved if turn else None  # so it is solved twice at most
            calibration.ensure(jobs, 0.0)
            return ranking, links | calibration.rows, calibration.summary()

    def verdict(self, plan: Plan, rows: Rows, steps: int) -> Verdict:
        task, stage, step_s = self.task(plan), plan.stage_memory.index(plan.memory), plan.step_s
        check, memory = Check(refusal="one rank ran alone"), plan.memory
        if self.alone:
            step_s, memory = self._share(plan, rows, stage)
        require_memory(plan, memory, self.room)
        require_time(plan, step_s, steps, self.room)
        if not self.alone:
            slices = partial(self._in_slices, task)
            check = check_of(plan, task.whole, slices, self.team.size, self.room)
        log.info("Running %s: about %s a step.", plan.layout, duration(step_s))
        rank = stage * task.grid.stride("pp") if self.alone else None
        trial = RankTrial(task, steps, not check.refusal, check.sliced, rank)
        outcomes = self.team.run(partial(run_trial, trial), self.team.patience_s)
        lists = [listed(plan, task, task.grid.index(each.rank, "pp")) for each in outcomes]
        refusal = "the dry GPU computes no values" if self.machine.dry else check.refusal
        verdict = Verdict(plan, self.alone, step_s, memory, outcomes, lists, refusal)
        if verdict.unchecked and not self.alone:
            log.warning("warning: loss and gradients were not checked: %s.", verdict.unchecked)
        return verdict

    def rank(self, rows: Rows, top: int, settled: Solved | None = None) -> Ranking:
        if self.leading is self.running:
            return self.running.rank(rows, top, settled)
        target, known = self.leading.cluster.device.name, rows
        if target != device_of(self.machine).name:
            known = dict(self.table.known(target, None, self.spec.mesh.fabric)[1])
        ranking, planner = self.leading.rank(known, top, settled), self.running.planner(rows)
        plans = tuple(planner.plan(each.layout) for each in ranking.plans)
        return replace(ranking, plans=plans, limit_bytes=planner.limit_bytes, fusions=())

    def _links(self, ranking: Ranking) -> Rows:
        """The collectives of these ranks, up to the largest that the plans issue."""
        if self.team.size == 1:
            return {}
        team, seconds = self.team, _LINKS_SHARE * self.spec.calibrate.budget_s
        issued = [each for plan in ranking.plans for each in listed(plan, self.task(plan), 0)]
        largest = max((each.bytes for each in issued), default=0)
        with links_calibration(self.spec, self.table, self.machine) as calibration:
            points = World(0, team.size, team.node_size, self.machine).points
            lacking = [
                point
                for point in points
                if point[0] < 4 * max(largest, 1024)
                and point_row(*point).key not in calibration.rows
            ]
            if lacking:
                for timed in team.run(partial(_timed_links, lacking, seconds), team.patience_s)[0]:
                    calibration.record(timed_row(timed))
            return calibration.stored()

    def task(self, plan: Plan) -> Task:
        whole = self.running.programs.get(plan.layout).graph
        return task_of(plan, whole, self.machine.gpu and plan.step.work.overlaps_data)

    def _in_slices(self, task: Task, count: int) -> Sharded:
        graph = self.running.programs.get(task.layout).graph
        return shard(self.running.spec, graph, Layout(micro_batch=graph.batch // count))

    def _share(self, plan: Plan, rows: Rows, stage: int) -> tuple[float, Memory]:
        """What one rank of that stage takes if it waits for no other."""
        planning, layout = self.running, plan.layout
        prices = _WithoutTraffic(planning.cluster, rows, planning.profile, as_timed=True)
        step = Simulator(planning.programs, prices, planning.impls, planning.refused).step(layout)
        passes_us = by_rank(layout, step.times)[stage].sum() * step.work.micro_batches
        return float(passes_us + step.finish[stage]) / 1e6, plan.stage_memory[stage]

    def _notes(self, spec: Spec, device: str | None) -> list[str]:
        here, ranks = device_of(self.machine).name, self.team.size
        other = not device and target_of(spec, None, self.machine).name != here
        notes = {
            f"The plans are for this machine's {here}, not for {spec.mesh.device}. "
            f"--device {spec.mesh.device} runs the layouts that lead there.": other,
            f"One rank runs its share of {spec.mesh.devices:,} devices, with a fake process group. "
            "That checks memory and compute time, but no traffic, loss or gradient.": self.alone,
            f"The layouts are those of {spec.framework.name}. They run, and are priced, as the "
            'framework "other" runs them.': spec.framework != self.running.spec.framework,
            'Only the weights\' traffic overlaps compute here, as with overlap = "dp".': (
                spec.train.overlap == "all" and self.machine.gpu
            ),
            f"The plans use no fused kernels: {self.no_kernels}.": bool(self.no_kernels),
            "This is the dry GPU. Memory is what torch's allocator took, and nothing is timed.": (
                self.machine.dry
            ),
            f"{ranks} ranks share {len(cores())} cores, so their times say little.": (
                not self.machine.gpu and self.team.node_size > len(cores())
            ),
        }
        return [note for note, holds in notes.items() if holds]


class _WithoutTraffic(CostModel):
    def collective(self, kind: str, group: Group, size: float) -> Estimate:
        return Estimate(0.0, "datasheet", 0.0)


def _timed_links(points: list[Point], seconds: float, seat: Seat) -> list[Timed]:
    return list(measure_collectives(seat, points, seconds))


def _on_ranks(spec: Spec, team: Team) -> Spec:
    """The mesh has the nodes that the ranks are on."""
    nodes = {} if spec.mesh.axes else {"nodes": team.size // team.node_size}
    mesh = spec.mesh.model_copy(update=nodes | {"devices_per_node": team.node_size})
    return spec.model_copy(update={"mesh": mesh})


def _as_run(spec: Spec) -> Spec:
    """The interpreter is the framework `other`, on this machine's own links."""
    train = {"framework": "other"} if spec.train.framework != "other" else {}
    train |= {"overlap": "dp"} if spec.train.overlap == "all" else {}
    mesh: dict[str, object] = {} if is_local(spec.mesh.device) else {"device": LOCAL}
    mesh |= {"topology": "switched", "grid": None} if spec.mesh.topology != "switched" else {}
    changes = {
        "train": spec.train.model_copy(update=train),
        "mesh": spec.mesh.model_copy(update=mesh),
    }
    return spec.model_copy(update=changes | {"frameworks": {}})
