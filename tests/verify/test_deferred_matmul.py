"""Every op whose weight gradient a zero-bubble plan defers, against autograd."""

import pytest
import torch

from harness.ops.samples import domains_of, sample
from harness.program.deferral import deferred_factors
from harness.verify.deferred_matmul import run_deferring
from support import graph_of, one_op, tensor


def x(*shape, **more):
    return tensor(*shape, requires_grad=True, **more)


def w(*shape, **more):
    return tensor(*shape, parameter=True, **more)


def node_of(function, inputs, args):
    model = one_op(function, *inputs, **args)
    graph = graph_of(model["inputs"], *model["ops"])
    return graph, graph.nodes[-1]


BF16, OFFSETS = {"dtype": "bf16"}, {"offs": tensor(2, dtype="int32")}
DEFERRED = [
    ("F.linear", [x(2, 3, 4), w(5, 4), w(5)], {}),
    ("F.linear", [tensor(3, 4), w(5, 4)], {}),
    ("torch.matmul", [x(2, 3, 4), w(4, 5)], {}),
    ("torch.matmul", [x(6, 2, 3, 4), w(2, 4, 5)], {}),
    ("torch.matmul", [w(5, 3), x(2, 3, 4)], {}),
    ("torch.bmm", [x(2, 3, 4), w(2, 4, 5)], {}),
    ("torch.addmm", [w(5), x(3, 4), w(4, 5)], {"alpha": 0.5}),
    ("layers.expert_matmul", [x(2, 6, 3, 4), w(2, 4, 5)], {}),
    ("F.grouped_mm", [x(32, 16, **BF16), w(2, 16, 32, **BF16)], OFFSETS),
    ("F.grouped_mm", [x(2, 16, 16, **BF16), w(2, 16, 32, **BF16)], {}),
    ("recipe.fp8_matmul", [x(2, 8, 16), w(32, 16), w(32)], {}),
    ("recipe.fp8_matmul", [x(2, 3, 8, 16), w(2, 16, 32)], {"transposed": True}),
    ("F.conv2d", [x(2, 4, 7, 7), w(6, 2, 3, 3), w(6)], {"stride": 2, "padding": 1, "groups": 2}),
    ("F.conv2d", [x(4, 7, 7), w(6, 4, 2, 3)], {"padding": "same", "dilation": [1, 2]}),
    ("F.conv_transpose1d", [x(2, 4, 7), w(4, 6, 3)], {"stride": 2, "output_padding": 1}),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("function", "inputs", "args"), DEFERRED)
def test_the_weight_gradient_comes_later_and_matches_autograd(function, inputs, args):
    graph, node = node_of(function, inputs, args)
    call, factors = node.instance.call, deferred_factors(graph, node)
    generator = torch.Generator().manual_seed(0)
    operands = [
        sample(operand, generator, domain).detach().requires_grad_(operand.requires_grad)
        for operand, domain in zip(call.operands, domains_of(call), strict=True)
    ]
    trained = [operand for operand in operands if operand.requires_grad]
    output = call.run(operands)
    output_grad = torch.randn(output.shape, generator=generator).to(output.dtype)
    expected = torch.autograd.grad(output, trained, output_grad)

    anchor, pending = torch.empty(0, requires_grad=True), []
    run_deferring(call.run, call, factors, operands, anchor, pending).backward(output_grad)
    assert operands[factors.weight].grad is None
    pending.pop().accumulate()
    tolerance = 0.1 if "fp8" in function else 1e-5
    for operand, gradient in zip(trained, expected, strict=True):
        assert (operand.grad - gradient).norm() <= tolerance * gradient.norm()


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        ("F.linear", [x(3, 4), x(5, 4), w(5)]),
        ("torch.mv", [x(3, 4), w(4)]),
        ("recipe.linear_cross_entropy", [x(3, 4), w(5, 4), tensor(3, dtype="int64")]),
    ],
    ids=["only a bias", "a vector", "taken in forward"],
)
def test_other_weight_gradients_are_not_deferred(function, inputs):
    assert deferred_factors(*node_of(function, inputs, {})) is None
