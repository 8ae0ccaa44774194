"""The fusion pass: what it joins, what it leaves, and whether its fused ops tell the truth."""

import os
import pickle
import random
import re
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import harness
from harness.graph.execute import execute
from harness.graph.fusion import PATTERNS, check_call, check_calls_interpreted, example_calls, fuse
from harness.graph.fusion.composition import fusable
from harness.graph.fusion.regions import MOST_SAVED
from harness.graph.graph import DATA, SEQUENCE, TENSOR
from harness.ops.infer import infer
from harness.ops.kinds import workload
from harness.ops.registry import builtin
from harness.ops.samples import sample_operands
from harness.shard.placement import Mesh
from harness.shard.propagate import propagate
from harness_kernels.check import available
from harness_kernels.generated import name_of
from op_cases import NAMES, cases_of
from ranks import check_in_threads, placed, random_inputs, single_shards
from support import ROOT, graph_of, one_op, op, spec_of, tensor

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
needs_triton = pytest.mark.skipif(not available(), reason="needs Triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
X = tensor(4, 6, 8)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_KERNELS_CACHE", str(tmp_path))


def family(name, dtype="fp32", **sizes):
    model = {"family": name, "layers": 2, "hidden": 64, "heads": 4, "vocab": 128} | sizes
    train = {"seq": 16, "global_batch": 4, "dtype": dtype}
    return harness.build_graph(spec_of(model=model, train=train))


def written(text, **inputs):
    """A graph from `name = op input ...` with ";" between them. Its inputs are X by default."""
    ops, made = [], set()
    for step in text.split(";"):
        name, _, function, *words = step.split()
        values = [word if word[0].isalpha() else eval(word) for word in words]
        for value in values:
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, str) and each.partition(".")[0] not in made:
                    inputs.setdefault(each, X)
        ops.append(op(name, function if "." in function else f"torch.{function}", *values))
        made.add(name)
    return graph_of(inputs, *ops)


def fused_nodes(graph):
    return [node for node in fuse(graph).nodes if node.replaces]


def with_kernels(graph):
    """The fused graph, with each fused op running its Triton kernel."""

    def swapped(node):
        call = node.instance.call
        call = replace(call, op=replace(call.op, function=call.op.kernel()))
        return replace(node, instance=replace(node.instance, call=call))

    return replace(graph, nodes=tuple(swapped(n) if n.replaces else n for n in graph.nodes))


def results(graph, inputs, names):
    torch.manual_seed(0)
    copies = {
        name: [x.clone() for x in each] if isinstance(each, list) else each.clone()
        for name, each in inputs.items()
    }
    values = execute(graph, copies)
    loss = sum(values[name].square().sum() for name in names)
    flat = [x for each in inputs.values() for x in (each if isinstance(each, list) else [each])]
    trained = [each for each in flat if each.requires_grad]
    grads = torch.autograd.grad(loss, trained, materialize_grads=True) if loss.requires_grad else ()
    return [values[name] for name in names], grads


def assert_same_results(graph, kernels=True):
    fused, inputs = fuse(graph), random_inputs(graph)
    read = {name for node in graph.nodes for name in node.inputs}
    last = [n for n in graph.nodes if not n.block and read.isdisjoint(n.outputs)]
    names = [name for node in last for name in node.outputs]
    want = results(graph, inputs, names)
    torch.testing.assert_close(results(fused, inputs, names), want)
    if kernels and available() and DEVICE == "cpu":
        got = results(with_kernels(fused), inputs, names)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=5e-3)
        assert [x.stride() for x in got[0]] == [x.stride() for x in want[0]]


ROPE = (
    "h = transpose x 1 2; d = mul h cos; s = chunk h 2 -1; n = neg s.1; c = cat ['n','s.0'] -1;"
    "m = mul c sin; o = add d m"
)
TABLES = {"x": tensor(2, 6, 4, 8)} | dict.fromkeys(
    ["cos", "sin"], tensor(6, 8, requires_grad=False)
)
VECTORS = {"w": tensor(8), "v": tensor(8)}
LABELS = {"w": tensor(10, 8), "t": tensor(4, 6, dtype="int64")}
LOSS = "z = F.linear x w; r = Tensor.view z -1 10; f = Tensor.view t -1; l = F.cross_entropy r f"

