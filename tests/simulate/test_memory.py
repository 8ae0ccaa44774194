"""Predicted activations against the tensors that real torch keeps alive."""

import weakref
from itertools import groupby

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import harness
from harness.layout.layout import Layout
from harness.ops.call import leaves
from harness.program.programs import Programs
from harness.simulate.constants import MEMORY
from harness.simulate.memory import Memory, footprint
from ranks import random_inputs
from support import LLAMA_7B, small_llama, spec_of


def tensors_of(program, layout, stage=0):
    """Without the allocator's slack."""
    ranks = footprint(program, layout, layout.micro_batches(program.graph))
    return Memory(*(part[stage] for part in ranks.memory(dict.fromkeys(MEMORY, 0))))


class Tracker(TorchDispatchMode):
    def __init__(self, existing):
        super().__init__()
        self.known = {each.untyped_storage().data_ptr() for each in existing}
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in leaves(result, torch.Tensor):
            storage = each.untyped_storage()
            if (address := storage.data_ptr()) not in self.known and address not in self.live:
                self.live[address] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, address)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def forward(graph, inputs, recompute):
    """As a model's own code runs: a tensor is dropped once its last reader has run."""

    def run(nodes, values, output):
        last = {name: node for node in nodes for name in node.inputs}
        for node in nodes:
            result = node.instance.call.run([values[name] for name in node.inputs])
            values |= dict(zip(node.outputs, leaves(result, torch.Tensor), strict=True))
            del result
            for name in {name for name in node.inputs if last[name] is node}:
                del values[name]
        return values[output]

    before, layer, after = (list(nodes) for _, nodes in groupby(graph.nodes, lambda n: n.block))
    [block] = graph.blocks
    carry = [run(before, dict(inputs), block.input)]
    for repeat in range(block.count):
        own = {k: v[repeat] if isinstance(v, list) else v for k, v in inputs.items()}

        def one_layer(x, own=own):
            return run(layer, own | {block.carry: x}, block.output)

        carry.append(
            checkpoint(one_layer, carry.pop(), use_reentrant=False)
            if recompute
            else one_layer(carry.pop())
        )
    return run(after, inputs | {block.name: carry.pop()}, after[-1].outputs[0])


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ({}, "fp32"),
        ({"vocab": 4096}, "fp32"),
        ({"kv_heads": 1, "ffn": 512, "vocab": 16}, "fp32"),
        ({}, "bf16"),
    ],
)
def test_activations_match_real_training(sizes, dtype, recompute):
    spec = spec_of(**small_llama(sizes, {"seq": 64, "global_batch": 4, "dtype": dtype}))
    graph, layout = harness.build_graph(spec), Layout(micro_batch=4, recompute=recompute)
    program = Programs(spec, graph, gpu=False).get(layout)
    memory = tensors_of(program, layout)

    inputs = random_inputs(graph)
    tensors = list(leaves(inputs, torch.Tensor))
    for each in tensors:
        each.grad = torch.zeros_like(each) if each.requires_grad else None
    with Tracker([*tensors, *(each.grad for each in tensors if each.requires_grad)]) as tracker:
        loss = forward(graph, inputs, recompute == "full")
        kept = sum(tracker.live.values())
        loss.backward()
    # Every layer is charged for its output, though the last one's may be saved only as a copy.
    carry = program.sharded.types[graph.blocks[0].carry].nbytes
    assert memory.activations == pytest.approx(kept, abs=0.01 * kept + carry * (dtype == "bf16"))
    assert memory.activations + memory.temporaries == pytest.approx(tracker.peak, rel=0.05)


@pytest.fixture(scope="module")
def memory_of():
    spec = harness.load_spec(LLAMA_7B)
    programs = Programs(spec, harness.build_graph(spec), gpu=True)

    def memory_of(stage=0, **settings):
        return tensors_of(programs.get(layout := Layout(**settings)), layout, stage)

    return memory_of


@pytest.mark.parametrize(
    ("zero", "per_parameter"), [(0, 16), (1, 4 + 12 / 64), (2, 2 + 14 / 64), (3, 16 / 64)]
)
def test_states_match_the_zero_paper(memory_of, zero, per_parameter):
    assert sum(memory_of(dp=64, zero=zero)[:3]) == pytest.approx(6_738_415_616 * per_parameter)


def test_norm_weights_are_whole_on_every_tensor_parallel_rank(memory_of):
    norms = 65 * 4096
    assert sum(memory_of(tp=8)[:3]) == 16 * ((6_738_415_616 - norms) / 8 + norms)


def test_sequence_parallelism_divides_what_the_norms_save(memory_of):
    saving = memory_of(tp=8).activations - memory_of(tp=8, sp=True).activations
    assert saving == 65 * 4096 * (2 * 4096 + 4) * 7 / 8


def test_recompute_keeps_less(memory_of):
    none, selective, full = (
        memory_of(pp=4, stage=1, recompute=mode).activations
        for mode in ("none", "selective", "full")
    )
    in_flight, layers, tokens = 3, 8, 4096
    assert full == in_flight * layers * tokens * 4096 * 2
    # Selective adds what q, k, v, attention, o, gate and up give, and attention's row statistics.
    assert selective - full == in_flight * layers * tokens * (2 * (5 * 4096 + 2 * 11008) + 4 * 32)
    assert selective < 0.7 * none
