import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import harness
from harness import InputError, build_graph, load_spec
from harness.graph import importer
from harness.graph.execute import execute, weights_from
from harness.graph.graph import DATA
from harness.measure.job import jobs_of
from harness.ops.call import leaves
from harness.ops.samples import sample_operands
from harness.shard.placement import Mesh
from harness.shard.propagate import propagate
from harness.spec.code import load_object

FILE = Path(__file__).with_name("imported_models.py")
MODELS = runpy.run_path(str(FILE))
X = {"x": "shape = [6, 5, 8]"}
IDS = 'shape = [6, 7], dtype = "int64"'
HUGGING_FACE = {
    "vit": {"pixel_values": "shape = [6, 3, 32, 32]", "labels": 'shape = [6], dtype = "int64"'},
    "t5": {"input_ids": IDS, "attention_mask": IDS, "labels": 'shape = [6, 5], dtype = "int64"'},
    "llama": {"labels": IDS, "input_ids": IDS},
}
INPUTS = HUGGING_FACE | {
    "convnet": {"images": "shape = [6, 3, 8, 8]"},
    "Tied": {"ids": IDS},
    **dict.fromkeys(("mlp", "encoder", "regions", "writes", "pieces", "einsum", "unknown"), X),
    **dict.fromkeys(("needs_values", "Stack", "tapped"), X),
}


def spec_of(model, inputs=None, more='[train]\ndtype = "fp32"', path="spec.toml"):
    tensors = "".join(f"{name} = {{ {text} }}\n" for name, text in (inputs or {}).items())
    Path(path).write_text(f"[model]\n{model}\n[model.inputs]\n{tensors}{more}\n")
    return load_spec(path, trust_code=True)


def factory(name):
    return f"module = '{FILE}:{name}'"


_GRAPHS = {}


def graph_of(name):
    if name in HUGGING_FACE:
        pytest.importorskip("transformers")
    if name not in _GRAPHS:
        _GRAPHS[name] = build_graph(spec_of(factory(name), INPUTS[name]))
    return _GRAPHS[name]


def values_for(graph, module):
    """The module's own weights, under the graph's names, and random data."""

    values = weights_from(graph, module)
    for tensor in graph.inputs:
        if tensor.usage != "data" or tensor.formula:
            continue
        if tensor.type.dtype.is_floating_point:
            values[tensor.name] = torch.randn(
                tensor.type.shape, requires_grad=tensor.type.requires_grad
            )
        else:  # no token is T5's padding, whose embedding has no gradient in the model alone
            low, high = (0, 2) if "mask" in tensor.name else (1, 5)
            values[tensor.name] = torch.randint(low, high, tensor.type.shape)
    return values


def result_of(graph, values):
    last = graph.nodes[-1]
    return execute(graph, values)[last.outputs[0]]


def run_once(instance):
    for job in jobs_of(instance):
        job.trial("cpu").once()


def forward(name, module, values):
    data = {key: values[key] for key in INPUTS[name]}
    if name in HUGGING_FACE:
        return module(**data, use_cache=False).loss if name != "vit" else module(**data).loss
    result = module(*data.values())
    return getattr(result, "value", result)


