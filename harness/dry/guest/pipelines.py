"""Make a stage of `torch.distributed.pipelining` assume that other ranks' stages are like it.

Newer releases of torch have the stages vote on whether all of them were given their shapes, and
otherwise tell each other the shapes of their outputs and gradients.
"""

import sys
from dataclasses import replace
from typing import Any

import torch

from .findings import SETTINGS

_NO_SHAPES = (
    "This pipeline stage learns its inputs' shapes from the stage before it, which does not run in "
    "a dry run. Run --rank 0, or give PipelineStage its input_args and output_args."
)


def start() -> None:
    module = sys.modules["torch.distributed.pipelining.stage"]
    stage_type = module.PipelineStage
    if not (SETTINGS and hasattr(stage_type, "_recv_meta")):
        return
    outputs: list[Any] = []  # as this rank's latest stage described them

    def vote(stage: Any, has_backward: bool, received_acc: Any = None) -> torch.Tensor:
        static = not module.InferenceMode.needs_dynamic(stage._user_meta, has_backward)
        return torch.tensor([static and (received_acc is None or bool(received_acc))])

    def send(stage: Any, meta: Any, dst_stage: int) -> None:
        if dst_stage > stage.stage_index:
            stage._dry_outputs = outputs[:] = meta.forward_metas

    def receive(stage: Any, src_stage: int) -> Any:
        if src_stage > stage.stage_index:
            gradients = (
                replace(output, requires_grad=False) if output.requires_grad else None
                for output in stage._dry_outputs
            )
            return module._StageBackwardMeta(tuple(gradients))
        if not outputs:
            raise RuntimeError(_NO_SHAPES)
        return module._StageForwardMeta(tuple(outputs))

    stage_type._warmup_forward_vote = vote
    stage_type._warmup_backward_result = lambda stage, received_result=None: received_result
    stage_type._send_meta, stage_type._recv_meta = send, receive
