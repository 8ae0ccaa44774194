"""Build a graph's integer program: the time and the memory of every option."""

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
    Edge,
    EdgeEnd,
    IntegerProgram,
    classes_of,
)
from harness.shard.local import inner_collectives
from harness.shard.options import Options, Strategies, demand_of, local_units, shared_memory
from harness.shard.placement import Collective, Mesh, Placement, collectives, gradient_of
from harness.simulate.cost import communication_us
from harness.simulate.estimate import op_factors
from harness.simulate.simulator import Simulator

Demand = tuple[Placement, Placement]  # how a reader needs a tensor, and leaves its gradient
_MOVE_US = 1e-3  # so that of two equal choices, the one with fewer moves wins
MOST_PAIRS = 400_000  # beyond this, even the relaxation takes longer than anyone would wait


class TooLarge(Exception):
    """The problem is too large to build, or to build in the time that is left."""


class PlacementPairs(NamedTuple):
    """The rows and columns of an edge's tables: every source pairs with every demand."""

    sources: tuple[Placement, ...]
    demands: tuple[Demand, ...]


class _Consumer(NamedTuple):
    """An op, or a block's carry, that reads a tensor."""

    variable: int
    demands: Sequence[Demand]  # one for each of the variable's options
    keeps: bool  # whether it saves the tensor for backward
    overwrites: bool  # whether it writes to memory that others read, so it cannot take a copy
    adds: bool  # whether its gradient is added to those of the tensor's other readers


class _Buckets(NamedTuple):
    """A segment's weights are communicated together: one collective of each kind on each axis."""

    repeats: int
    bytes: int  # of all its trained weights
    fixed: dict[tuple[Account, str, str], int]  # each collective's index in the problem's `fixed`


def problem_of(
    options: Options, simulator: Simulator, kept: Collection[str], deadline: float = inf
) -> IntegerProgram:
    """Build the program, and fill `options`. `kept` inputs and carries keep their placements."""
    return _ProblemBuilder(options, simulator, deadline).problem_of(kept)


