"""From a run's files to its spec, its plan and what should change."""

import json
from pathlib import Path

import pytest

import harness
from harness.diagnose.job import job_of
from harness.trainers.reading import Observed, Reading
from made_traces import Job, write_traces
from support import command, write_spec

SCRIPT = """#!/bin/bash
TP=4
torchrun --nnodes 1 --nproc-per-node 4 pretrain_gpt.py --num-layers 4 --hidden-size 2048 \\
  --num-attention-heads 4 --seq-length 2048 --max-position-embeddings 2048 --vocab-size 32768 \\
  --tokenizer-type NullTokenizer --bf16 --micro-batch-size 1 --global-batch-size 32 \\
  --tensor-model-parallel-size $TP --recompute-granularity full --recompute-method uniform \\
  --recompute-num-layers 1 --deterministic-mode
"""
MODEL = {"family": "llama", "layers": 2, "hidden": 512, "heads": 1}


def log_of(step_s):
    line = " iteration {}/ 9 | elapsed time per iteration (ms): {} | global batch size: 32 |\n"
    Path("train.log").write_text("".join(line.format(n, step_s * 1e3) for n in range(1, 6)))
    return "train.log"


def diagnosed(*words, script=SCRIPT):
    Path("run.sh").write_text(script)
    return command("diagnose", "run.sh", *words, "--json", "--no-report").json


def joined(*readings, spec=None, device=None, overrides=()):
    files = {Path(f"file{index}"): reading for index, reading in enumerate(readings)}
    return job_of(files, spec and Path(write_spec(**spec)), device, overrides, False)


def test_with_no_gpu_named_there_is_no_prediction_and_the_option_is_given():
    found = diagnosed(log_of(0.5))
    assert (found["predicted"], found["best"], found["trace"]) == (None, None, None)
    assert found["spec"]["mesh"] == {"device": None, "nodes": 1, "devices_per_node": 4}
    assert [missing["option"] for missing in found["missing"]] == ["--device NAME"]
    assert (found["spec"]["plan"]["dp"], found["observed"]["step_s"]) == (1, 0.5)
    assert "--deterministic-mode" in found["unmodelled"]


def test_the_changed_flags_give_the_best_plan_and_the_written_spec_the_same_one():
    found = diagnosed("--device", "H100", "--write-spec", "run.toml")
    own, best, finding = found["predicted"], found["best"], found["findings"][0]
    assert finding["cause"] == "a better layout"
    assert finding["seconds"] == pytest.approx(own["step_s"] - best["step_s"])
    assert "--tensor-model-parallel-size 1" in finding["remedy"]
    [planned] = command("plan", "run.toml", "--json", "--no-report", "--top", "1").json["plans"]
    assert planned["step_s"] == pytest.approx(own["step_s"])

    script = SCRIPT.rstrip()
    for flag, value in finding["changes"].items():
        if value is None:
            script = script.replace(f"{flag} ", "--seed ")
        else:
            script += f" {flag} {value}"
    changed = diagnosed("--device", "H100", script=script)
    assert changed["predicted"]["step_s"] == pytest.approx(best["step_s"])
    assert "a better layout" not in [finding["cause"] for finding in changed["findings"]]


def test_the_gap_to_the_plan_is_a_finding_until_a_trace_explains_it():
    predicted_s = diagnosed("--device", "h100")["predicted"]["step_s"]
    first = diagnosed(log_of(predicted_s + 3), "--device", "h100")["findings"][0]
    assert first["cause"] == "slower than its layout should be"
    assert first["seconds"] == pytest.approx(3)

    paths, _ = write_traces(Job(loader_us=3e6))
    found = diagnosed("train.log", *paths)
    assert found["spec"]["mesh"]["device"] == "h100-sxm-80gb"
    causes = [finding["cause"] for finding in found["findings"]]
    assert causes[0] == "the data loader"
    assert "slower than its layout should be" not in causes


def test_no_gain_is_claimed_for_a_run_that_beats_the_best_plan():
    found = diagnosed(log_of(0.001), "--device", "h100")
    assert found["findings"] == []
    assert any("No GPU is that fast" in warning for warning in found["warnings"])


