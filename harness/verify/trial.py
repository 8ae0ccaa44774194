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
from harness.verify.channels import ProcessGroup, RankProcess
from harness.verify.comm import MeshComm
from harness.verify.deterministic import deterministic_instruction
from harness.verify.reference import Difference, InputShards, Reference
from harness.verify.task import Task
from harness.verify.trainer import Trainer
from harness.verify.values import Values

_LINGER_S = 0.002
_COUNT_ATTEMPTS = 3  # tries at counting the host's memory


@dataclass(frozen=True)
class RankTrial:
    """What each rank is asked to do with a plan."""

    task: Task
    steps: int  # how many to time; with 0, the rank only checks
    checks: bool
    sliced: Sharded | None = None  # how the unsharded model takes the batch, if not at once
    rank: int | None = None  # the plan's rank that a lone process stands for


@dataclass(frozen=True)
class Checked:
    """One rank's checked step, beside the unsharded model's."""

    loss: float  # this rank's term of the loss
    unsharded_loss: float
    scale: float  # of the loss's terms; NaN if the unsharded model's results are not finite
    tolerance: float
    worst: Difference | None  # the gradient with the largest error for its tolerance


@dataclass(frozen=True)
class Outcome:
    """What one rank measured in a trial."""

    rank: int
    checked: Checked | None
    issued: list[Collective]  # in one step
    steps_s: list[float]
    allocated_bytes: int
    reserved_bytes: int
    inherited_bytes: int = 0  # on a GPU, what was still allocated when the trial began


class _RepeatedBatch:
    """One micro-batch of data, which stands for all those of a step."""

    def __init__(self, trainer: Trainer, values: Values) -> None:
        self.types, self.values, self.device = trainer.task.sharded.types, values, values.device
        chunks = trainer.dataflow.data[trainer.stage :: trainer.task.layout.pp]
        self.held = {
            graph_input: values.draw(graph_input, 0, self.types[graph_input.name])
            for chunk in chunks
            for graph_input in chunk
        }

    def renew(self, seed: int) -> None:
        """Draw new data: a model soon memorises a batch, and then meets slow denormal numbers."""
        for graph_input, held in self.held.items():
            drawn = self.values.draw(graph_input, seed, self.types[graph_input.name])
            held.untyped_storage().copy_(drawn.untyped_storage())

    def data(self, graph_input: Input, _: MeshComm) -> Tensor:
        return self.held[graph_input]

    def loss_gradient(self, name: str, _: MeshComm) -> Tensor:
        result = self.types[name]
        return torch.full(
            result.shape, 1 / max(result.numel, 1), dtype=result.dtype, device=self.device
        )

    def add_data_gradient(self, *_: object) -> None:
        pass


def run_trial(trial: RankTrial, process: RankProcess) -> Outcome:
    task, device = trial.task, process.machine.torch_device
    values, rank = Values(task.whole, device), process.rank if trial.rank is None else trial.rank
    shards = InputShards(task.sharded, values)
    inherited = _release_last_plan(process)

    def draw_shard(graph_input: Input, repeat: int, _: MeshComm) -> Tensor:
        return values.draw(graph_input, repeat, task.sharded.types[graph_input.name])

    # On the host, the tensors made here stay alive, and the count of a step would miss them.
    with host_changes(device) as built:
        trainer = Trainer(task, process, rank, shards.weight if trial.checks else draw_shard)
        source = _RepeatedBatch(trainer, values)
    checked = (
        _check(trainer, shards, Reference(task.whole, trial.sliced, values))
        if trial.checks
        else None
    )
    shards.clear()
    if not trial.steps:
        return Outcome(rank, checked, trainer.log, [], 0, 0)

    def step() -> None:
        trainer.log.clear()
        trainer.compute_gradients(source)
        trainer.weights.update()

    trainer.use(partial(_with_kernel, task))
    step()  # which compiles, tunes and connects
    issued = list(trainer.log)
    if process.machine.gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step()
    steps_s = []
    with process.apart():
        for seed in range(trial.steps):
            source.renew(seed + 1)
            steps_s.append(_timed(step, process))
    if process.machine.gpu:
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    else:
        peaks = (sum(built) + _host_peak(step, process),) * 2
    return Outcome(rank, checked, issued, [] if process.machine.dry else steps_s, *peaks, inherited)


def _release_last_plan(process: RankProcess) -> int:
    """Free the previous plan's tensors, and return the bytes still allocated on a GPU."""
    gc.collect()
    if not process.machine.gpu:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def _with_kernel(task: Task, instruction: Compute) -> Compute:
    """The instruction with the implementation that the plan chose for it."""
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


def _check(trainer: Trainer, shards: InputShards, reference: Reference) -> Checked:
    task = trainer.task

    def prepare(instruction: Compute) -> Compute:
        is_random = instruction.instance.call.op.random
        return deterministic_instruction(
            instruction if is_random else _with_kernel(task, instruction)
        )

    trainer.use(prepare)
    loss = float(trainer.compute_gradients(shards))
    differences = _differences(trainer, shards, reference)
    worst = max(differences, key=Difference.excess, default=None)
    scale = reference.exact.scale if reference.is_finite else nan
    return Checked(loss, reference.exact.loss, scale, reference.tolerance, worst)


def _differences(
    trainer: Trainer, shards: InputShards, reference: Reference
) -> Iterator[Difference]:
    """Compare each gradient that this rank holds with the unsharded model's."""
    whole = reference.exact.gradients
    for bucket, weights in trainer.weights.buckets.items():
        for index, (graph_input, repeat) in enumerate(weights if bucket.trained else ()):
            weight_type, (in_shard, in_weight) = bucket.types[index], bucket.shard_overlap(index)
            expected = shards.cut(graph_input.name, whole[graph_input.name, repeat], trainer.comm)
            memory = expected.new_empty(weight_type.extent)
            memory.as_strided(weight_type.shape, weight_type.layout).copy_(expected)
            yield reference.judge(
                (graph_input.name, repeat), bucket.gradient[in_shard], memory[in_weight]
            )
    for graph_input, gradient, comm in shards.gradients:
        if not trainer.task.gradient_sync.partial_axes(
            graph_input.name
        ):  # nothing sums a partial one
            expected = shards.cut(graph_input.name, whole[graph_input.name, 0], comm)
            yield reference.judge((graph_input.name, 0), gradient, expected)


def _timed(step: Callable[[], None], process: RankProcess) -> float:
    _any_rank(False, process)  # start together
    gc.disable()  # as trainers do: each rank would stop for it at another time
    try:
        start = time.perf_counter()
        step()
        if process.machine.gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start
    finally:
        gc.enable()


def _host_peak(step: Callable[[], None], process: RankProcess) -> int:
    """A step's peak bytes on the host.

    A step frees all that it allocates. If it seems not to, another thread has freed something, and
    the count is repeated.
    """
    peaks = []
    for attempt in range(_COUNT_ATTEMPTS):
        ProcessGroup.linger_s = _LINGER_S * 4**attempt
        with host_changes("cpu") as changes:
            step()
        ProcessGroup.linger_s = 0.0
        peaks.append(changes.peak)
        if not _any_rank(sum(changes) > changes.peak / 1000, process):
            break
    return min(peaks)


def _any_rank(flag: bool, process: RankProcess) -> bool:
    """Whether the flag is true on any rank."""
    flags = torch.tensor([float(flag)], device=process.machine.torch_device)
    if process.size > 1:
        dist.all_reduce(flags)
    return bool(flags)