class _ProblemBuilder:
    def __init__(self, options: Options, simulator: Simulator, deadline: float) -> None:
        self.options, self.constants, self.deadline = options, simulator.constants, deadline
        self.graph, self.mesh = options.base.graph, options.base.mesh
        self.cost_model = simulator.cost_model
        self.spec, self.optimizer = simulator.spec, Optimizer(simulator.spec, self.graph)
        self.gpu, sizes = self.cost_model.cluster.device.gpu, self.mesh.sizes
        self.groups = {
            axis: Group(sizes[i], prod(sizes[i + 1 :]))
            for i, axis in enumerate(self.mesh.axes)
            if axis != MICRO
        }
        self.micro_batches = dict(zip(self.mesh.axes, sizes, strict=True)).get(MICRO, 1)
        self.inputs = {tensor.name: tensor for tensor in self.graph.inputs}
        repeats = {block.name: block.count for block in self.graph.blocks}
        self.problem = IntegerProgram(options.sizes, options.starts, repeats, self.micro_batches)
        self.saved, self.resident = self._saved()
        self.factors, self.estimator = op_factors(self.constants), simulator.estimator
        self._cached_op_costs = cache(self._op_costs)
        self._cached_move_costs = cache(self._move_costs)
        self._cached_add_us = cache(self._add_us)
        self._cached_collective_us = cache(self._collective_us)

    def problem_of(self, kept: Collection[str]) -> IntegerProgram:
        options, types, shared = self.options, self.graph.types, shared_memory(self.graph.nodes)
        for graph_input in self.graph.inputs:
            options.place(graph_input.name, graph_input.type, graph_input.name in kept)
            self._add_input(graph_input)
        # Readers share a move only within a segment.
        segments: list[tuple[Block | None, dict[str, list[_Consumer]]]] = []
        for block, nodes in groupby(self.graph.nodes, lambda node: node.block):
            if not segments or segments[-1][0]:
                segments.append((None, defaultdict(list)))
            if block:
                options.place(block.carry, types[block.carry], block.carry in kept)
                variable, placements = options.tensors[block.carry]
                demands = [(placement, placement) for placement in placements]
                carry = _Consumer(variable, demands, block.carry in self.saved, False, False)
                segments[-1][1][block.input].append(carry)
                self._charge_bytes(block.carry, Account(CARRIED, block.name), block.count)
                segments.append((block, defaultdict(list)))
            readers = segments[-1][1]
            for node in nodes:
                self._check_deadline()
                options.add(node)
                self._add_op(node)
                for name, reader in self._readers(node, shared):
                    readers[name].append(reader)
            if block:
                options.close(block)
                output_readers = readers[block.output]
                if self.graph.ends_as_it_began(block):
                    output_readers.append(carry)
        edges = [(block, *entry) for block, readers in segments for entry in readers.items()]
        if sum(self._pair_count(name, readers) for _, name, readers in edges) > MOST_PAIRS:
            raise TooLarge
        uses, bucket_count = Counter(name for _, name, readers in edges for _ in readers), 0
        for block, readers in segments:
            weights = {
                name
                for name in readers
                if name in self.inputs and self.inputs[name].usage != "data"
            }
            bucket_bytes = sum(types[name].nbytes for name in weights if types[name].requires_grad)
            buckets = _Buckets(block.count if block else 1, bucket_bytes, {})
            if bucket_bytes:
                bucket_count += buckets.repeats
            for name, consumers in readers.items():
                self._check_deadline()
                if consumers and name in weights:
                    self._add_weight_edge(name, consumers, buckets, uses[name])
                elif consumers:
                    self._add_edge(block, name, consumers)
                self._add_saved_copies(block, name, consumers)
        if (
            self.spec.train.overlap != "none" and bucket_count
        ):  # one bucket has nothing to hide behind
            self.problem.hidden = (1 - 1 / bucket_count) * max(
                1 - self.constants["overlap_cost"], 0
            )
        return self.problem

    def _check_deadline(self) -> None:
        if monotonic() > self.deadline:
            raise TooLarge

    def _pair_count(self, name: str, readers: list[_Consumer]) -> int:
        variable, placements = self.options.tensors[name]
        apart = (reader for reader in readers if reader.variable != variable)
        return len(set(placements)) * sum(len(set(reader.demands)) for reader in apart)

    def _saved(self) -> tuple[set[str], set[str]]:
        """The tensors that backward needs, and the tensors whose memory is already counted."""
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

    def _readers(self, node: Node, shared: Collection[str]) -> Iterator[tuple[str, _Consumer]]:
        instance, (variable, options) = node.instance, self.options.ops[node]
        views = zip(node.outputs, instance.aliases, strict=True)
        keeps = {*instance.saved(self.gpu).tensors, *(i for n, i in views if n in self.saved)}
        writes = instance.call.in_place and not instance.is_view
        for index, name in enumerate(node.inputs):
            if index not in instance.labels.unread:
                demands = [demand_of(option, index) for option in options]
                if not self.graph.types[name].requires_grad:
                    demands = [(target, gradient_of(target)) for target, _ in demands]
                overwrites = writes and index == 0 and name in shared
                yield name, _Consumer(variable, demands, index in keeps, overwrites, True)

    def _charge_bytes(self, name: str, account: Account, times: float) -> None:
        """Charge the tensor's local bytes, so many times, to the variable that places it."""
        variable, placements = self.options.tensors[name]
        self.problem.option_costs.append((variable, account, times * self._bytes(name, placements)))

    def _bytes(self, name: str, placements: Iterable[Placement]) -> Array:
        size, sizes = self.graph.types[name].nbytes, self.mesh.sizes
        parts = (
            prod(n for n, dim in zip(sizes, placement, strict=True) if dim >= 0)
            for placement in placements
        )
        return np.array([size / count for count in parts])

    def _add_input(self, graph_input: Input) -> None:
        """An input's memory and, for a trained weight, its gradient, its state and its update."""
        self._charge_bytes(graph_input.name, Account(HELD), graph_input.count)
        if graph_input.usage != "parameter" or not graph_input.type.requires_grad:
            return
        optimizer, (variable, placements) = self.optimizer, self.options.tensors[graph_input.name]
        shares = (
            graph_input.count
            * self._bytes(graph_input.name, placements)
            / max(graph_input.type.nbytes, 1)
        )
        held_type = optimizer.held(graph_input.name, graph_input.type)
        state = optimizer.gradient_bytes(held_type) + optimizer.state_bytes(held_type)
        update_us, adding_us = (
            sum(times * self._op_us(job, Lane.OPTIMIZER) for times, job in calls([held_type]))
            for calls in (optimizer.update, optimizer.accumulation)
        )
        adding_us *= self.micro_batches - 1
        self.problem.option_costs += [
            (variable, Account(HELD), shares * state),
            (variable, Account(ONCE), shares * update_us),
            (variable, Account(BACKWARD), shares * adding_us),
        ]

    def _add_op(self, node: Node) -> None:
        variable, options = self.options.ops[node]
        forward, backward, buffers = self._cached_op_costs(
            node.instance, lane_of(node), tuple(options)
        )
        block, runs = node.block.name if node.block else "", node.count * self.micro_batches
        self.problem.option_costs += [
            (variable, Account(FORWARD, block), runs * forward),
            (variable, Account(BACKWARD), runs * backward),
            (variable, Account(KEPT, block), node.count * buffers),
        ]
        saved = node.instance.saved(self.gpu).tensors
        for index, name in enumerate(node.outputs, len(node.inputs)):
            if index in saved and name not in self.resident:
                self.resident.add(name)
                self._charge_bytes(name, Account(KEPT, block), node.count)

    def _op_costs(self, instance: Instance, lane: Lane, options: tuple[Strategies, ...]) -> Array:
        """For each option: forward's time, backward's time, and the bytes of the op's buffers."""
        shards = [
            instance.resized(local_units(instance, option, self.mesh.sizes)[0])
            for option in options
        ]
        inner = [inner_collectives(self.mesh, *pair) for pair in zip(shards, options, strict=True)]
        self._prefetch(
            [job for shard in shards for job in jobs_of(shard)],
            [collective for forward, _ in inner for collective in forward],
        )
        costs, reason = np.zeros((3, len(options))), None
        for index, (local, passes) in enumerate(zip(shards, inner, strict=True)):
            costs[:, index] = *map(self._collectives_us, passes), local.buffer_bytes(self.gpu)
            try:
                for job in jobs_of(local):
                    costs[int(job.backward), index] += self._op_us(job, lane)
            except CannotRun as error:
                costs[0, index], reason = inf, error
        if reason and np.isinf(costs[0]).all():
            raise reason
        return costs

    def _edge_ends(
        self, name: str, readers: list[_Consumer]
    ) -> tuple[EdgeEnd, tuple[EdgeEnd, ...], PlacementPairs]:
        variable, placements = self.options.tensors[name]
        sources: dict[Placement, int] = {}
        demands: dict[Demand, int] = {}
        source = EdgeEnd(variable, classes_of(placements, sources))
        ends = tuple(
            EdgeEnd(reader.variable, classes_of(reader.demands, demands)) for reader in readers
        )
        return source, ends, PlacementPairs(tuple(sources), tuple(demands))

    def _add_edge(self, block: Block | None, name: str, readers: list[_Consumer]) -> None:
        """Charge an activation's collectives, and the additions of its readers' gradients."""
        tensor_type, (source, ends, pairs) = self.graph.types[name], self._edge_ends(name, readers)
        runs, moved = (block.count if block else 1) * self.micro_batches, _moved(pairs)
        forward, backward = runs * self._cached_move_costs(tensor_type, pairs)
        backward += _MOVE_US * moved
        adders = [end for reader, end in zip(readers, ends, strict=True) if reader.adds]
        if tensor_type.requires_grad and len(adders) > 1:
            # Readers that share a move add their gradients before it, the others after it.
            before = runs * self._cached_add_us(
                tensor_type, tuple(target for target, _ in pairs.demands)
            )
            after = runs * self._cached_add_us(tensor_type, pairs.sources)
            backward += moved * (after[:, None] - before)
            self.problem.option_costs.append(
                (source.variable, Account(BACKWARD), -after[source.classes])
            )
            self.problem.option_costs += [
                (end.variable, Account(BACKWARD), before[end.classes]) for end in adders
            ]
        costs = {
            Account(FORWARD, block.name if block else ""): forward,
            Account(BACKWARD): backward,
        }
        self.problem.edges.append(Edge(source, ends, costs))
        writers = tuple(end for reader, end in zip(readers, ends, strict=True) if reader.overwrites)
        if writers and len(pairs.sources) > 1:
            copies = np.array(
                [
                    [inf if placement != target else 0 for target, _ in pairs.demands]
                    for placement in pairs.sources
                ]
            )
            self.problem.edges.append(Edge(source, writers, {Account(BACKWARD): copies}))

    def _add_weight_edge(
        self, name: str, readers: list[_Consumer], buckets: _Buckets, uses: int
    ) -> None:
        """Charge a weight's collectives: its own bytes, and its bucket's latency once."""
        weight_type, (source, ends, pairs) = self.graph.types[name], self._edge_ends(name, readers)
        gradient_ratio = self.optimizer.gradient_bytes(weight_type) / max(weight_type.nbytes, 1)
        costs = {Account(ONCE): _MOVE_US * _moved(pairs)}
        needs: dict[int, NDArray[np.bool_]] = {}
        for (backward, kind, axis), sizes in _bytes_by_collective(
            self.mesh, weight_type, pairs
        ).items():
            last = kind == "all_reduce" and self.micro_batches > 1
            account = Account(GATHERS if not backward else SUMS if last else SCATTERS)
            runs = buckets.repeats * (1 if account.kind == SUMS else self.micro_batches)
            empty, full = (Collective(kind, axis, size) for size in (1, max(buckets.bytes, 2)))
            us_per_byte = (
                max(self._cached_collective_us(full) - self._cached_collective_us(empty), 0)
                / full.bytes
            )
            scale = gradient_ratio if backward else 1
            costs[account] = costs.get(account, 0) + runs * us_per_byte * sizes * scale
            if (account, kind, axis) not in buckets.fixed:
                buckets.fixed[account, kind, axis] = len(self.problem.fixed)
                self.problem.fixed.append((account, runs * self._cached_collective_us(empty)))
            needs[buckets.fixed[account, kind, axis]] = sizes > 0
        if uses == 1:  # rule out a placement where another is as small, and as quick to move
            size = np.broadcast_to(
                self._bytes(name, pairs.sources)[:, None], costs[Account(ONCE)].shape
            )
            counts = np.array([size, *costs.values(), *needs.values()])
            no_worse = (counts[:, :, None] <= counts[:, None]).all(0)
            earlier = np.tri(len(size), k=-1, dtype=bool).T[:, :, None]
            dominated = (no_worse & (earlier | ~np.swapaxes(no_worse, 0, 1))).any(0)
            dominated[self.options.starts[source.variable]] = False
            costs[Account(ONCE)][dominated] = inf
        self.problem.edges.append(Edge(source, ends, costs, needs))

    def _add_saved_copies(self, block: Block | None, name: str, readers: list[_Consumer]) -> None:
        """Charge a copy for each placement that a reader saves, unless one is there already."""
        if not (keepers := [reader for reader in readers if reader.keeps]):
            return
        account, count = (Account(KEPT, block.name), block.count) if block else (Account(KEPT), 1)
        copies: dict[Placement, int] = {}
        ends = [
            EdgeEnd(reader.variable, classes_of([target for target, _ in reader.demands], copies))
            for reader in keepers
        ]
        if name in self.resident:
            variable, placements = self.options.tensors[name]
            ends.append(EdgeEnd(variable, classes_of(placements, copies)))
            self._charge_bytes(name, account, -count)
        table = count * self._bytes(name, copies)[None]
        self.problem.edges.append(Edge(None, tuple(ends), {account: table}))

    def _move_costs(self, tensor_type: TensorType, pairs: PlacementPairs) -> Array:
        """Forward's time and backward's, for each pair of source and demand."""
        by_pair = [_collectives(self.mesh, tensor_type, *pair) for pair in product(*pairs)]
        self._prefetch(
            (), (collective for passes in by_pair for issued in passes for collective in issued)
        )
        times = np.array([[*map(self._collectives_us, passes)] for passes in by_pair], float)
        return times.T.reshape(2, *map(len, pairs))

    def _add_us(self, tensor_type: TensorType, placements: tuple[Placement, ...]) -> Array:
        """The time to add two gradients of this tensor, in each placement."""
        shards = (
            TensorType(self.mesh.local(tensor_type, placement).shape, tensor_type.dtype)
            for placement in placements
        )
        jobs = [job_of("torch.add", shard, shard) for shard in shards]
        self._prefetch(jobs, ())
        times = np.zeros(len(jobs))
        for index, job in enumerate(jobs):
            with suppress(CannotRun):  # the planner will say so, if it comes to that
                times[index] = self._op_us(job, Lane.OTHER)
        return times

    def _prefetch(self, jobs: Iterable[Job], issued: Iterable[Collective]) -> None:
        real = (collective for collective in set(issued) if collective.axis != MICRO)
        self.estimator.op_times.prefetch(jobs)
        self.cost_model.prefetch(
            (),
            sorted(
                (collective.kind, self.groups[collective.axis], collective.bytes)
                for collective in real
            ),
        )

    def _collectives_us(self, issued: Iterable[Collective]) -> float:
        return sum(
            self._cached_collective_us(collective)
            for collective in issued
            if collective.axis != MICRO
        )

    def _op_us(self, job: Job, lane: Lane) -> float:
        return float(self.factors[lane] * self.estimator.op(job, lane).time_us)

    def _collective_us(self, collective: Collective) -> float:
        kind, axis, size = collective
        cost = self.estimator.collective(kind, self.groups[axis], size)
        return float(communication_us(cost, self.constants))


