"""What the recipes do to a plan: its memory, its times, its refusals and its advice."""

import re

import pytest
import torch

import harness
from harness.costs.cost_model import CostModel
from harness.costs.device import shipped
from harness.costs.roofline import Cluster, Group
from harness.measure.job import jobs_of
from harness.measure.machine import this_machine
from harness.measure.runner import Runner
from harness.ops import optimizers
from harness.program.optimizer import Optimizer
from support import LLAMA_7B, ROOT, command, instance_of, small_llama, spec_of, tensor, write_spec

PARAMS = 8_030_261_248
ONE_LAYOUT = {"dp": 8, "zero": 0, "micro_batch": 1, "recompute": "full", "headroom": 0}
LARGE = {"tflops": 1000, "memory_gib": 400, "memory_gb_per_s": 3000}


def plan_of(device=LARGE, plan=None, **train):
    spec = spec_of(
        model={"preset": "llama3_8b"},
        train={"global_batch": 8, "kernels": "eager"} | train,
        mesh={"device": "own", "nodes": 1},
        devices={"own": device},
        plan=ONE_LAYOUT | (plan or {}),
    )
    return harness.plan_layouts(spec).plans[0]


HIDDEN = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)


@pytest.mark.parametrize(
    ("train", "gradients", "state"),
    [
        ({"grad_dtype": "fp32"}, 4 * PARAMS, 12 * PARAMS),
        ({"optimizer": "adamw_8bit"}, 2 * PARAMS, (6 + 8 / 256) * PARAMS),
        ({"optimizer": "sgd"}, 2 * PARAMS, 4 * PARAMS),
        ({"optimizer": "muon"}, 2 * PARAMS, 12 * PARAMS - 4 * HIDDEN),
        ({"offload": "optimizer"}, 2 * PARAMS, 0),
        ({"lora": {"rank": 16}}, 2 * 41_943_040, 12 * 41_943_040),
    ],
)
def test_what_is_held_for_each_parameter(train, gradients, state):
    memory = plan_of(**train).memory
    assert (memory.gradients, memory.optimizer) == (gradients, pytest.approx(state))


def test_each_setting_pays_for_its_own_work():
    def seconds(part, **train):
        return plan_of(overlap="none", **train).parts_s[part]

    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(4096, 14336)] * 3
    newton_schulz = 32 * 5 * sum(4 * m * m * n + 2 * m**3 for m, n in shapes) / 1e15
    muon = plan_of(overlap="none", optimizer="muon")
    assert 1 < muon.parts_s["optimizer"] / muon.step.constants["optimizer"] / newton_schulz < 2.5
    there_and_back, on_host = 4 * PARAMS / 25e9, 28 * PARAMS / 35e9
    assert 1 <= seconds("optimizer", offload="optimizer") / (there_and_back + on_host) < 1.2
    traffic = "data-parallel traffic"
    assert seconds(traffic, grad_dtype="fp32") == pytest.approx(2 * seconds(traffic), rel=0.02)
    assert seconds(traffic, lora={"rank": 16}) < seconds(traffic) / 50
    lora = seconds("matmuls", lora={"rank": 16})
    assert 0.66 < lora / seconds("matmuls") < 0.8
    assert lora < seconds("matmuls", lora={"rank": 16}, base_dtype="nf4") < 1.2 * lora


def test_fp8_is_faster_by_less_than_its_peak():
    plain, fp8 = plan_of(), plan_of(LARGE | {"fp8_tflops": 2000}, matmul_dtype="fp8")
    assert 1.2 < plain.parts_s["matmuls"] / fp8.parts_s["matmuls"] < 2
    assert fp8.memory[:3] == plain.memory[:3]


def test_a_measured_fp8_matmul_teaches_other_sizes():
    def job(rows):
        x, weight = tensor(rows, 4096, dtype="bf16"), tensor(4096, 4096, dtype="bf16")
        return jobs_of(instance_of("recipe.fp8_matmul", x, weight))[0]

    cluster = Cluster(shipped()["h100-sxm-80gb"], 1, 8, 400)
    small, large = (CostModel(cluster, {}).op(job(rows)) for rows in (4096, 8192))
    assert small.provenance == "fitted"
    row = job(4096).record("measured", time_us=2 * small.time_us)
    cost_model = CostModel(cluster, {row.key: row})
    assert cost_model.op(job(4096))[:2] == (row.time_us, "measured")
    assert cost_model.op(job(8192))[:2] == (pytest.approx(2 * large.time_us), "fitted")


