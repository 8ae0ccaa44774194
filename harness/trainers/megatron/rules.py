"""Megatron's rules on FP8, dispatchers, EP overlap, CUDA graphs and the modules that it reruns.

Read from `TransformerConfig.__post_init__` and `validate_args` of core 0.21.
"""

from collections.abc import Iterator

from harness.trainers.launch import Launch
from harness.trainers.megatron import flags


def lacks(launch: Launch) -> Iterator[str]:
    train = launch.train
    if train.matmul_dtype and train.offload != "none" and train.fp8_recipe != "delayed":
        yield 'it offloads the optimizer of FP8 weights only with train.fp8_recipe = "delayed"'
    if train.dispatcher == "deepep" and train.routing == "capacity":
        yield "its DeepEP cannot pad experts to capacity (train.routing)"
    if train.ep_overlap and train.dtype == "fp32":
        yield "it has no train.ep_overlap in fp32"
    if train.cuda_graphs == "partial" and train.offload_layers:
        yield "it has no partial CUDA graphs with offloaded activations (train.offload_layers)"
    if train.cuda_graphs != "none" and launch.has_documents:
        yield "its CUDA graphs cannot hold documents of varying lengths (train.doc_len)"
    if flags.pads_expert_ranks(launch):
        if train.dispatcher != "hybridep":
            yield (
                "a full CUDA graph needs experts of static shapes: "
                'train.dispatcher = "hybridep", or train.routing = "capacity"'
            )
        elif train.offload_layers:
            yield "a full CUDA graph's paged stash cannot be offloaded (train.offload_layers)"


def refusals(launch: Launch) -> Iterator[str]:
    train, layout = launch.train, launch.layout
    if train.matmul_dtype and not layout.zero and launch.data_ranks > 1:
        yield "needs ZeRO to keep its weights in FP8"
    if flags.pads_expert_ranks(launch) and layout.ep == 1:
        yield "needs ep above 1 for HybridEP, which gives a full CUDA graph its static shapes"
    if train.ep_overlap:
        if layout.ep == 1:
            yield "needs ep above 1 for train.ep_overlap"
        if layout.pp > 1 and layout.vpp == 1:
            yield "needs the interleaved schedule for train.ep_overlap in a pipeline"
        if layout.zero > 1 and train.cuda_graphs == "partial":
            yield "has no partial CUDA graphs with train.ep_overlap under ZeRO-2 or 3"
    if layout.recompute == "full":
        yield from (f"has no full recompute {when}" for when in _against_full_recompute(launch))
    for module in flags.recompute_modules(launch):
        yield from (f"cannot rerun {module} {when}" for when in _against_module(launch, module))


def _against_full_recompute(launch: Launch) -> Iterator[str]:
    train, sizes = launch.train, launch.sizes
    if train.cuda_graphs == "partial":
        yield "in partial CUDA graphs"
    elif train.ep_overlap:
        conflicts = {
            "CUDA graphs": train.cuda_graphs != "none",
            "dropout": sizes["dropout"] or sizes["attention_dropout"],
            "delayed scaling": train.fp8_recipe == "delayed",
            "several multi-token prediction layers": sizes.get("mtp_layers", 0) > 1,
        }
        yield from (f"with train.ep_overlap and {what}" for what, has in conflicts.items() if has)


def _against_module(launch: Launch, module: str) -> Iterator[str]:
    train, sizes = launch.train, launch.sizes
    if module in ("moe_act", "layernorm") and train.fp8_recipe == "delayed":
        yield "under delayed scaling"
    if module == "moe" and train.ep_overlap:
        yield "with train.ep_overlap"
    if module == "moe" and train.cuda_graphs == "partial":
        yield "around the router's CUDA graph"
    # A graph cannot put back the random state that a rerun needs.
    is_full, graphed = train.cuda_graphs == "full", flags.graphed_modules(launch)
    has_dropout = {
        "core_attn": sizes["attention_dropout"] and (is_full or "attn" in graphed),
        "mlp": sizes["dropout"] and (is_full or "mlp" in graphed),
        "moe": sizes["dropout"] and is_full,
    }
    if has_dropout.get(module):
        yield "in a CUDA graph, with dropout"