def test_a_setting_is_offered_as_the_trainers_flag():
    script = SCRIPT.replace("--deterministic-mode", "--attention-backend unfused")
    findings = diagnosed("--device", "h100", script=script)["findings"]
    assert {"--attention-backend": "fused"} in [finding["changes"] for finding in findings]


def test_no_overlap_of_tp_is_promised_where_no_flag_would_give_it():
    script = SCRIPT.replace("TP=4", "TP=2")
    findings = diagnosed("--device", "a100-pcie-80gb", script=script)["findings"]
    assert not any('overlap = "all"' in finding["evidence"] for finding in findings)
    with_sp = script.replace("--bf16", "--bf16 --sequence-parallel")
    findings = diagnosed("--device", "a100-pcie-80gb", script=with_sp)["findings"]
    assert any("--tp-comm-overlap" in finding["changes"] for finding in findings)


def test_megatron_deepspeed_keeps_its_jsons_offload_and_is_not_told_megatrons_flags():
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    Path("ds.json").write_text(json.dumps({"zero_optimization": zero, "bf16": {"enabled": True}}))
    script = SCRIPT.replace("--bf16", "--bf16 --deepspeed")
    found = diagnosed("ds.json", "--device", "h100", script=script)
    assert (found["spec"]["train"]["offload"], found["spec"]["plan"]["zero"]) == ("optimizer", 2)
    changes = [key for finding in found["findings"] for key in finding["changes"]]
    assert {"plan.tp", "train.offload"} <= set(changes)
    assert not any(key.startswith("--") for key in changes)


def test_a_default_that_leaves_too_few_gpus_is_named_and_the_log_is_still_read():
    script = SCRIPT.replace("--nnodes 1", "--nnodes ${SLURM_NNODES:-1}").replace("TP=4", "TP=8")
    found = diagnosed(log_of(2), "--device", "h100", script=script)
    assert (found["predicted"], found["observed"]["step_s"]) == (None, 2)
    assert "--set mesh.nodes=N" in found["warnings"][0]
    assert any("SLURM_NNODES=1" in note for note in found["notes"])


def test_the_written_spec_keeps_the_runs_own_stages():
    script = SCRIPT.replace("TP=4", "TP=1").replace(
        "--bf16", "--bf16 --pipeline-model-parallel-size 2"
    )
    own = diagnosed("--device", "h100", "--write-spec", "run.toml", script=script)["predicted"]
    [planned] = command("plan", "run.toml", "--json", "--no-report", "--top", "1").json["plans"]
    assert planned["stage_layers"] == own["stage_layers"] == [2, 2]


def test_files_of_two_runs_are_doubted():
    [path, _], _ = write_traces(Job(ranks=2, layers=1))
    Path("again.json").write_bytes(path.read_bytes())
    ranks, twice = diagnosed(path, "again.json", "--set", "model.family=None")["warnings"]
    assert "2 in again.json and 4 in run.sh" in ranks
    assert "2 traces are of rank 0" in twice


def test_in_python_a_dict_is_a_spec_and_the_repr_says_what_is_missing():
    found = harness.diagnose_run(log_of(2), spec={"model": MODEL, "mesh": {"nodes": 1}})
    assert (
        repr(found) == "<Diagnosis: observed 2 s; missing train.seq, mesh.device, plan.micro_batch>"
    )


def test_the_report_has_the_three_steps():
    Path("run.sh").write_text(SCRIPT)
    outcome = command("diagnose", "run.sh", log_of(2), "--device", "h100")
    report = Path("reports/run-diagnosis.md").read_text(encoding="utf-8")
    for text in (outcome.out, report):
        assert text.index("Observed: 2.00 s") < text.index("Best: ") < text.index("Not modelled")
    assert "(run-diagnosis.steps.png)" in report


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--device", "a10O"], "Did you mean 'a10"),
        (["--write-spec", "run.sh"], "one of the inputs"),
        (["--device", "h100", "--set", "plan.tp=3"], "--set plan.tp=3"),
        (["--device", "h100", "--set", "mesh.nodes=x"], "--set mesh.nodes=x"),
        (["--set", "mesh=3"], "it is a table"),
        (["--spec", "absent.toml"], "absent.toml: cannot read it"),
        (["."], "it is a folder"),
        (["absent.log"], "absent.log: cannot read it"),
    ],
)
def test_a_bad_option_is_named(words, cause):
    Path("run.sh").write_text(SCRIPT)
    outcome = command("diagnose", "run.sh", *words)
    assert outcome.status == 2
    assert cause in outcome.err
    assert Path("run.sh").read_text() == SCRIPT


