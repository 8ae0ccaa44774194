"""Every op's sharding rule, computed on real shards against the whole result and its gradients."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.layout.layout import Layout
from harness.layout.mesh import shard
from harness.ops.registry import builtin
from harness.shard.placement import PARTIAL, WHOLE, Mesh, changes
from harness.shard.propagate import propagate
from harness.verify.comm import volumes
from op_cases import NAMES, cases_of
from ranks import check_in_threads, placed, single_shards
from support import ROOT, graph_of, one_op, op, small_llama, spec_of, tensor

PAIR = Mesh(("a",), (2,))


def _rules():
    """One name for each function; its other spellings and its in-place forms share the entry."""
    found = {}
    for name in NAMES:
        entry = builtin().op(name)
        if not (entry.in_place or entry.factory or entry.random or name == "Tensor.cuda"):
            found.setdefault((name.rpartition(".")[2], entry.params), name)
    return [*found.values(), "Tensor.add_", "Tensor.relu_", "Tensor.masked_fill_"]


def tolerance(graph):
    return 3e-2 if any(each.type.dtype == torch.bfloat16 for each in graph.inputs) else 1e-4


@pytest.mark.parametrize("name", _rules())
def test_shards_join_to_the_whole(name):
    for inputs, args in cases_of(name):
        model = one_op(name, *inputs, **args)
        graph = graph_of(model["inputs"], *model["ops"])
        for shards in single_shards(graph):
            check_in_threads(propagate(placed(graph, shards), PAIR), tolerance(graph))


@pytest.mark.parametrize("name", [name for name in _rules() if builtin().op(name).linear])
def test_a_partial_sum_passes_only_where_it_may(name):
    passed = 0
    for inputs, args in cases_of(name):
        model = one_op(name, *inputs, **args)
        floats = [key for key, each in model["inputs"].items() if each["dtype"].startswith("fp")]
        for chosen in [[key] for key in floats] + [floats] * (len(floats) > 1):
            tensors, sums = dict(model["inputs"]), []
            for key in chosen:  # a sum over a sharded dimension is partial
                kind = tensors.pop(key)
                tensors[f"{key}s"] = tensor(2, *kind["shape"], dtype=kind["dtype"], shard={"a": 0})
                sums.append(op(key, "torch.sum", f"{key}s", 0))
            sharded = propagate(graph_of(tensors, *sums, *model["ops"]), PAIR)
            check_in_threads(sharded, 3e-2 if name.endswith(("half", "bfloat16")) else 1e-3)
            passed += sharded.placements[sharded.graph.nodes[-1].outputs[0]] == (PARTIAL,)
    assert passed or name.startswith("nn."), "a linear op keeps a partial sum, unless it has a bias"


@pytest.mark.parametrize("name", ["F.dropout", "F.alpha_dropout", "F.rrelu", "F.gumbel_softmax"])
def test_replicas_of_a_random_op_need_one_seed(name):
    args = {} if "gumbel" in name else {"training": True}
    graph = graph_of({"x": tensor(4, 6, shard={"a": 0})}, op("y", name, "x", **args))
    [instruction] = propagate(graph, Mesh(("a", "b"), (2, 2))).instructions
    assert (instruction.same_seed, instruction.instance.outputs[0].shape) == (("b",), (2, 6))


@pytest.mark.parametrize(
    ("name", "shape", "splittable"),
    [
        ("F.feature_alpha_dropout", (4, 4, 4, 4), [0, 1]),
        ("F.dropout2d", (4, 4, 4, 4), [0, 1]),
        ("F.dropout1d", (4, 4), [0]),
    ],
)
def test_channel_dropout_keeps_each_channel_whole(name, shape, splittable):
    graph = graph_of({"x": tensor(*shape)}, op("y", name, "x", training=True))
    kept = [
        dim
        for dim in range(len(shape))
        if propagate(placed(graph, {"x": {"a": dim}}), PAIR).placements["y"] == (dim,)
    ]
    torch.manual_seed(0)
    draws = torch.stack([graph.nodes[0].instance.call.run([torch.ones(shape)]) for _ in range(20)])
    varies = [dim for dim in range(len(shape)) if draws.diff(dim=dim + 1).any()]
    assert kept == varies == splittable


CHAINS = [
    [op("y", "torch.matmul", "x", "w"), op("z", "torch.add", "y", "x"), op("r", "F.gelu", "z")],
    [
        op("y", "Tensor.view", "x", [4, 2, 8]),
        op("z", "F.softmax", "y", 1),
        op("r", "torch.sum", "z"),
    ],
    [
        op("y", "torch.transpose", "x", 0, 1),
        op("z", "torch.mul", "y", "w"),
        op("r", "torch.mean", "z", 0),
    ],
    [op("y", "F.linear", "x", "w"), op("z", "torch.reshape", "y", [-1]), op("r", "torch.neg", "z")],
]
DIMS = st.fixed_dictionaries({}, optional=dict.fromkeys("abc", st.integers(0, 1)))


@settings(max_examples=60)
@given(st.sampled_from(CHAINS), DIMS, DIMS)
def test_any_placement_on_three_axes(ops, x, w):
    graph = placed(graph_of({"x": tensor(8, 8), "w": tensor(8, 8)}, *ops), {"x": x, "w": w})
    check_in_threads(propagate(graph, Mesh(("a", "b", "c"), (2, 2, 2))))


def test_every_change_of_placement_ends_where_it_should():
    for source, target in product(product((WHOLE, PARTIAL, 0, 1), repeat=3), repeat=2):
        now = list(source)
        for axis, before, after in changes(source, target):
            assert now[axis] == before
            now[axis] = after
        assert tuple(now) == target


@pytest.mark.parametrize(
    ("layout", "in_a_layer"),
    [
        # Megatron-LM's counts: two all-reduces each way, or twice as many halves of them.
        (Layout(tp=2, micro_batch=4), ["all_reduce"] * 4),
        (Layout(tp=2, sp=True, micro_batch=4), ["all_gather"] * 4 + ["reduce_scatter"] * 4),
        (Layout(dp=2, tp=2, sp=True, micro_batch=2), ["all_gather"] * 4 + ["reduce_scatter"] * 4),
        (Layout(dp=2, micro_batch=2), []),
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_llama_in_shards(layout, in_a_layer, tied):
    sizes = {
        "layers": 2,
        "hidden": 16,
        "kv_heads": 2,
        "ffn": 8,
        "vocab": 6,
        "tied_embeddings": tied,
    }
    spec = spec_of(**small_llama(sizes, {"seq": 4, "global_batch": 4}))
    sharded = shard(spec, harness.build_graph(spec), layout)
    ran = check_in_threads(sharded, 2e-3)
    listed = [
        each
        for segment in sharded.segments
        for instruction in segment.instructions * segment.count
        for each in instruction.forward + instruction.backward
    ]
    assert volumes(ran) == volumes(listed)
    weights = {each.name for each in sharded.graph.parameters}
    [layer] = [segment for segment in sharded.segments if segment.block]
    moves = [
        instruction for instruction in layer.instructions if instruction.inputs[0] not in weights
    ]
    assert (
        sorted(c.kind for instruction in moves for c in instruction.forward + instruction.backward)
        == in_a_layer
    )


def test_each_category_on_two_gloo_ranks(tmp_path):
    paths = os.pathsep.join(map(str, (ROOT / "tests", ROOT)))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    script = ROOT / "tests" / "shard" / "gloo_rank.py"
    ranks = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        words = [sys.executable, script, str(rank), tmp_path / "store"]
        ranks.append(
            subprocess.Popen(words, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True)
        )
    try:
        printed = [each.communicate(timeout=300)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0]
    assert set(printed[0].splitlines()) >= set(builtin().rules) - {"optimizer"}
