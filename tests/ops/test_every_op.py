"""Every op against real torch on the CPU."""

import operator
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from harness.measure.job import jobs_of
from harness.measure.machine import this_machine
from harness.measure.runner import Runner
from harness.ops import layers, scans
from harness.ops.call import leaves
from harness.ops.kinds import flops, workload
from harness.ops.registry import builtin
from harness.ops.samples import sample_operands
from op_cases import NAMES, cases_of
from support import instance_of

SPACES = {"torch": torch, "F": F, "nn": torch.nn, "Tensor": torch.Tensor, "operator": operator}
SPACES |= {"layers": layers, "scans": scans}
# Torch's counter has no formula for these; tests/ops/test_cases.py has their values.
UNCOUNTED = ("mv", "dot", "grouped_mm", "addmm_", "baddbmm_")
ON_CPU = [name for name in NAMES if name != "Tensor.cuda"]


def real(name, instance, args):
    """The result by torch's own name, and the operands. A module is constructed as a user would."""
    call, space, function = instance.call, *name.split(".")
    operands = [each.clone() for each in sample_operands(call, "cpu")]
    with warnings.catch_warnings(action="ignore"):
        if space == "nn":
            module = getattr(torch.nn, function.replace("SyncBatchNorm", "BatchNorm2d"))(**args)
            module.to(instance.call.operands[-1].dtype if name == "nn.Embedding" else None)
            return module(*operands[: 2 if "Loss" in name else 1]), operands
        positional, named = call.fill(operands)
        return getattr(SPACES[space], function)(*positional, **named), operands


def has_derivative(output):
    try:
        output.backward(torch.ones_like(output), retain_graph=True)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("name", ON_CPU)
def test_matches_real_torch(name):
    for inputs, args in cases_of(name):
        instance = instance_of(name, *inputs, **args)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            result, operands = real(name, instance, args)
        outputs = list(leaves(result, torch.Tensor))
        assert [(o.shape, o.dtype) for o in instance.outputs] == [
            (o.shape, o.dtype) for o in outputs
        ]
        assert [o.requires_grad for o in instance.outputs] == list(map(has_derivative, outputs))
        assert instance.constant == (None if outputs else result)
        assert all(each.isfinite().all() for each in outputs), "the inputs are outside its domain"
        if name != "Tensor.cpu":  # which copies nothing if the tensor is there already
            memory = [each.untyped_storage().data_ptr() for each in operands]
            shared = [each.untyped_storage().data_ptr() in memory for each in outputs]
            assert [alias is not None for alias in instance.aliases] == shared
        is_counted = not name.startswith("scans.") and "sinks" not in args  # see test_scans.py
        if is_counted and not name.endswith(UNCOUNTED) and counter.get_total_flops():
            assert flops(instance) == counter.get_total_flops()
        elif is_counted and instance.call.op.category != "linear":
            assert flops(instance) == 0
        assert (workload(instance, backward=False).bytes == 0) == instance.is_view


@pytest.fixture(scope="module")
def runner():
    return Runner.on(this_machine())


@pytest.mark.parametrize("name", NAMES)
def test_runner_times_it(name, runner):
    inputs, args = next(cases_of(name))
    for job in jobs_of(instance_of(name, *inputs, **args)):
        row = runner.measure(job, seconds=0.001)
        if name == "Tensor.cuda" and not runner.machine.gpu:
            assert (row.status, row.note) == ("skipped", "it needs a GPU")
        else:
            assert row.status == "measured", row.note
            assert row.time_us > 0 or runner.machine.gpu


def test_in_place_forms_come_with_their_ops():
    entries = builtin().entries
    for name in ("Tensor.relu_", "torch.relu_", "F.elu_", "Tensor.add_", "operator.iadd"):
        assert entries[name].in_place
    assert not entries["operator.and_"].in_place
