"""torchtitan's TOML. Read from torchtitan/config/job_config.py of 0.2.2, the last to take it."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from harness.trainers.launch import Launch, comments

NAME, SUFFIX, LANGUAGE = "torchtitan", ".toml", "toml"

_CUSTOM = "custom"
_SCHEDULES = {
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "gpipe": "GPipe",
    "zero_bubble": "InterleavedZeroBubble",
}


def lacks(launch: Launch) -> Iterator[str]:
    train = launch.train
    if not launch.sizes.get("causal"):
        yield "it trains only decoders of the transformer families"
    if launch.sizes.get("mtp_layers"):
        yield "it has no multi-token prediction (model.mtp_layers)"
    if train.lora:
        yield "its TOML has no LoRA (train.lora)"
    if train.frozen:
        yield "it cannot freeze weights (train.frozen)"
    if train.base_dtype not in (None, train.dtype):
        yield f"it cannot store weights in {train.base_dtype} (train.base_dtype)"
    if train.dtype == "fp16":
        yield "it has no fp16 (train.dtype)"
    if train.optimizer != "adamw":
        yield f"it has only Adam and AdamW, not {train.optimizer} (train.optimizer)"
    if train.loss == "fused":
        yield 'its TOML has no chunked loss (train.loss = "fused")'
    if train.grad_dtype not in (None, "fp32"):
        yield f"it reduces gradients in fp32, not {train.grad_dtype} (train.grad_dtype)"
    if train.attention == "unfused":
        yield 'its attention is always fused (train.attention = "unfused")'


def refusals(launch: Launch) -> Iterator[str]:
    layout, shards = launch.layout, launch.shard_ranks
    if layout.pp > 1 and _model(launch)[0] == "qwen3":
        yield "0.2.2 has no pipeline for qwen3"
    if shards % layout.cp:
        yield "always shards the weights over the context-parallel ranks"
    elif shards == 1 and layout.dp > 1 and layout.tp * layout.pp > 1:
        yield "0.2.2 cannot combine ZeRO-0 with tp or pp"
    if shards * layout.tp // launch.expert_tp % layout.ep:
        yield "needs the experts' ranks to lie within one group of shards"
    if launch.train.offload != "none" and shards == 1:
        yield "offloads only under FSDP"


def notes(launch: Launch) -> Iterator[str]:
    train, (name, flavor) = launch.train, _model(launch)
    yield "Add model.hf_assets_path, training.dataset and optimizer.lr."
    if flavor == _CUSTOM:
        sizes = ", ".join(
            f"{size} {launch.sizes[size]}" for size in _shipped()["sizes"] if size in launch.sizes
        )
        yield f"It ships no such model. Register one as {name}, flavor {flavor}: {sizes}."
    if train.doc_len:
        yield 'For train.doc_len, the flavor needs attn_type "flex", attn_mask_type "block_causal".'
    if train.offload != "none":
        yield "Its offload moves the weights' shards to the host too: less memory, more time."
    if train.attention:
        yield "It has no key for train.attention: torch picks the attention kernel."
    if train.overlap == "none" and launch.data_ranks > 1:
        yield 'It has no key for train.overlap = "none": DP communication always overlaps.'


def write(launch: Launch, header: Sequence[str]) -> str:
    train, layout, (name, flavor) = launch.train, launch.layout, _model(launch)
    # A pipeline splits the local batch itself. Otherwise it accumulates up to the global one.
    local_batch = launch.graph.batch // layout.dp if layout.pp > 1 else layout.micro_batch
    config: dict[str, dict[str, Any]] = {
        "job": {"description": launch.spec.name},
        "model": {"name": name, "flavor": flavor},
        "optimizer": {"name": "AdamW"},
        "training": {
            "seq_len": launch.graph.seq,
            "global_batch_size": launch.graph.batch,
            "local_batch_size": local_batch,
            "mixed_precision_param": "float32" if train.dtype == "fp32" else "bfloat16",
        },
        "parallelism": dict(_parallelism(launch)),
        "activation_checkpoint": {"mode": layout.recompute},
        "compile": {"enable": train.compiled or train.kernels == "compile" or _async_tp(launch)},
    }
    if layout.recompute != "none":  # the estimate assumes that recompute stops early
        config["activation_checkpoint"]["early_stop"] = True
    if layout.recompute == "selective":
        config["activation_checkpoint"]["selective_ac_option"] = "op"
    if launch.steps:
        config["training"]["steps"] = launch.steps
    if train.offload != "none":
        config["training"]["enable_cpu_offload"] = True
    if train.matmul_dtype:
        config["model"]["converters"] = ["quantize.linear.float8"]
        config["quantize"] = {"linear": {"float8": {"filter_fqns": ["output", "router.gate"]}}}
    command = f"{launch.torchrun} -m torchtitan.train --job.config_file THIS_FILE"
    return f"{comments(*header, command)}\n{tomli_w.dumps(config)}"


@cache
def _shipped() -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))


def _model(launch: Launch) -> tuple[str, str]:
    """The name of the architecture, and the flavor that has these sizes."""
    sizes = launch.sizes
    name = "deepseek_v3" if sizes.get("kv_rank") else "qwen3" if sizes["qk_norm"] else "llama3"
    if name == "llama3" and (launch.graph.experts or sizes["norm"] != "rms_norm"):
        return _CUSTOM, _CUSTOM
    model_sizes = [sizes.get(size, 0) for size in _shipped()["sizes"]]
    flavors = _shipped()["models"][name]
    return name, next((flavor for flavor in flavors if flavors[flavor] == model_sizes), _CUSTOM)


def _async_tp(launch: Launch) -> bool:
    return launch.train.overlap == "all" and launch.layout.tp > 1


def _parallelism(launch: Launch) -> Iterator[tuple[str, object]]:
    layout = launch.layout
    shards = launch.shard_ranks // layout.cp if layout.zero else 1
    yield "data_parallel_replicate_degree", layout.dp // shards
    yield "data_parallel_shard_degree", shards
    if layout.zero:
        yield "fsdp_reshard_after_forward", "always" if layout.zero == 3 else "never"
    yield "tensor_parallel_degree", layout.tp
    if _async_tp(launch):
        yield "enable_async_tensor_parallel", True
    yield "context_parallel_degree", layout.cp
    if launch.graph.experts:
        yield "expert_parallel_degree", layout.ep
        yield "expert_tensor_parallel_degree", launch.expert_tp
    yield "pipeline_parallel_degree", layout.pp
    if layout.pp > 1:
        yield "pipeline_parallel_schedule", _SCHEDULES[layout.schedule]
        yield "pipeline_parallel_microbatch_size", layout.micro_batch
        # Its layers_per_stage counts the embedding and the head as layers, so is not exact.
        edges = pairwise(accumulate(launch.stage_layers, initial=0))
        parts = [[f"layers.{index}" for index in range(*edge)] for edge in edges]
        parts[0].insert(0, "tok_embeddings")
        parts[-1] += ["norm", "output"]
        yield "module_fqns_per_model_part", parts
