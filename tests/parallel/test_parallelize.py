"""`parallelize` on gloo ranks, against the same module unsharded."""

from functools import partial

import pytest
import torch

import harness
import modules
from harness.measure.machine import this_machine
from harness.verify.ranks import LocalRanks
from support import ROOT, spec_of

PLAIN = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "zero": 0, "sp": False, "recompute": "none"}
INPUTS = dict.fromkeys(
    ("DiT", "torch_dit", "custom_dit", "shared_dit", "dropout_dit"), modules.dit_inputs()
)
INPUTS |= dict.fromkeys(("llama", "gpt2", "t5"), modules.tokens()) | {"vit": modules.images()}


@pytest.fixture(scope="module")
def four():
    with LocalRanks(this_machine(0, 1), 4, 4, 120) as ranks:
        yield ranks


def spec_for(name, plan, **train):
    if "dit" not in name.lower():
        pytest.importorskip("transformers")
    model = {"module": "modules:" + name, "inputs": INPUTS[name]}
    mesh = {"device": "a100", "devices_per_node": 4}
    return spec_of(model=model, train={"dtype": "fp32"} | train, mesh=mesh, plan=plan)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("DiT", {"dp": 4}),
        ("DiT", {"dp": 4, "zero": 2, "recompute": "selective"}),
        ("DiT", {"dp": 4, "zero": 3, "zero_group": 2, "recompute": "full", "recompute_layers": 2}),
        ("DiT", {"dp": 2, "tp": 2, "zero": 3, "recompute": "full"}),
        ("torch_dit", {"tp": 4}),
        ("custom_dit", {"dp": 2, "tp": 2}),
        ("shared_dit", {"dp": 2, "tp": 2, "zero": 3}),
        ("llama", {"dp": 2, "tp": 2, "zero": 2, "recompute": "selective"}),
        ("llama", {"tp": 4}),  # above its 2 KV heads, and with a vocabulary of 51
        ("gpt2", {"dp": 2, "tp": 2, "zero": 3}),
        ("t5", {"dp": 2, "tp": 2, "zero": 3, "recompute": "full"}),
        ("vit", {"dp": 2, "tp": 2, "recompute": "full"}),
    ],
)
def test_a_step_matches_the_unsharded_modules(name, layout, four):
    [plan] = harness.plan_layouts(spec_for(name, PLAIN | layout), top=1).plans
    generator = torch.Generator().manual_seed(0)
    data = {
        key: torch.randint(1, 6 if name == "vit" else 50, tensor["shape"], generator=generator)
        if "dtype" in tensor
        else torch.randn(tensor["shape"], generator=generator)
        for key, tensor in INPUTS[name].items()
    }

    def on_rank(folder, process):
        import sys

        sys.path.append(folder)
        import modules

        def step(model, data):
            result = model(**data)
            (loss := getattr(result, "loss", result)).backward()
            torch.optim.SGD(model.parameters(), lr=1.0, foreach=True).step()
            return loss.item()

        torch.manual_seed(0)
        whole = getattr(modules, name)()
        torch.manual_seed(0)
        model = harness.parallelize(getattr(modules, name)(), plan)
        share = process.rank // plan.layout.tp
        own = {key: tensor.chunk(plan.layout.dp)[share] for key, tensor in data.items()}
        losses = step(model, own), step(whole, data)
        weights = {key: weight.full_tensor() for key, weight in model.named_parameters()}
        torch.testing.assert_close(weights, dict(whole.named_parameters()), rtol=1e-4, atol=1e-5)
        held = sum(weight.to_local().numel() for weight in model.parameters())
        return *losses, held / sum(weight.numel() for weight in whole.parameters())

    losses, [expected, *_], held = zip(
        *four.run(partial(on_rank, str(ROOT / "tests")), 120), strict=True
    )
    assert sum(losses) / 4 == pytest.approx(expected, rel=1e-5)
    shards = layout.get("zero_group", layout.get("dp", 1)) if layout.get("zero") else 1
    assert max(held) < (0.85 if "tp" in layout else 1.05) / shards


def test_ranks_of_tp_draw_alike_and_an_old_optimizer_is_refused(four):
    [plan] = harness.plan_layouts(spec_for("dropout_dit", PLAIN | {"tp": 4}), top=1).plans

    def on_rank(folder, process):
        import sys

        sys.path.append(folder)
        import modules

        model = modules.dropout_dit()
        optimizer = torch.optim.SGD(model.parameters())
        harness.parallelize(model, plan)
        torch.manual_seed(process.rank)
        losses = [model(torch.ones(4, 4, 8, 8), torch.ones(4, 16)).item() for _ in range(2)]
        try:
            optimizer.step()
        except harness.InputError as error:
            return *losses, str(error)

    [(first, second, refusal)] = set(four.run(partial(on_rank, str(ROOT / "tests")), 120))
    assert (first != second, "Make it afterwards" in refusal) == (True, True)


def test_the_recommended_plan_is_one_that_it_runs():
    model = {"module": "modules:dit_xl", "inputs": modules.dit_inputs(256, 32)}
    result = harness.plan_layouts(spec_of(model=model, mesh={"device": "h100", "nodes": 1}))
    first = result.plans[0]
    assert (first.layout.pp, first.layout.cp, first.layout.sp, first.layout.zero != 1) == (
        1,
        1,
        False,
        True,
    )
    assert first.step_s <= 1.05 * min(plan.step_s for plan in result.plans)


@pytest.mark.parametrize(
    ("layout", "model", "words"),
    [
        ({"dp": 2, "cp": 2}, modules.DiT, "cannot apply cp = 2"),
        ({"dp": 2, "tp": 2, "sp": True}, modules.DiT, "cannot apply sp"),
        ({"dp": 4}, lambda: modules.DiT(depth=2), "has no blocks.2"),
        ({"dp": 4}, lambda: modules.DiT(width=16), "parameters, and the plan's has"),
    ],
)
def test_what_it_cannot_apply_is_refused(layout, model, words):
    [plan] = harness.plan_layouts(spec_for("DiT", PLAIN | layout), top=1).plans
    with pytest.raises(harness.InputError, match=words):
        harness.parallelize(model(), plan)
