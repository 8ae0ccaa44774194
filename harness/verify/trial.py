"""What one rank does with one plan: check a step, time some, and count the memory of one."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import nan

import torch
import torch.distributed as dist
from torch import Tensor

from harness.graph.graph import Input
from harness.measure.peak import host_changes
from harness.shard.placement import Collective
from harness.shard.sharded import Compute, Sharded
from harness.verify.channels import ProcessGroup, Seat
from harness.verify.deterministic import steady_step
from harness.verify.links import Links
from harness.verify.reference import Difference, Reference, Shards
from harness.verify.task import Task
from harness.verify.trainer import Trainer
from harness.verify.values import Values

_LINGER_S = 0.002
_COUNTS = 3  # tries at counting the host's memory


@dataclass(frozen=True)
class RankTrial:
    task: Task
    steps: int  # to time; with none, it only checks
    checks: bool
    sliced: Sharded | None = None  # how the unsharded model takes the batch, if not at once
    rank: int | None = None  # the one to play, when it runs alone


@dataclass(frozen=True)
class Checked:
    loss: float  # this rank's term of it
    unsharded_loss: float
    scale: float  # of its terms; NaN if the unsharded model's results are not finite
    tolerance: float
    worst: Difference | None  # of its gradients, against their tolerances


@dataclass(frozen=True)
class Outcome:
    rank: int
    checked: Checked | None
    issued: list[Collective]  # in one step
    steps_s: list[float]
    allocated_bytes: int
    reserved_bytes: int
    inherited_bytes: int = 0  # on a GPU, what was still allocated when the trial began


class _Repeated:
    """One micro-batch of data, which stands for all those of a step."""

    def __init__(self, trainer: Trainer, values: Values) -> None:
        self.types, self.values, self.device = trainer.task.sharded.types, values, values.device
        chunks = trainer.wiring.data[trainer.stage :: trainer.task.layout.pp]
        self.held = {e: values.draw(e, 0, self.types[e.name]) for each in chunks for e in each}

    def renew(self, turn: int) -> None:
        """A model soon learns one batch by heart, and then computes with slow, denormal numbers."""
        for each, held in self.held.items():
            drawn = self.values.draw(each, turn, self.types[each.name])
            held.untyped_storage().copy_(drawn.untyped_storage())

    def data(self, each: Input, _: Links) -> Tensor:
        return self.held[each]

    def slope(self, name: str, _: Links) -> Tensor:
        kind = self.types[name]
        return torch.full(kind.shape, 1 / max(kind.numel, 1), dtype=kind.dtype, device=self.device)

    def returned(self, *_: object) -> None:
        pass


def run_trial(trial: RankTrial, seat: Seat) -> Outcome:
    task, device = trial.task, seat.machine.torch_device
    values, rank = Values(task.whole, device), seat.rank if trial.rank is None else trial.rank
    shards = Shards(task.sharded, values)
    inherited = _release_last_plan(seat)

    def draw_shard(each: Input, repeat: int, _: Links) -> Tensor:
        return values.draw(each, repeat, task.sharded.types[each.name])

    # Drawing ends in tensors that stay, which only this count will see on the host.
    with host_changes(device) as built:
        trainer = Trainer(task, seat, rank, shards.weight if trial.checks else draw_shard)
        feed = _Repeated(trainer, values)
    checked = (
        _check(trainer, shards, Reference(task.whole, trial.sliced, values))
        if trial.checks
        else None
    )
    shards.forget()
    if not trial.steps:
        return Outcome(rank, checked, trainer.log, [], 0, 0)

    def step() -> None:
        trainer.log.clear()
        trainer.compute_gradients(feed)
        trainer.weights.update()

    trainer.use(partial(_with_kernel, task))
    step()  # which compiles, tunes and connects
    issued = list(trainer.log)
    if seat.machine.gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step()
    steps_s = []
    with seat.apart():
        for turn in range(trial.steps):
            feed.renew(turn + 1)
            steps_s.append(_timed(step, seat))
    if seat.machine.gpu:
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    else:
        peaks = (sum(built) + _host_peak(step, seat),) * 2
    return Outcome(rank, checked, issued, [] if seat.machine.dry else steps_s, *peaks, inherited)


def _release_last_plan(seat: Seat) -> int:
    """Gives the bytes that are still allocated on a GPU."""
    gc.collect()
    if not seat.machine.gpu:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def _with_kernel(task: Task, instruction: Compute) -> Compute:
    call, impl = instruction.instance.call, task.impls.get(instruction, "eager")
    if impl == "eager":
        return instruction
    if impl == "compile":
        # Regions share one code object, of which dynamo would compile only a few versions.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        function = torch.compile(call.op.function, dynamic=False, fullgraph=True)
    else:
        function = call.op.kernel() if call.op.kernel else call.op.function
    call = replace(call, op=replace(call.op, function=function))
    return replace(instruction, instance=replace(instruction.instance, call=call))


def _check(trainer: Trainer, shards: Shards, reference: Reference) -> Checked:
    task = trainer.task
    trainer.use(lambda s: steady_step(s if s.instance.call.op.random else _with_kernel(task, s)))
    loss = float(trainer.compute_gradients(shards))
    differences = _differences(trainer, shards, reference)
    worst = max(differences, key=Difference.excess, default=None)
    scale = reference.exact.scale if reference.is_finite else nan
    return Checked(loss, reference.exact.loss, scale, reference.tolerance, worst)


def _differences(trainer: Trainer, shards: Shards, reference: Reference) -> Iterator[Difference]:
    whole = reference.exact.gradients
    for bucket, weights in trainer.weights.buckets.items():
        for index, (each, repeat) in enumerate(weights if bucket.trained else ()):
            kind, (own, within) = bucket.kinds[index], bucket.own_part(index)
            wanted = shards.cut(each.name, whole[each.name, repeat], trainer.links)
            memory = wanted.new_empty(kind.extent)
            memory.as_strided(kind.shape, kind.layout).copy_(wanted)
            yield reference.judge((each.name, repeat), bucket.gradient[own], memory[within])
    for each, found, links in shards.gradients:
        if not trainer.task.summing.waiting(each.name):  # nothing would sum that one
            wanted = shards.cut(each.name, whole[each.name, 0], links)
            yield reference.judge((each.name, 0), found, wanted)


def _timed(step: Callable[[], None], seat: Seat) -> float:
    _agreed(False, seat)  # start together
    gc.disable()  # as trainers do: each rank would stop for it at another time
    try:
        start = time.perf_counter()
        step()
        if seat.machine.gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start
    finally:
        gc.enable()


def _host_peak(step: Callable[[], None], seat: Seat) -> int:
    """A step frees all that it takes. If it seems not to, another thread has freed something."""
    peaks = []
    for attempt in range(_COUNTS):
        ProcessGroup.linger_s = _LINGER_S * 4**attempt
        with host_changes("cpu") as changes:
            step()
        ProcessGroup.linger_s = 0.0
        peaks.append(changes.peak)
        if not _agreed(sum(changes) > changes.peak / 1000, seat):
            break
    return min(peaks)


def _agreed(flag: bool, seat: Seat) -> bool:
    """Whether any rank raises it."""
    flags = torch.tensor([float(flag)], device=seat.machine.torch_device)
    if seat.size > 1:
        dist.all_reduce(flags)
    return bool(flags)
