"""The trainers' habits against what the real trainers did on the dry GPU.

benchmarks/trainer_memory.py --record wrote observed.jsonl, with transformers 5.27, torchtitan 0.2.2
and DeepSpeed 0.20 on torch 2.14.
"""

import json
from pathlib import Path

import pytest

import harness
from harness.spec.framework import Framework, shipped_frameworks
from harness.verify.launching import planned_traffic
from support import command, needs_dry_gpu, on_dry_gpu, spec_of, write_spec

GIB = 2**30
LINES = Path(__file__).with_name("observed.jsonl").read_text().splitlines()
JOBS = [json.loads(line) for line in LINES]
ROOMY = {"devices": {"roomy": {"like": "h100", "memory_gib": 300}}}


def plan_of(model, train, plan, devices, **habits):
    ours = {"ours": {"like": train["framework"], **habits}}
    spec = spec_of(
        model=model,
        train=train | {"framework": "ours"},
        plan=plan,
        mesh={"device": "roomy", "devices_per_node": devices},
        frameworks=ours,
        **ROOMY,
    )
    return harness.plan_layouts(spec, top=1).plans[0]


def errors(job, **habits):
    """Of the allocated peak, the reserved peak, and the worst kind of collective."""
    devices, seen = job["mesh"]["devices_per_node"], job["seen"]
    plan = plan_of(job["model"], job["train"], job["plan"], devices, **habits)
    planned, real = planned_traffic(plan), seen["traffic"]
    missed = [abs(planned.get(kind, 0) - real.get(kind, 0)) for kind in {*planned, *real}]
    memory = plan.stage_memory[0]  # the stage that ran
    return (
        abs(memory.allocated / seen["allocated"] - 1),
        abs(memory.total / seen["reserved"] - 1),
        max(missed, default=0) / max(real.values(), default=1),
    )


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job["train"]["framework"])
def test_the_plan_holds_and_sends_what_the_trainer_did(job):
    allocated, reserved, traffic = errors(job)
    assert allocated < 0.04
    assert reserved < 0.1
    assert traffic < 0.02


HABITS = {
    "transformers": "zero_engine autocasts expandable_segments frees_gradients spells_out_norms "
    "zero2_gathers keeps_head_gathered gathers_from_master reduces_in_16_bits",
    "torchtitan": "zero_engine autocasts copies_split_logits frees_gradients zero2_gathers "
    "gathers_from_master defers_all_reduce buckets_gradients selective pp_keeps_gradients "
    "rotates_fp32_gradients runs_in_rounds",
    "deepspeed": "zero_engine all_reduces_gradients frees_gradients spells_out_norms",
}


@pytest.mark.parametrize(
    ("trainer", "habit"), [(name, habit) for name, own in HABITS.items() for habit in own.split()]
)
def test_without_a_habit_some_job_is_missed(trainer, habit):
    plain = getattr(Framework(), habit)
    assert getattr(shipped_frameworks()[trainer], habit) != plain

    def is_worse(job):
        pairs = zip(errors(job, **{habit: plain}), errors(job), strict=True)
        return any(without > with_it + 0.03 for without, with_it in pairs)

    assert any(is_worse(job) for job in JOBS if job["train"]["framework"] == trainer)


SMALL = {"family": "llama", "layers": 32, "hidden": 1024, "heads": 8, "vocab": 32768}


def test_gathered_logits_are_whole_on_every_rank():
    train = {"framework": "megatron", "seq": 4096, "global_batch": 1, "kernels": "eager"}
    pins = {"tp": 4, "sp": False, "recompute": "full"}
    split, whole = (plan_of(SMALL, train, pins, 4, gathers_logits=has) for has in (False, True))
    logits = 4096 * 32768
    # The loss's backward holds three fp32 tensors of that shape.
    more = whole.memory.allocated - split.memory.allocated
    assert more == pytest.approx(3 * 4 * logits * 3 / 4, rel=0.02)
    gathered = [planned_traffic(plan).get("all_gather", 0) for plan in (split, whole)]
    assert gathered[1] - gathered[0] == 2 * logits


