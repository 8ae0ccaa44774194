"""What each option costs, in time and in memory: a graph's choices as a problem."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby, product
from math import inf, prod
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.costs.cost_model import CannotRun
from harness.costs.roofline import Group
from harness.graph.graph import Block, Input, Node
from harness.layout.layout import MICRO
from harness.measure.job import Job, jobs_of
from harness.ops.call import TensorType
from harness.ops.instance import Instance
from harness.program.optimizer import Optimizer, job_of
from harness.program.work import Lane, lane_of
from harness.search.per_op.integer_program import (
    BACKWARD,
    CARRIED,
    FORWARD,
    GATHERS,
    HELD,
    KEPT,
    ONCE,
    SCATTERS,
    SUMS,
    Account,
    Array,
    IntegerProgram,
    Link,
    Side,
    classes_of,
)
from harness.shard.local import inner_collectives
from harness.shard.options import Options, Strategies, demand_of, local_units, shared_memory
from harness.shard.placement import Collective, Mesh, Placement, collectives, gradient_of
from harness.simulate.estimate import communication_us, op_factors
from harness.simulate.simulator import Simulator

Demand = tuple[Placement, Placement]  # how a reader needs a tensor, and leaves its gradient
Pairs = tuple[tuple[Placement, ...], tuple[Demand, ...]]  # each with each
_MOVE_US = 1e-3  # so that of two equal choices, the one with fewer moves wins
MOST_PAIRS = 400_000  # beyond this, even the relaxation takes longer than anyone would wait


class TooLarge(Exception):
    """The problem cannot be written down in the time that is left."""


class _Reader(NamedTuple):
    variable: int
    demands: Sequence[Demand]
    keeps: bool  # the tensor's memory, until backward
    overwrites: bool  # memory that others read too, so it cannot take a copy
    adds: bool  # its gradient to those of the tensor's other readers


class _Buckets(NamedTuple):
    """A segment's weights travel together: one collective of each kind on each axis."""

    repeats: int
    bytes: int  # of all its trained weights
    fixed: dict[tuple[Account, str, str], int]  # each one's place among the problem's fixed costs


def problem_of(
    options: Options, simulator: Simulator, kept: Collection[str], deadline: float = inf
) -> IntegerProgram:
    """Fills `options` too. The inputs and carries that are `kept` stay as the base has them."""
    return _Pricing(options, simulator, deadline).problem_of(kept)


