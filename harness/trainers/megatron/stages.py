"""The layers of a pipeline's chunks, to and from the flags that Megatron-LM has for them."""

import re

from harness.spec.fields import MAX_LAYERS
from harness.trainers.launch import Launch
from harness.trainers.megatron.arguments import Arguments

_PP = "--pipeline-model-parallel-size"
_LAYOUT = "--pipeline-model-parallel-layout"


def is_uneven(launch: Launch) -> bool:
    return len(set(launch.stage_layers)) > 1


def written_layout(launch: Launch) -> str:
    """E is the embedding, t a layer, m a multi-token prediction layer and L the loss."""
    stages = "|".join(f"t*{layers}" if layers else "" for layers in launch.stage_layers)
    return f"E{stages}{'m' * launch.sizes.get('mtp_layers', 0)}L"


def layout(text: str) -> list[int]:
    """Each chunk's layers, from a layout such as `Ett|(tt|)*29,m|L`."""

    def repeated(found: re.Match[str]) -> str:
        return found[1] * int(found[2]) if len(found[1]) * int(found[2]) <= 4 * MAX_LAYERS else "?"

    text = re.sub(r"""[,'"\\]""", "", text)
    for repeat in (r"\(([^)]+)\)\*(\d{1,9})", r"(.)\*(\d{1,9})"):
        text = re.sub(repeat, repeated, text)
    if not re.fullmatch(r"[EtmL|]+", text):
        raise ValueError("a layout such as Et*3|(tt|)*29,m|L")
    return [chunk.count("t") for chunk in text.split("|")]


def stated_vpp(args: Arguments) -> int:
    if (pp := args[_PP]) == 1:
        return 1
    if chunks := args[_LAYOUT]:
        if len(chunks) % pp:
            raise args.error(_LAYOUT, f"has {len(chunks)} stages, which {pp} ranks cannot share")
        return len(chunks) // pp
    if vpp := args["--num-virtual-stages-per-pipeline-rank"]:
        return vpp
    if not (each := args[flag := "--num-layers-per-virtual-pipeline-stage"]):
        return 1
    layers = args["--num-layers"] + sum(_counted_ends(args))
    if layers % (pp * each):
        raise args.error(flag, f"is {each}, which does not divide {layers} layers on {pp} ranks")
    return layers // (pp * each)


def stated_stages(args: Arguments) -> list[int] | None:
    """None where the chunks are equal."""
    pp, vpp = args[_PP], stated_vpp(args)
    if pp == 1 or pp * vpp > 4 * MAX_LAYERS:  # which the spec's own checks refuse
        return None
    if chunks := args[_LAYOUT]:
        return chunks if len(set(chunks)) > 1 else None
    first, last = (args[f"--decoder-{end}-pipeline-num-layers"] for end in ("first", "last"))
    ends = {rank: layers for rank, layers in ((0, first), (pp - 1, last)) if layers is not None}
    embedding, loss = _counted_ends(args)
    if not (ends or embedding or loss):
        return None
    rest = args["--num-layers"] + embedding + loss - sum(ends.values())
    chunks = [ends.get(rank, rest // max(pp - len(ends), 1)) // vpp for rank in range(pp)] * vpp
    return [chunks[0] - embedding, *chunks[1:-1], chunks[-1] - loss]


def _counted_ends(args: Arguments) -> list[bool]:
    """Whether the embedding, and the loss, each take the place of a layer."""
    return [args[f"--account-for-{end}-in-pipeline-split"] for end in ("embedding", "loss")]