@pytest.mark.parametrize("name", INPUTS)
def test_graph_computes_what_the_module_does(name):
    graph = graph_of(name)
    torch.manual_seed(0)
    module = MODELS[name]().train()
    values = values_for(graph, module)
    trained = [each for each in leaves(values, torch.Tensor) if each.requires_grad]
    found = []
    for run in (lambda: forward(name, module, values), lambda: result_of(graph, values)):
        torch.manual_seed(1)  # for dropout
        result = run()
        found.append((result, torch.autograd.grad(result.sin().sum(), trained, allow_unused=True)))
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", INPUTS)
def test_parameters_and_flops_are_torchs(name):
    graph = graph_of(name)
    module = MODELS[name]().train()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        forward(name, module, values_for(graph, module))
    assert graph.forward_flops == counter.get_total_flops()
    assert graph.params == sum(each.numel() for each in module.parameters())
    assert graph.trainable_params == sum(p.numel() for p in module.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", [*HUGGING_FACE, "writes", "pieces", "einsum"])
def test_a_shard_of_the_batch_moves_nothing_and_holds_only_its_samples(name):
    graph = graph_of(name)
    sharded = propagate(graph, Mesh((DATA,), (3,)))
    assert not graph.warnings
    assert [
        instruction.node.name for instruction in sharded.instructions if instruction.forward
    ] == []
    assert {each.kind for instruction in sharded.instructions for each in instruction.backward} == {
        "all_reduce"
    }
    outputs = (kind for instruction in sharded.computes for kind in instruction.instance.outputs)
    assert not any(kind.shape[:1] == (6,) for kind in outputs)
    assert not any(re.search("meta|cpu", node.instance.call.signature) for node in graph.nodes)


@pytest.mark.parametrize("name", ["t5", "einsum", "pieces", "convnet"])
def test_the_importers_own_rules_hold_on_real_shards(name):
    rules = ("per_sample", "own_row", "einsum", "indexed", "by_sample")
    instances = {n.instance for n in graph_of(name).nodes if n.instance.call.op.rule in rules}
    assert instances
    for instance in instances:
        operands, labels = sample_operands(instance.call, "cpu"), instance.labels
        for label, units in instance.units.items():
            shards = [
                each.chunk(units, dims.index(label)) if label in dims else [each] * units
                for each, dims in zip(operands, labels.operands, strict=True)
            ]
            local = instance.resized({label: 1}).call
            parts, [out] = [local.run(each) for each in zip(*shards, strict=True)], labels.outputs
            joined = torch.cat(parts, out.index(label)) if label in out else sum(parts)
            torch.testing.assert_close(joined, instance.call.run(operands))


def test_signatures_are_those_of_hand_written_ops():
    ops = """
    [[model.ops]]
    name = "up"
    op = "nn.Linear"
    inputs = ["x"]
    args = { in_features = 8, out_features = 16 }
    [[model.ops]]
    name = "act"
    op = "F.gelu"
    inputs = ["up"]
    [[model.ops]]
    name = "norm"
    op = "F.layer_norm"
    inputs = ["act"]
    args = { normalized_shape = [16], weight = "up.bias", bias = "up.bias" }
    [[model.ops]]
    name = "down"
    op = "nn.Linear"
    inputs = ["norm"]
    args = { in_features = 16, out_features = 4, bias = false }
    """
    written, imported = (
        [node.instance.call.signature for node in build_graph(spec).nodes]
        for spec in (spec_of("", X, ops), spec_of(factory("mlp"), X, ""))
    )
    assert imported == written


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("llama", {"model.layers.0-2": 3}),
        ("t5", {"encoder.block.1-2": 2, "decoder.block.1-2": 2}),  # the first makes the bias
        ("Stack", {"stages.0.0-1": 2, "stages.1.0-4": 5}),
        ("tapped", {"stages.0.0-1": 2, "stages.1.0-2": 3, "stages.1.3-4": 2}),
        ("mlp", {}),
    ],
)
def test_identical_layers_fold(name, blocks):
    assert {block.name: block.count for block in graph_of(name).blocks} == blocks


def test_dead_nodes_are_dropped():
    assert "torch.sin" not in {node.op for node in graph_of("pieces").nodes}


def test_an_unknown_op_that_mixes_samples_runs_replicated_with_one_warning():
    graph = graph_of("unknown")
    [warning] = graph.warnings
    assert "for aten.renorm:" in warning  # the others split by their rows, and by their indices
    sharded = propagate(graph, Mesh((DATA,), (3,)))
    moved = [(step.node.op, move.kind) for step in sharded.instructions for move in step.forward]
    assert moved[0] == ("aten.take", "all_gather")
    for node in graph.nodes:
        assert pickle.loads(pickle.dumps(node.instance.call)) == node.instance.call
        run_once(node.instance)


def test_a_declared_category_gives_an_imported_op_its_rule():
    Path("median.py").write_text(
        "import torch\nclass Median(torch.nn.Module):\n"
        "    def forward(self, x):\n        return x.median(1).values\n"
    )
    declared = '[categories.mine]\nlike = "reduction"\nops = "torch.median"'
    graphs = (
        build_graph(spec_of('module = "median.py:Median"', X, more)) for more in ("", declared)
    )
    tried, named = (graph.nodes[0].instance.labels.outputs[0] for graph in graphs)
    assert (tried, named) == (("d0", None), ("d0", "d2"))


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_transformers_models_run(name):
    pytest.importorskip("transformers")
    more = '[calibrate]\nimpls = "eager"\nbudget_s = 2\n[plan]\nmicro_batch = 2\nrecompute = "full"'
    result = harness.run(spec_of(factory(name), INPUTS[name], more))
    assert result.measured.new
    assert not result.measured.failed
    for instruction in propagate(result.planned.graph, Mesh((DATA,), (3,))).computes:
        run_once(instruction.instance)  # whatever the budget left out


def test_written_shards_are_kept_and_checked():
    spec = spec_of(factory("mlp"), {"x": "shape = [6, 8], shard = { tp = 1 }"}, "")
    graph = build_graph(spec)
    assert graph.placed
    assert [dict(each.shard) for each in graph.inputs if each.usage == "data"] == [{"tp": 1}]
    with pytest.raises(InputError, match=r"spec.toml:4: model.inputs.x.shard: no mesh axis"):
        harness.plan_layouts(spec)