@pytest.mark.parametrize(("habit", "pins"), [("gathers_logits", {"tp": 2}), ("ulysses", {"cp": 2})])
def test_real_ranks_give_the_unsharded_loss(habit, pins):
    model = {"family": "llama", "layers": 1, "hidden": 32, "heads": 4, "ffn": 64, "vocab": 256}
    spec = write_spec(
        model=model,
        train={"framework": "ours", "seq": 8, "global_batch": 2, "dtype": "fp32"},
        frameworks={"ours": {habit: True}},
        plan=pins,
    )
    assert command("verify", spec, "--ranks", 2, "--top", 1).status == 0


FROZEN_UNDER_FSDP1 = """
import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.utils.checkpoint import checkpoint

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base = torch.nn.Linear(64, 64).requires_grad_(False)
        self.adapter = FSDP(torch.nn.Linear(64, 64).cuda())

    def forward(self, x):
        return self.base(x) + self.adapter(x)

class Model(torch.nn.ModuleList):
    def forward(self, x, reentrant):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x.sum()

torch.distributed.init_process_group("nccl", "file://" + __import__("os").path.abspath("store"),
                                     rank=0, world_size=1)
for reentrant in (False, True):
    model = FSDP(Model(FSDP(Layer().cuda()) for _ in range(32)))
    torch.cuda.reset_peak_memory_stats()
    model(torch.ones(2**20, 64, device="cuda", requires_grad=True), reentrant).backward()
    print(torch.cuda.max_memory_allocated() / 2**28)
"""


@needs_dry_gpu
def test_a_reentrant_checkpoint_around_fsdp1_keeps_a_gradient_for_each_frozen_layer():
    outcome = on_dry_gpu("-c", FROZEN_UNDER_FSDP1)
    plain, leaking = map(float, outcome.out.split())  # in layer inputs
    train = {"framework": "fsdp", "seq": 4096, "global_batch": 64, "lora": {"rank": 8}}
    pins = {"zero": 3, "recompute": "full", "micro_batch": 32}
    peaks = [
        plan_of(SMALL, train | {"loss": "fused"}, pins, 2, checkpoints_around_fsdp1=has).memory
        for has in (False, True)
    ]
    more = (peaks[1].allocated - peaks[0].allocated) / (32 * 4096 * 1024 * 2)
    assert more == pytest.approx(leaking - plain, abs=2)
    assert more > 28


@pytest.mark.parametrize("habit", ["holds_gathers", "stages_weight_gathers"])
def test_nanotrons_buffers_are_reserved_and_not_allocated(habit):
    train = {"framework": "nanotron", "seq": 4096, "global_batch": 2}
    pins = {"tp": 2, "pp": 1, "sp": True, "zero": 1, "recompute": "none", "micro_batch": 1}
    without, with_it = (plan_of(SMALL, train, pins, 4, **{habit: has}) for has in (False, True))
    assert with_it.memory.allocated == without.memory.allocated
    half_of_the_weights, gathered = without.memory.weights / 2, 32 * 2 * 4096 * 1024
    expected = gathered if habit == "holds_gathers" else half_of_the_weights
    assert with_it.memory.total - without.memory.total == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("train", "plan", "engine"),
    [
        ({}, {}, "fsdp"),
        ({}, {"zero": 1}, "deepspeed"),
        ({"offload": "optimizer"}, {}, "deepspeed"),
        ({"zero_engine": "deepspeed"}, {"zero": 3}, "deepspeed"),
    ],
)
def test_transformers_takes_deepspeed_for_what_fsdp_lacks(train, plan, engine):
    spec = spec_of(model=SMALL, train={"framework": "transformers"} | train, plan=plan)
    assert (spec.framework.name, spec.framework.zero_engine) == ("transformers", engine)


def test_another_trainer_has_no_choice_of_engine():
    with pytest.raises(harness.HarnessError, match="megatron has no choice of ZeRO engine"):
        spec_of(model=SMALL, train={"framework": "megatron", "zero_engine": "deepspeed"})


def test_ulysses_sends_what_deepspeeds_did():
    train = {"framework": "deepspeed", "seq": 8192, "global_batch": 4}
    pins = {"cp": 4, "tp": 1, "pp": 1, "zero": 3, "micro_batch": 1, "recompute": "full"}
    traffic = planned_traffic(plan_of({"preset": "llama3_8b"}, train, pins, 8))
    seen = {"all_gather": 56.3 * GIB, "all_to_all": 7.5 * GIB, "reduce_scatter": 59.8 * GIB}
    assert traffic == pytest.approx(seen, rel=0.01)
