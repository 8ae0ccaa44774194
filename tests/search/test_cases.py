"""Jobs that are easy to plan wrongly, each with its right answer."""

import json
import re
from pathlib import Path

import pytest

import harness
from harness.api.planning import planning_of
from harness.layout.mesh import groups_of
from harness.report.data import plan_data
from support import ROOT, command, one_op, op, spec_of, write_spec
from support import tensor as T

H100 = {"device": "h100"}


def best(**tables):
    return harness.plan_layouts(spec_of(**tables), top=1).plans[0]


def configured(model_type, layers, hidden, heads, ffn, vocab, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    sizes |= {"model_type": model_type, "intermediate_size": ffn, "vocab_size": vocab}
    Path("config.json").write_text(json.dumps(sizes | more))
    return {"hf_config": "config.json"}


def test_a_nodes_name_changes_nothing():
    def parts_s(name):
        ops = [op(name, "nn.Linear", "x", in_features=4096, out_features=4096)]
        model = {"inputs": {"x": T(4096, 4096, dtype="bf16")}, "ops": ops}
        return best(model=model, mesh=H100).parts_s

    assert parts_s("core") == parts_s("dense")
    assert parts_s("core")["attention"] == 0 < parts_s("core")["matmuls"]


def test_attention_with_narrower_values_takes_less():
    def attention_s(width):
        query, value = (T(1, 128, 4096, size, dtype="bf16") for size in (192, width))
        model = one_op("F.scaled_dot_product_attention", query, query, value, is_causal=True)
        return best(model=model, mesh=H100).parts_s["attention"]

    wide, usual, narrow = map(attention_s, (192, 128, 64))
    # The FLOPs fall to 5/6 and 2/3, and the softmax takes as long as before. The usual widths
    # have a kernel of their own, and the profile a fit to it.
    assert 0.75 < usual / wide < 0.9
    assert 2 / 3 < narrow / wide < 0.8


@pytest.mark.parametrize(
    ("window", "train", "keys"),
    [(2048, {}, 2048 - 2048**2 / 2 / 65536), (None, {"doc_len": 4096}, 4096), (None, {}, 65536)],
)
def test_mfu_counts_the_scores_within_a_window_or_a_document(window, train, keys):
    model = configured("mistral", 32, 4096, 32, 14336, 32000, sliding_window=window)
    train, mesh = {"seq": 65536, "global_batch": 8} | train, H100 | {"nodes": 1}
    plan = best(model=model, train=train, mesh=mesh, plan={"cp": 8, "zero": 2})
    weights = 7_241_732_096 - 32000 * 4096 - 65 * 4096  # without the embedding and the norms
    per_token = 6 * weights + 12 * 32 * 4096 * keys
    assert plan.mfu == pytest.approx(plan.tokens_per_s * per_token / (8 * 989e12))


def test_a_device_that_is_like_a_shipped_one_starts_from_it():
    def on(**device):
        mesh = {"device": "mine" if device else "h100", "nodes": 2}
        pins = {"tp": 2, "pp": 1, "cp": 1, "micro_batch": 1}
        devices = {"mine": device} if device else {}
        return best(model={"preset": "llama2_7b"}, mesh=mesh, plan=pins, devices=devices)

    h100, twin = on(), on(like="H100")
    assert (twin.step_s, twin.peak_gib, twin.provenance) == (
        h100.step_s,
        h100.peak_gib,
        h100.provenance,
    )
    slower = on(like="h100", tflops=989 / 2)
    assert slower.parts_s["matmuls"] == pytest.approx(2 * h100.parts_s["matmuls"], rel=0.15)
    rates = {"tflops": 989, "memory_gib": 80, "memory_gb_per_s": 3350}
    plain, hopper = (
        on(**rates, **more).step.constants for more in ({}, {"architecture": "hopper"})
    )
    assert plain["attention"] != hopper["attention"] == h100.step.constants["attention"]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ({"like": "h10"}, "devices.mine.like: no shipped device 'h10'"),
        ({"tflops": 1, "memory_gib": 1}, "devices.mine.memory_gb_per_s: this key is required"),
        ({"like": "h100", "architecture": "hoper"}, "Did you mean 'hopper'"),
    ],
)
def test_a_declared_device_is_checked(device, message):
    tables = {
        "model": {"preset": "llama2_7b"},
        "mesh": {"device": "mine"},
        "devices": {"mine": device},
    }
    status, _, err = command("plan", write_spec(**tables))
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize(
    ("preset", "train", "mesh", "batches"),
    [
        ("llama2_7b", {"framework": "fsdp"}, {"nodes": 3}, (1008, 1032)),
        (
            "bert_base",
            {"framework": "torchtitan", "global_batch": 100},
            {"devices_per_node": 7},
            (98, 105),
        ),
    ],
)
def test_a_batch_that_does_not_divide_is_blamed_with_those_that_would(preset, train, mesh, batches):
    path = write_spec(model={"preset": preset}, train=train, mesh=H100 | mesh)
    status, _, err = command("plan", path)
    assert (status, "train.global_batch: no layout" in err, "pipeline" in err) == (2, True, False)
    assert "Use a batch of {:,} or {:,},".format(*batches) in err
    for batch in batches:
        assert (
            command("plan", path, "--no-report", "--set", f"train.global_batch={batch}").status == 0
        )


