"""The flags of a run that harness does not model, and the models that no family has."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import get_args

from harness.spec.framework import Module
from harness.trainers.megatron import combined, model_flags, rope
from harness.trainers.megatron.arguments import Arguments, Undecided

# Each changes the time or the memory, unless it has the value after its `=`.
_COSTLY = """
    apply-residual-connection-post-layernorm fp32-residual-connection attention-output-gate
    attn-logit-softcapping qk-l2-norm qk-clip no-rope-freq softmax-type=vanilla
    squared-relu quick-geglu moe-shared-expert-gate
    no-gradient-accumulation-fusion no-masked-softmax-fusion no-bias-dropout-fusion
    deterministic-mode disable-jit-fuser fp16-lm-cross-entropy use-transformer-engine-op-fuser
    moe-router-fusion moe-router-padding-for-quantization moe-router-padding-for-fp8
    fp4-format fp4 first-last-layers-bf16 no-fp8-wgrad
    use-tp-pp-dp-mapping hierarchical-context-parallel-sizes dynamic-context-parallel
    tensor-parallel-num-weight-shards=1 ds-sequence-parallel-size=1 standalone-embedding-stage
    defer-embedding-wgrad-compute delay-wgrad-compute overlap-param-gather-with-optimizer-step
    microbatch-group-size-per-virtual-pipeline-stage use-ring-exchange-p2p use-sharp use-nccl-ub
    nccl-ub fsdp-double-buffer distribute-saved-activations distribute-checkpointed-activations
    partition-activations checkpoint-in-cpu fine-grained-activation-offloading
    optimizer-offload-fraction=1.0 main-params-dtype=fp32|torch.float32 empty-unused-memory-level=0
    rampup-batch-size step-batch-size-schedule reset-attention-mask use-varlen-dataset sft
    dataloader-inter-document-masking sequence-packing-scheduler freeze-all-layers
    random-ltd curriculum-learning-legacy data-efficiency-curriculum-learning
"""
_UNLESS = {f"--{name}": usual for name, usual in re.findall(r"([\w-]+)=?(\S*)", _COSTLY)}
# These do so only with some values, or beside some other flags.
_WHEN: dict[str, Callable[[Arguments], object]] = {
    "--cp-comm-type": lambda args: (
        args["--context-parallel-size"] > 1
        and set(args["--cp-comm-type"]) != {"p2p"}
        and not args["--window-size"]
    ),
    "--position-embedding-type": lambda args: (
        args["--position-embedding-type"] not in ("learned_absolute", "rope", "yarn", "none")
    ),
    "--no-rope-fusion": lambda args: rope.is_rotary(args),
    "--no-apply-rope-fusion": lambda args: rope.is_rotary(args),
    "--no-bias-swiglu-fusion": lambda args: args["--swiglu"],
    "--no-overlap-p2p-communication": lambda args: args["--pipeline-model-parallel-size"] > 1,
    "--recompute-num-layers": lambda args: (
        combined.stated_recompute(args) == "full"
        and args["--recompute-method"] == "uniform"
        and args["--recompute-num-layers"] > 1
    ),
    "--recompute-modules": lambda args: set(args["--recompute-modules"]) - {*get_args(Module)},
    "--sgd-momentum": lambda args: args["--optimizer"] == "sgd" and args["--sgd-momentum"],
    "--exp-avg-dtype": lambda args: args["--exp-avg-dtype"] != args["--exp-avg-sq-dtype"],
    "--moe-expert-capacity-factor": lambda args: not combined.is_at_capacity(args),
    "--moe-token-dispatcher-type": lambda args: (
        model_flags.has_experts(args) and args["--moe-token-dispatcher-type"] == "allgather"
    ),
    "--moe-router-num-groups": lambda args: args["--moe-router-score-function"] == "softmax",
}
# Flags for logging, data, checkpoints, evaluation, the learning rate and other values.
_QUIET = re.compile(
    r"""\b(log|logging|logger|tensorboard|wandb|mlflow|timing|profile|profiler|straggler
    |data|dataset|dataloader|split|tokenizer|tiktoken|vocab|merge|mmap|workers|eod|fim
    |save|load|ckpt|finetune|eval|validation|exit|timeout|rerun|ft|seed
    |lr|warmup|decay|adam|beta1|beta2|clip-grad|init-method|scheduler|loss-scale|hysteresis
    |coeff|bias-update-rate|loss-scaling-factor|amax|margin|gc|mcore|experimental)\b
    |^--(.*-checkpoint(-args)?|train-tokens|distributed-backend|local-rank|deepspeed-config
    |no-pipeline-parallel|reset-position-ids|apply-layernorm-1p|apply-query-key-layer-scaling
    |attention-softmax-in-fp32|rotary-interleaved|rope-type|trust-remote-code|te-rng-tracker
    |moe-enable-deepep|use-cpu-initialization|no-initialization|calculate-per-token-loss
    |deepspeed-activation-checkpointing|no-barrier-with-level-1-timing)$""",
    re.VERBOSE,
)
_OTHER_MODELS = {
    "--hybrid-layer-pattern": "a hybrid of Mamba and attention",
    "--hybrid-override-pattern": "a hybrid of Mamba and attention",
    "--is-hybrid-model": "a hybrid of Mamba and attention",
    "--experimental-attention-variant": "linear or sparse attention",
    "--linear-attention-freq": "linear attention",
    "--heterogeneous-layers-config-path": "layers of differing sizes",
    "--heterogeneous-layers-config-encoded-json": "layers of differing sizes",
    "--moe-latent-size": "experts in a latent space",
    "--enable-mhc-connections": "several residual streams",
    "--decoder-seq-length": "an encoder with a decoder",
    "--retro-add-retriever": "a retriever",
    "--vision-pretraining": "a vision transformer",
}
_OTHER_PROGRAMS = re.compile(r"pretrain_(t5|mamba|hybrid|retro|vision|vlm|ict)")


def unmodelled(args: Arguments, lists_unknown: bool) -> Iterator[str]:
    """With `lists_unknown`, also any flag that is not known to be harmless."""
    known = {name for flag in args.flags for name in (flag, *args.flags[flag].also.split())}
    for name, given in args.given.items():
        if name in _UNLESS:
            if not (_UNLESS[name] and given.text in _UNLESS[name].split("|")):
                yield name
        elif name in _WHEN:
            with suppress(Undecided):
                if _WHEN[name](args):
                    yield name
        elif lists_unknown and name not in known and not _QUIET.search(name):
            yield name


def lacked_parts(args: Arguments) -> Iterator[str]:
    """What the model has that no family does."""
    yield from (f"{what} ({flag})" for flag, what in _OTHER_MODELS.items() if flag in args.given)
    if program := _OTHER_PROGRAMS.search(args.program):
        yield f"the model of {program[0]}.py"
    if not model_flags.has_experts(args):
        if args["--multi-latent-attention"]:
            yield "latent attention without experts"
        return
    layers, shared = args["--moe-layer-freq"], args["--moe-shared-expert-intermediate-size"]
    if args["--deepspeed"]:
        yield "DeepSpeed's experts"
    elif not (args["--swiglu"] or args["--quick-geglu"]):
        yield "experts without a gate (no --swiglu)"
    if layers != (sorted(layers) if isinstance(layers, list) else 1):
        yield "dense layers between those with experts (--moe-layer-freq)"
    if shared and shared % model_flags.expert_ffn(args):
        yield "a shared expert whose width is no multiple of an expert's"
