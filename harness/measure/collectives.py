"""Time collectives among the ranks that torchrun started, with NCCL or gloo."""

import os
import socket
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import groupby, product
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness.errors import HarnessError, InputError, first_line
from harness.measure.host import Eviction, own_cores
from harness.measure.machine import require_usable, this_machine
from harness.measure.record import COLLECTIVES, Machine
from harness.measure.timers import Sample, Timing

_LARGEST = {True: 30, False: 26}  # as a power of two of bytes, on GPUs or not
# Dispatch sends tokens × top_k × hidden × 2 bytes, which on GPUs is 32 MiB to 1 GiB. So all-to-alls
# are also timed at these powers of two below the largest, which lie between the other sizes.
_DISPATCH_STEPS = (1, 3, 5)
_SAMPLES = 7
_BLOCK_S = 2e-3  # short calls run back to back for this long, as nccl-tests runs them
_SPIN_CYCLES = 400_000  # about 0.2 ms for each call, which is more than the host takes to queue it
_PATIENCE = timedelta(minutes=5)
_UNEVEN = (
    "--collectives needs two or more ranks, equally many on each node, numbered node by node.\n"
    "  Start it as: torchrun --nproc-per-node 8 -m harness calibrate --collectives"
)


class GroupShape(NamedTuple):
    ranks: int
    per_node: int


Point = tuple[int, GroupShape, str]  # a size, a shape and a kind


class Timed(NamedTuple):
    kind: str
    shape: GroupShape
    bytes: int  # the whole buffer
    timing: Timing


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    node_size: int
    machine: Machine

    @property
    def points(self) -> list[Point]:
        """The collectives to time, in order.

        A large size goes first, then a small one, then those between: any prefix spans the range.
        """
        largest = _LARGEST[self.machine.gpu]
        powers = dict.fromkeys([largest - 4, 10, largest - 10, largest, *range(largest, 9, -2)])
        shapes = groups(self.size, self.node_size)
        points = [
            *product((2**power for power in powers), shapes, COLLECTIVES),
            *product((2 ** (largest - step) for step in _DISPATCH_STEPS), shapes, ["all_to_all"]),
        ]
        return [
            (size, shape, kind)
            for size, shape, kind in points
            if kind != "send_recv" or shape.ranks == 2
        ]

    def apart(self) -> AbstractContextManager[None]:
        """A context that keeps each CPU rank on its own cores while the ranks work in lockstep."""
        if self.machine.gpu:
            return nullcontext()
        return own_cores(self.rank % self.node_size, self.node_size)


