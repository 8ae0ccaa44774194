"""Experts, FP8 and NVLink domains as trainers run them, against counts made independently."""

import random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.program.work import Lane, Message, Phase
from harness.spec.schema import MeshSpec
from harness.verify.launching import planned_traffic
from support import spec_of

HIDDEN, FFN, SEQ, LAYERS, EXPERTS, TOP_K = 2048, 768, 4096, 4, 128, 8
MOE = {"family": "moe", "layers": LAYERS, "hidden": HIDDEN, "heads": 32, "ffn": FFN}
MOE |= {"experts": EXPERTS, "top_k": TOP_K}
DENSE = {"family": "llama", "layers": LAYERS, "hidden": 8192, "heads": 64, "ffn": 28672}
PLAIN = {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "micro_batch": 1, "recompute": "none"}
ROWS = SEQ * TOP_K * HIDDEN * 2  # the bytes of a micro-batch's rows at their experts
FP8 = {"matmul_dtype": "fp8"}


def plan_of(model=MOE, pins=None, mesh=None, **train):
    ep = {"ep": 16} if model is MOE else {}
    routing = {"routing": "balanced"} if model is MOE else {}
    spec = spec_of(
        model=model,
        train={"framework": "megatron", "seq": SEQ, "global_batch": 128} | routing | train,
        mesh=mesh or {"device": "h100", "nodes": 2},
        plan={k: v for k, v in (PLAIN | ep | (pins or {})).items() if v is not None},
    )
    return harness.plan_layouts(spec, top=1).plans[0]


def ep_s(**changes):
    return plan_of(**changes).communication_s["ep"]


def test_an_all_to_all_carries_a_row_for_each_choice_four_times_a_layer():
    assert planned_traffic(plan_of())["all_to_all"] == 8 * LAYERS * 4 * ROWS


def test_under_etp_a_rank_sends_only_its_own_tokens():
    plan = plan_of(pins={"tp": 4, "sp": True, "etp": 4, "ep": 4})
    assert planned_traffic(plan)["all_to_all"] == 32 * LAYERS * 4 * ROWS / 4


@pytest.mark.parametrize("dispatcher", ["deepep", "hybridep"])
def test_a_token_crosses_to_a_node_once(dispatcher):
    """On two nodes an all-to-all sends four of its eight copies across, and these send one."""
    assert 2 < ep_s() / ep_s(dispatcher=dispatcher) < 4


def test_hybridep_has_room_for_every_ranks_tokens():
    more = plan_of(dispatcher="hybridep").memory.total - plan_of().memory.total
    assert more == pytest.approx(SEQ * 16 * HIDDEN * 2)


def test_megatron_saves_one_copy_of_the_routed_rows():
    def kept(top_k):
        plan = plan_of(MOE | {"top_k": top_k}, {"ep": 16}, routing="balanced")
        return plan.memory.activations / LAYERS

    # For each choice: the row, both halves of the gate, and their product.
    assert kept(8) - kept(4) == pytest.approx(4 * SEQ * 2 * (HIDDEN + 3 * FFN), rel=0.01)


def test_overlap_needs_a_second_micro_batch():
    assert ep_s(ep_overlap=True, dispatcher="deepep") < 0.6 * ep_s(dispatcher="deepep")
    alone = {"global_batch": 16, "dispatcher": "deepep"}
    assert ep_s(ep_overlap=True, **alone) == pytest.approx(ep_s(**alone))


def test_the_busiest_rank_is_as_drawn_loads_make_it():
    rng, local = random.Random(0), EXPERTS // 16
    loads = [
        max(fmean(rng.gauss(1, 0.1) for _ in range(local)) for _ in range(16)) for _ in range(2000)
    ]
    sent = [planned_traffic(plan_of(routing=how))["all_to_all"] for how in ("real", "balanced")]
    assert sent[0] / sent[1] == pytest.approx(fmean(loads), abs=0.003)


def test_cuda_graphs_take_the_hosts_time_away():
    small = {"pins": {"tp": 8, "sp": True}, "dispatcher": "hybridep"}
    none, partial, full = (plan_of(**small, cuda_graphs=g) for g in ("none", "partial", "full"))
    waits = [plan.parts_s["host and stragglers"] / plan.step_s for plan in (none, partial, full)]
    assert waits[0] > 0.5 > 0.05 > waits[2]
    assert none.step_s > partial.step_s > full.step_s


def kernels_of(plan, phase):
    sizes = plan.program.sizes
    work = (
        w for w in plan.step.work.estimates.work if w.phase == phase and w.lane <= Lane.OPTIMIZER
    )
    return [w.task.sized(sizes, {}).job.instance.call for w in work]