def test_the_smallest_mesh_that_fits_is_named_though_the_largest_does_not():
    tables = {"model": {"preset": "llama3_70b"}, "train": {"framework": "deepspeed"}}
    path = write_spec(**tables, mesh=H100 | {"nodes": 1, "devices_per_node": 8})
    nodes = int(
        re.search(r"smallest mesh that fits .*nodes = (\d+),", command("plan", path).err)[1]
    )
    tried = (
        command("plan", path, "--no-report", "--set", f"mesh.nodes={n}")
        for n in range(2, nodes + 1)
    )
    assert [outcome.status == 0 for outcome in tried] == [False] * (nodes - 2) + [True]


def test_a_batch_that_is_left_out_grows_with_the_mesh():
    model = configured("llama", 32, 4096, 32, 14336, 128256, num_key_value_heads=8)
    path = write_spec(model=model, train={"framework": "fsdp"}, mesh=H100)
    assert "The smallest mesh that fits is 2 devices" in command("plan", path).err
    assert command("plan", path, "--no-report", "--set", "mesh.devices_per_node=2").status == 0


@pytest.mark.parametrize("trainer", ["torchtitan", "megatron"])
def test_the_ranks_are_in_an_order_that_the_trainer_has(trainer):
    model = {"family": "llama", "layers": 24, "hidden": 2048, "heads": 32, "kv_heads": 4}
    chip = {"tflops": 900, "memory_gib": 24, "memory_gb_per_s": 900, "link_gb_per_s": 200}
    spec = spec_of(
        model=model | {"vocab": 128256},
        train={"seq": 4096, "global_batch": 96, "framework": trainer},
        mesh={"device": "chip", "nodes": 9, "devices_per_node": 8, "topology": "ring"},
        devices={"chip": chip},
        plan={"pp": 3, "cp": 1},
    )
    result = harness.plan_layouts(spec, export=trainer)
    assert not [reason for reason in result.planned.export.refused if "order" in reason]
    orders = {grid.order for grid in planning_of(spec).space.grids}
    assert (("tp", "cp", "pp", "dp") in orders) == (trainer == "megatron")
    assert len(orders) == 1 + (trainer == "megatron")


def test_a_trainer_that_shares_out_weights_is_offered_equal_stages_too():
    model = {"family": "moe", "layers": 18, "hidden": 5120, "heads": 40, "kv_heads": 4, "ffn": 1408}
    tables = {
        "model": model | {"vocab": 151936, "experts": 8, "top_k": 2, "tied_embeddings": True},
        "train": {"seq": 8192, "global_batch": 84, "framework": "nanotron"},
        "mesh": {"device": "chip", "nodes": 2, "devices_per_node": 6, "inter_node_gbps": 100},
        "devices": {"chip": {"tflops": 900, "memory_gib": 16, "memory_gb_per_s": 2000}},
    }
    assert best(**tables).step_s <= best(**tables, plan={"stage_layers": [6, 6, 6]}).step_s


def test_layers_that_do_not_divide_are_interleaved_too():
    model = configured("deepseek_v3", 61, 7168, 128, 18432, 129280, moe_intermediate_size=2048)
    train = {"seq": 4096, "global_batch": 8192, "framework": "megatron"}
    pins = {"pp": 16, "tp": 1, "cp": 1, "ep": 8, "micro_batch": 1}
    tables = {"model": model, "train": train, "mesh": H100 | {"nodes": 256}}
    found, plain = best(**tables, plan=pins), best(**tables, plan=pins | {"vpp": 1})
    assert found.layout.vpp > 1
    assert found.step_s < plain.step_s


