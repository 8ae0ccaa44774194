"""DeepSpeed's JSON. Read from deepspeed/runtime/config.py of 0.20."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.layout.layout import Layout
from harness.spec.schema import TrainSpec
from harness.trainers.deepspeed.dry_job import dry_job, needs_cpu_adam
from harness.trainers.launch import Launch, lacked_settings, shell_path

NAME, SUFFIX, LANGUAGE = "DeepSpeed", ".json", "json"
REQUIRES = ("deepspeed", "transformers")

_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
_CLIENT_OPTIMIZERS = {"adamw_8bit": "bitsandbytes.optim.AdamW8bit", "sgd": "torch.optim.SGD"}


class _LeastStage(NamedTuple):
    """The lowest ZeRO stage that has the job's recipe."""

    stage: int
    reason: str


def lacks(launch: Launch) -> Iterator[str]:
    train = launch.train
    if launch.graph.placed:
        yield "it cannot take a graph's own shards"
    if train.matmul_dtype:
        yield "it has no FP8 matmuls (train.matmul_dtype)"
    if train.offload != "none" and train.optimizer == "adamw_8bit":
        yield "it cannot offload an 8-bit optimizer (train.offload)"
    if train.optimizer_state == "bf16_moments":
        yield "it keeps bf16 moments only without an fp32 master (train.optimizer_state)"
    if train.optimizer_state == "bf16" and train.dtype != "bf16":
        yield f"it has no bf16 optimizer state for {train.dtype} weights (train.optimizer_state)"
    if needs_cpu_adam(launch) and train.optimizer == "sgd":
        yield "it offloads bf16 weights only to its own Adam (train.optimizer_state)"
    if train.offload_layers:
        yield "it cannot offload only some layers' activations (train.offload_layers)"
    if train.dispatcher == "deepep" and train.dtype != "bf16":
        yield "its DeepEP sends only bf16 (train.dtype)"
    yield from lacked_settings(launch, "deepspeed")


def refusals(launch: Launch) -> Iterator[str]:
    layout, least = launch.layout, _least_stage(launch.train)
    if launch.data_ranks > 1 and layout.zero < least.stage:
        yield least.reason
    if layout.pp > 1 and least.stage == 3:
        yield "cannot offload weights in a pipeline"
    if layout.zero_group and layout.ep > 1:
        yield "has no hybrid sharding beside expert parallelism"
    if layout.tp > 1 and layout.ep > 1:
        yield "cannot split experts by tp beside expert parallelism"
    if layout.cp > 1:
        yield from _ulysses_refusals(launch)


def _ulysses_refusals(launch: Launch) -> Iterator[str]:
    """Its cp is Ulysses: all-to-alls give each rank the whole sequence, for some of the heads."""
    layout, heads, kv_heads = launch.layout, *map(launch.sizes.get, ("heads", "kv_heads"))
    if layout.tp * layout.pp * layout.ep > 1 or layout.zero_group:
        yield "has no cp beside tp, pp, ep or hybrid sharding"
    if not (heads and kv_heads) or launch.sizes.get("kv_rank"):
        yield "has cp only for multi-head or grouped-query attention"
    elif heads % layout.cp:
        yield f"needs cp to divide the {heads} heads"
    elif kv_heads % layout.cp and layout.cp % kv_heads:
        yield f"needs cp to divide the {kv_heads} KV heads, or to be a multiple of them"
    if launch.train.attention == "unfused":
        yield "has no cp with unfused attention"


def notes(launch: Launch) -> Iterator[str]:
    """What the training script must do: much of a plan, as DeepSpeed's JSON describes no model."""
    train, layout = launch.train, launch.layout
    yield f"Start your script with {launch.torchrun}, and pass this file to deepspeed.initialize."
    if train.optimizer in _CLIENT_OPTIMIZERS:
        yield f"Its JSON has no {train.optimizer}. Pass it {_CLIENT_OPTIMIZERS[train.optimizer]}."
    else:
        yield "Add your learning rate under optimizer.params."
    if layout.pp > 1:
        layers = ", ".join(map(str, launch.stage_layers))
        yield f"In code: PipelineModule(num_stages={layout.pp}), with {layers} layers a stage."
    if layout.pp > 1 and layout.tp > 1:
        yield "In a pipeline, AutoTP does not apply: the stages need tensor-parallel layers."
    if layout.cp > 1:
        yield (
            "In code: give deepspeed.initialize the mpu that UlyssesSPAttentionHF."
            "register_with_transformers returns, and load data through UlyssesSPDataLoaderAdapter."
        )
    if layout.cp > 1 and (launch.sizes.get("window") or launch.has_documents):
        yield "Ulysses drops the mask, so a window or documents need flash_attention_2, not sdpa."
    if layout.recompute != "none":
        yield "In code: checkpoint every layer."
    if layout.zero == 3 and launch.shard_ranks < launch.data_ranks:
        yield "Its hpZ gathers weights within each group, but shards the optimizer over all ranks."
    if train.lora:
        targets = ", ".join(train.lora.targets or ["all-linear"])
        yield f"Its JSON has no LoRA. In code: PEFT, with rank {train.lora.rank} on {targets}."
    if train.frozen:
        yield f"Its JSON freezes nothing. In code: freeze {', '.join(train.frozen)}."
    if train.base_dtype not in (None, train.dtype):
        yield f"Its JSON has no base_dtype. In code: load the frozen weights in {train.base_dtype}."
    if train.base_dtype == "nf4" and train.double_quant:
        yield "Its JSON has no double_quant. In code: bnb_4bit_use_double_quant=True."
    if train.loss == "fused":
        yield "Its JSON has no fused loss. In code: a chunked one, such as TiledFusedLogitsLoss."
    if train.doc_len:
        yield "Its JSON has no doc_len. In code: keep attention within documents."
    if train.attention:
        yield f"Its JSON picks no attention kernel. In code: {train.attention}."
    if train.dispatcher == "deepep" and layout.ep > 1:
        yield "The dispatcher needs DeepEP."
    if train.compiled:
        yield "In code: engine.compile()."