# A graph, its inputs that are not X, and its fused nodes: the pattern, if any, and the members.
GRAPHS = {
    "a chain": ("a = exp x; b = mul a y; c = tanh b", {}, ["a b c"]),
    "one op": ("a = transpose x 0 1; b = exp a", {}, []),
    "only views": ("a = transpose x 0 1; b = chunk a 2; c = unsqueeze b.0 0", {}, []),
    "a diamond": ("a = exp x; b = sin a; c = cos a; d = mul b c", {}, ["a b c d"]),
    "two results": ("a = add x y; b = sin a; c = cumsum a 0; d = cumsum b 0", {}, ["a b"]),
    "no cycle": ("a = exp x; b = cumsum a 0; c = mul a b; d = neg c", {}, ["c d"]),
    "past a reader": ("a = exp x; b = cumsum a 0; c = sin a; d = cumsum c 0", {}, ["a c"]),
    "past a late input": ("a = exp x; b = cumsum y 0; c = mul a b", {}, ["a c"]),
    "halves": ("a = chunk x 2 -1; b = relu a.0; c = mul b a.1", {}, ["a b c"]),
    "one half": ("a = chunk x 2 -1; b = relu a.0; c = exp b; d = cumsum a.1 0", {}, ["b c"]),
    "overlapping": ("a = narrow x 1 0 5; b = narrow x 1 1 5; c = sub a b; d = abs c", {}, ["c d"]),
    "a slice ends it": ("a = exp x; b = sin a; c = narrow b 1 0 5; d = neg c", {}, ["a b"]),
    "a view in and out": (
        "a = Tensor.view x 4 48; b = sin a; c = exp b; d = Tensor.view c 4 2 -1",
        {},
        ["a b c d"],
    ),
    "split after": ("a = exp x; b = sin a; c = chunk b 2 -1; d = cumsum c.0 0", {}, ["a b"]),
    "a copy": ("a = exp x; b = permute a [0,2,1]; c = reshape b [4,48]", {}, ["a b c"]),
    "squeezed": ("a = squeeze s; b = exp a; c = mul b x", {"s": tensor(4, 1, 6, 8)}, ["a b c"]),
    "a small result": (
        "a = exp w; b = sin x; c = mul b a; d = cumsum a 0",
        {"w": tensor(8)},
        ["b c"],
    ),
    "a mask": ("a = gt x 0; b = where a x y; c = Tensor.int a", {}, ["a b c"]),
    "domains": ("a = sub 1 x; b = log a; c = acosh y; d = mul b c", {}, ["a b c d"]),
    "in place, unseen": ("a = add x y; b = relu_ a; c = cumsum b 0", {}, ["a b"]),
    "in place, seen": ("a = add x y; b = neg a; c = Tensor.mul_ a 2; d = add b a", {}, []),
    "in place, through a view": (
        "a = neg x; b = neg a; v = transpose b 0 1; e = neg b; c = Tensor.mul_ v 2; d = add e b",
        {},
        ["a b"],
    ),
    "swiglu": ("a = F.silu x; b = mul y a", {}, ["swiglu: a b"]),
    "swiglu yields": ("a = F.silu x; b = mul y a; c = neg b", {}, ["a b c"]),
    "swiglu, broadcast": ("a = F.silu x; b = mul a w", {"w": tensor(8)}, ["a b"]),
    "bias_gelu": ("a = add w x; b = F.gelu a", {"w": tensor(8)}, ["bias_gelu: a b"]),
    "add_rms_norm": (
        "a = add x y; b = F.rms_norm a [8] w; c = cumsum a 0",
        {"w": tensor(8)},
        ["add_rms_norm: a b"],
    ),
    "add_layer_norm": (
        "a = add x y; b = F.layer_norm a [8] w v 0.1",
        VECTORS,
        ["add_layer_norm: a b"],
    ),
    "a scaled sum": ("a = add x 2 y; b = F.rms_norm a [8] w", {"w": tensor(8)}, []),
    "a norm yields": ("n = neg x; a = add n y; b = F.layer_norm a [8] w v", VECTORS, ["n a"]),
    "rope": (ROPE, TABLES, ["rope: h d s n c m o"]),
    "rope, trained": (ROPE, TABLES | {"cos": tensor(6, 8)}, ["h d s n c m o"]),
    "softmax": ("a = softmax x 1", {}, ["softmax: a"]),
    "cross_entropy": (LOSS, LABELS, ["cross_entropy: r f l"]),
    "logits that are read": (f"{LOSS}; s = square z", LABELS, []),
    "logits that are saved": (
        LOSS.replace("z = F.linear x w", "y = F.linear x w; z = tanh y"),
        LABELS,
        [],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_what_is_fused_and_that_it_gives_the_same(name):
    text, inputs, expected = GRAPHS[name]
    graph = written(text, **inputs)
    found = [
        f"{node.kernel_name}: " * (node.kernel_name in PATTERNS) + " ".join(node.replaces)
        for node in fused_nodes(graph)
    ]
    assert found == expected
    if name != "domains":  # the graph's own random inputs are outside them
        assert_same_results(graph)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize(
    ("args", "fused"),
    [
        ({"label_smoothing": 0.0, "reduction": "sum"}, True),
        ({"label_smoothing": 0.1}, False),
        ({"size_average": False}, False),
        ({"reduce": False}, False),
    ],
)
def test_a_loss_is_fused_only_with_settings_that_the_kernel_has(args, fused):
    inputs = {"x": tensor(6, 11), "t": tensor(6, dtype="int64")}
    graph = graph_of(inputs, op("loss", "F.cross_entropy", "x", "t", **args))
    assert bool(fused_nodes(graph)) == fused
    assert_same_results(graph)


@pytest.mark.parametrize("name", [name for name, case in GRAPHS.items() if case[2]])
def test_a_fused_instance_is_true_at_any_size(name):
    text, inputs, _ = GRAPHS[name]
    for node in fused_nodes(written(text, **inputs)):
        whole = node.instance
        assert node.op == whole.call.op.name
        for instance in (whole, whole.resized(dict.fromkeys(whole.units, 1))):
            call = pickle.loads(pickle.dumps(instance.call))
            outputs = call.run(sample_operands(call, "cpu"))
            outputs = outputs if isinstance(outputs, tuple) else [outputs]
            assert [x.shape for x in outputs] == [each.shape for each in instance.outputs]
            assert all(each.isfinite().all() for each in outputs)
            assert infer(call).outputs == instance.outputs
            if available():
                assert (result := check_call(call, DEVICE)).passed, result


@pytest.mark.parametrize("name", [name for name, case in GRAPHS.items() if case[2]])
def test_sharding_needs_no_more_collectives_and_gives_the_same(name):
    text, inputs, _ = GRAPHS[name]
    graph = written(text, **inputs)
    for shards in single_shards(graph):
        eager = placed(graph, shards)
        sharded = [propagate(each, Mesh(("a",), (2,))) for each in (eager, fuse(eager))]
        assert collectives(sharded[1]) <= collectives(sharded[0]), shards
        if name != "domains" and "x" in shards and "in place" not in name:
            check_in_threads(sharded[1])


def collectives(sharded):
    return sum(len(step.forward + step.backward) for step in sharded.instructions)


def test_a_region_ends_where_it_would_gather_or_reduce_twice():
    graph = written("a = add x y; b = exp a; c = reshape b [24,8]; d = neg c")
    assert [n.replaces for n in fused_nodes(graph)] == [("a", "b", "c", "d")]
    both = placed(graph, {"x": {"a": 1}, "y": {"a": 1}})
    assert [n.replaces for n in fused_nodes(both)] == [("a", "b")]

    weights = dict.fromkeys("vw", tensor(8, 8))
    graph = written(
        "p = F.linear x v; q = F.linear x w; s = add p q; t = add s y; u = exp t", **weights
    )
    by_rows = placed(graph, {"v": {"a": 1}, "w": {"a": 1}})
    assert [n.replaces for n in fused_nodes(by_rows)] == [("t", "u")]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph(seed):
    pick, names, steps = random.Random(seed), ["x", "y"], []
    forms = ["tanh {}", "sin {}", "mul {} {}", "add {} {}", "cumsum {} 0", "transpose {} 0 1"]
    forms += ["Tensor.contiguous {}", "add {} w", "reshape {} [4,4,6]", "F.silu {}"]
    for number in range(14):
        steps.append(f"n{number} = " + pick.choice(forms).format(*pick.choices(names[-4:], k=2)))
        names.append(f"n{number}")
    graph = written(";".join(steps), x=tensor(4, 4, 6), y=tensor(4, 4, 6), w=tensor(6))
    assert_same_results(graph)
    kernels = sorted({node.kernel_name for node in fused_nodes(graph)})[::2]
    some = fuse(graph, kernels)
    assert [n for n in some.nodes if n.replaces] == [
        node for node in fused_nodes(graph) if node.kernel_name in kernels
    ]
    execute(some, random_inputs(graph))


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("llama", "rope rope add_rms_norm swiglu cross_entropy"),
        ("gpt", "add_dropout dropout_add bias_gelu dropout_add cross_entropy"),
    ],
)
def test_a_transformer_leaves_no_fusable_neighbours(name, kernels):
    graph = family(name, "bf16")
    fused = fuse(graph)
    found = [re.sub("_[0-9a-f]{8}$", "", n.kernel_name) for n in fused.nodes if n.replaces]
    assert found == kernels.split()

    # Through any views, the work that feeds a fusable op is in its kernel or is not fusable. The
    # one exception is a residual sum that an op between the two has to read.
    home = {member: node for node in fused.nodes for member in node.replaces or [node.name]}
    sources = {}
    for node in graph.nodes:
        feeding = {each for name in node.inputs for each in sources.get(name, ())}
        if node.instance.is_view:
            sources |= dict.fromkeys(node.outputs, feeding)
        elif fusable(node.instance):
            apart = {each for each in feeding if home[each] is not home[node.name]}
            assert apart <= ({"layers.attended"} if node.name == "layers.output" else set())
            sources |= dict.fromkeys(node.outputs, frozenset([node.name]))