@pytest.mark.parametrize(
    ("verb", "train", "device", "message"),
    [
        ("plan", {"matmul_dtype": "fp8"}, "a100", "a100-sxm-80gb has no FP8"),
        ("validate", {"matmul_dtype": "fp8"}, "own", "fp8_tflops under [devices.own]"),
        ("plan", {"offload": "optimizer", "optimizer": "muon"}, "h100", "another optimizer"),
    ],
)
def test_refusals(verb, train, device, message):
    tables = small_llama(train=train, mesh={"device": device}, devices={"own": LARGE})
    status, _, err = command(verb, write_spec(**tables))
    assert status == 2
    assert message in err


def test_consumer_cards_talk_over_pcie():
    cost_model = CostModel(Cluster(shipped()["rtx-4090"], 2, 2, 10), {})
    assert 10 < 1e9 / cost_model.collective("all_reduce", Group(2, 1), 1e9).time_us / 1e3 < 32


@pytest.mark.parametrize(
    ("name", "twin"),
    [("adamw", torch.optim.AdamW), ("muon", torch.optim.Muon), ("sgd", torch.optim.SGD)],
)
def test_a_first_update_is_torchs(name, twin):
    start, gradient = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))
    ours, theirs = start.clone(), start.clone().requires_grad_()
    getattr(optimizers, name)(
        ours, gradient, *optimizers.new_state(name, ours, mastered=ours.dtype != torch.float32)
    )
    theirs.grad = gradient
    twin([theirs]).step()
    torch.testing.assert_close(ours - start, theirs.detach() - start, atol=1e-6, rtol=0.01)


def test_8_bit_and_offloaded_states_follow_adamw():
    start, *gradients = torch.randn(6, 20_000, generator=torch.Generator().manual_seed(0))
    exact, coarse, hosted = (start.clone() for _ in range(3))
    states = (
        optimizers.new_state("adamw", exact, False),
        optimizers.new_state("adamw_8bit", coarse, False),
    )
    host = optimizers.new_state("adamw", hosted, True, on_host=True)
    for gradient in gradients:
        optimizers.adamw(exact, gradient, *states[0])
        optimizers.adamw_8bit(coarse, gradient, *states[1])
        optimizers.offloaded(hosted, gradient, "adamw", host)
    assert torch.equal(hosted, exact)
    assert (coarse - exact).norm() < 0.05 * (exact - start).norm()


@pytest.mark.parametrize(
    "train",
    [{"optimizer": name} for name in ("adamw_8bit", "muon", "sgd")] + [{"offload": "optimizer"}],
)
def test_updates_can_be_timed(train):
    spec = spec_of(**small_llama(train=train | {"dtype": "bf16"}))
    graph = harness.build_graph(spec)
    optimizer = Optimizer(spec, graph)
    for _, job in optimizer.update(
        [optimizer.held(each.name, each.type) for each in graph.parameters]
    ):
        row = Runner.on(this_machine()).measure(job, seconds=0.001)
        assert row.time_us, row.note


@pytest.mark.parametrize(
    ("device", "expected"),
    [("rtx-4090", ["lora"]), ("a100", ["optimizer", "offload", "lora"])],
)
def test_the_settings_that_are_advised_make_it_fit(device, expected):
    common = "plan", LLAMA_7B, "--no-report", "--set", f"mesh={{device='{device}'}}"
    status, _, err = command(*common, "--set", "train.global_batch=2")
    advice = re.findall(r"^ +(\w+) = (.*?): ([\d.]+) s a step, [+-][\d.]+ %", err, re.MULTILINE)
    assert (status, [key for key, *_ in advice]) == (3, expected)
    for key, value, seconds in advice:
        changed = "--set", "train.global_batch=2", "--set", f"train.{key}={value}"
        plan = command(*common, *changed, "--json").json["plans"][0]
        assert 0.9 < plan["step_s"] / float(seconds) < 1.01


@pytest.mark.parametrize(
    ("name", "params", "pins"),
    [
        ("llama3_8b_lora", PARAMS + 41_943_040, {"pp": 2, "vpp": 1}),
        ("qwen3_30b_a3b", 30_532_122_624, {"dp": 16, "ep": 8}),
        ("llama3_70b_fp8", 70_553_706_496, {"dp": 128, "tp": 4}),
        ("llama3_70b_fp8_128k", 70_553_706_496, {"dp": 16, "tp": 4, "cp": 8}),
    ],
)
def test_the_shipped_recipes_plan(name, params, pins):
    settings = [f"plan.{key}={value}" for key, value in (pins | {"micro_batch": 1}).items()]
    spec = harness.load_spec(ROOT / "specs" / f"{name}.toml", settings)
    result = harness.plan_layouts(spec, top=1)
    assert result.planned.graph.params == params
    assert 0.1 < result.plans[0].mfu < 0.9