def write(launch: Launch, header: Sequence[str]) -> str:
    """The config as JSON. JSON has no comments, so `header` is left out."""
    return json.dumps(settings(launch), indent=2) + "\n"


def settings(launch: Launch, own_optimizer: bool = True) -> dict[str, Any]:
    """The config's keys. Without `own_optimizer`, the script passes DeepSpeed an optimizer."""
    train, layout = launch.train, launch.layout
    config: dict[str, Any] = {
        "train_batch_size": launch.graph.batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.micro_batches(launch.graph),
        "zero_optimization": dict(_zero(launch)),
    }
    if train.dtype != "fp32":
        config[train.dtype] = {"enabled": True}
    if train.optimizer_state == "bf16":
        config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    if train.grad_dtype:
        config["data_types"] = {"grad_accum_dtype": train.grad_dtype}
    if own_optimizer and train.optimizer in _OPTIMIZERS:
        config["optimizer"] = {"type": _OPTIMIZERS[train.optimizer], "params": {}}
    else:
        config["zero_allow_untested_optimizer"] = True
        config["zero_force_ds_cpu_optimizer"] = False
    if layout.tp > 1:
        config["tensor_parallel"] = {"autotp_size": layout.tp}
    if layout.tp > 1 and layout.pp == 1:
        # Its check of the batch runs before AutoTP's groups exist, and takes every rank for dp.
        del config["train_batch_size"]
    if layout.pp > 1:
        config["pipeline"] = {"stages": layout.pp}
    if layout.cp > 1:
        config["sequence_parallel_size"] = layout.cp
    if layout.ep > 1:
        config["expert_parallel"] = {"enabled": True, "autoep_size": layout.ep}
        if launch.train.dispatcher == "deepep":
            tokens = layout.micro_batch * launch.graph.seq
            config["expert_parallel"] |= {
                "comm_backend": "deepep",
                "comm_max_tokens_per_rank": tokens,
            }
    return config


def command(launch: Launch, stem: str) -> str:
    """What each node runs. The arguments are the user's training script, and its own."""
    return f'{launch.torchrun} "$@" --deepspeed_config {shell_path(stem + SUFFIX)}'


def dry_command(launch: Launch, config: Path, folder: Path) -> list[str]:
    """Python's arguments that train a transformers model under the export, on random tokens."""
    job = folder / "deepspeed_job.json"
    job.write_text(json.dumps(dry_job(launch)), encoding="utf-8")
    return [str(Path(__file__).with_name("script_dry.py")), str(config), str(job)]


def zero_stage(train: TrainSpec, layout: Layout) -> int:
    """The layout's stage or, on one rank, where none shards anything, one that has the recipe."""
    if train.offload == "optimizer" and layout.zero == 0:
        return 2  # which offloads the gradients too
    return max(layout.zero, _least_stage(train).stage)


def _least_stage(train: TrainSpec) -> _LeastStage:
    if train.offload == "weights":
        return _LeastStage(3, "offloads weights only under ZeRO-3")
    if train.offload != "none":
        return _LeastStage(1, "offloads only under ZeRO")
    if train.grad_dtype not in (None, train.dtype):
        return _LeastStage(1, f"keeps {train.grad_dtype} gradients only under ZeRO")
    if train.optimizer_state == "bf16":
        return _LeastStage(1, "keeps a bf16 optimizer state only under ZeRO")
    return _LeastStage(0, "")


def _zero(launch: Launch) -> Iterator[tuple[str, object]]:
    offload, stage = launch.train.offload, zero_stage(launch.train, launch.layout)
    yield "stage", stage
    if stage:
        yield "overlap_comm", launch.train.overlap != "none"
    if stage == 3 and launch.shard_ranks < launch.data_ranks:
        yield "zero_hpz_partition_size", launch.shard_ranks
    if offload != "none":
        yield "offload_optimizer", {"device": "cpu", "pin_memory": True}
    if offload == "weights":
        yield "offload_param", {"device": "cpu", "pin_memory": True}