def test_a_spec_runs_no_code_unless_it_is_trusted():
    Path("model.py").write_text("open('ran', 'w')")
    spec = write_spec(model={"module": "model.py:make"}, plan={"micro_batch": 1})
    [path], _ = write_traces(Job(ranks=1, layers=1))
    with pytest.raises(harness.InputError, match="--trust-code"):
        harness.diagnose_run(path, spec=spec)
    assert not Path("ran").exists()


def test_set_holds_over_a_log_over_a_config_over_the_spec():
    def reading(observed, **plan):
        return Reading("a file", {"plan": plan}, observed=observed)

    log, config = reading(Observed(1), tp=2, pp=2), reading(Observed(), tp=4, pp=4, cp=4)
    spec = {"plan": {"tp": 8, "pp": 8, "cp": 8, "ep": 8, "zero": [1, 3]}}
    job = joined(log, config, spec=spec, overrides=["plan.tp=1"])
    assert job.tables["plan"] == {"tp": 1, "pp": 2, "cp": 4, "ep": 8}
    assert "plan.pp is 4 in file1 but 2 in file0, which is used." in job.notes


def test_an_assumption_gives_way_to_anything_that_is_stated():
    log = Reading("a log", assumed={"plan.zero": (3, "It is taken to be 3.")})
    alone, told = joined(log), joined(log, spec={"plan": {"zero": 2}})
    assert (alone.tables["plan"], alone.notes) == ({"zero": 3}, ("It is taken to be 3.",))
    assert (told.tables["plan"], told.notes) == ({"zero": 2}, ())


def test_a_model_that_is_defined_otherwise_replaces_the_whole_of_another():
    reading = Reading("a log", {"model": MODEL})
    assert joined(reading, spec={"model": {"preset": "llama2_7b"}}).tables["model"] == MODEL
    assert joined(reading, overrides=["model.preset=gpt2"]).tables["model"] == {"preset": "gpt2"}


@pytest.mark.parametrize(
    ("ranks", "device", "overrides", "placed"),
    [
        (16, None, [], (None, None)),
        (16, "h100", [], (2, 8)),
        (16, "gb200", [], (4, 4)),
        (2, "h100", [], (1, 2)),
        (12, "h100", [], (None, None)),
        (12, None, ["mesh.devices_per_node=6"], (2, 6)),
        (16, "h100", ["mesh.nodes=4"], (4, 4)),
        (None, "gb200", ["mesh.nodes=3"], (3, 4)),
    ],
)
def test_ranks_are_placed_on_nodes(ranks, device, overrides, placed):
    job = joined(Reading("a log", devices=ranks), device=device, overrides=overrides)
    assert tuple(map(job.tables["mesh"].get, ("nodes", "devices_per_node"))) == placed


def test_a_rate_gives_the_step_once_the_batch_and_the_devices_are_known():
    reading = Reading("a log", observed=Observed(tokens_per_s_per_device=4096))
    assert joined(reading).observed.step_s is None
    spec = {"train": {"seq": 8192, "global_batch": 64}, "mesh": {"nodes": 4}}
    assert joined(reading, spec=spec).observed.step_s == 4


def test_a_deepspeed_config_serves_the_trainer_whose_state_is_beside_it():
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}
    config |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    Path("ds.json").write_text(json.dumps(config))
    state = {"global_step": 10, "max_steps": 10, "train_batch_size": 2, "log_history": []}
    Path("trainer_state.json").write_text(json.dumps(state))
    spec = write_spec(model=MODEL, train={"seq": 512}, mesh={"device": "a100", "nodes": 1})
    found = harness.diagnose_run(["trainer_state.json", "ds.json"], spec=spec)
    train = found.job.tables["train"]
    assert (train["framework"], train["zero_engine"]) == ("transformers", "deepspeed")
    assert (train["global_batch"], found.predicted.layout.zero) == (64, 2)