class _Pricing:
    def __init__(self, options: Options, simulator: Simulator, deadline: float) -> None:
        self.options, self.constants, self.deadline = options, simulator.constants, deadline
        self.graph, self.mesh, self.cost_model = (
            options.base.graph,
            options.base.mesh,
            simulator.cost_model,
        )
        self.spec, self.optimizer = simulator.spec, Optimizer(simulator.spec, self.graph)
        self.gpu, sizes = self.cost_model.cluster.device.gpu, self.mesh.sizes
        self.groups = {
            axis: Group(sizes[i], prod(sizes[i + 1 :]))
            for i, axis in enumerate(self.mesh.axes)
            if axis != MICRO
        }
        self.micro_batches = dict(zip(self.mesh.axes, sizes, strict=True)).get(MICRO, 1)
        self.inputs = {each.name: each for each in self.graph.inputs}
        repeats = {block.name: block.count for block in self.graph.blocks}
        self.problem = IntegerProgram(options.sizes, options.starts, repeats, self.micro_batches)
        self.saved, self.resident = self._saved()
        self.factors, self.estimator = op_factors(self.constants), simulator.estimator
        self._ops, self._moves = cache(self._op_costs), cache(self._move_costs)
        self._adds, self._price = cache(self._add_us), cache(self._collective_us)

    def problem_of(self, kept: Collection[str]) -> IntegerProgram:
        options, types, shared = self.options, self.graph.types, shared_memory(self.graph.nodes)
        for each in self.graph.inputs:
            options.place(each.name, each.type, each.name in kept)
            self._hold(each)
        # Readers share a move only within a segment.
        segments: list[tuple[Block | None, dict[str, list[_Reader]]]] = []
        for block, nodes in groupby(self.graph.nodes, lambda node: node.block):
            if not segments or segments[-1][0]:
                segments.append((None, defaultdict(list)))
            if block:
                options.place(block.carry, types[block.carry], block.carry in kept)
                variable, placements = options.tensors[block.carry]
                demands = [(each, each) for each in placements]
                carry = _Reader(variable, demands, block.carry in self.saved, False, False)
                segments[-1][1][block.input].append(carry)
                self._own(block.carry, Account(CARRIED, block.name), block.count)
                segments.append((block, defaultdict(list)))
            readers = segments[-1][1]
            for node in nodes:
                self._in_time()
                options.add(node)
                self._compute(node)
                for name, reader in self._readers(node, shared):
                    readers[name].append(reader)
            if block:
                options.close(block)
                readers[block.output] += [carry] * (block.count > 1)
        links = [(block, *item) for block, readers in segments for item in readers.items()]
        if sum(self._pairs(name, readers) for _, name, readers in links) > MOST_PAIRS:
            raise TooLarge
        uses, units = Counter(name for _, name, readers in links for _ in readers), 0
        for block, readers in segments:
            weights = {n for n in readers if n in self.inputs and self.inputs[n].usage != "data"}
            bucket = sum(types[name].nbytes for name in weights if types[name].requires_grad)
            buckets = _Buckets(block.count if block else 1, bucket, {})
            units += buckets.repeats * bool(bucket)
            for name, own in readers.items():
                self._in_time()
                if own and name in weights:
                    self._link_weight(name, own, buckets, uses[name])
                elif own:
                    self._link(block, name, own)
                self._keep(block, name, own)
        if self.spec.train.overlap != "none" and units:  # one unit has nothing to hide behind
            self.problem.hidden = (1 - 1 / units) * max(1 - self.constants["overlap_cost"], 0)
        return self.problem

    def _in_time(self) -> None:
        if monotonic() > self.deadline:
            raise TooLarge

    def _pairs(self, name: str, readers: list[_Reader]) -> int:
        variable, placements = self.options.tensors[name]
        apart = (each for each in readers if each.variable != variable)
        return len(set(placements)) * sum(len(set(each.demands)) for each in apart)

    def _saved(self) -> tuple[set[str], set[str]]:
        """Tensors whose memory backward needs, and those whose memory is counted already."""
        saved: set[str] = set()
        resident = set(self.inputs)
        for block, group in groupby(reversed(self.graph.nodes), lambda node: node.block):
            if block:
                resident |= {block.carry, block.name}
                saved |= {block.output} if block.name in saved else set()
            for node in group:
                names = node.inputs + node.outputs
                saved |= {names[index] for index in node.instance.saved(self.gpu).tensors}
                for name, alias in zip(node.outputs, node.instance.aliases, strict=True):
                    if alias is not None and name in saved:
                        saved.add(node.inputs[alias])
                        resident.add(name)
            if block and block.carry in saved:
                saved.add(block.input)
        return saved, resident

    def _readers(self, node: Node, shared: Collection[str]) -> Iterator[tuple[str, _Reader]]:
        instance, (variable, options) = node.instance, self.options.ops[node]
        views = zip(node.outputs, instance.aliases, strict=True)
        keeps = {*instance.saved(self.gpu).tensors, *(i for n, i in views if n in self.saved)}
        writes = instance.call.in_place and not instance.is_view
        for index, name in enumerate(node.inputs):
            if index not in instance.labels.unread:
                demands = [demand_of(each, index) for each in options]
                if not self.graph.types[name].requires_grad:
                    demands = [(target, gradient_of(target)) for target, _ in demands]
                overwrites = writes and index == 0 and name in shared
                yield name, _Reader(variable, demands, index in keeps, overwrites, True)

    def _own(self, name: str, account: Account, times: float) -> None:
        variable, placements = self.options.tensors[name]
        self.problem.own.append((variable, account, times * self._bytes(name, placements)))

    def _bytes(self, name: str, placements: Iterable[Placement]) -> Array:
        size, sizes = self.graph.types[name].nbytes, self.mesh.sizes
        parts = (prod(n for n, dim in zip(sizes, at, strict=True) if dim >= 0) for at in placements)
        return np.array([size / each for each in parts])

    def _hold(self, held: Input) -> None:
        """An input's memory and, for a trained weight, its gradient, its state and its update."""
        self._own(held.name, Account(HELD), held.count)
        if held.usage != "parameter" or not held.type.requires_grad:
            return
        optimizer, (variable, placements) = self.optimizer, self.options.tensors[held.name]
        shares = held.count * self._bytes(held.name, placements) / max(held.type.nbytes, 1)
        kind = optimizer.held(held.name, held.type)
        state = optimizer.gradient_bytes(kind) + optimizer.state_bytes(kind)
        update_us, adding_us = (
            sum(times * self._op_us(job, Lane.OPTIMIZER) for times, job in calls([kind]))
            for calls in (optimizer.update, optimizer.accumulation)
        )
        adding_us *= self.micro_batches - 1
        self.problem.own += [
            (variable, Account(HELD), shares * state),
            (variable, Account(ONCE), shares * update_us),
            (variable, Account(BACKWARD), shares * adding_us),
        ]

    def _compute(self, node: Node) -> None:
        variable, options = self.options.ops[node]
        forward, backward, buffers = self._ops(node.instance, lane_of(node), tuple(options))
        block, runs = node.block.name if node.block else "", node.count * self.micro_batches
        self.problem.own += [
            (variable, Account(FORWARD, block), runs * forward),
            (variable, Account(BACKWARD), runs * backward),
            (variable, Account(KEPT, block), node.count * buffers),
        ]
        saved = node.instance.saved(self.gpu).tensors
        for index, name in enumerate(node.outputs, len(node.inputs)):
            if index in saved and name not in self.resident:
                self.resident.add(name)
                self._own(name, Account(KEPT, block), node.count)

    def _op_costs(self, instance: Instance, lane: Lane, options: tuple[Strategies, ...]) -> Array:
        """Forward's time, backward's, and the bytes of its own buffers, for each option."""
        shards = [instance.resized(local_units(instance, s, self.mesh.sizes)[0]) for s in options]
        swaps = [inner_collectives(self.mesh, *pair) for pair in zip(shards, options, strict=True)]
        self._prefetch(
            [job for each in shards for job in jobs_of(each)],
            [each for forward, _ in swaps for each in forward],
        )
        found, reason = np.zeros((3, len(options))), None
        for index, (local, passes) in enumerate(zip(shards, swaps, strict=True)):
            found[:, index] = *map(self._traffic_us, passes), local.buffer_bytes(self.gpu)
            try:
                for job in jobs_of(local):
                    found[int(job.backward), index] += self._op_us(job, lane)
            except CannotRun as error:
                found[0, index], reason = inf, error
        if reason and np.isinf(found[0]).all():
            raise reason
        return found

    def _sides(self, name: str, readers: list[_Reader]) -> tuple[Side, tuple[Side, ...], Pairs]:
        variable, placements = self.options.tensors[name]
        sources: dict[Placement, int] = {}
        demands: dict[Demand, int] = {}
        source = Side(variable, classes_of(placements, sources))
        sides = tuple(Side(each.variable, classes_of(each.demands, demands)) for each in readers)
        return source, sides, (tuple(sources), tuple(demands))

    def _link(self, block: Block | None, name: str, readers: list[_Reader]) -> None:
        kind, (source, sides, pairs) = self.graph.types[name], self._sides(name, readers)
        runs, moved = (block.count if block else 1) * self.micro_batches, _moved(pairs)
        forward, backward = runs * self._moves(kind, pairs)
        backward += _MOVE_US * moved
        adders = [side for each, side in zip(readers, sides, strict=True) if each.adds]
        if kind.requires_grad and len(adders) > 1:
            # Readers that share a move add their gradients before it, the others after it.
            before = runs * self._adds(kind, tuple(target for target, _ in pairs[1]))
            after = runs * self._adds(kind, pairs[0])
            backward += moved * (after[:, None] - before)
            self.problem.own.append((source.variable, Account(BACKWARD), -after[source.classes]))
            self.problem.own += [(e.variable, Account(BACKWARD), before[e.classes]) for e in adders]
        costs = {
            Account(FORWARD, block.name if block else ""): forward,
            Account(BACKWARD): backward,
        }
        self.problem.links.append(Link(source, sides, costs))
        writers = tuple(side for each, side in zip(readers, sides, strict=True) if each.overwrites)
        if writers and len(pairs[0]) > 1:
            copies = np.array([[inf if at != to else 0 for to, _ in pairs[1]] for at in pairs[0]])
            self.problem.links.append(Link(source, writers, {Account(BACKWARD): copies}))

    def _link_weight(self, name: str, readers: list[_Reader], buckets: _Buckets, uses: int) -> None:
        """A bucket's latency is paid once, and each weight in it pays for its own bytes."""
        kind, (source, sides, pairs) = self.graph.types[name], self._sides(name, readers)
        wider = self.optimizer.gradient_bytes(kind) / max(kind.nbytes, 1)
        costs = {Account(ONCE): _MOVE_US * _moved(pairs)}
        needs: dict[int, NDArray[np.bool_]] = {}
        for (back, way, axis), sizes in _ways(self.mesh, kind, pairs).items():
            last = way == "all_reduce" and self.micro_batches > 1
            account = Account(GATHERS if not back else SUMS if last else SCATTERS)
            runs = buckets.repeats * (1 if account.kind == SUMS else self.micro_batches)
            empty, full = (Collective(way, axis, size) for size in (1, max(buckets.bytes, 2)))
            us_per_byte = max(self._price(full) - self._price(empty), 0) / full.bytes
            costs[account] = costs.get(account, 0) + runs * us_per_byte * sizes * wider**back
            if (account, way, axis) not in buckets.fixed:
                buckets.fixed[account, way, axis] = len(self.problem.fixed)
                self.problem.fixed.append((account, runs * self._price(empty)))
            needs[buckets.fixed[account, way, axis]] = sizes > 0
        if uses == 1:  # rule out a placement where another is as small, and as quick to move
            size = self._bytes(name, pairs[0])[:, None] + 0 * costs[Account(ONCE)]
            counts = np.array([size, *costs.values(), *needs.values()])
            no_worse = (counts[:, :, None] <= counts[:, None]).all(0)
            earlier = np.tri(len(size), k=-1, dtype=bool).T[:, :, None]
            beaten = (no_worse & (earlier | ~np.swapaxes(no_worse, 0, 1))).any(0)
            beaten[self.options.starts[source.variable]] = False
            costs[Account(ONCE)][beaten] = inf
        self.problem.links.append(Link(source, sides, costs, needs))

    def _keep(self, block: Block | None, name: str, readers: list[_Reader]) -> None:
        """A copy stays in each placement that a reader saves, unless it is there anyway."""
        if not (keepers := [each for each in readers if each.keeps]):
            return
        account, count = (Account(KEPT, block.name), block.count) if block else (Account(KEPT), 1)
        copies: dict[Placement, int] = {}
        sides = [
            Side(each.variable, classes_of([target for target, _ in each.demands], copies))
            for each in keepers
        ]
        if name in self.resident:
            variable, placements = self.options.tensors[name]
            sides.append(Side(variable, classes_of(placements, copies)))
            self._own(name, account, -count)
        table = count * self._bytes(name, copies)[None]
        self.problem.links.append(Link(None, tuple(sides), {account: table}))

    def _move_costs(self, kind: TensorType, pairs: Pairs) -> Array:
        """Forward's time and backward's, for each pair."""
        found = [_collectives(self.mesh, kind, *pair) for pair in product(*pairs)]
        self._prefetch((), (each for passes in found for way in passes for each in way))
        times = np.array([[*map(self._traffic_us, passes)] for passes in found], float)
        return times.T.reshape(2, *map(len, pairs))

    def _add_us(self, kind: TensorType, placements: tuple[Placement, ...]) -> Array:
        shapes = (TensorType(self.mesh.local(kind, at).shape, kind.dtype) for at in placements)
        jobs = [job_of("torch.add", each, each) for each in shapes]
        self._prefetch(jobs, ())
        found = np.zeros(len(jobs))
        for index, job in enumerate(jobs):
            with suppress(CannotRun):  # the planner will say so, if it comes to that
                found[index] = self._op_us(job, Lane.OTHER)
        return found

    def _prefetch(self, jobs: Iterable[Job], traffic: Iterable[Collective]) -> None:
        real = (each for each in set(traffic) if each.axis != MICRO)
        self.estimator.op_times.prefetch(jobs)
        self.cost_model.prefetch((), sorted((c.kind, self.groups[c.axis], c.bytes) for c in real))

    def _traffic_us(self, traffic: Iterable[Collective]) -> float:
        return sum(self._price(each) for each in traffic if each.axis != MICRO)

    def _op_us(self, job: Job, lane: Lane) -> float:
        return float(self.factors[lane] * self.estimator.op(job, lane).time_us)

    def _collective_us(self, collective: Collective) -> float:
        kind, axis, size = collective
        cost = self.estimator.collective(kind, self.groups[axis], size)
        return float(communication_us(cost, self.constants))


def _collectives(
    mesh: Mesh, kind: TensorType, source: Placement, demand: Demand
) -> tuple[Sequence[Collective], Sequence[Collective]]:
    back = collectives(mesh, kind, demand[1], gradient_of(source)) if kind.requires_grad else ()
    return collectives(mesh, kind, source, demand[0]), back


def _ways(mesh: Mesh, kind: TensorType, pairs: Pairs) -> dict[tuple[int, str, str], Array]:
    """The bytes that each pair moves: by pass, kind of collective and axis."""
    found: dict[tuple[int, str, str], Array] = defaultdict(lambda: np.zeros([*map(len, pairs)]))
    for index, pair in enumerate(product(*pairs)):
        for back, traffic in enumerate(_collectives(mesh, kind, *pair)):
            for each in (each for each in traffic if each.axis != MICRO):
                found[back, each.kind, each.axis].flat[index] += each.bytes
    return found


def _moved(pairs: Pairs) -> Array:
    return np.array(
        [[(at, gradient_of(at)) != each for each in pairs[1]] for at in pairs[0]], float
    )
