"""DeepSpeed's rules and JSON. DEEPSPEED_PYTHON names another Python that launches it."""

import json
import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

import harness
from harness.errors import InputError
from harness.trainers.deepspeed import config
from support import command, needs_dry_gpu, small_llama, spec_of

MOE = {"family": "moe", "experts": 4}
OFFLOADED_BF16 = {"offload": "optimizer", "optimizer_state": "bf16"}
PLAIN = {"tp": 1, "pp": 1, "cp": 1, "zero": 0, "recompute": "none", "micro_batch": 1}
PYTHON = os.environ.get("DEEPSPEED_PYTHON") or (find_spec("deepspeed") and sys.executable)


def exported(pins=None, sizes=None, train=None, devices=8):
    train = {"dtype": "bf16", "framework": "deepspeed", "kernels": "eager"} | (train or {})
    mesh = {"device": "h100", "devices_per_node": devices}
    spec = spec_of(**small_llama(sizes, train, mesh=mesh, plan=PLAIN | (pins or {})))
    return harness.plan_layouts(spec, export="deepspeed", top=1).planned.export


@pytest.mark.parametrize(
    ("pins", "sizes", "train", "cause"),
    [
        ({}, {}, {"grad_dtype": "fp32"}, "fp32 gradients only under ZeRO"),
        ({}, {}, {"optimizer_state": "bf16"}, "bf16 optimizer state only under ZeRO"),
        ({"zero": 2}, {}, {"offload": "weights"}, "only under ZeRO-3"),
        ({"tp": 2, "pp": 2, "ep": 2}, MOE, {}, "tp beside expert parallelism"),
        ({"tp": 2, "ep": 4, "zero": 2}, MOE, {"offload": "optimizer"}, "tp beside expert"),
        ({"zero": 3, "zero_group": 4, "ep": 2}, MOE, {}, "no hybrid sharding beside"),
        ({}, {}, {"optimizer_state": "bf16_moments"}, "train.optimizer_state"),
        ({"zero": 1}, {}, OFFLOADED_BF16 | {"optimizer": "sgd"}, "only to its own Adam"),
        ({}, {}, {"offload_layers": 1}, "train.offload_layers"),
    ],
)
def test_what_it_cannot_run(pins, sizes, train, cause):
    with pytest.raises(InputError, match=cause):
        exported(pins, sizes, train)


@pytest.mark.parametrize(("pins", "batch"), [({}, 8), ({"tp": 2}, None), ({"tp": 2, "pp": 2}, 8)])
def test_autotp_is_left_to_work_out_the_batch(pins, batch):
    assert json.loads(exported(pins).text).get("train_batch_size") == batch


@pytest.mark.parametrize(
    ("train", "stage"), [({}, 0), ({"grad_dtype": "fp32"}, 1), ({"offload": "weights"}, 3)]
)
def test_one_device_gets_the_stage_that_has_its_recipe(train, stage):
    zero = json.loads(exported({}, {}, train, devices=1).text)["zero_optimization"]
    assert (zero["stage"], "offload_param" in zero) == (stage, stage == 3)


@pytest.mark.parametrize(
    ("pins", "train", "cause"),
    [({"pp": 2}, {}, "a pipeline"), ({"zero": 2}, OFFLOADED_BF16, "an offloaded bf16")],
)
def test_what_no_script_is_shipped_for(pins, train, cause):
    with pytest.raises(InputError, match=cause):
        config.dry_command(exported(pins, {}, train).launch, Path("job.json"), Path.cwd())


def launch_of(sizes=None, train=None, **knobs):
    launch = exported({}, sizes, train).launch
    return replace(launch, layout=replace(launch.layout, **knobs))


@pytest.mark.parametrize(
    ("sizes", "train", "knobs", "cause"),
    [
        ({}, {}, {"cp": 8}, "divide the 4 heads"),
        ({"hidden": 96, "heads": 12, "kv_heads": 3}, {}, {"cp": 2}, "the 3 KV heads"),
        ({"kv_heads": 1}, {}, {"cp": 4}, None),
        ({}, {}, {"cp": 2, "tp": 2}, "no cp beside"),
        ({}, {}, {"cp": 2, "pp": 2}, "no cp beside"),
        ({}, {"attention": "unfused"}, {"cp": 2}, "unfused"),
    ],
)
def test_ulysses_splits_heads_and_nothing_else(sizes, train, knobs, cause):
    reasons = list(config.refusals(launch_of(sizes, train, **knobs)))
    assert [cause in reason for reason in reasons] == ([True] if cause else [])


def launched(launch):
    """A step's bytes by kind of collective and group size."""
    Path("job.json").write_text(config.write(launch, ()))
    words = config.dry_command(launch, Path("job.json"), Path.cwd())
    result = command("dry-run", "--json", "--ranks", 8, "--", PYTHON, *words).json
    assert (result["finished"], result["steps"]) == (True, 3)
    return {(total["kind"], total["ranks"]): total["bytes"] for total in result["collectives"]}


@needs_dry_gpu
@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="needs deepspeed, or DEEPSPEED_PYTHON")
class TestTheTrainer:
    @pytest.mark.parametrize(
        ("pins", "collective"),
        [({"tp": 2, "zero": 1}, ("all_gather", 4)), ({"zero": 3}, ("reduce_scatter", 8))],
        ids=str,
    )
    def test_shards_over_dp(self, pins, collective):
        assert collective in launched(exported(pins).launch)

    def test_sums_the_gradients_once_a_step_without_zero(self):
        launch = exported().launch
        assert launched(launch)["all_reduce", 8] == pytest.approx(2 * launch.graph.params, rel=0.01)

    def test_ulysses_exchanges_q_k_v_and_the_result_and_sums_in_fp32(self):
        launch = launch_of(dp=4, cp=2, zero=1)
        sent, shard = launched(launch), 16 * 64 * 2  # a rank's tokens × hidden, in bf16
        micro_batches, layers, passes = 2, 4, 2
        assert sent["all_to_all", 2] == micro_batches * layers * passes * 4 * shard
        assert sent["all_reduce", 8] == pytest.approx(4 * launch.graph.params, rel=0.01)