@pytest.mark.parametrize("name", ["llama", "gpt"])
def test_a_transformer_runs_and_shards_as_before(name):
    graph = family(name)
    assert_same_results(graph, kernels=name == "llama")  # a kernel draws other random numbers
    for on_tp in ((TENSOR,), (TENSOR, SEQUENCE)):
        mesh = Mesh(("dp", "tp"), (2, 2), ((DATA,), on_tp))
        eager, fused = (propagate(each, mesh) for each in (graph, fuse(graph)))
        assert collectives(fused) <= collectives(eager)
        loss = [each.computes[-1].forward for each in (eager, fused)]
        assert loss[0] == loss[1] != ()


def test_rope_splits_only_between_heads():
    assert sorted(fused_nodes(family("llama", heads=2))[0].instance.units.values()) == [2, 4, 16]


def test_a_kernel_is_named_for_its_computation_alone():
    def call(text, *shape):
        [node] = fused_nodes(written(text, x=tensor(*shape)))
        return node.instance.call

    halves = "v = Tensor.view x {} -1; s = split v {} 1; a = exp s.0; b = mul a s.1"
    small, large = call(halves.format(2, 4), 16), call(halves.format(1, 32), 64)
    assert small.op.name == large.op.name
    assert small.signature != large.signature
    others = [
        "b = mul a 2",
        "b = mul a 3",
        "b = mul a x",
        "b = mul a a",
        "b = div a x",
        "b = div x a",
    ]
    assert len({call(f"a = exp x; {each}", 8).op.name for each in others}) == len(others)

    source = "from harness.graph.fusion import example_calls; print(*example_calls())"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    child = subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True)
    assert child.stdout.strip() == " ".join(map(str, example_calls())), child.stderr