def test_weights_take_no_memory_and_printing_goes_to_stderr(capsys):
    Path("specs").mkdir()
    Path("specs/huge_model.py").write_text(
        "import torch\nprint('imported')\n"
        "def make():\n    print('made')\n    return torch.nn.Linear(2**20, 2**20, bias=False)\n"
    )
    path = list(sys.path)
    spec = spec_of('module = "huge_model:make"', {"x": "shape = [2, 1048576]"}, "", "specs/a.toml")
    assert build_graph(spec).params == 2**40
    assert tuple(capsys.readouterr()) == ("", "imported\nmade\n")
    assert sys.path == path


@pytest.mark.parametrize("name", ["Tied", "encoder", "regions"])
def test_exported_file_with_a_dynamic_batch(name):
    module, [key] = MODELS[name]().train(), INPUTS[name]
    example = values_for(graph_of(name), module)[key].detach()
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    Path("specs").mkdir()
    torch.export.save(program, "specs/model.pt2")
    graph = build_graph(spec_of('exported = "model.pt2"', more="", path="specs/a.toml"))
    for figure in ("params", "trainable_params", "forward_flops", "batch"):
        assert getattr(graph, figure) == getattr(graph_of(name), figure)
    values = values_for(graph, module)
    [data] = (values[each.name] for each in graph.inputs if each.usage == "data")
    torch.testing.assert_close(result_of(graph, values), module(data))


def test_exported_file_with_meta_weights():
    with torch.device("meta"):
        module = MODELS["Stack"]()
        module.stages[1][0].weight = module.stages[0][0].weight
        torch.export.save(torch.export.export(module, (torch.empty(6, 8),)), "model.pt2")
    assert build_graph(spec_of('exported = "model.pt2"')).params == 6 * 64


def test_exported_file_after_decomposition():
    module, example = MODELS["convnet"]()[:1], torch.randn(6, 3, 8, 8)
    torch.export.save(torch.export.export(module, (example,)).run_decompositions(), "model.pt2")
    graph = build_graph(spec_of('exported = "model.pt2"'))
    assert [node.op for node in graph.nodes] == ["F.conv2d"]


@pytest.mark.parametrize(
    ("model", "inputs", "line", "words"),
    [
        ('module = "mlp"', X, 2, "package.module:name"),
        ('module = "no_such_package.models:mlp"', X, 2, "No module named 'no_such_package'"),
        ('module = "missing.py:mlp"', X, 2, "no file missing.py"),
        ('module = "broken.py:mlp"', X, 2, "SystemExit: 2 (at broken.py:1)"),
        (factory("mpl"), X, 2, "Did you mean 'mlp'?"),
        (factory("_SIZES"), X, 2, "not a function"),
        (factory("raises"), X, 2, "ValueError: no such size (at imported_models.py:"),
        (factory("not_a_module"), X, 2, "not an nn.Module"),
        (factory("Tied"), {}, 2, "such as ids = "),
        (factory("Tied"), {"a": IDS, "b": IDS}, 3, "too many"),
        (factory("encoder"), {"src_mask": IDS, "src": X["x"]}, 4, "Did you mean 'mask'?"),
        (factory("einsum"), {"x": "shape = [6, 5, 7]"}, 3, "forward(x = fp32[6,5,7]) raised"),
        (factory("Tied"), {"ids": IDS + ", requires_grad = true"}, 4, "only floating-point"),
        (factory("branches"), X, 2, "depends on a tensor's values (at imported_models.py:"),
        (factory("masks"), X, 2, "from a tensor's values"),
        (factory("silent"), X, 2, "returns no tensor"),
        ('exported = "missing.pt2"', {}, 2, "no file missing.pt2"),
        ('exported = "broken.py"', {}, 2, "cannot load broken.py"),
    ],
)
def test_bad_input_is_located_and_quiet(model, inputs, line, words, capfd):
    Path("broken.py").write_text("raise SystemExit(2)")
    with pytest.raises(InputError) as caught:
        build_graph(spec_of(model, inputs))
    cause, _remedy = str(caught.value).splitlines()
    assert cause.startswith(f"spec.toml:{line}: ")
    assert words in str(caught.value)
    assert tuple(capfd.readouterr()) == ("", "")


def test_the_op_limit(monkeypatch):
    monkeypatch.setattr(importer, "MAX_OPS", 3)
    with pytest.raises(InputError, match="over 3 ops"):
        build_graph(spec_of(factory("mlp"), X))


def test_no_code_is_loaded_without_trust():
    Path("spec.toml").write_text('[model]\nfamily = "llama"')
    with pytest.raises(InputError, match="--trust-code"):
        load_object(load_spec("spec.toml"), ("model",), "math:sqrt")
