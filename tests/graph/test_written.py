"""Hand-written graphs, sweeps and a spec's own categories."""

import random

import pytest
import torch

import harness
from harness import InputError
from harness.graph.execute import execute
from support import ROOT, command, graph_of, op, spec_of, validated, write_spec
from support import tensor as T

X = {"x": T(4, 8)}
LINEAR = {"in_features": 8, "out_features": 8}


def block(name, count, source, output, *ops):
    return {"name": name, "count": count, "input": source, "output": output, "ops": list(ops)}


def test_ops_in_any_order():
    ops = [op("n0", "F.relu", "x")] + [
        op(f"n{i}", "torch.add", f"n{i - 1}", i) for i in range(1, 3000)
    ]
    random.Random(0).shuffle(ops)
    graph = graph_of(X, *ops)
    assert [node.name for node in graph.nodes] == [f"n{i}" for i in range(3000)]


def test_a_block_is_held_once_and_runs_as_often_as_it_says():
    body = op("out", "torch.add", "fc", "stem"), op("fc", "nn.Linear", "stem", **LINEAR)
    model = {
        "inputs": X,
        "ops": [op("head", "torch.sum", "mlp"), op("stem", "F.relu", "x")],
        "blocks": [block("mlp", 3, "stem", "out", *body)],
    }
    data = command("validate", write_spec(model=model), "--json").json
    assert [(each["name"], each["count"]) for each in data["ops"]] == [
        ("stem", 1),
        ("fc", 3),
        ("out", 3),
        ("head", 1),
    ]
    assert (data["params"], data["flops"]["forward"]) == (3 * 72, 3 * 2 * 4 * 8 * 8)

    layers, x = [torch.nn.Linear(8, 8) for _ in range(3)], torch.randn(4, 8)
    weights = {
        f"mlp.fc.{part}": [getattr(each, part) for each in layers] for part in ("weight", "bias")
    }
    expected = x.relu()
    for layer in layers:
        expected = layer(expected) + expected
    found = execute(harness.build_graph(spec_of(model=model)), {"x": x} | weights)["head"]
    torch.testing.assert_close(found, expected.sum())


def test_a_blocks_output_goes_by_either_name():
    blocks = [
        block("b", 2, "a", "act", op("act", "F.gelu", "a")),
        block("a", 2, "x", "y", op("y", "F.relu", "x")),
    ]
    model = {"inputs": X, "ops": [op("sum", "torch.add", "y", "b")], "blocks": blocks}
    assert harness.build_graph(spec_of(model=model)).nodes[-1].inputs == ("a", "b")


def test_several_outputs_and_sizes():
    ops = validated(
        {"x": T(4, 8, shard={"d": 0})},
        op("parts", "torch.split", "x", [2, 6], 1),
        op("joined", "torch.cat", ["parts.1", "parts.0"], dim=1),
        op("rows", "Tensor.size", "joined", 0),
        op("again", "Tensor.view", "joined", "rows", 2, -1),
        mesh={"axes": {"d": 2}},
    )
    assert (ops["again"]["shape"], ops["again"]["local_shape"]) == ([4, 2, 4], [2, 2, 4])
    assert not any(each["collectives"] for each in ops.values())


@pytest.mark.parametrize(
    ("ops", "blocks", "words"),
    [
        (
            [op("a", "F.relu", "b"), op("b", "F.relu", "a"), op("c", "F.relu", "a")],
            [],
            "a cycle: a -> b -> a",
        ),
        ([op("a", "F.relu", "a")], [], "a cycle: a -> a"),
        (
            [op("act", "F.relu", "x"), op("b", "F.relu", "acct")],
            [],
            "unknown tensor 'acct'.\n  Did you mean 'act'?",
        ),
        ([op("a", "F.relu", "x"), op("a", "F.gelu", "x")], [], "duplicate name 'a'"),
        ([op("x", "F.relu", "x")], [], "duplicate name 'x'"),
        ([op("p", "torch.chunk", "x", 2), op("y", "F.relu", "p")], [], "NAME.0"),
        ([op("p", "torch.chunk", "x", 2), op("y", "F.relu", "p.2")], [], "unknown tensor 'p.2'"),
        ([], [block("b", 2, "x", "y", op("y", "torch.sum", "x"))], "cannot repeat"),
        ([], [block("b", 2, "x", "z", op("y", "F.relu", "x"))], "unknown tensor 'z'"),
        (
            [op("z", "F.relu", "y")],
            [block("b", 2, "x", "y", op("y", "F.relu", "w"))],
            "unknown tensor 'w'",
        ),
    ],
)
def test_one_fault_gives_one_error_by_name(ops, blocks, words):
    status, _, err = command(
        "validate", write_spec(model={"inputs": X, "ops": ops, "blocks": blocks})
    )
    assert (status, err.count("spec.toml:")) == (2, 1)
    assert words in err