def test_experts_fold_across_tp_and_cp():
    pins = {"tp": 4, "cp": 8, "dp": 1, "pp": 1, "ep": 8, "micro_batch": 1, "recompute": "full"}
    pins["etp"] = 1
    train = {"framework": "megatron", "seq": 32768, "global_batch": 8}
    spec = spec_of(
        model={"preset": "mixtral_8x7b"}, train=train, mesh=H100 | {"nodes": 4}, plan=pins
    )
    result = harness.plan_layouts(spec, export="megatron")
    assert "--expert-tensor-parallel-size 1" in result.planned.export.text
    assert not result.planned.export.refused
    # A rank has one whole expert, and the eight of them are the ranks of one node.
    local = result.plans[0].program
    assert local.sharded.types["layers.mlp.experts.up_proj"].shape == (1, 4096, 14336)
    groups = groups_of(local.graph, local.sizes.mesh, result.plans[0].layout)
    sent = {
        work.task.sized(local.sizes, groups)[:3:2] for work in local.program.communication.items
    }
    assert {group for kind, group in sent if kind == "all_to_all"} == {(8, 1)}
    assert ("all_gather", (8, 4)) in sent  # the ring is still one, over all of cp


@pytest.mark.parametrize(
    ("etp", "shape"), [(1, (1, 4096, 14336)), (2, (1, 4096, 7168)), (4, (1, 4096, 3584))]
)
def test_etp_slices_each_expert(etp, shape):
    pins = {"tp": 4, "cp": 1, "pp": 1, "ep": 8, "etp": etp, "micro_batch": 1}
    tables = {"model": {"preset": "mixtral_8x7b"}, "train": {"framework": "megatron"}}
    result = harness.plan_layouts(
        spec_of(**tables, mesh=H100 | {"nodes": 8}, plan=pins), export="megatron"
    )
    assert result.plans[0].program.sharded.types["layers.mlp.experts.up_proj"].shape == shape
    assert plan_data(result.plans[0])["etp"] == etp
    assert f"--expert-tensor-parallel-size {etp} " in result.planned.export.text


@pytest.mark.parametrize(
    ("preset", "trainer", "pins", "message"),
    [
        ("llama2_7b", "other", {"etp": 2}, "plan.etp: etp = 2 needs a model with experts"),
        ("mixtral_8x7b", "other", {"ep": 8, "etp": 4}, "ep × etp is 32, which does not divide"),
        ("mixtral_8x7b", "other", {"tp": 2, "etp": 4}, "etp = 4 does not divide tp = 2"),
        (
            "mixtral_8x7b",
            "other",
            {"tp": 2, "etp": 1, "sp": False},
            "an etp below tp needs sp = true",
        ),
        (
            "mixtral_8x7b",
            "torchtitan",
            {"tp": 4, "etp": 2, "ep": 4},
            "plan.etp: torchtitan needs etp",
        ),
    ],
)
def test_an_etp_that_cannot_be_is_refused(preset, trainer, pins, message):
    tables = {"model": {"preset": preset}, "train": {"framework": trainer}, "plan": pins}
    status, _, err = command("plan", write_spec(**tables, mesh=H100 | {"nodes": 2}))
    assert (status, message in err) == (2, True), err


def test_stages_are_cut_in_the_layers_own_order():
    model = configured(
        "gemma2", 40, 3584, 16, 14336, 256, num_key_value_heads=8, sliding_window=4096
    )
    pins = {"pp": 2, "tp": 8, "stage_layers": [20, 20], "schedule": "1f1b", "recompute": "full"}
    plan = best(
        model=model, train={"seq": 65536, "global_batch": 8}, mesh=H100 | {"nodes": 2}, plan=pins
    )
    first, second = plan.step.times.sum(1)
    assert first == pytest.approx(second, rel=0.02)


def test_a_trainer_that_beats_plain_pytorch_says_where():
    """Megatron's matmuls add to the step's gradients themselves, where autograd needs an op."""
    out = command(
        "plan", ROOT / "specs" / "llama3_8b.toml", "--export", "megatron", "--no-report"
    ).out
    assert re.search(r"own kernels and precisions it beats the winner: .*optimizer −\d+ ms", out)


def test_each_etp_is_searched_for_a_tp_that_is_pinned_beyond_a_node():
    pins = {"tp": 16, "pp": 1, "cp": 1, "micro_batch": 1}
    tables = {"model": {"preset": "mixtral_8x7b"}, "train": {"framework": "megatron"}}
    found, whole = (
        best(**tables, mesh=H100 | {"nodes": 4}, plan=pins | more) for more in ({}, {"etp": 2})
    )
    assert found.step_s <= whole.step_s


def test_a_trainers_orders_are_all_tried_whichever_comes_first():
    def step_s(orders):
        tables = {"model": {"preset": "llama2_7b"}, "train": {"framework": "ours"}}
        pins, ours = {"tp": 4, "pp": 1, "cp": 1, "micro_batch": 1}, {"ours": {"orders": orders}}
        return best(**tables, mesh=H100 | {"nodes": 2}, plan=pins, frameworks=ours).step_s

    outer, inner = ["pp", "dp", "cp", "tp"], ["pp", "tp", "dp", "cp"]
    assert step_s([outer, inner]) == step_s([inner, outer]) < step_s([outer])
