"""Run a sharded graph on real shards, in threads or on gloo ranks, against the whole graph."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import torch

from harness.graph.execute import execute
from harness.ops.call import leaves
from harness.ops.samples import sample, sample_operands
from harness.shard.placement import WHOLE, gradient_of
from harness.verify.channels import ProcessGroup
from harness.verify.comm import MeshComm
from harness.verify.interpreter import Interpreter
from harness.verify.ring import zigzag_axes_of


class ThreadChannel:
    """One rank's collectives along one axis, among threads."""

    def __init__(self, at, axis, size, board, barrier):
        self.at, self.size, self.index = at, size, at[axis]
        self.peers = [(*at[:axis], index, *at[axis + 1 :]) for index in range(size)]
        self.board, self.barrier = board, barrier

    def _everyones(self, tensor):
        self.board[self.at] = tensor
        self.barrier.wait()
        found = torch.stack([self.board[peer] for peer in self.peers])
        self.barrier.wait()
        return found

    def all_reduce(self, tensor, maximum=False):
        found = self._everyones(tensor)
        tensor.copy_(found.amax(0) if maximum else found.sum(0))

    def all_gather(self, whole, part):
        whole.copy_(self._everyones(part).flatten())

    def reduce_scatter(self, part, whole):
        part.copy_(self._everyones(whole).sum(0).chunk(self.size)[self.index])

    def all_to_all(self, received, sent):
        received.copy_(self._everyones(sent).chunk(self.size, 1)[self.index].flatten())


def gloo_links(mesh):
    channel = ProcessGroup()
    return MeshComm(mesh, (channel.index,), {0: channel})


def random_inputs(graph):
    """Valid for whichever op reads them first; indices that reach it through views stay small."""
    generator, found = torch.Generator().manual_seed(0), {}
    for seed, node in enumerate(graph.nodes):
        if not node.block and set(node.inputs) & {each.name for each in graph.inputs}:
            drawn = sample_operands(node.instance.call, "cpu", seed)
            found = dict(zip(node.inputs, drawn, strict=True)) | found
    return {
        each.name: [sample(each.type, generator) for _ in range(each.count)]
        if each.block
        else found.get(each.name, sample(each.type, generator))
        for each in graph.inputs
    }


def _each(inputs, change):
    return {
        name: [change(name, t) for t in value] if isinstance(value, list) else change(name, value)
        for name, value in inputs.items()
    }


def _gradients(outputs, weights, inputs):
    pairs = [
        (out, weight) for out, weight in zip(outputs, weights, strict=True) if out.requires_grad
    ]
    trained = [
        (name, each)
        for name in inputs
        for each in leaves(inputs[name], torch.Tensor)
        if each.requires_grad
    ]
    if not pairs:
        return []
    total = sum((out * weight).sum() for out, weight in pairs)
    found = torch.autograd.grad(total, [each for _, each in trained], materialize_grads=True)
    return [(name, gradient) for (name, _), gradient in zip(trained, found, strict=True)]


def whole_result(sharded, inputs):
    """The last op's outputs, the weights of a loss on them, and that loss's gradients."""
    values = execute(sharded.graph, _each(inputs, lambda _, each: each.clone()))
    outputs = [values[name] for name in sharded.graph.nodes[-1].outputs]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.rand(each.shape, generator=generator) for each in outputs]
    outputs = [
        out if kind.requires_grad else out.detach()
        for out, kind in zip(outputs, sharded.graph.nodes[-1].instance.outputs, strict=True)
    ]
    return outputs, weights, _gradients(outputs, weights, inputs)


def check_rank(sharded, inputs, expected, comm, tolerance=1e-4):
    """Assert that this rank's shards join to the whole result. Returns the collectives it ran."""
    at, whole = sharded.placements, (WHOLE,) * len(comm.coordinate)
    local = _each(
        inputs,
        lambda name, each: (
            comm.reshard(each.detach(), whole, at[name])
            .clone(memory_format=torch.contiguous_format)
            .requires_grad_(each.requires_grad)
        ),
    )
    comm.log.clear()
    values = Interpreter(sharded).forward(_each(local, lambda _, each: each.clone()), comm)
    for name in (name for instruction in sharded.instructions for name in instruction.outputs):
        assert values[name].shape == sharded.types[name].shape, name
    names = sharded.graph.nodes[-1].outputs
    weights = [
        comm.reshard(w, whole, gradient_of(at[n])) for n, w in zip(names, expected[1], strict=True)
    ]
    gradients = _gradients([values[name] for name in names], weights, local) if expected[2] else []
    found = [(name, values[name].detach()) for name in names] + gradients
    log = list(comm.log)
    joined = [comm.reshard(each.detach(), at[name], whole) for name, each in found]
    wanted = [*expected[0], *(gradient for _, gradient in expected[2])]
    for (name, _), actual, each in zip(found, joined, wanted, strict=True):
        scale = float(each.detach().double().abs().max()) if each.numel() else 0
        close = {"rtol": tolerance, "atol": tolerance * max(scale, 0.1)}
        torch.testing.assert_close(actual, each, **close, msg=lambda text, n=name: f"{n}: {text}")
    return log


def check_in_threads(sharded, tolerance=1e-4):
    inputs, sizes = random_inputs(sharded.graph), sharded.mesh.sizes
    expected, places = whole_result(sharded, inputs), list(product(*map(range, sizes)))
    board, barrier = {}, threading.Barrier(len(places), timeout=60)

    def rank(at):
        channels = {
            axis: ThreadChannel(at, axis, size, board, barrier) for axis, size in enumerate(sizes)
        }
        try:
            comm = MeshComm(sharded.mesh, at, channels, zigzag_axes=zigzag_axes_of(sharded))
            return check_rank(sharded, inputs, expected, comm, tolerance)
        except threading.BrokenBarrierError:
            return None  # another rank says why
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(places)) as pool:
        logs = list(pool.map(rank, places))
    assert None not in logs, "the ranks disagree on their collectives"
    return logs[0]


def placed(graph, shards):
    inputs = (replace(each, shard=shards.get(each.name, {})) for each in graph.inputs)
    return replace(graph, inputs=tuple(inputs), placed=True)


def single_shards(graph):
    """Each input split on each dimension in turn."""
    for each in graph.inputs:
        for dim, size in enumerate(each.type.shape):
            if size % 2 == 0:
                yield {each.name: {"a": dim}}