def test_independent_faults_come_at_once():
    with pytest.raises(InputError) as error:
        graph_of(X, op("a", "F.rellu", "x"), op("b", "torch.mm", "x", "x"), op("c", "F.relu", "b"))
    assert [line.split(": ")[1] for line in str(error.value).splitlines()[::2]] == [
        "model.ops[0]",
        "model.ops[1]",
    ]


def test_the_table_and_the_chart():
    path = ROOT / "specs" / "sharded_graph.toml"
    assert "all_gather on model (512.0 KiB)" in command("validate", path).out
    chart = command("validate", path, "--mermaid").out
    assert (chart.splitlines()[0], chart.count("-->")) == ("flowchart TD", 6)


def test_a_name_stays_text_in_the_chart():
    path = write_spec(model={"inputs": X, "ops": [op('a"]; click <script>', "F.relu", "x")]})
    chart = command("validate", path, "--mermaid").out
    assert "<script>" not in chart
    assert chart.count('"') == 4


def test_sweeps_need_no_model():
    sweeps = [
        {
            "op": "F.linear",
            "inputs": [["m", 8], [4, 8]],
            "grid": {"m": [2, 6]},
            "dtype": ["bf16", "fp32"],
        },
        {"op": "F.softmax", "inputs": [[4, 8]], "grid": {"d": [0, 1]}, "args": {"dim": "d"}},
        {"op": "F.embedding", "inputs": [[3], [10, 8]]},
        {"op": "torch.cat", "inputs": [[[2, 8], [3, 8]]]},
    ]
    path = write_spec(sweeps=sweeps)
    shapes = [each["shape"] for each in command("validate", path, "--json").json["ops"]]
    assert shapes == [[2, 4], [2, 4], [6, 4], [6, 4], [4, 8], [4, 8], [3, 8], [5, 8]]
    result = command("run", path, "--json", "--budget", 30).json
    assert (result["plans"], result["measured"]["new"]) == ([], 16)
    assert [row["flops"] for row in result["sweeps"][:2]] == [128, 256]
    assert command("plan", path).status == 2


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"inputs": [["mm"]], "grid": {"m": [2]}}, "nothing uses this name"),
        ({"inputs": [["m", "k"]], "grid": {"m": [2]}}, "'k' is not in the grid"),
        ({"inputs": [["m"]], "grid": {"m": [-2]}}, "-2 in an input"),
        ({"inputs": [["a", "b", "c"]], "grid": {k: list(range(1, 48)) for k in "abc"}}, "100,000"),
    ],
)
def test_bad_sweeps(sweep, words):
    status, _, err = command("validate", write_spec(sweeps=[{"op": "F.relu"} | sweep]))
    assert status == 2
    assert words in err


def test_a_declared_op_is_sharded_as_its_category():
    ops = validated(
        {"x": T(4, 8, shard={"d": 1})},
        op("y", "torch.special.erfcx", "x"),
        op("z", "torch.logcumsumexp", "y", dim=1),
        categories={
            "special": {"like": "elementwise", "ops": ["torch.special.erfcx"]},
            "scans": {"like": "softmax", "ops": ["torch.logcumsumexp"]},
        },
        mesh={"axes": {"d": 2}},
    )
    assert (ops["y"]["category"], ops["y"]["local_shape"]) == ("special", [4, 4])
    assert [each["kind"] for each in ops["z"]["collectives"]] == ["all_gather"]


