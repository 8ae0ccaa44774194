"""The hand-written kernels, with their baselines, as cases for the kernel bench."""

import math
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import harness_kernels
from harness.measure.agreement import Inputs
from harness.measure.job import Function
from harness.measure.kernel_bench import Case, compiled_later
from harness_kernels import reference
from harness_kernels.check import check

Shape = tuple[int, ...]


def kernel_cases(tokens: int = 4096, dtype: torch.dtype = torch.bfloat16) -> list[Case]:
    """The hand-written kernels on one sequence of Llama-2-7B."""
    hidden, ffn, vocab, head_dim = 4096, 11008, 32000, 128
    x, inner, logits = (1, tokens, hidden), (1, tokens, ffn), (tokens, vocab)
    scores = (4, tokens, 4096)  # one rank's heads at tp 8; all 32 would take 1 GiB a tensor
    weight, bias, table = (hidden,), (ffn,), (tokens, head_dim)
    # By kernel: inputs, what else forward moves, and what backward moves but a vector's gradient.
    shapes: dict[str, tuple[list[Shape], list[Shape], list[Shape]]] = {
        "add_layer_norm": ([x, x, weight, weight], [x, x], [x, x, x, x, weight]),
        "add_rms_norm": ([x, x, weight], [x, x], [x, x, x, x, weight]),
        "bias_gelu": ([inner, bias], [inner], [inner, inner, inner, bias]),
        "cross_entropy": ([logits], [], [logits, logits]),
        "rope": ([x, table, table], [x], [x, x, table, table]),
        "softmax": ([scores], [scores], [scores] * 3),
        "swiglu": ([inner, inner], [inner], [inner] * 5),
    }
    liger = _liger_kernels()

    def case(name: str, inputs: list[Shape], outputs: list[Shape], backward: list[Shape]) -> Case:
        eager = getattr(reference, name)
        implementations = {
            "eager": eager,
            "triton": partial(_triton, name),
            "compile": compiled_later(eager),
        }
        if name in liger:
            implementations["liger"] = liger[name]
        moved = {"forward": inputs + outputs, "backward": backward}
        return Case(
            name,
            implementations,
            partial(_inputs, name, inputs, dtype),
            {
                direction: sum(map(math.prod, tensors)) * dtype.itemsize
                for direction, tensors in moved.items()
            },
            partial(check, name),
            _LIGER_REMARKS.get(name, "") if liger else "",
        )

    return [case(name, *case_shapes) for name, case_shapes in shapes.items()]


def _triton(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(harness_kernels, name)(*args, **kwargs)  # which raises if Triton is missing


def _inputs(name: str, shapes: list[Shape], dtype: torch.dtype, device: str) -> Inputs:
    args = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    if name == "rope":  # Liger relies on the two halves of a table being equal
        angles = args[1].detach().chunk(2, -1)[0].repeat(1, 2)
        args[1:] = angles.cos(), angles.sin()
    if name == "cross_entropy":
        args.append(torch.randint(shapes[0][1], shapes[0][:1], device=device))
    return tuple(args), {}


_LIGER_REMARKS = {
    "add_layer_norm": "Liger has no fused add, so torch adds before its layer norm.",
    "bias_gelu": "Liger has no such kernel.",
    "cross_entropy": "Liger finds the gradient in forward: compare the sums of both directions.",
    "rope": "Liger rotates in place, and also needs keys: it is given one head of them.",
}


def _liger_kernels() -> dict[str, Function]:
    """Liger-Kernel's functions with our signatures; none if it does not import."""
    try:
        liger = import_module("liger_kernel.transformers.functional")
    except Exception:  # it can fail in many ways against another torch or Triton
        return {}

    def add_layer_norm(input: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
        summed = input + residual
        return liger.liger_layer_norm(summed, weight, bias, 1e-5), summed

    def rope(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        queries = input.unflatten(2, (-1, cos.shape[1])).transpose(1, 2)
        keys = input.new_empty(*input.shape[:2], 1, cos.shape[1]).transpose(1, 2)
        return liger.liger_rope(queries, keys, cos[None], sin[None])[0]

    return {
        "add_layer_norm": add_layer_norm,
        "add_rms_norm": lambda *args: liger.liger_fused_add_rms_norm(*args, 1e-6),
        "cross_entropy": lambda *args: liger.liger_cross_entropy(*args),
        "rope": rope,
        "softmax": lambda *args: liger.liger_softmax(*args),
        "swiglu": lambda *args: liger.liger_swiglu(*args),
    }
