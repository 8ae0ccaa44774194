"""DeepSpeed's JSON. Read from deepspeed/runtime/config.py of 0.20."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.trainers.config_keys import as_settings, written
from harness.trainers.deepspeed.dry_job import dry_job, needs_cpu_adam
from harness.trainers.deepspeed.keys import KEYS
from harness.trainers.deepspeed.zero import least_stage
from harness.trainers.launch import Launch, lacked_settings, shell_path

NAME, SUFFIX, LANGUAGE = "DeepSpeed", ".json", "json"
REQUIRES = ("deepspeed", "transformers")

_CLIENT_OPTIMIZERS = {"adamw_8bit": "bitsandbytes.optim.AdamW8bit", "sgd": "torch.optim.SGD"}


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
    layout, least = launch.layout, least_stage(launch.train)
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
    return json.dumps(written(KEYS, launch), indent=2) + "\n"


def settings(launch: Launch) -> dict[str, str]:
    """Each key of the export, with its value as text."""
    return as_settings(written(KEYS, launch))


def command(launch: Launch, stem: str) -> str:
    """What each node runs. The arguments are the user's training script, and its own."""
    return f'{launch.torchrun} "$@" --deepspeed_config {shell_path(stem + SUFFIX)}'


def dry_command(launch: Launch, config: Path, folder: Path) -> list[str]:
    """Python's arguments that train a transformers model under the export, on random tokens."""
    job = folder / "deepspeed_job.json"
    job.write_text(json.dumps(dry_job(launch)), encoding="utf-8")
    return [str(Path(__file__).with_name("script_dry.py")), str(config), str(job)]
