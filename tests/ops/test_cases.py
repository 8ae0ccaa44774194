"""Values that are easy to get wrong."""

import pytest
import torch

from harness import InputError
from harness.ops.kinds import flops, workload
from harness.ops.optimizers import adamw
from kernel_tools.traffic import count_traffic
from support import graph_of, instance_of, op
from support import tensor as T

Q, V = T(2, 4, 16, 8), T(2, 2, 16, 12)
ATTENTION = "F.scaled_dot_product_attention"
GROUPS = (T(32, 16, dtype="bf16"), T(2, 16, 8, dtype="bf16"))


@pytest.mark.parametrize(
    ("name", "inputs", "args", "shape", "count"),
    [
        ("nn.AdaptiveAvgPool2d", [T(2, 3, 9, 11)], {"output_size": [4, 5]}, (2, 3, 4, 5), 0),
        ("nn.AdaptiveAvgPool2d", [T(2, 3, 9, 11)], {"output_size": ["None", 5]}, (2, 3, 9, 5), 0),
        (
            "torch.conv_transpose1d",
            [T(1, 4, 5), T(4, 2, 3)],
            {"stride": 3, "output_padding": 2},
            (1, 2, 17),
            240,
        ),
        (
            "torch.conv_transpose2d",
            [T(1, 6, 4, 4), T(6, 2, 3, 3)],
            {"stride": 2},
            (1, 2, 9, 9),
            3456,
        ),
        ("torch.matmul", [T(3, 1, 2, 5), T(4, 5, 7)], {}, (3, 4, 2, 7), 1680),
        ("torch.matmul", [T(3, 5), T(5)], {}, (3,), 30),
        ("torch.dot", [T(5), T(5)], {}, (), 10),
        ("F.grouped_mm", GROUPS, {"offs": T(2, dtype="int32")}, (32, 8), 8192),
        (ATTENTION, [Q, T(2, 2, 16, 8), V], {"enable_gqa": True}, (2, 4, 16, 12), 81_920),
        ("Tensor.view", [T(2, 3, 4), -1, 6], {}, (4, 6), 0),
        ("torch.nn.functional.gelu", [T(2)], {}, (2,), 0),
    ],
)
def test_shape_and_flops(name, inputs, args, shape, count):
    instance = instance_of(name, *inputs, **args)
    assert (instance.outputs[0].shape, flops(instance)) == (shape, count)


@pytest.mark.parametrize(
    ("name", "inputs", "args", "words"),
    [
        ("torch.matmul", [T(2, 3), T(5, 7)], {}, ["torch.matmul", "[2,3]", "[5,7]"]),
        ("torch.matmul", [T(6), T(7)], {}, ["torch.matmul", "[6]", "[7]"]),
        (
            "torch.conv_transpose1d",
            [T(1, 4, 5), T(4, 2, 3)],
            {"stride": 3, "output_padding": 3},
            ["output padding"],
        ),
        (
            "F.conv_transpose2d",
            [T(512, 256, 900, 900), T(256, 64, 3, 3)],
            {"output_padding": 1},
            ["output padding"],
        ),
        (ATTENTION, [Q, T(2, 3, 16, 8), T(2, 3, 16, 12)], {"enable_gqa": True}, ["heads"]),
        ("Tensor.view", [T(4, 6)], {"size": [-1, -1]}, ["only one size can be -1"]),
        ("Tensor.view", [T(4, 6)], {"size": [-2, 12]}, ["-2 is below -1"]),
        ("Tensor.view", [T(4, 6)], {"size": [5, 5]}, ["(25) does not match", "24 elements"]),
        ("torch.reshape", [T(4, 6)], {"shape": [-1, 5]}, ["does not match"]),
        ("F.linear", [T(4096, 4096, dtype="bf16"), T(4096, 4096)], {}, ["F.linear", "dtype"]),
        ("nn.BatchNorm2d", [T(4, 6)], {"num_features": 6}, ["4D"]),
        ("nn.Linear", [T(4, 6)], {"in_feature": 6}, ["in_feature"]),
        ("nn.Conv1d", [T(1, 2, 8)], {"padding_mode": "reflect"}, ["F.pad"]),
        ("Tensor.to", [T(4)], {"device": "cuda"}, ["Tensor.cuda"]),
        ("Tensor.to", [T(4)], {"dtype": "bf17"}, ["Did you mean 'bf16'"]),
        ("Tensor.type", [T(4)], {}, ["needs a dtype"]),
        ("operator.getitem", [T(4)], {"index": "__import__('os')"}, ["cannot read"]),
        ("operator.pow", [9, 9**18], {}, ["no tensor"]),
        ("torch.split", [T(2**39), 1], {}, ["outputs"]),
        ("torch.load", [T(4)], {}, ["unknown op"]),
        ("F.geluu", [T(4)], {}, ["Did you mean 'F.gelu'"]),
    ],
)
def test_refusals(name, inputs, args, words):
    with pytest.raises(InputError) as error:
        instance_of(name, *inputs, **args)
    assert all(word in str(error.value) for word in ["spec.toml:", *words])


