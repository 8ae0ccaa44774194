"""Drawn arguments: harness and real torch agree on the result, or on refusing."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from harness.errors import OpError
from harness.ops.call import Call, TensorType, bind, leaves, map_leaves
from harness.ops.infer import infer
from harness.ops.kinds import flops, workload
from harness.ops.registry import builtin
from op_cases import NAMES, cases_of
from support import instance_of

SMALL = st.integers(1, 4)


def agree(name, function, *args, **kwargs):
    op = builtin().op(name)
    call = Call(op, *map_leaves(bind(op, args, kwargs), torch.Tensor, TensorType.of))
    try:
        with warnings.catch_warnings(action="ignore"), FlopCounterMode(display=False) as counter:
            results = list(leaves(function(*args, **kwargs), torch.Tensor))
    except (RuntimeError, ValueError, IndexError, TypeError):
        event("refused")
        with pytest.raises(OpError):
            infer(call)
        return None
    assume(all(each.numel() for each in results))  # one back end gives these, another refuses
    instance = infer(call)
    assert [(o.shape, o.dtype) for o in instance.outputs] == [(r.shape, r.dtype) for r in results]
    if counter.get_total_flops():
        assert flops(instance) == counter.get_total_flops()
    return instance, results


def each_dim(data, rank, values):
    return data.draw(values | st.tuples(*[values] * rank))


@settings(max_examples=300)
@given(st.data(), st.integers(1, 3), st.booleans(), st.booleans(), st.integers(1, 2))
def test_convolutions(data, rank, transposed, batched, groups):
    source, target = (data.draw(st.sampled_from([2, 2, 4, 4, 3])) for _ in range(2))
    x = torch.ones(*[3] * batched, source, *data.draw(st.tuples(*[st.integers(2, 9)] * rank)))
    kernel = data.draw(st.tuples(*[st.integers(1, 3)] * rank))
    outer, inner = (source, target) if transposed else (target, source)
    args = {
        "stride": each_dim(data, rank, st.sampled_from([1, 1, 1, 2, 2, 3, 3, 0])),
        "padding": each_dim(data, rank, st.sampled_from([0, 0, 0, 1, 1, 2, 2, -1])),
        "dilation": each_dim(data, rank, st.integers(1, 2)),
        "groups": groups,
    }
    if transposed:
        args["output_padding"] = each_dim(data, rank, st.sampled_from([0, 0, 0, 1, 2]))
    elif text := data.draw(st.sampled_from([None, "same", "valid"])):
        args["padding"] = text
    bias = data.draw(
        st.sampled_from([None, None, torch.ones(target), torch.ones(target), torch.ones(5)])
    )
    name = f"conv{'_transpose' * transposed}{rank}d"
    agree(
        f"F.{name}", getattr(F, name), x, torch.ones(outer, inner // groups, *kernel), bias, **args
    )


@settings(max_examples=300)
@given(
    st.data(), st.integers(1, 3), st.sampled_from(["max", "avg", "adaptive_max", "adaptive_avg"])
)
def test_pools(data, rank, kind):
    leading = data.draw(st.sampled_from([(3,), (2, 3), (2, 3), (2, 3), ()]))
    x = torch.ones(*leading, *data.draw(st.tuples(*[st.integers(1, 9)] * rank)))
    args = {"output_size": each_dim(data, rank, st.integers(1, 5))}
    if not kind.startswith("adaptive"):
        args = {
            "kernel_size": each_dim(data, rank, SMALL),
            "stride": each_dim(data, rank, st.sampled_from([1, 1, 2, 2, 3, 0])),
            "padding": each_dim(data, rank, st.sampled_from([0, 0, 0, 1, 2])),
            "ceil_mode": data.draw(st.booleans()),
        }
    if kind == "max":
        args["dilation"] = each_dim(data, rank, st.integers(1, 2))
    agree(f"F.{kind}_pool{rank}d", getattr(F, f"{kind}_pool{rank}d"), x, **args)


@settings(max_examples=300)
@given(st.data(), st.lists(SMALL, min_size=1, max_size=4), st.sampled_from(["view", "reshape"]))
def test_views(data, shape, name):
    x = torch.ones(shape).permute(data.draw(st.permutations(range(len(shape)))))
    x = x[..., :: data.draw(st.integers(1, 2))]
    sizes = tuple(data.draw(st.lists(st.sampled_from([-1, -1, -1, 1, 2, 2, 3, 4, -2]), max_size=3)))
    if found := agree(f"Tensor.{name}", getattr(torch.Tensor, name), x, sizes):
        instance, [result] = found
        copied = result.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
        assert instance.new_bytes == copied * result.nbytes
        assert instance.outputs == (TensorType.of(result),)


DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool])
OPERAND = st.builds(
    torch.ones, st.lists(st.sampled_from([1, 1, 2, 2, 2, 3]), max_size=3), dtype=DTYPES
)


@settings(max_examples=400)
@given(
    st.sampled_from(
        [
            "add",
            "sub",
            "mul",
            "div",
            "pow",
            "floor_divide",
            "copysign",
            "maximum",
            "bitwise_and",
            "matmul",
        ]
    ),
    OPERAND,
    OPERAND | st.sampled_from([2, 2.0, True]),
    st.booleans(),
)
def test_broadcasting(name, left, right, in_place):
    assume(name != "pow" or right is not True)  # meta and real torch promote it differently
    if in_place and hasattr(torch.Tensor, f"{name}_"):
        agree(f"Tensor.{name}_", getattr(torch.Tensor, f"{name}_"), left.clone(), right)
    else:
        agree(f"torch.{name}", getattr(torch, name), left, right)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(("F.", "torch."))])
def test_smaller_sizes_by_arithmetic_are_what_meta_gives(name):
    for inputs, args in cases_of(name):
        instance = instance_of(name, *inputs, **args)
        for label, units in instance.units.items():
            if units % 4 == 0 and "grouped" not in name:
                half = instance.resized({label: units // 2})
                again = infer(half.call)
                assert [o.shape for o in half.outputs] == [o.shape for o in again.outputs]
                assert flops(half) == flops(again)


@pytest.mark.parametrize("name", ["F.linear", "torch.matmul", "torch.addmm", "F.conv2d"])
def test_backward_flops(name):
    inputs, args = next(cases_of(name))
    instance = instance_of(name, *inputs, **args)
    operands = [torch.ones(each.shape, requires_grad=True) for each in instance.call.operands]
    loss = instance.call.run(operands).sum()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss.backward()
    assert workload(instance, backward=True).flops == counter.get_total_flops()
