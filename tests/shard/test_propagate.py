"""What `validate` says that each device holds and moves."""

import pytest

from support import LLAMA_7B, ROOT, command, op, validated, write_spec
from support import tensor as T


def moved(entry, key="collectives"):
    return [tuple(each.values()) for each in entry[key]]


def test_the_example():
    ops = command("validate", ROOT / "specs" / "sharded_graph.toml", "--json").json["ops"]
    assert [each["local_shape"] for each in ops] == [
        [4, 128, 128],
        [4, 128, 128],
        [4, 128, 2, 64],
        [4, 128, 8, 64],
    ]
    assert [moved(each) for each in ops] == [
        [],
        [],
        [],
        [("all_gather", "model", 4 * 128 * 512 * 2)],
    ]


@pytest.mark.parametrize(
    ("inputs", "ranks", "call", "local", "collectives"),
    [
        (
            [T(8, 128, 4096, shard={"a": 2})],
            4,
            ("Tensor.view", [8, 128, 32, 128]),
            [8, 128, 8, 128],
            [],
        ),
        ([T(6, 4, shard={"a": 1})], 2, ("Tensor.view", [8, 3]), [8, 3], [("all_gather", "a", 96)]),
        ([T(6, 4, shard={"a": 0})], 2, ("Tensor.view", [8, 3]), [4, 3], []),
        ([T(6, 4, shard={"a": 0})], 2, ("Tensor.view", [3, 8]), [3, 8], [("all_gather", "a", 96)]),
        (
            [T(16, 128, shard={"a": 0}), T(16, 128, shard={"a": 1})],
            2,
            ("torch.add",),
            [8, 128],
            [("all_to_all", "a", 4096)],
        ),
        (
            [T(4, 6, dtype="bool", shard={"a": -1})],
            2,
            ("torch.any", 1),
            [4],
            [("all_gather", "a", 24)],
        ),
        ([T(4, 6, dtype="bool", shard={"a": 0})], 2, ("torch.all", 1), [2], []),
        ([T(4, 6, 2, shard={"a": 1}), T(6)], 2, ("F.prelu",), [4, 3, 2], []),
    ],
)
def test_one_op(inputs, ranks, call, local, collectives):
    tensors = {f"t{index}": each for index, each in enumerate(inputs)}
    entry = validated(tensors, op("y", call[0], *tensors, *call[1:]), mesh={"axes": {"a": ranks}})[
        "y"
    ]
    assert (entry["local_shape"], moved(entry)) == (local, collectives)


def test_a_partial_sum_is_taken_only_when_an_op_is_not_linear():
    ops = validated(
        {"x": T(4, 8, shard={"a": 1}), "w": T(6, 8, shard={"a": 1}, parameter=True)},
        op("y", "F.linear", "x", "w"),
        op("scaled", "torch.mul", "y", 2),
        op("twice", "torch.add", "scaled", "y"),
        op("shifted", "torch.add", "twice", 1),
        mesh={"axes": {"a": 2}},
    )
    assert [each["partial"] for each in ops.values()] == [["a"], ["a"], ["a"], []]
    assert [moved(each) for each in ops.values()] == [[], [], [], [("all_reduce", "a", 96)]]


def test_batch_norm_swaps_statistics_over_a_sharded_batch():
    inputs, mesh = {"x": T(8, 6, 4, 4, shard={"a": 0})}, {"axes": {"a": 2}}
    entry = validated(inputs, op("y", "nn.BatchNorm2d", "x", num_features=6), mesh=mesh)["y"]
    assert (entry["local_shape"], moved(entry)) == ([4, 6, 4, 4], [("all_reduce", "a", 2 * 6 * 4)])


def test_a_block_ends_in_the_placement_that_it_began_in():
    body = [op("y", "F.softmax", "x", dim=1)]
    model = {
        "inputs": {"x": T(4, 8, shard={"a": 1})},
        "ops": [op("z", "F.relu", "b")],
        "blocks": [{"name": "b", "count": 3, "input": "x", "output": "y", "ops": body}],
    }
    y, z = command("validate", write_spec(model=model, mesh={"axes": {"a": 2}}), "--json").json[
        "ops"
    ]
    assert (moved(y), z["local_shape"]) == ([("all_gather", "a", 128)], [4, 4])


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        ({"a": 0, "b": 0}, "does not divide into 256 equal shards"),
        ({"c": 0}, "no mesh axis 'c'"),
        ({"a": 2}, "has no dimension 2"),
    ],
)
@pytest.mark.parametrize("verb", ["validate", "plan"])
def test_bad_shards(shard, words, verb):
    model = {"inputs": {"x": T(32, 64, shard=shard)}, "ops": [op("y", "F.relu", "x")]}
    status, _, err = command(verb, write_spec(model=model, mesh={"axes": {"a": 32, "b": 8}}))
    assert status == 2
    assert "model.inputs.x.shard" in err
    assert words in err


def test_a_family_is_shown_under_the_layout_that_the_spec_fixes():
    data = command(
        "validate", LLAMA_7B, "--json", "--set", "plan.tp=4", "--set", "plan.sp=true"
    ).json
    ops = {each["name"]: each for each in data["ops"]}
    assert (
        data["params"]
        == sum(each["params"] * each["count"] for each in data["ops"])
        == 6_738_415_616
    )
    assert ops["self_attn.q_proj"]["local_shape"] == [1, 4096, 1024]
    assert ops["input_layernorm"]["local_shape"] == [1, 1024, 4096]
