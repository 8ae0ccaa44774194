"""What the unsharded model lets pass as rounding."""

import pytest
import torch

import harness
from harness.verify.reference import Reference
from harness.verify.values import Values
from support import op, spec_of, tensor

EPS = torch.finfo(torch.float32).eps


@pytest.mark.parametrize(
    ("gap", "passes"), [(8 * EPS, True), (-8 * EPS, True), (1e-4, False), (-1e-4, False)]
)
def test_only_a_relu_at_its_corner_may_take_the_other_branch(monkeypatch, gap, passes):
    inputs = {"x": tensor(1, 4, requires_grad=False), "w": tensor(4, parameter=True)}
    ops = [op("gap", "torch.sub", "w", "x"), op("y", "F.relu", "gap")]
    spec = spec_of(model={"inputs": inputs, "ops": ops}, train={"dtype": "fp32"})
    graph = harness.build_graph(spec)
    given = {"w": torch.ones(4), "x": 1 - torch.tensor([[gap, 0.5, 0.5, 0.5]])}
    monkeypatch.setattr(Values, "draw", lambda _, each, repeat: given[each.name].clone())
    reference = Reference(graph, None, values := Values(graph, "cpu"))
    exact = reference.exact.gradients["w", 0]
    turned = exact.clone()
    turned[0] = values.loss_gradient("y")[0, 0] - exact[0]
    difference = reference.judge(("w", 0), turned, exact)
    assert difference.error > 0.01
    assert (difference.excess() <= 1) == passes