@pytest.mark.parametrize(
    ("like", "name", "use", "words"),
    [
        (
            "elementwise",
            "torch.cumsum",
            op("y", "torch.cumsum", "x", dim=0),
            "another result in two shards",
        ),
        ("elementwise", "torch.cumsum", op("y", "F.relu", "x"), "another result in two shards"),
        ("elementwise", "torch.flipud", op("y", "F.relu", "x"), "another result in two shards"),
        ("elementwise", "torch.rot90", op("y", "F.relu", "x"), "not like elementwise"),
        ("elementwise", "torch.triu", op("y", "torch.triu", "x", 1), "not like elementwise"),
        ("elementwize", "torch.special.ndtr", op("y", "F.relu", "x"), "Did you mean 'elementwise'"),
        *(
            ("elementwise", name, op("y", "F.relu", "x"), "not one of torch's tensor ops")
            for name in (
                "torch.load",
                "torch.save",
                "Tensor.apply_",
                "operator.call",
                "os.system",
                "F.torch",
            )
        ),
    ],
)
def test_a_false_category_is_refused(like, name, use, words):
    with pytest.raises(InputError, match=r"spec\.toml:\d+: categories\.own") as error:
        graph_of(X, use, categories={"own": {"like": like, "ops": [name]}})
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("ops", "words"),
    [
        ([op("e", "Tensor.expand", "row", [4, 8]), op("y", "Tensor.mul_", "e", 2)], "share memory"),
        ([op("s", "torch.split", "x", 2), op("y", "Tensor.relu_", "s.0")], "one of several views"),
        ([op("t", "Tensor.t", "w"), op("y", "Tensor.relu_", "t")], "overwrite the weight"),
        ([op("y", "nn.Linear", "x", bias="false", **LINEAR)], "with no quotes"),
        (
            [op("m", "torch.gt", "x", 0), op("y", "operator.getitem", "x", "m")],
            "depends on the tensors' values",
        ),
        ([op("y", "torch.special.ndtr", "x")], "[categories]"),
    ],
)
def test_what_torch_would_refuse(ops, words):
    with pytest.raises(InputError) as error:
        graph_of(X | {"row": T(1, 8), "w": T(8, 8, parameter=True)}, *ops)
    assert words in str(error.value)


def test_overwriting_what_backward_needs_is_a_warning():
    assert not graph_of(X, op("a", "torch.neg", "x"), op("y", "Tensor.mul_", "a", 2)).warnings
    [warning] = graph_of(X, op("a", "torch.exp", "x"), op("y", "Tensor.mul_", "a", 2)).warnings
    assert "the backward of 'a'" in warning


def test_later_readers_see_what_an_in_place_op_wrote():
    ops = validated(
        X | {"y": T(4, 8, shard={"a": 0})},
        op("n", "torch.neg", "x"),
        op("added", "Tensor.add_", "n", "y"),
        op("turned", "Tensor.t_", "n"),
        op("z", "F.relu", "n"),
        mesh={"axes": {"a": 2}},
    )
    assert [each["kind"] for each in ops["added"]["collectives"]] == ["all_gather"]
    assert ops["z"]["local_shape"] == [8, 4]


def test_arithmetic_on_sizes():
    graph = graph_of(
        X,
        op("sizes", "Tensor.size", "x"),
        op("width", "operator.getitem", "sizes", -1),
        op("half", "operator.floordiv", "width", 2),
        op("parts", "torch.split", "x", "half", 1),
        op("second", "operator.getitem", "parts", index="1"),
        op("y", "F.relu", "second"),
    )
    assert (graph.nodes[-1].inputs, graph.types["y"].shape) == (("parts.1",), (4, 4))


def test_a_sweeps_inputs_skip_the_parameters_in_its_args():
    sweep = {"op": "torch.gather", "inputs": [[4, 8], [4, 2]], "args": {"dim": 1}}
    assert command("validate", write_spec(sweeps=[sweep]), "--json").json["ops"][0]["shape"] == [
        4,
        2,
    ]