@pytest.mark.parametrize(
    ("framework", "recipe", "in_forward", "once_a_step"),
    [
        # Megatron has four linears a layer, and torchtitan seven.
        ("megatron", "delayed", {"cast": 4, "scale": 0}, {"cast": 4, "scale": 0}),
        ("megatron", "tensorwise", {"cast": 4, "scale": 0}, {"cast": 4, "scale": 4}),
        ("torchtitan", "rowwise", {"cast": 14, "scale": 14}, {"cast": 0, "scale": 0}),
    ],
)
def test_each_recipe_casts_when_its_trainer_does(framework, recipe, in_forward, once_a_step):
    plan = plan_of(DENSE, {"zero": 3}, framework=framework, fp8_recipe=recipe, **FP8)
    for phase, expected in ((Phase.FORWARD, in_forward), (Phase.STEP_END, once_a_step)):
        names = [call.op.name for call in kernels_of(plan, phase)]
        assert {kind: names.count(f"recipe.fp8_{kind}") for kind in expected} == expected


def test_fp8s_gemms_have_the_flops_of_the_plain_ones():
    def flops(**train):
        counted = plan_of(DENSE, **train).program.counted_ops()
        return sum(n * job.work.flops for work, n, (job, _) in counted if work.lane == Lane.MATMUL)

    assert flops(**FP8) == flops()


def test_transformer_engine_saves_its_inputs_in_8_bits():
    less = plan_of(DENSE).memory.activations - plan_of(DENSE, **FP8).memory.activations
    # Of QKV, of the MLP and of its second matmul. Attention keeps its result beside the cast copy.
    assert less == LAYERS * SEQ * (8192 + 8192 + 28672 - 8192)


@pytest.mark.parametrize(("recipe", "share"), [("tensorwise", 0.5), ("blockwise", 1)])
def test_what_is_cast_with_one_scale_is_gathered_in_8_bits(recipe, share):
    def gathered(**train):
        plan = plan_of(DENSE, {"tp": 8, "sp": True}, **train)
        work, groups = plan.step.work.estimates.work, {"tp": (8, 1)}
        sent = (w.task.sized(plan.program.sizes, groups) for w in work if "qkv_proj (all" in w.name)
        return max(message.bytes for message in sent if isinstance(message, Message))

    assert gathered(fp8_recipe=recipe, **FP8) == share * gathered()


@pytest.mark.parametrize(
    ("modules", "dropped"),
    [
        (["layernorm"], 2 * HIDDEN),
        (["moe_act"], TOP_K * FFN),
        (["core_attn"], 0),  # the output projection saves its result
    ],
)
def test_a_module_drops_its_results(modules, dropped):
    rerun = plan_of(pins={"recompute": "selective", "recompute_modules": modules})
    less = (plan_of().memory.activations - rerun.memory.activations) / LAYERS
    assert less == pytest.approx(2 * SEQ * dropped, abs=SEQ * 256)


def test_the_search_takes_the_cheapest_modules_that_fit():
    pins = {"micro_batch": 8, "recompute": "selective"}
    sets = [["moe_act"], ["layernorm"], ["moe_act", "layernorm"], ["moe"], ["layernorm", "moe"]]
    roomy = {"device": "b200", "nodes": 2}
    plans = [plan_of(MOE, pins | {"recompute_modules": own}, roomy) for own in sets]
    for plan in plans:
        headroom = 1 - (plan.memory.total + 2**20) / (182631 * 2**20)
        found = plan_of(MOE, pins | {"headroom": headroom}, roomy)
        fitting = [other.step_s for other in plans if other.memory.total <= plan.memory.total]
        assert found.step_s == pytest.approx(min(fitting), rel=0.01)


def test_a_rack_is_one_nvlink_domain():
    rack = {"device": "gb200", "nodes": 4, "devices_per_node": 4}
    assert ep_s(mesh=rack | {"nvlink_domain": 4}) > 5 * ep_s(mesh=rack)


@settings(max_examples=50)
@given(st.integers(1, 600), st.sampled_from([4, 8]), st.sampled_from([8, 36, 72]))
def test_a_job_takes_as_many_whole_hosts_in_each_domain(nodes, host, domain):
    mesh = MeshSpec(nodes=nodes, devices_per_node=host, nvlink_domain=domain)
    size = mesh.domain_size(None)
    assert size <= domain
    assert size % host == mesh.devices % size == 0
    assert not any(mesh.devices % more == 0 for more in range(size + host, domain + 1, host))


@pytest.mark.parametrize(
    ("model", "train", "pins", "cause"),
    [
        (DENSE, {"dispatcher": "deepep"}, {}, "applies only to the experts"),
        (DENSE, {"fp8_recipe": "delayed"}, {}, "no matmul runs in FP8"),
        (DENSE, {"fp8_recipe": "mxfp8", **FP8}, {}, "has no mxfp8 matmuls"),
        (DENSE, {"fp8_recipe": "rowwise", **FP8}, {}, "megatron has no fp8_recipe"),
        (DENSE, {}, {"recompute_modules": ["mlp"]}, "only selective recompute has modules"),
        (DENSE, {}, {"recompute": "selective", "recompute_modules": ["moe"]}, "none of the model"),
        (MOE, {"expert_imbalance": 1.5}, {}, "loads every expert alike"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(model, train, pins, cause):
    with pytest.raises(harness.HarnessError, match=cause):
        plan_of(model, pins, **train)