def test_new_bytes():
    x = T(4, 6, dtype="bf16")
    assert [each.nbytes for each in instance_of("torch.max", x, dim=1).outputs] == [8, 32]
    in_place = instance_of("Tensor.relu_", x)
    assert (in_place.new_bytes, workload(in_place, backward=False).bytes) == (0, 96)
    assert instance_of("nn.ReLU", x, inplace=True).new_bytes == 0


def test_a_view_of_a_transpose_needs_a_copy():
    def after_transpose(*call):
        ops = op("t", "torch.transpose", "x", 0, 1), op("y", call[0], "t", *call[1:])
        return graph_of({"x": T(4, 6)}, *ops).nodes[-1].instance

    with pytest.raises(InputError, match=r"use torch\.reshape"):
        after_transpose("Tensor.view", 24)
    for call in [("torch.reshape", [24]), ("Tensor.contiguous",)]:
        copy = after_transpose(*call)
        assert (copy.new_bytes, workload(copy, backward=False).bytes) == (96, 192)


def test_attention_saves_no_square_of_the_sequence():
    x = T(1, 2, 4096, 64, dtype="bf16")
    instance = instance_of(ATTENTION, x, x, x, is_causal=True)
    for gpu in (False, True):
        assert instance.saved(gpu).tensors == (0, 1, 2, 3)
        assert instance.buffer_bytes(gpu) == 2 * 4096 * 4


def test_dropout_saves_a_byte_an_element_on_a_gpu():
    assert instance_of("F.dropout", T(4, 6)).buffer_bytes(gpu=True) == 24


def test_scalars_of_different_types_are_different_calls():
    x = T(4, dtype="int64")
    dtypes = [str(instance_of("torch.add", x, n).outputs[0].dtype) for n in (1, 1.0)]
    assert dtypes == ["torch.int64", "torch.float32"]


def test_equal_calls_have_one_signature():
    spellings = [
        instance_of("F.softmax", T(4, 6), 1),
        instance_of("F.softmax", T(4, 6), dim=1),
        instance_of("nn.Softmax", T(4, 6), dim=1),
    ]
    # Stored tables are keyed by this text.
    stored = '["F.softmax",[{"shape":[4,6],"dtype":"fp32","grad":true},1],{}]'
    assert {each.call.signature for each in spellings} == {stored}


@pytest.mark.parametrize(
    ("dtypes", "bytes_each"),
    [
        ("bf16 bf16 bf16 bf16", 14),
        ("fp32 fp32 fp32 fp32", 28),
        ("bf16 fp32 fp32 fp32 fp32", 34),
        ("bf16 bf16 fp32 fp32 fp32", 40),
        ("bf16 bf16 bf16 bf16 fp32", 64),
    ],
)
def test_adamw_moves_what_its_kernel_and_its_casts_do(dtypes, bytes_each):
    size = 1024
    operands = (T(size, dtype=dtype, requires_grad=False) for dtype in dtypes.split())
    instance = instance_of("optim.adamw", *operands)
    tensors = [torch.ones(size, dtype=operand.dtype) for operand in instance.call.operands]
    with count_traffic() as traffic:
        adamw(*tensors)
    moved = sum(
        access.bytes
        for launch in traffic.launches
        for access in launch.accesses
        if access.elements == size
    )
    [fused] = (launch for launch in traffic.launches if "adamw" in launch.name)
    written = 3 * max(access.bytes for access in fused.accesses)  # in place, so not as results
    assert workload(instance, False).bytes == moved + written == bytes_each * size
