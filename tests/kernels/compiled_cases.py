"""The calls that are compiled ahead of time. As a script, prints what is known of their code.

PYTHONPATH=tests python tests/kernels/compiled_cases.py [target] [case]
"""

import sys

import torch
from tabulate import tabulate

import harness_kernels as kernels
from kernel_tools.ahead import compile_ahead

LLAMA_2_7B = {"seq": 4096, "hidden": 4096, "ffn": 11008, "vocab": 32000, "heads": 32}
CASES = {
    "bf16": LLAMA_2_7B,
    "fp16": LLAMA_2_7B | {"dtype": "float16"},
    "fp32": LLAMA_2_7B | {"dtype": "float32"},
    # Triton turns an argument that equals 1 into a constant, which the interpreter never does.
    "ones": dict.fromkeys(LLAMA_2_7B, 1) | {"head_dim": 2},
    "huge": {"seq": 80_000, "hidden": 28_672, "ffn": 28_672, "vocab": 28_672, "heads": 224},
}


def new(*shape, dtype="bfloat16"):
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta", requires_grad=True)


def backward(*outputs):
    torch.autograd.backward([output.sum() for output in outputs])


def run_norms(seq, hidden, dtype="bfloat16", used=2):
    x, weight = new(1, seq, hidden, dtype=dtype), new(hidden, dtype=dtype)
    backward(*kernels.add_rms_norm(x, x, weight)[:used])
    backward(*kernels.add_layer_norm(x, x, weight, weight)[:used])


def run_all(seq, hidden, ffn, vocab, heads, head_dim=128, dtype="bfloat16"):
    run_norms(seq, hidden, dtype)
    table = new(seq, head_dim, dtype=dtype).detach()
    backward(kernels.rope(new(1, seq, heads * head_dim, dtype=dtype), table, table))
    gate, up = new(1, seq, 2 * ffn, dtype=dtype).chunk(2, -1)
    backward(kernels.swiglu(gate, up))
    backward(kernels.bias_gelu(gate, new(ffn, dtype=dtype)))
    backward(kernels.softmax(new(seq, hidden, dtype=dtype)))
    target = torch.empty(seq, dtype=torch.int64, device="meta")
    backward(kernels.cross_entropy(new(seq, vocab, dtype=dtype).clone(), target))


def run_variants():
    """The branches of the kernels that `run_all` does not take."""
    run_norms(4096, 4096, used=1)
    backward(kernels.bias_gelu(new(4096, 16_384), new(16_384), "tanh"))
    backward(kernels.softmax(new(4096, 128_256)))
    backward(kernels.softmax(new(64, 512, 1024), dim=1))
    target = torch.empty(4096, dtype=torch.int64, device="meta")
    backward(kernels.cross_entropy(new(4096, 128_256), target, reduction="none"))


def run_widest():
    """The widest rows that each way of holding one is given."""
    run_norms(4096, 8192)
    run_norms(4096, 16_384)
    backward(kernels.softmax(new(4096, 16_384)), kernels.softmax(new(4096, 32_768)))


def run(*cases):
    for case in cases:
        if case in CASES:
            run_all(**CASES[case])
        else:
            {"variants": run_variants, "widest": run_widest}[case]()


def main(target="sm_90", case="bf16"):
    rows = [
        {"kernel": code.kernel, "tile": "{ROWS} × {COLUMNS}".format(**code.constants)}
        | {"warps": code.constants["num_warps"], "registers": code.registers}
        | {"spilled bytes": code.spilled_bytes, "shared bytes": code.shared_bytes}
        | {"load bytes": {*code.load_bytes}, "store bytes": {*code.store_bytes}}
        for code in compile_ahead(run, case, targets=[target])
    ]
    print(tabulate(rows, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main(*sys.argv[1:])
