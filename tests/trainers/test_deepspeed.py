"""DeepSpeed's rules and JSON. DEEPSPEED_PYTHON names a Python that launches it, if any."""

import json
import os
from pathlib import Path

import pytest

import harness
from harness.errors import InputError
from harness.trainers.deepspeed import config
from support import command, needs_dry_gpu, small_llama, spec_of

MOE = {"family": "moe", "experts": 4}
PLAIN = {"tp": 1, "pp": 1, "zero": 0, "recompute": "none", "micro_batch": 1}
PYTHON = os.environ.get("DEEPSPEED_PYTHON")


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


def test_no_script_is_shipped_for_a_pipeline():
    with pytest.raises(InputError, match="a pipeline"):
        config.dry_command(exported({"pp": 2}).launch, Path("job.json"), Path.cwd())


@needs_dry_gpu
@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="DEEPSPEED_PYTHON is not set")
@pytest.mark.parametrize("pins", [{"tp": 2, "zero": 1}, {"zero": 3}], ids=str)
def test_the_trainer_launches_it(pins):
    export = exported(pins)
    Path("job.json").write_text(export.text)
    words = config.dry_command(export.launch, Path("job.json"), Path.cwd())
    assert command("dry-run", "--json", "--ranks", 8, "--", PYTHON, *words).json["finished"]