def _collectives(
    mesh: Mesh, tensor_type: TensorType, source: Placement, demand: Demand
) -> tuple[Sequence[Collective], Sequence[Collective]]:
    """The collectives that meet a demand in forward, and return its gradient in backward."""
    target, gradient = demand
    forward = collectives(mesh, tensor_type, source, target)
    if not tensor_type.requires_grad:
        return forward, ()
    return forward, collectives(mesh, tensor_type, gradient, gradient_of(source))


def _bytes_by_collective(
    mesh: Mesh, tensor_type: TensorType, pairs: PlacementPairs
) -> dict[tuple[int, str, str], Array]:
    """The bytes that each pair moves: by pass, kind of collective and axis."""
    sizes: dict[tuple[int, str, str], Array] = defaultdict(lambda: np.zeros([*map(len, pairs)]))
    for index, pair in enumerate(product(*pairs)):
        for backward, issued in enumerate(_collectives(mesh, tensor_type, *pair)):
            for collective in (collective for collective in issued if collective.axis != MICRO):
                sizes[backward, collective.kind, collective.axis].flat[index] += collective.bytes
    return sizes


def _moved(pairs: PlacementPairs) -> Array:
    """1 for each pair whose demand needs a move, else 0."""
    return np.array(
        [
            [(source, gradient_of(source)) != demand for demand in pairs.demands]
            for source in pairs.sources
        ],
        float,
    )
