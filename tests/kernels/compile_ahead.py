"""Compile the kernels for a GPU that is not here, and print facts about the code as JSON.

    python tests/kernels/compile_ahead.py sm_90 [case ...]

The public functions run on meta tensors at Llama-2-7B's shapes, with each launch turned into a
compilation, so the code is specialised as a real call's would be. TRITON_INTERPRET must be unset.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from harness_kernels import _add_rms_norm, _rope, _swiglu

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CASES = {
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    # Triton turns an argument that equals 1 into a constant, which the interpreter never does.
    "ones": {"dtype": torch.bfloat16, "seq": 1, "hidden": 1, "ffn": 1, "heads": 1, "head_dim": 2},
}


def nvidia_facts(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    accesses = re.findall(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", compiled.asm["ptx"])
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "access_bytes": [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses],
    }


def amd_facts(compiled):
    code = compiled.asm["amdgcn"]
    accesses = re.findall(r"\b(?:global|buffer)_(?:load|store)_(\w+)", code)
    return {
        "spilled": int(re.search(r"vgpr_spill_count:\s*(\d+)", code)[1]),
        "access_bytes": [{"dwordx4": 16, "dwordx2": 8, "dword": 4}.get(a, 2) for a in accesses],
    }


def compile_launches(target, case):
    """Facts about the kernel of every launch, forward and backward."""
    found = []

    def compile_only(kernel, tiling, *args, **constants):
        compiled = kernel.warmup(*args, grid=(tiling.programs,), **constants, **tiling.options())
        ir = compiled.asm["ttir"]
        found.append(
            {
                "kernel": compiled.name,
                "warp_size": target.warp_size,
                "offset_types": re.findall(r"tt\.addptr .*, (?:tensor<\S*x)?(i\d+)", ir),
                "multiply_types": re.findall(r"arith\.muli .* : (?:tensor<\S*x)?(i\d+)", ir),
            }
            | (nvidia_facts if target.backend == "cuda" else amd_facts)(compiled)
        )

    _add_rms_norm.launch = _rope.launch = _swiglu.launch = compile_only
    run_all(**CASES[case])
    return found


def backward(*outputs):
    torch.autograd.backward([output.sum() for output in outputs])


def run_all(dtype, seq=4096, hidden=4096, ffn=11008, heads=32, head_dim=128):
    def new(*shape):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    x, table = new(1, seq, hidden), new(seq, head_dim).detach()
    backward(*_add_rms_norm.add_rms_norm(x, x, new(hidden)))
    backward(_add_rms_norm.add_rms_norm(x, x, new(hidden))[0])
    backward(_swiglu.swiglu(*new(1, seq, 2 * ffn).chunk(2, -1)))
    backward(_rope.rope(new(1, seq, heads * head_dim), table, table))


def main(name, *cases):
    target = TARGETS[name]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    print(json.dumps({case: compile_launches(target, case) for case in cases or CASES}))


if __name__ == "__main__":
    main(*sys.argv[1:])
