"""Run an export on the dry GPU, where Transformer Engine does not start: with local layers."""

import json
from collections.abc import Iterator
from pathlib import Path

from harness.errors import InputError
from harness.trainers.launch import Launch
from harness.trainers.megatron import flags
from harness.trainers.megatron.script import Script, read_script

# Kernels of Transformer Engine and Apex, which change no collective's bytes.
_DROPPED = ("--moe-grouped-gemm", "--moe-permute-fusion", "--tp-comm-overlap")
_LOCAL_LAYERS: dict[str, list[str]] = {
    "--transformer-impl": ["local"],
    "--no-rope-fusion": [],
    "--no-masked-softmax-fusion": [],
    "--no-persist-layer-norm": [],
    "--no-gradient-accumulation-fusion": [],
}
_GENERATED_DATA: dict[str, list[str]] = {
    "--mock-data": [],
    "--tokenizer-type": ["NullTokenizer"],
    "--num-workers": ["0"],
    "--eval-iters": ["0"],
    "--lr": ["1e-4"],
    "--train-iters": ["10"],  # the data's index grows with it
}
# The dry GPU computes no routing, so each expert takes an equal share, as the plan assumes.
_BALANCED_EXPERTS: dict[str, list[str]] = {
    "--moe-expert-capacity-factor": ["1"],
    "--moe-pad-expert-input-to-capacity": [],
}


def dry_command(launch: Launch, config: Path, folder: Path) -> list[str]:
    """The arguments after `python` that train the export in `config` as one rank."""
    if needed := list(_needs(launch)):
        raise InputError(
            f"Megatron-LM's local layers cannot run this job: {'; '.join(needed)}.\n"
            "  Launch the export on real GPUs."
        )
    exported = read_script(config.read_text(encoding="utf-8"))
    kept = {flag: words for flag, words in exported.flags.items() if flag not in _DROPPED}
    added = _LOCAL_LAYERS | _GENERATED_DATA | (_BALANCED_EXPERTS if launch.graph.experts else {})
    local = Script(exported.environment, kept | added)
    job = folder / "megatron.json"
    job.write_text(json.dumps({"environment": local.environment, "arguments": local.arguments}))
    return [str(Path(__file__).with_name("pretrain.py")), str(job)]


def _needs(launch: Launch) -> Iterator[str]:
    train, sizes = launch.train, launch.sizes
    needs_engine = {
        "context parallelism": launch.layout.cp > 1,
        "latent attention with no query rank": sizes.get("kv_rank") and not sizes["q_rank"],
        "FP8": train.matmul_dtype,
        "train.cuda_graphs": train.cuda_graphs != "none",
        "train.ep_overlap": train.ep_overlap,
        "rerunning moe_act": "moe_act" in flags.recompute_modules(launch),
        "train.doc_len": launch.has_documents,
        "train.offload_layers": train.offload_layers,
        "Adam with moments in 8 or 16 bits": flags.moments_dtype(launch),
    }
    yield from (f"{what} needs Transformer Engine" for what, used in needs_engine.items() if used)
    if backend := flags.flex_backend(launch):
        yield f"the {backend} dispatcher needs DeepEP"
    if train.optimizer == "muon":
        yield "Muon needs the package emerging_optimizers"
    if not sizes["causal"]:
        yield "BERT has no generated data"
