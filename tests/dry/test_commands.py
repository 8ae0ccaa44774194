"""harness's own commands on the dry GPU, each in a process of its own."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from harness.costs.device import shipped
from harness.dry import dry_environment, library
from harness.errors import HarnessError, InputError
from harness.selftest.stages import STAGES
from support import LLAMA_7B, command, needs_dry_gpu, on_dry_gpu, small_llama, write_spec

pytestmark = needs_dry_gpu
slow = pytest.mark.slow
H100 = shipped()["h100-sxm-80gb"]
SMALL = {"hidden": 256, "ffn": 512}, {"seq": 128, "dtype": "bf16"}


def harness(*words, **options):
    return on_dry_gpu("-m", "harness", *words, **options)


@pytest.fixture(autouse=True)
def _no_time_is_stored():
    yield
    assert not Path("costs.sqlite").exists()


def assert_all_ran(measured, least):
    assert (measured["new"], measured["failed"], measured["skipped"]) == (0, 0, 0)
    assert measured["dry"] >= least


@slow
def test_run_takes_the_cuda_and_triton_path():
    result = harness("run", LLAMA_7B, "--json", "--budget", 600).json
    assert_all_ran(result["measured"], 80)
    assert result["plans"] == command("plan", LLAMA_7B, "--json", "--no-report").json["plans"]
    report = Path(result["report"]).read_text()
    assert re.search(r"fused\.swiglu.*backward, triton.*\| dry", report)
    assert not re.search(r"Measured|\| measured +\|\n", report)


@slow
def test_verify_frees_each_plan_and_predicts_the_allocators_peak():
    plans = harness("verify", LLAMA_7B, "--top", 3, "--steps", 1, "--json").json["plans"]
    assert len(plans) == 3
    for plan in plans:
        assert plan["peak_gib"] == pytest.approx(plan["measured_peak_gib"], rel=0.05)
        assert plan["allocated_gib"] == pytest.approx(plan["measured_allocated_gib"], rel=0.01)
        assert plan["inherited_gib"] < 0.1  # cuBLAS keeps its workspaces
        assert (plan["measured_step_s"], plan["measured_steps_s"]) == (None, [])


@slow
def test_verify_runs_two_ranks_over_nccl():
    spec = write_spec(**small_llama(*SMALL, plan={"tp": 2}))
    result = harness("verify", spec, "--ranks", 2, "--top", 2, "--json", gpus=2).json
    assert [(p["ranks"], p["collectives_match"], p["loss"]) for p in result["plans"]] == [
        (2, True, None)
    ] * 2


@slow
def test_pytest_runs_the_specs_cases():
    words = "--harness", LLAMA_7B, "--harness-budget", 600, "--benchmark-json", "times.json"
    outcome = on_dry_gpu("-m", "pytest", *words, "-v")
    assert outcome.status == 0, outcome.out
    assert "triton-backward" in outcome.out
    assert re.search(r"= \d+ passed", outcome.out)
    assert "skipped" not in outcome.out
    assert not Path("times.json").exists()


@slow
def test_calibrate_surveys_the_card():
    assert_all_ran(harness("calibrate", "--json", "--budget", 600).json["measured"], 250)


def test_calibrate_issues_every_collective():
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    words = "-m", "harness", "calibrate", "--collectives", "--json"
    assert_all_ran(on_dry_gpu(*launcher, *words, gpus=2).json["measured"], 55)


@slow
def test_kernels_bench_runs_every_kernel():
    bench = harness("kernels", "bench", "--json", "--budget", 900).json
    own = [row for row in bench["rows"] if row["implementation"] in ("triton", "compile")]
    assert len(own) >= 4 * 7
    assert {(row["time_us"], row["failed"], "dry GPU" in row["note"]) for row in own} == {
        (None, False, True)
    }
    assert bench["copy_gb_per_s"] is None


@slow
def test_selftest_runs_every_stage():
    record = harness("selftest", "--json", "--budget", 1100).json
    assert record == json.loads(Path("reports/selftest.json").read_text())
    assert {name: each["status"] for name, each in record["stages"].items()} == dict.fromkeys(
        STAGES, "ran"
    )
    results = [result for stage in record["stages"].values() for result in stage["results"]]
    assert not any(each.get("time_us") or each.get("samples_us") for each in results)


def test_a_stage_that_runs_out_of_time_does_not_cost_the_others():
    outcome = harness("selftest", "--stage=timer", "--stage=run", "--budget", 0.2)
    stages = json.loads(Path("reports/selftest.json").read_text())["stages"]
    assert (outcome.status, list(stages)) == (1, ["timer", "run"])
    assert all("time limit" in each["note"] for each in stages.values())
    assert outcome.out.startswith("A dry NVIDIA H100")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_selftest_without_a_gpu_says_how_to_rehearse():
    outcome = command("selftest")
    assert (outcome.status, "harness dry-run -- harness selftest" in outcome.err) == (2, True)


V100 = replace(H100, driver_names=("Tesla V100-SXM2-32GB",), capability="7.0", memory_mib=32510)


@pytest.mark.skipif(str(torch.version.cuda) < "13", reason="this build has kernels for Volta")
def test_an_old_card_says_why_and_plans_from_the_profile():
    outcome = harness("run", LLAMA_7B, "--json", "--no-report", device=V100)
    assert "compute capability is 7.0" in outcome.err
    assert outcome.json["plans"][0]["provenance"]["fitted"] > 0.9
    refused = harness("calibrate", device=V100)
    assert (refused.status, "Traceback" in refused.err) == (1, False)
    assert "error: torch cannot run on this Tesla V100" in refused.err


def test_another_cudnn_on_the_path_is_named():
    script = (
        "import torch, harness.cli\n"
        "torch._C._cudnn.getRuntimeVersion = lambda: (8, 9, 7)\n"
        "harness.cli.main()"
    )
    outcome = on_dry_gpu("-c", script, "run", write_spec(**small_llama(*SMALL)), "--json")
    assert "cuDNN version incompatibility" in outcome.err
    assert outcome.json["plans"]


def test_an_unlisted_card_is_planned_for_by_its_chip():
    card = replace(H100, driver_names=("NVIDIA Z9",), tflops=500)
    spec = write_spec(**small_llama(*SMALL, calibrate={"impls": ["eager"]}))
    outcome = harness("run", spec, "--json", "--budget", 15, device=card)
    assert "NVIDIA Z9 is not a listed device" in outcome.err
    assert_all_ran(outcome.json["measured"], 20)
    assert "nvidia-z9" in Path(outcome.json["report"]).read_text()


def test_without_a_compiler_the_kernels_are_skipped_and_the_plan_stays():
    train = SMALL[1] | {"framework": "megatron", "loss": "fused"}
    spec = write_spec(**small_llama(SMALL[0], train, mesh={"device": "h100"}))
    bare = {"PATH": str(Path(sys.executable).parent), "CC": "no-such-compiler"}
    outcome = harness("run", spec, "--json", "--budget", 15, **bare)
    assert "C compiler" in outcome.err
    assert (outcome.json["measured"]["failed"], outcome.json["measured"]["skipped"] > 0) == (
        0,
        True,
    )
    assert outcome.json["plans"] == command("plan", spec, "--json", "--no-report").json["plans"]


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return monkeypatch


def test_it_is_built_once_into_any_folder(unbuilt):
    assert on_dry_gpu("-c", "import ctypes; ctypes.CDLL(None).dry_peaks").status == 0
    unbuilt.setenv("CC", "no-such-compiler")
    assert dry_environment()["HARNESS_DRY_GPU"] == "NVIDIA H100 80GB HBM3"


def test_it_says_what_is_missing(unbuilt, tmp_path):
    unbuilt.setenv("CC", "no-such-compiler")
    with pytest.raises(InputError, match="C compiler, and CC names 'no-such-compiler'"):
        dry_environment()
    unbuilt.setenv("CC", "false")
    with pytest.raises(HarnessError, match="false could not build the dry GPU"):
        dry_environment()
    (tmp_path / "version.py").write_text("__version__ = '2.13.0+cpu'\ncuda = None\n")
    unbuilt.setattr(library, "_package", lambda name: tmp_path)
    with pytest.raises(InputError, match=r"CUDA build of torch, and this is 2\.13\.0\+cpu"):
        dry_environment()
    unbuilt.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match="needs Linux"):
        dry_environment()


def test_its_c_compiles_without_a_warning(unbuilt):
    unbuilt.setenv("CC", "cc -Wall -Werror")
    assert (library.library_folder() / library.LIBRARY).exists()
