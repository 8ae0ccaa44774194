"""Time collectives among the ranks that torchrun started, with NCCL or gloo."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness.errors import HarnessError, InputError, first_line
from harness.measure.host import Eviction, own_cores
from harness.measure.machine import this_machine
from harness.measure.record import COLLECTIVES, Machine
from harness.measure.timers import Sample, Timing

_LARGEST = {True: 30, False: 26}  # as a power of two of bytes, on GPUs or not
_SAMPLES = 7
_BLOCK_S = 2e-3  # short calls run back to back for this long, as nccl-tests runs them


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
        """Smallest first."""
        sizes = [2**power for power in range(10, _LARGEST[self.machine.gpu] + 1, 2)]
        found = product(sizes, groups(self.size, self.node_size), COLLECTIVES)
        return [each for each in found if each[2] != "send_recv" or each[1].ranks == 2]

    def apart(self) -> AbstractContextManager[None]:
        """While ranks on one CPU work in step."""
        if self.machine.gpu:
            return nullcontext()
        return own_cores(self.rank % self.node_size, self.node_size)


def groups(size: int, node_size: int) -> dict[GroupShape, list[list[int]]]:
    """For each shape, groups that cover every rank: in training, too, all of them talk at once.

    Within a node they are neighbours, as for tp. Across nodes they are strided, as dp around tp.
    """
    nodes, found = size // node_size, {}
    for span, each in product(_degrees(nodes), _degrees(node_size)):
        places = torch.arange(size).view(nodes // span, span, node_size)
        if span == 1:
            members = places.reshape(-1, each)
        else:
            members = places.unflatten(2, (each, -1)).permute(0, 3, 1, 2).reshape(-1, span * each)
        if span * each > 1:
            found[GroupShape(span * each, each)] = members.tolist()
    return found


def _degrees(count: int) -> list[int]:
    return sorted({count, *(2**k for k in range(count.bit_length()) if count % 2**k == 0)})


@contextmanager
def joined() -> Iterator[World]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if size < 2 or "MASTER_ADDR" not in os.environ or size % node_size:
        raise InputError(
            "--collectives needs two or more ranks, equally many on each node.\n"
            "  Start it as: torchrun --nproc-per-node 8 -m harness calibrate --collectives"
        )
    try:
        machine = this_machine(int(os.environ.get("LOCAL_RANK", 0)))
        connect(machine, timedelta(minutes=5))
        yield World(dist.get_rank(), size, node_size, machine)
    except (RuntimeError, AssertionError) as error:
        raise HarnessError(f"the collectives failed: {first_line(error)}") from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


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
    """The record that its collectives are filed under."""
    backend = f"nccl {'.'.join(map(str, torch.cuda.nccl.version()))}" if machine.gpu else "gloo"
    named = {"collectives": backend} | ({"fabric": fabric} if fabric else {})
    return replace(machine, software={**machine.software, **named})


def whole_bytes(size: int, ranks: int) -> int:
    """About that size, in equal and aligned parts."""
    return size - size % (16 * ranks) or 16 * ranks


def measure_collectives(world: World, points: Iterable[Point], seconds: float) -> Iterator[Timed]:
    """Every rank must read this to its end. Sizes ascend until the budget would be passed."""
    device, began = world.machine.torch_device, time.monotonic()
    evict = None if world.machine.gpu else Eviction()
    own = {
        shape: dist.new_subgroups_by_enumeration(members)[0]
        for shape, members in groups(world.size, world.node_size).items()
    }

    def slowest(*values: float) -> list[float]:
        dist.all_reduce(found := torch.tensor(values, device=device), dist.ReduceOp.MAX)
        return [float(each) for each in found]

    def block(
        run: Callable[[], Any], calls: int, before: Callable[[], None] | None = None
    ) -> float:
        slowest(0.0)  # start together
        if before:
            before()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if world.machine.gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    def in_a_step(run: Callable[[], Any], sent: torch.Tensor) -> float:
        """One call after other work, with the copy that makes its data flat.

        The quickest rank came last, so its time holds no waiting.
        """
        source = sent.clone()
        times = (block(lambda: (sent.copy_(source), run()), 1, evict) for _ in range(_SAMPLES))
        return -median(slowest(*(-each for each in times)))

    last_s: dict[tuple[str, GroupShape], float] = {}
    for size, shape, kind in points:
        expected_s = 4 * (_SAMPLES * (2 if evict else 1) + 2) * last_s.get((kind, shape), 0)
        if slowest(time.monotonic() - began)[0] + expected_s > seconds:
            continue
        whole = whole_bytes(size, shape.ranks)
        with warnings.catch_warnings(action="ignore"), world.apart():
            run, sent = _collective(kind, own[shape], whole, device)
            block(run, 1)  # the warm-up connects the ranks
            calls = max(1, min(50, int(_BLOCK_S / slowest(block(run, 1))[0])))
            times = slowest(*(block(run, calls) for _ in range(_SAMPLES)))
            samples = [Sample(each * 1e6) for each in times]
            if evict:
                extra_us = max(in_a_step(run, sent) - median(times), 0.0) * 1e6
                samples = [each._replace(launch_us=extra_us) for each in samples]
        timing = Timing(tuple(samples))
        last_s[kind, shape] = timing.median_us / 1e6
        yield Timed(kind, shape, whole, timing)


def _collective(
    kind: str, group: Any, size: int, device: str
) -> tuple[Callable[[], Any], torch.Tensor]:
    """The call, and what it sends."""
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
        return lambda: [each.wait() for each in dist.batch_isend_irecv(both)], whole
    tensors = {"all_reduce": (whole,), "all_gather": (whole, other)}.get(kind, (other, whole))
    return partial(collective(kind), *tensors, group=group), tensors[-1]


def collective(kind: str) -> Callable[..., Any]:
    """Torch's function on flat tensors. Newer releases rename the two halves of an all-reduce."""
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{kind}_single", None) or getattr(dist, older.get(kind, kind))
