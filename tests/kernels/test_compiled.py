"""The GPU code, compiled ahead of time: what can be known about it without running it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = {
    "_add_rms_norm_forward",
    "_add_rms_norm_backward",
    "_swiglu_forward",
    "_swiglu_backward",
    "_rope_rotate",
}
CASES = {"sm_80": ["fp16"], "sm_90": ["bf16", "fp32", "ones"], "gfx942": ["bf16"]}


@pytest.fixture(scope="module", params=CASES)
def compiled(request):
    """For one target, each case's launches. Compiling needs a process that does not interpret."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_ahead.py")
    command = [sys.executable, script, request.param, *CASES[request.param]]
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


def test_every_kernel_compiles_without_spills(compiled):
    for launches in compiled.values():
        assert {launch["kernel"] for launch in launches} == KERNELS
        assert [launch for launch in launches if launch["spilled"]] == []


def test_offsets_are_computed_in_64_bits(compiled):
    for launches in compiled.values():
        for launch in launches:
            assert set(launch["offset_types"]) == {"i64"}, launch
            assert "i32" not in launch["multiply_types"], launch


def test_full_size_tensors_move_in_wide_accesses(compiled):
    for case in compiled.keys() - {"ones"}:
        for launch in compiled[case]:
            # Tiles are sized for warps of 32 threads; AMD's 64 share the same bytes.
            wide = 16 * 32 // launch["warp_size"]
            narrow = [size for size in launch["access_bytes"] if size < wide]
            assert len(narrow) < len(launch["access_bytes"]), launch
            # Only the norm's one fp32 for the row is narrow. Triton 3.6 reads it eight times.
            assert set(narrow) == ({4} if "norm" in launch["kernel"] else set()), launch
            assert len(narrow) <= 8, launch
