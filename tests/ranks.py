"""Run a sharded graph on real shards, in threads or on gloo ranks, against the whole graph."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import torch
import torch.distributed as dist
import torch.nn.functional as F

from harness.graph.execute import execute
from harness.ops.call import leaves
from harness.ops.samples import sample, sample_operands
from harness.shard.placement import PARTIAL, WHOLE, changes, gradient_of
from harness.shard.sharded import Compute


class ThreadLinks:
    """One rank's collectives, among threads."""

    def __init__(self, at, sizes, board, barrier):
        self.at, self.sizes, self.board, self.barrier = at, sizes, board, barrier

    def all_gather(self, tensor, axis):
        self.board[self.at] = tensor
        self.barrier.wait()
        peers = ((*self.at[:axis], i, *self.at[axis + 1 :]) for i in range(self.sizes[axis]))
        found = [self.board[peer].clone() for peer in peers]
        self.barrier.wait()
        return found

    def all_reduce(self, tensor, axis):
        return torch.stack(self.all_gather(tensor, axis)).sum(0)


class GlooLinks:
    def __init__(self):
        self.at, self.sizes = (dist.get_rank(),), (dist.get_world_size(),)

    def all_gather(self, tensor, axis):
        found = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(self.sizes[0])]
        dist.all_gather(found, tensor.contiguous())
        return found

    def all_reduce(self, tensor, axis):
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total


def reshard(tensor, source, target, links, log=None):
    for change in changes(source, target):
        axis, before, after = change
        if change.kind and log is not None:
            log.append((change.kind, axis))
        if before == PARTIAL:
            tensor = links.all_reduce(tensor, axis)
        elif before >= 0:
            tensor = torch.cat(links.all_gather(tensor, axis), before)
        if after == PARTIAL:
            tensor = tensor * (links.at[axis] == 0)
        elif after >= 0:
            tensor = tensor.chunk(links.sizes[axis], after)[links.at[axis]]
    return tensor


class Passage(torch.autograd.Function):
    """One function forward and another backward."""

    @staticmethod
    def forward(ctx, tensor, forward, backward):
        ctx.way_back = backward
        return forward(tensor).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.way_back(gradient), None, None


def move(step, tensor, sharded, links, log):
    source, target = (sharded.placements[name] for name in (*step.inputs, *step.outputs))
    moved = Passage.apply(
        tensor,
        lambda value: reshard(value, source, target, links, log),
        lambda gradient: reshard(gradient, step.gradient, gradient_of(source), links, log),
    )
    # Views that follow were checked against the strides that the tensor had.
    kind = sharded.types[step.outputs[0]]
    order = sorted(range(kind.ndim), key=lambda dim: -kind.layout[dim])
    return moved.permute(order).contiguous().permute([order.index(d) for d in range(kind.ndim)])


def compute(step, tensors, links):
    call, labels = step.instance.call, step.instance.labels
    split = {axis: each.label for axis, each in enumerate(step.strategies) if each.label}
    swapping = [axis for axis, label in split.items() if label in labels.exchanges]

    def total(tensor, backward_too):
        for axis in swapping:

            def add(value, axis=axis):
                return links.all_reduce(value, axis)

            tensor = Passage.apply(tensor, add, add if backward_too else lambda value: value)
        return tensor

    def own(indices, size, axes):
        """Global indices as local ones, and which of them are this rank's."""
        first = 0
        for axis in axes:
            first = first * links.sizes[axis] + links.at[axis]
        local = indices - first * size
        return local.clamp(0, size - 1), (local >= 0) & (local < size)

    if call.op.rule == "embedding" and "v" in split.values():
        local, mine = own(tensors[0], len(tensors[1]), [a for a in split if split[a] == "v"])
        outputs = [F.embedding(local, tensors[1]) * mine[..., None]]
    elif swapping and call.op.rule == "class_loss":
        logits = tensors[0]
        local, mine = own(tensors[1], logits.shape[1], swapping)
        picked = logits.gather(1, local.unsqueeze(1)).squeeze(1) * mine
        losses = total(logits.exp().sum(1), False).log() - total(picked, False)
        reduction = call.get("reduction", "mean")
        outputs = [losses if reduction == "none" else getattr(losses, reduction)()]
    elif swapping:
        named = dict(zip(call.operand_names, tensors, strict=True))
        x = tensors[0].transpose(1, -1)
        rows = x.reshape(-1, x.shape[-1])
        count = total(torch.tensor(float(len(rows))), False)
        mean, square = total(torch.stack([rows.sum(0), rows.square().sum(0)]), True) / count
        normed = (x - mean) * (square - mean**2 + call.get("eps", 1e-5)).rsqrt()
        outputs = [(normed * named.get("weight", 1) + named.get("bias", 0)).transpose(1, -1)]
    else:
        outputs = list(leaves(call.run(tensors), torch.Tensor))
    for axis, label in split.items():
        if label in labels.averaged:
            outputs = [each / links.sizes[axis] for each in outputs]
    if "squeeze" in call.op.name:  # a shard of size one must stay
        return [outputs[0].view(step.instance.outputs[0].shape)]
    return outputs


def run_rank(sharded, inputs, links, log):
    values = dict(inputs)
    for segment in sharded.segments:
        block = segment.block
        for repeat in range(segment.count):
            if block:
                values[block.carry] = values[segment.output if repeat else segment.input]
                own = (each.name for each in sharded.graph.inputs if each.block is block)
                values |= {name: inputs[name][repeat] for name in own}
            for step in segment.steps:
                tensors = [values[name] for name in step.inputs]
                if isinstance(step, Compute):
                    outputs = compute(step, tensors, links)
                else:
                    outputs = [move(step, tensors[0], sharded, links, log)]
                for name, each in zip(step.outputs, outputs, strict=True):
                    assert each.shape == sharded.types[name].shape, name
                    values[name] = each
        if block:
            values[block.name] = values[segment.output]
    return values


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


def check_rank(sharded, inputs, expected, links, tolerance=1e-4):
    """Assert that this rank's shards join to the whole result. Returns the collectives it ran."""
    at, whole, log = sharded.placements, (WHOLE,) * len(links.sizes), []
    local = _each(
        inputs,
        lambda name, each: (
            reshard(each.detach(), whole, at[name], links)
            .clone(memory_format=torch.contiguous_format)
            .requires_grad_(each.requires_grad)
        ),
    )
    values = run_rank(sharded, _each(local, lambda _, each: each.clone()), links, log)
    names = sharded.graph.nodes[-1].outputs
    weights = [
        reshard(w, whole, gradient_of(at[n]), links)
        for n, w in zip(names, expected[1], strict=True)
    ]
    gradients = _gradients([values[name] for name in names], weights, local) if expected[2] else []
    found = [(name, values[name].detach()) for name in names] + gradients
    joined = [reshard(each, at[name], whole, links) for name, each in found]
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
        try:
            return check_rank(
                sharded, inputs, expected, ThreadLinks(at, sizes, board, barrier), tolerance
            )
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
