"""torchtitan's TOML. Read from torchtitan/config/job_config.py of 0.2.2, the last to take it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tomli_w

from harness.trainers.config_keys import as_settings, written
from harness.trainers.launch import Launch, comments, filled_script, lacked_settings, shell_path
from harness.trainers.torchtitan import fp8, model, parallelism, recipe
from harness.trainers.torchtitan.keys import KEYS

NAME, SUFFIX, LANGUAGE = "torchtitan", ".toml", "toml"
REQUIRES = ("torchtitan", "datasets", "tokenizers")

SCRIPT, _RECIPE = "-0.2.py", "-0.4.py"
_FOLDER = Path(__file__).parent


def lacks(launch: Launch) -> Iterator[str]:
    train = launch.train
    yield from model.lacks(launch)
    if launch.graph.seq % 2 and launch.graph.family:
        yield "it needs an even train.seq"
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
    if train.optimizer_state == "bf16_moments":
        yield "its TOML keeps the moments in the weights' dtype (train.optimizer_state)"
    if train.offload_layers:
        yield "it cannot offload activations (train.offload_layers)"
    yield from lacked_settings(launch, "torchtitan", routings=["balanced"])
    if train.dispatcher == "deepep" and not launch.sizes.get("kv_rank"):
        yield "of these models, 0.2.2 gives DeepEP only to DeepSeek-V3 (train.dispatcher)"


def refusals(launch: Launch) -> Iterator[str]:
    layout, shards, seq = launch.layout, launch.shard_ranks, launch.graph.seq
    name = model.architecture(launch)
    if seq % (divisor := layout.tp * 2 * layout.cp):
        yield f"needs tp × 2 × cp = {divisor} to divide train.seq ({seq:,})"
    if layout.cp > 1 and name == "deepseek_v3":
        yield "has no context parallelism for DeepSeek-V3"
    if layout.cp > 1 and name == "qwen3" and launch.has_documents:
        yield "has no context parallelism for this model under train.doc_len"
    if shards % layout.cp:
        yield "always shards the weights over the context-parallel ranks"
    elif shards == 1 and layout.dp > 1 and layout.tp * layout.pp > 1:
        yield "0.2.2 cannot combine ZeRO-0 with tp or pp"
    if shards * layout.tp // launch.expert_tp % layout.ep:
        yield "needs the experts' ranks to lie within one group of shards"
    if launch.train.offload != "none" and shards == 1 and layout.dp > 1:
        yield "offloads only under FSDP"
    if layout.recompute_modules:
        yield "chooses what selective recompute reruns by op, and not by module"
    if parallelism.uses_deepep(launch) and launch.expert_tp > 1:
        yield "has no DeepEP for experts that tp splits"
    yield from fp8.refusals(launch)


def notes(launch: Launch) -> Iterator[str]:
    train = launch.train
    yield "Add model.hf_assets_path, training.dataset and optimizer.lr."
    yield f"0.2.2 takes this file through the *{SCRIPT} script, which builds the spec's model."
    if _needs_fsdp_on_one_rank(launch):
        yield "With dp 1, it is that script which gives mixed precision and offload."
    if launch.sizes.get("aux_loss_coeff"):
        yield "0.2.2 has no auxiliary loss for the router. The recipe for 0.4 has it."
    if why := "; ".join(recipe.lacks(launch)):
        yield f"0.3 and 0.4 read no TOML, and no recipe is written for 0.4: {why}."
    else:
        yield f"0.3 and 0.4 read no TOML. For 0.4, run the *{_RECIPE} recipe."
    yield from fp8.notes(launch)
    if parallelism.uses_deepep(launch):
        yield "The dispatcher needs DeepEP."
    if train.offload == "optimizer":
        yield "Its offload moves the weights' shards to the host too: less memory, more time."
    if train.attention:
        yield "It has no key for train.attention: torch picks the attention kernel."
    if train.overlap == "none" and launch.data_ranks > 1:
        yield 'It has no key for train.overlap = "none": DP communication always overlaps.'


def write(launch: Launch, header: Sequence[str]) -> str:
    command = f"{launch.torchrun} THE_SCRIPT{SCRIPT} --job.config_file THIS_FILE"
    return f"{comments(*header, command)}\n{tomli_w.dumps(written(KEYS, launch))}"


def settings(launch: Launch) -> dict[str, str]:
    """Each key of the TOML, with its value as text."""
    return as_settings(written(KEYS, launch))


def files(launch: Launch, header: Sequence[str]) -> dict[str, str]:
    """The script that 0.2.2 needs beside the TOML, and the recipe for 0.4, by their suffixes."""
    job = {"model": model.described(launch), "fsdp_on_one_rank": _needs_fsdp_on_one_rank(launch)}
    scripts = {SCRIPT: filled_script(_FOLDER / "script_0_2.py", job, header)}
    if not any(recipe.lacks(launch)):
        scripts[_RECIPE] = recipe.write(launch, header)
    return scripts


def command(launch: Launch, stem: str) -> str:
    """What each node runs: the recipe for 0.4 if there is one, and else the TOML."""
    words = shell_path(stem + _RECIPE)
    if any(recipe.lacks(launch)):
        words = f"{shell_path(stem + SCRIPT)} --job.config_file {shell_path(stem + SUFFIX)}"
    return f'{launch.torchrun} {words} "$@"'


def dry_command(launch: Launch, config: Path, folder: Path) -> list[str]:
    """Python's arguments that run the export on generated data, in 0.2.2 or 0.4 as installed.

    `folder` holds the export's `files`, under the stem "job".
    """
    document = launch.train.doc_len or launch.graph.seq
    why_no_recipe = "; ".join(recipe.lacks(launch))
    return [str(_FOLDER / "script_dry.py"), str(config), str(folder), str(document), why_no_recipe]


def _needs_fsdp_on_one_rank(launch: Launch) -> bool:
    """0.2.2 leaves FSDP out at dp 1, and with it offload and, under tp or pp, mixed precision."""
    layout = launch.layout
    return launch.data_ranks == 1 and (layout.tp * layout.pp > 1 or launch.train.offload != "none")
