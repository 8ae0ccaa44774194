"""An FP8 matmul as a trainer runs it: its recipe's scales and casts, and three GEMMs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from harness.graph.graph import Node
from harness.ops.call import TensorType
from harness.ops.composite_parts import MatmulSizes
from harness.ops.instance import Instance
from harness.ops.kinds import kind_of
from harness.program.optimizer import job_of
from harness.program.work import Lane, Launches, Phase
from harness.spec.schema import Spec

Operand = Literal["input", "weight", "gradient"]


class _Recipe(NamedTuple):
    finds_scale: bool  # in a pass of its own, before it casts
    casts_twice: bool  # the transposed copy has other scales, which are found apart
    scaling: str  # that the GEMM applies
    slowdown: float = 1.0  # of that GEMM


_RECIPES = {
    "delayed": _Recipe(False, False, "tensor"),
    "tensorwise": _Recipe(True, False, "tensor"),
    "rowwise": _Recipe(True, True, "block"),
    "blockwise": _Recipe(False, False, "block"),
    # Blackwell's tensor cores apply its scales, which a kernel must first lay out for them.
    # NVIDIA's runs of one layout under both recipes put that at about a tenth of a GEMM.
    "mxfp8": _Recipe(False, False, "tensor", 1.12),
}


@dataclass(frozen=True)
class Gemm:
    gives: Literal["output", "input gradient", "weight gradient"]
    recipe: _Recipe

    def __call__(self, matmul: Instance) -> Launches:
        groups, m, n, k = _sizes(matmul)[:4]
        sizes = {"output": (m, n, k), "input gradient": (m, k, n), "weight gradient": (n, k, m)}
        *outer, inner = sizes[self.gives]
        left, right = (TensorType((groups, rows, inner), torch.float8_e4m3fn) for rows in outer)
        return Launches(
            job_of("recipe.scaled_mm", left, right, self.recipe.scaling), self.recipe.slowdown
        )


@dataclass(frozen=True)
class Cast:
    operand: Operand
    copies: int  # in FP8; with none, it only finds the scale

    def __call__(self, matmul: Instance) -> Launches:
        groups, m, n, k = _sizes(matmul)[:4]
        rows, columns = {"input": (m, k), "weight": (n, k), "gradient": (m, n)}[self.operand]
        tensor = TensorType((groups * rows, columns), matmul.outputs[0].dtype)
        if not self.copies:
            return Launches(job_of("recipe.fp8_scale", tensor), 1)
        return Launches(job_of("recipe.fp8_cast", tensor, self.copies), 1)


class Part(NamedTuple):
    phase: Phase
    lane: Lane
    kernel: Gemm | Cast


def is_fp8(node: Node) -> bool:
    return node.instance.call.op.name == "recipe.fp8_matmul"


def runs_as_one_op(spec: Spec) -> bool:
    """Whether the trainer's FP8 matmul is the graph's op, which `verify` runs and `run` times."""
    is_plain = "other" in (spec.framework.name, spec.framework.like)
    return is_plain and not spec.framework.keeps_fp8 and spec.train.fp8_recipe == "tensorwise"


def gathers_in_fp8(spec: Spec) -> bool:
    return spec.train.fp8_recipe in spec.framework.gathers_fp8


def parts_of(spec: Spec, matmul: Instance, casts_input: bool) -> Iterator[Part]:
    """The kernels of both passes. Another matmul may have cast the input already."""
    recipe, keeps = _RECIPES[spec.train.fp8_recipe], spec.framework.keeps_fp8
    is_compiled = spec.kernels == "compile"  # so the kernel that makes a tensor finds its scale
    *_, for_input, for_weight = _sizes(matmul)

    def casts(operand: Operand, phase: Phase, copies: int, scaled: bool = False) -> Iterator[Part]:
        lane = Lane.OPTIMIZER if phase == Phase.STEP_END else Lane.OTHER
        for own in [1] * copies if recipe.casts_twice else [copies] * bool(copies):
            if recipe.finds_scale and (recipe.casts_twice or not scaled):
                yield Part(phase, lane, Cast(operand, 0))
            yield Part(phase, lane, Cast(operand, own))

    if keeps:
        # Each tensor is cast once, into both of the layouts that the GEMMs want. The kernel that
        # makes an input finds its scale.
        yield from casts("input", Phase.FORWARD, casts_input * (1 + for_weight), scaled=True)
        yield from casts("weight", Phase.STEP_END, 2 * for_weight)
    else:  # backward casts what was saved again, with forward's scale
        yield from casts("input", Phase.FORWARD, casts_input, scaled=is_compiled)
        yield from casts("input", Phase.BACKWARD, casts_input * for_weight, scaled=True)
        yield from casts("weight", Phase.FORWARD, 1, scaled=gathers_in_fp8(spec))
        yield from casts("weight", Phase.BACKWARD, for_input, scaled=True)
    yield from casts("gradient", Phase.BACKWARD, for_input + for_weight, scaled=is_compiled)
    yield Part(Phase.FORWARD, Lane.MATMUL, Gemm("output", recipe))
    if for_input:
        yield Part(Phase.BACKWARD, Lane.MATMUL, Gemm("input gradient", recipe))
    if for_weight:
        yield Part(Phase.BACKWARD, Lane.MATMUL, Gemm("weight gradient", recipe))


def _sizes(matmul: Instance) -> MatmulSizes:
    return MatmulSizes(*kind_of(matmul).cost_shape(matmul)[2])