def test_work_is_the_least_bytes():
    [node] = fused_nodes(written("a = F.dropout x; b = add a y"))
    size = node.instance.outputs[0].nbytes
    assert [workload(node.instance, backward).bytes for backward in (False, True)] == [
        3 * size,
        2 * size,
    ]
    assert node.instance.call.op.random
    assert node.instance.saved(gpu=True).tensors == ()
    [node] = fused_nodes(written("a = add x y; b = add a z"))
    assert workload(node.instance, backward=True).bytes == 0


def test_a_region_stays_inside_its_block():
    block = {"name": "layers", "count": 3, "input": "a", "output": "c"}
    block["ops"] = [op("b", "torch.sin", "a"), op("c", "torch.add", "b", "a")]
    ops = [op("a", "torch.tanh", "x"), op("d", "torch.neg", "layers")]
    graph = harness.build_graph(spec_of(model={"inputs": {"x": X}, "ops": ops, "blocks": [block]}))
    assert [node.replaces for node in fused_nodes(graph)] == [("layers.b", "layers.c")]
    assert_same_results(graph)


def test_a_long_chain_is_cut_into_regions_of_bounded_size():
    graph = written("a = sin x; b = sin a")
    node, kind = graph.nodes[1], graph.types["b"]
    names = ["x", *map(str, range(20_000))]
    links = pairwise(names)
    nodes = tuple(replace(node, name=b, inputs=(a,), outputs=(b,)) for a, b in links)
    fused = fuse(replace(graph, nodes=nodes, types=dict.fromkeys(names, kind)))
    assert len(fused.nodes) == -(-20_000 // MOST_SAVED)
    assert len({id(node.instance) for node in fused.nodes}) == 2  # the last is shorter


def test_a_composition_is_traced_whole_by_torch_compile():
    for name in ("a view in and out", "rope", "rope, trained", "cross_entropy"):
        [node] = fused_nodes(written(GRAPHS[name][0], **GRAPHS[name][1]))
        call = node.instance.call
        args, _ = call.fill(sample_operands(call, "cpu"))
        compiled = torch.compile(call.op.function, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(*args), call.op.function(*args))


@needs_triton
def test_calls_are_checked_in_one_interpreter():
    graph = family("gpt", "bf16", hidden=4096, heads=32)
    calls = [node.instance.call for node in fused_nodes(graph)] + example_calls()
    broken = replace(calls[0], op=replace(calls[0].op, name="fused.broken", kernel=None))
    *checks, failed = check_calls_interpreted([*calls, broken])
    assert [(each.kernel, each.passed) for each in checks] == [
        (call.op.kernel_name, True) for call in calls
    ]
    assert (failed.kernel, failed.passed) == ("broken", False)
    [late] = check_calls_interpreted(calls[:1], timeout_s=0.01)
    assert not late.passed
    assert "did not finish" in late.detail


def documented(heading):
    text = (ROOT / "docs" / "fusion.md").read_text(encoding="utf-8")
    return set(re.findall(r"`(\w+)`", text.partition(heading)[2].partition("\n\n")[0]))


@needs_triton
def test_every_op_of_the_registry_is_fused_and_right_or_is_listed(monkeypatch):
    """Each op between two others. The docs name those that end a region, and the shim's users."""
    from harness_kernels.generated import _libdevice

    shimmed, ends, seen, calls = set(), set(), set(), []
    look_up = _libdevice._TorchLibdevice.__getattr__
    spy = lambda self, name: calls.append(name) or look_up(self, name)  # noqa: E731
    monkeypatch.setattr(_libdevice._TorchLibdevice, "__getattr__", spy)
    for name in NAMES:
        entry = builtin().op(name)
        function = name_of(entry.function)
        if entry.category not in ("elementwise", "broadcast", "reshape") or name != entry.name:
            continue
        if entry.in_place or entry.factory or function in seen:
            continue
        seen.add(function)
        inputs, args = next(cases_of(name))
        model = one_op(name, *inputs, **args)
        alone = graph_of(model["inputs"], *model["ops"]).nodes[0]
        if not fusable(alone.instance):
            ends.add(function)
            continue
        more = op("a", "torch.mul", alone.outputs[0], 2), op("b", "torch.add", "a", 1)
        [node] = fused_nodes(graph_of(model["inputs"], *model["ops"], *more))
        assert "out" in node.replaces or entry.category == "reshape", name
        calls.clear()
        assert (result := check_call(node.instance.call, DEVICE)).passed, (name, result)
        shimmed |= {function} if calls else set()
    assert ends == documented("These end a region too")
    assert DEVICE == "cuda" or shimmed == documented("checked only through that stand-in, forward")