def test_frozen_layers_are_neither_kept_nor_redone_nor_gathered_for_backward():
    whole, half = (
        plan_of(plan={"zero": 3}, overlap="none", **train)
        for train in ({}, {"frozen": ["embed_tokens", "layers.0-15"]})
    )
    assert whole.memory.activations - half.memory.activations == 16 * 8192 * 4096 * 2
    assert half.parts_s["recompute"] == pytest.approx(whole.parts_s["recompute"] / 2)
    # The frozen half is gathered once. The other is gathered twice, and reduced.
    traffic = "data-parallel traffic"
    assert half.parts_s[traffic] / whole.parts_s[traffic] == pytest.approx(4 / 6, abs=0.02)


@pytest.mark.parametrize(
    ("train", "each"),
    [
        ({"optimizer_state": "bf16_moments"}, 12),
        ({"optimizer_state": "bf16"}, 8),
        ({"optimizer_state": "bf16", "framework": "fsdp"}, 8),
        ({"optimizer_state": "bf16", "grad_dtype": "fp32"}, 10),
    ],
)
def test_the_optimizers_state_may_have_16_bits(train, each):
    memory = plan_of(**train).memory
    assert memory.weights + memory.gradients + memory.optimizer == each * PARAMS


@pytest.mark.parametrize(("mastered", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_adamw_with_16_bit_moments_takes_torchs_step(mastered, dtype):
    torch.manual_seed(0)
    weight, grad = (torch.randn(2, 512) / 100).bfloat16()
    theirs = torch.nn.Parameter(weight.to(dtype, copy=True))
    theirs.grad, torchs = grad.to(dtype), torch.optim.AdamW([theirs], fused=True)
    torchs.step()
    state = optimizers.new_state("adamw", weight, mastered, torch.bfloat16)
    assert torch.equal(optimizers.adamw(weight, grad, *state), theirs.detach().bfloat16())
    assert torch.equal(state[0], torchs.state[theirs]["exp_avg"].bfloat16())


def test_an_unfused_adamw_copies_the_second_moments():
    fused, unfused = plan_of(), plan_of(fused_optimizer=False)
    assert unfused.memory.allocated - unfused.memory.inputs == 20 * PARAMS
    assert unfused.parts_s["optimizer"] > 2 * fused.parts_s["optimizer"]


def test_double_quantisation_saves_three_bytes_a_block():
    qlora = {"lora": {"rank": 16}, "base_dtype": "nf4"}
    single, double = plan_of(**qlora), plan_of(**qlora, double_quant=True)
    assert single.memory.weights - double.memory.weights == 3 * HIDDEN / 64


@pytest.mark.parametrize(
    ("train", "zero", "on_host"),
    [
        ({}, 3, 0),
        ({"offload": "optimizer"}, 2, 12),
        ({"offload": "optimizer", "framework": "deepspeed"}, 1, 12),
        ({"offload": "optimizer", "framework": "deepspeed"}, 2, 14),
        ({"offload": "weights"}, 3, 16),
    ],
)
def test_the_host_holds_what_leaves_the_device(train, zero, on_host):
    def state(plan):
        return plan.memory.weights + plan.memory.gradients + plan.memory.optimizer

    pins = {"zero": zero}
    train = train | {"global_batch": 16}  # so that the gradients last between micro-batches
    offloaded, resident = (
        plan_of(plan=pins, **train),
        plan_of(plan=pins, **train | {"offload": "none"}),
    )
    assert offloaded.host_gib * 2**30 == on_host * PARAMS / 8 == state(resident) - state(offloaded)


def test_offloaded_weights_cross_the_hosts_link_in_both_passes():
    settings = {"plan": {"zero": 3}, "lora": {"rank": 1}, "overlap": "none"}
    offloaded, resident = plan_of(offload="weights", **settings), plan_of(**settings)
    added = offloaded.parts_s["data-parallel traffic"] - resident.parts_s["data-parallel traffic"]
    exposed = 0.1  # the copy engines work beside the ops
    assert 1 < added / (exposed * 2 * 2 * PARAMS / 8 / 25e9) < 1.4


def test_offloaded_layers_keep_their_activations_on_the_host():
    offloaded, resident = plan_of(offload_layers=24, seq=2048), plan_of(seq=2048)
    layer_inputs = 24 * 2048 * 4096 * 2
    assert resident.memory.activations - offloaded.memory.activations == layer_inputs
    assert offloaded.host_gib * 2**30 == layer_inputs
    assert offloaded.step_s > resident.step_s


def test_the_peaks_range_is_wider_for_a_trainer_that_was_never_seen():
    def width(**train):
        low, high = (plan := plan_of(**train)).peak_gib_range
        assert low < plan.peak_gib < high
        return high / low

    assert width(framework="transformers") < width(framework="other")
