"""`harness dry-run`, on scripts whose memory and traffic can be worked out by hand."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
import torch

from support import Outcome, command, needs_dry_gpu, on_dry_gpu

pytestmark = needs_dry_gpu
GIB, MIB = 2**30, 2**20
DRY_RUN = sys.executable, "-m", "harness", "dry-run"
TORCHRUN = sys.executable, "-m", "torch.distributed.run"

# Four layers of 64 MiB, trained for ever.
TRAINING = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4))).cuda()
{wrap}
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
while True:
    loss = model(torch.randn(8, 4096, device="cuda")).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    {after}
"""
DDP = "dist.init_process_group({}); model = torch.nn.parallel.DistributedDataParallel(model)"
FSDP = "dist.init_process_group(); [fully_shard(each) for each in (*model, model)]"


def script(text):
    Path("train.py").write_text(dedent(text))
    return "train.py"


def training(wrap="", after=""):
    return script(TRAINING.format(wrap=wrap, after=after))


def dry_run(*words):
    done = subprocess.run([*DRY_RUN, *map(str, words)], capture_output=True, text=True, timeout=600)
    return Outcome(done.returncode, done.stdout, done.stderr)


def traffic(result):
    return {(e["kind"], e["ranks"]): e["bytes"] // MIB for e in result["collectives"]}


def test_an_endless_loop_is_ended_and_its_peak_explained():
    after = "print('loss', loss.item()); torch.cuda.reset_peak_memory_stats()"
    outcome = dry_run("--json", "--", sys.executable, training(after=after))
    result = outcome.json
    assert (result["fits"], result["steps"], outcome.err.count("loss 0.0")) == (True, 3, 3)
    # Weights, gradients and two moments, and cuBLAS's workspaces.
    assert 1 < result["allocated_gib"] <= result["peak_gib"] < 1.15
    held = [(each["code"][:14], each["bytes"] // MIB) for each in result["holders"][:3]]
    assert held[0] == ("optimizer.step", 512)
    assert ("model = torch.", 256) in held
    total = sum(each["bytes"] for each in result["holders"])
    assert total / GIB == pytest.approx(result["allocated_gib"], rel=0.01)
    assert [(each["line"], each["calls"]) for each in result["reads"]] == [(13, 3)]
    assert "may have taken another path" in result["notes"][0]


@pytest.mark.parametrize(
    ("rank", "arguments"),
    [(0, "'nccl'"), (13, "'nccl', device_id=torch.device('cuda', 5)"), (63, "'gloo'")],
)
def test_ddp_runs_as_one_of_64_ranks(rank, arguments):
    train = training(DDP.format(arguments))
    result = dry_run("--json", "--ranks", 64, "--rank", rank, "--", sys.executable, train).json
    assert (result["rank"], result["ranks"], result["reads"]) == (rank, 64, [])
    assert traffic(result) == {("all_reduce", 64): 256}
    assert "broadcast" in {each["kind"] for each in result["all_collectives"]}


def test_fsdp2_runs_under_a_torchrun_line_for_eight_nodes():
    launcher = *TORCHRUN, "--nnodes=8", "--nproc-per-node=8", "--rdzv-backend=c10d"
    result = dry_run("--json", "--", *launcher, training(FSDP), "--its-own-flag").json
    assert traffic(result) == {("all_gather", 64): 512, ("reduce_scatter", 64): 256}
    assert result["allocated_gib"] < 0.5


def test_a_step_that_calls_its_optimizer_twice_counts_once():
    train = training(DDP.format(""), after="optimizer.step(); print('stepped')")
    outcome = dry_run("--json", "--ranks", 2, "--steps", 2, "--", sys.executable, train)
    assert (outcome.json["steps"], outcome.err.count("stepped")) == (2, 2)
    assert traffic(outcome.json)["all_reduce", 2] == 256


def test_steps_are_counted_when_the_script_calls_autograds_engine_itself():
    """As Megatron does. Its first step only makes the optimizer's state, as DeepSpeed's may."""
    train = script("""
        import torch, torch.distributed as dist
        dist.init_process_group()
        weight = torch.empty(2**18, device="cuda", requires_grad=True)
        first, second = torch.optim.SGD([weight]), torch.optim.SGD([weight])
        first.step()
        while True:
            loss = weight.sum()
            torch.autograd.Variable._execution_engine.run_backward(
                (loss,), (torch.ones_like(loss),), False, False, (),
                allow_unreachable=True, accumulate_grad=True,
            )
            dist.all_reduce(weight.grad)
            first.step(), second.step(), print("stepped")
    """)
    outcome = dry_run("--json", "--ranks", 2, "--", sys.executable, train)
    assert (outcome.json["steps"], outcome.err.count("stepped")) == (3, 3)
    assert traffic(outcome.json) == {("all_reduce", 2): 1}


def test_a_check_for_overflow_passes_however_it_is_written():
    train = script("""
        import torch
        x = torch.randn(8, device="cuda")
        finite, nan, inf = x.amax().isfinite(), x.sum().isnan(), x.sum().isinf()
        faults = finite.logical_and(finite).logical_not(), ~finite, nan | inf, ~finite | nan
        passes = finite, ~nan, finite & ~inf, nan.logical_or(finite)
        print("SEEN", *map(bool, faults), *map(bool, passes))
    """)
    assert f"SEEN{' False' * 4}{' True' * 4}\n" in dry_run("--", sys.executable, train).err


@pytest.mark.skipif(torch.__version__ < "2.14", reason="its stages ask for shapes otherwise")
@pytest.mark.parametrize(("rank", "shapes"), [(0, ""), (2, "input_args=x, output_args=x")])
def test_a_pipeline_stage_runs_alone(rank, shapes):
    train = script(f"""
        import torch, torch.distributed as dist
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        dist.init_process_group()
        rank, layer = dist.get_rank(), torch.nn.Linear(1024, 1024).cuda()
        x = torch.ones(256, 1024, device="cuda", requires_grad=True)
        stage = PipelineStage(layer, rank, 4, torch.device("cuda", 0), {shapes})
        schedule = Schedule1F1B(stage, 8, loss_fn=torch.nn.functional.mse_loss)
        optimizer = torch.optim.SGD(layer.parameters())
        while True:
            schedule.step(*([] if rank else [x.detach().repeat(8, 1)]))
            optimizer.step()
    """)
    result = dry_run("--json", "--ranks", 4, "--rank", rank, "--", sys.executable, train).json
    # Eight micro-batches of 1 MiB, forward and backward, with each neighbour.
    assert traffic(result) == {("send_recv", 2): 16 * (2 if rank else 1)}


@pytest.mark.parametrize(("ending", "status"), [("os._exit(0)", 0), ("raise KeyError", 1)])
def test_a_lack_of_memory_that_was_caught_does_not_decide(ending, status):
    train = script(f"""
        import os, torch
        weight = torch.empty(2**28, device="cuda", requires_grad=True)
        try:
            torch.empty(2**40, device="cuda")
        except torch.OutOfMemoryError:
            torch.optim.SGD([weight]).step() if {not status} else None
        {ending}
    """)
    outcome = dry_run("--json", "--", sys.executable, train)
    result = json.loads(outcome.out)
    assert (outcome.status, result["allocated_gib"], result["caught_out_of_memory"]) == (
        status,
        1,
        True,
    )


def test_other_ranks_are_taken_to_hold_what_this_one_does():
    train = script("""
        import torch, torch.distributed as dist

        def main(rank):
            dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=4)
            torch.cuda.set_device(rank)
            dist.all_reduce(count := torch.tensor([5]).cuda())
            dist.all_gather_object(objects := [None] * 4, {"rank": rank})
            dist.barrier(host := dist.new_group(backend="gloo"))
            dist.broadcast_object_list(objects, 0, host)
            print("SEEN", count.item(), objects[0], dist.get_backend(host))
            sent = torch.empty(10, 256, device="cuda")
            dist.all_to_all_single(torch.empty_like(sent), sent, [1, 2, 3, 4], [4, 3, 2, 1])
            dist.send(sent, 0)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=4)
    """)
    outcome = dry_run("--json", "--rank", 2, "--", sys.executable, train)
    assert [line for line in outcome.err.splitlines() if "SEEN" in line] == [
        "SEEN 20 {'rank': 2} gloo"
    ]
    sent = {each["kind"]: each["bytes"] for each in outcome.json["collectives"]}
    assert (sent["all_to_all"], sent["send_recv"]) == (10240, 10240)
    assert any("objects from another rank" in each for each in outcome.json["notes"])


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_a_job_that_is_too_large_exits_3_and_names_the_allocation(allocator, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    train = script("""
        import torch
        weights = torch.empty(30 * 2**30, dtype=torch.uint8, device="cuda")
        logits = torch.empty(12 * 2**30, dtype=torch.uint8, device="cuda")
    """)
    outcome = dry_run("--device", "A100-40GB", "--json", "--", sys.executable, train)
    result = json.loads(outcome.out)
    assert (outcome.status, result["fits"], result["allocated_gib"]) == (3, False, 30)
    assert "train.py:4 (logits = torch.empty(" in outcome.err.splitlines()[-1]
    assert "asked for 12.0 GiB" in outcome.err.splitlines()[-1]
    assert [(each["line"], each["bytes"]) for each in result["holders"]] == [(3, 30 * GIB)]


def test_a_request_for_cudnn_gets_a_note_and_a_failure_exits_1():
    train = script("""
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        x = torch.randn(1, 4, 128, 64, device="cuda", dtype=torch.bfloat16)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
        x @ x
    """)
    outcome = dry_run("--", sys.executable, train)
    assert (outcome.status, "It failed" in outcome.out) == (1, True)
    assert "asked for cuDNN's attention" in outcome.out
    assert outcome.err.endswith("error: the command exited with status 1.\n")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(ending):
    """Of one that is killed outright, only those that have left its process group could be."""
    train = script(f"""
        import os, subprocess, time, torch
        torch.ones(1, device="cuda")
        child = subprocess.Popen(["sleep", "600"], start_new_session={ending != signal.SIGKILL})
        open("draft", "w").write(f"{{os.getpid()}} {{child.pid}}")
        os.rename("draft", "pids")
        time.sleep(600)
    """)
    process = subprocess.Popen(
        [*DRY_RUN, "--", sys.executable, train],
        stderr=subprocess.PIPE,
        # A shell's background job would pass on that it ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("pids").exists():
        assert process.poll() is None
        time.sleep(0.1)
    started = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
    os.kill(process.pid, ending)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (-ending if ending == signal.SIGKILL else 128 + ending)
    _, alive = psutil.wait_procs(started, timeout=1)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_a_command_that_never_steps_is_stopped_at_the_time_limit():
    outcome = dry_run("--time-limit", 0.2, "--", "sleep", 600)
    assert (outcome.status, "raise --time-limit" in outcome.err) == (1, True)


def test_a_sitecustomize_of_the_users_still_runs(monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text("print('their own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "their own" in dry_run("--", sys.executable, "-c", "pass").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--device h300 -- true", "no device 'h300'"),
        ("--device mi300x -- true", "is a CUDA device"),
        ("--ranks 8 --rank 8 -- true", "they count from 0"),
        ("--time-limit 0 -- true", "not positive"),
        ("-- no-such-program", "cannot start 'no-such-program'"),
    ],
)
def test_bad_options_are_refused(words, message):
    outcome = command("dry-run", *words.split())
    assert (outcome.status, message in outcome.err) == (2, True)


@pytest.mark.slow
def test_trainer_gives_the_peak_that_ibm_published_for_mistral_7b():
    train = script("""
        import torch
        from transformers import AutoModelForCausalLM, MistralConfig, Trainer, TrainingArguments
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(MistralConfig(), dtype=torch.bfloat16)
        data = [{"input_ids": x, "labels": x} for x in torch.randint(32000, (256, 4096))]
        settings = dict(per_device_train_batch_size=4, gradient_checkpointing=True)
        arguments = TrainingArguments("out", optim="adamw_torch", report_to=[], **settings)
        Trainer(model, arguments, train_dataset=data).train()
    """)
    result = dry_run("--device", "a100", "--json", "--", sys.executable, train).json
    assert result["allocated_gib"] == pytest.approx(67.46, rel=0.005)
    assert list(Path().glob("out/*")) == []  # no checkpoint of a model that learnt nothing


def test_bitwise_ops_take_a_python_number():
    code = "import torch; x = torch.ones(4, dtype=torch.int32, device='cuda'); "
    code += "print((x & 255).dtype, (x.long() | 4294967295).dtype, ((x > 0) & True).dtype)"
    assert on_dry_gpu("-c", code).out.split() == ["torch.int32", "torch.int64", "torch.bool"]