def groups(size: int, node_size: int) -> dict[GroupShape, list[list[int]]]:
    """For each shape, groups that cover every rank: in training, too, all of them talk at once.

    Within a node they are neighbours, as for tp or ep. Across nodes they are whole nodes, as for
    ep, or strided, as dp around tp.
    """
    nodes, by_shape = size // node_size, {}
    for span, per_node in product(_degrees(nodes), _degrees(node_size)):
        places = torch.arange(size).view(nodes // span, span, node_size)
        if span == 1:
            members = places.reshape(-1, per_node)
        else:
            members = (
                places.unflatten(2, (per_node, -1)).permute(0, 3, 1, 2).reshape(-1, span * per_node)
            )
        if span * per_node > 1:
            by_shape[GroupShape(span * per_node, per_node)] = members.tolist()
    return by_shape


def _degrees(count: int) -> list[int]:
    return sorted({count, *(2**k for k in range(count.bit_length()) if count % 2**k == 0)})


@contextmanager
def joined() -> Iterator[World]:
    """Join the process group that the launcher describes, and leave it afterwards."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size < 2 or "MASTER_ADDR" not in os.environ:
        raise InputError(_UNEVEN)
    try:
        store, rank, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
        node_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or _node_size(store, rank, size)
        if size % node_size:
            raise InputError(_UNEVEN)
        # A scheduler may show each rank only its own card.
        index = int(os.environ.get("LOCAL_RANK", rank % node_size)) % (
            torch.cuda.device_count() or 1
        )
        require_usable(machine := this_machine(index))
        connect(machine, _PATIENCE, store=store, rank=rank, world_size=size)
        yield World(rank, size, node_size, machine)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise HarnessError(f"the collectives failed: {first_line(error)}") from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _node_size(store: dist.Store, rank: int, size: int) -> int:
    """The ranks on each node, from their host names, for launchers that do not say."""
    store.set(f"host of {rank}", socket.gethostname())
    hosts = [store.get(f"host of {peer}") for peer in range(size)]
    counts = [len(list(ranks)) for _, ranks in groupby(hosts)]
    if len(set(counts)) > 1 or len(counts) > len(set(hosts)):
        raise InputError(_UNEVEN)
    return counts[0]


def connect(machine: Machine, timeout: timedelta, **where: Any) -> None:
    if machine.gpu:
        torch.cuda.set_device(machine.torch_device)
    else:
        # Woken on a busy core, gloo's network thread would displace the one that holds its lock,
        # and spin until the scheduler's next tick. Linux's batch threads wait their turn.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("nccl" if machine.gpu else "gloo", timeout=timeout, **where)


def with_links(machine: Machine, fabric: str | None) -> Machine:
    """The machine with its collectives' back end and fabric, which their times are filed under."""
    backend = f"nccl {'.'.join(map(str, torch.cuda.nccl.version()))}" if machine.gpu else "gloo"
    named = {"collectives": backend} | ({"fabric": fabric} if fabric else {})
    return replace(machine, software={**machine.software, **named})


def whole_bytes(size: int, ranks: int) -> int:
    """A size near `size` that splits into equal, aligned parts for the ranks."""
    return size - size % (16 * ranks) or 16 * ranks


def measure_collectives(world: World, points: Sequence[Point], seconds: float) -> Iterator[Timed]:
    """Time the points, leaving out any that would pass the budget.

    Every rank must read the iterator to its end.
    """
    timer = _CollectiveTimer(world)
    # A group's first call of a kind connects its ranks, which takes NCCL up to seconds.
    for shape, kind in dict.fromkeys((shape, kind) for _, shape, kind in points):
        timer.connect(kind, shape)
    began, timed = time.monotonic(), defaultdict[tuple[str, GroupShape], list[Timed]](list)
    for size, shape, kind in points:
        # No call is slower than a larger one, or than a smaller one in proportion to its size.
        bounds_us = (
            earlier.timing.median_us * max(size / earlier.bytes, 1)
            for earlier in timed[kind, shape]
        )
        expected_s = timer.calls * min(bounds_us, default=0) / 1e6
        if timer.slowest(time.monotonic() - began)[0] + expected_s <= seconds:
            whole = whole_bytes(size, shape.ranks)
            timed[kind, shape].append(Timed(kind, shape, whole, timer.timing(kind, shape, whole)))
            yield timed[kind, shape][-1]


class _CollectiveTimer:
    """Times collectives. All ranks must make the same calls of it."""

    def __init__(self, world: World) -> None:
        self.world, self.device = world, world.machine.torch_device
        self.evict = None if world.machine.gpu else Eviction()
        self.calls = _SAMPLES * (2 if self.evict else 1) + 2  # of a slow collective, to time it
        self.groups = {
            shape: dist.new_subgroups_by_enumeration(members)[0]
            for shape, members in groups(world.size, world.node_size).items()
        }

    def connect(self, kind: str, shape: GroupShape) -> None:
        with warnings.catch_warnings(action="ignore"):
            run, _ = _collective(kind, self.groups[shape], whole_bytes(0, shape.ranks), self.device)
            self._block_s(run, 1)

    def timing(self, kind: str, shape: GroupShape, size: int) -> Timing:
        with warnings.catch_warnings(action="ignore"), self.world.apart():
            run, sent = _collective(kind, self.groups[shape], size, self.device)
            self._block_s(run, 1)  # a new size may take another algorithm, and connect again
            calls = max(1, min(50, int(_BLOCK_S / self.slowest(self._block_s(run, 1))[0])))
            times = self.slowest(*(self._block_s(run, calls) for _ in range(_SAMPLES)))
            extra_us = None
            if self.evict:
                extra_us = max(self._in_a_step_s(run, sent) - median(times), 0.0) * 1e6
        return Timing(tuple(Sample(time_s * 1e6, extra_us) for time_s in times))

    def slowest(self, *values: float) -> list[float]:
        """Each value's maximum over all ranks."""
        dist.all_reduce(maxima := torch.tensor(values, device=self.device), dist.ReduceOp.MAX)
        return maxima.tolist()

    def _block_s(
        self, run: Callable[[], Any], calls: int, before: Callable[[], None] | None = None
    ) -> float:
        """The seconds that one call takes, among `calls` run back to back."""
        self.slowest(0.0)  # start together
        if self.world.machine.gpu:
            return self._device_block_s(run, calls)
        if before:
            before()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    def _device_block_s(self, run: Callable[[], Any], calls: int) -> float:
        """The seconds a call takes on a GPU, by device events.

        The host queues all the calls behind a spin. An all-reduce then lines the devices up.
        """
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_SPIN_CYCLES * (calls + 2))
        dist.all_reduce(torch.zeros(1, device=self.device))
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    def _in_a_step_s(self, run: Callable[[], Any], sent: torch.Tensor) -> float:
        """The seconds of one call after other work, with the copy that makes its data flat.

        The quickest rank came last, so its time holds no waiting.
        """
        source = sent.clone()

        def copied() -> None:
            sent.copy_(source)
            run()

        times = (self._block_s(copied, 1, self.evict) for _ in range(_SAMPLES))
        return -median(self.slowest(*(-time_s for time_s in times)))


def _collective(
    kind: str, group: Any, size: int, device: str
) -> tuple[Callable[[], Any], torch.Tensor]:
    """A function that runs the collective, and the tensor that it sends."""
    ranks, dtype = dist.get_world_size(group), torch.float32 if device == "cpu" else torch.bfloat16
    # Zeros, since repeated sums of anything else overflow; links do not care what they carry.
    whole = torch.zeros(size // dtype.itemsize, dtype=dtype, device=device)
    other = torch.zeros_like(
        whole if kind in ("all_to_all", "send_recv") else whole.chunk(ranks)[0]
    )
    if kind == "send_recv":
        [peer] = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
        both = [
            dist.P2POp(dist.isend, whole, peer, group),
            dist.P2POp(dist.irecv, other, peer, group),
        ]
        return lambda: [request.wait() for request in dist.batch_isend_irecv(both)], whole
    if kind == "all_to_all":  # with a count for each rank, as experts' tokens are sent
        splits = [len(whole) // ranks] * ranks
        return partial(dist.all_to_all_single, other, whole, splits, splits, group=group), whole
    tensors = {"all_reduce": (whole,), "all_gather": (whole, other)}.get(kind, (other, whole))
    return partial(collective(kind), *tensors, group=group), tensors[-1]


def collective(kind: str) -> Callable[..., Any]:
    """Torch's function for this collective on flat tensors.

    Newer releases rename all-gather and reduce-scatter.
    """
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{kind}_single", None) or getattr(dist, older.get(kind, kind))
