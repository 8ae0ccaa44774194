"""Run an export in the torchtitan that is installed, on a generated tokenizer and text."""
# mypy: disable-error-code="import-not-found,import-untyped"

import json
import os
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers


def write_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "</s>": 2}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(ends))


def write_data(path: Path, tokens: int) -> None:
    """A document for each rank. With its two ends, each gives `tokens` inputs and labels."""
    line = json.dumps({"text": "a " * (tokens - 1)}) + "\n"
    path.parent.mkdir(exist_ok=True)
    path.write_text(line * int(os.environ["WORLD_SIZE"]))


def adapt_0_2() -> None:
    """Route tokens evenly. The experts' counts are computed, so a dry GPU gives them as zero."""
    from torchtitan.distributed import expert_parallel

    exchange = expert_parallel.all_to_all_single_autograd
    expert_parallel.all_to_all_single_autograd = lambda tokens, _received, _sent, group: exchange(
        tokens, None, None, group
    )


def adapt_0_4() -> None:
    """Route tokens evenly, and spare FlexAttention minutes of tuning on meaningless times."""
    from torch.nn.attention.flex_attention import flex_attention
    from torchtitan.models.common.attention import FlexInnerAttention
    from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

    FlexInnerAttention._compiled_flex_attn = torch.compile(flex_attention, fullgraph=True)
    name = "_sync_token_count_exchange"
    dispatch, read_counts = (
        AllToAllTokenDispatcher._dispatch,
        getattr(AllToAllTokenDispatcher, name),
    )

    def noting_rows(self: Any, tokens: Any, scores: Any, *others: Any) -> Any:
        self.routed_rows = scores.numel()
        return dispatch(self, tokens, scores, *others)

    def even_counts(self: Any, sent: Any, received: Any, ranks: int) -> Any:
        rows, extra = divmod(self.routed_rows, ranks)
        splits = torch.tensor([rows + (rank < extra) for rank in range(ranks)], device="cpu")
        return read_counts(self, sent, received, ranks)[0], splits, splits.clone()

    AllToAllTokenDispatcher._dispatch = noting_rows
    setattr(AllToAllTokenDispatcher, name, even_counts)


def main(config: str, folder_name: str, document_tokens: str, why_no_recipe: str) -> None:
    folder, installed = Path(folder_name).resolve(), version("torchtitan")
    data, outputs = folder / "data" / "train.jsonl", folder / "outputs"
    write_tokenizer(folder)
    write_data(data, int(document_tokens))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    # Its loop of redraws never ends on the dry GPU for sharded weights that are on the host.
    torch.nn.init.trunc_normal_ = lambda tensor, *_, **__: torch.nn.init.normal_(tensor)
    options: dict[str, object]
    if installed.startswith("0.2."):
        script, adapt = folder / "job-0.2.py", adapt_0_2
        options = {
            "job.config_file": config,
            "job.dump_folder": outputs,
            "model.hf_assets_path": folder,
            "training.dataset": "c4_test",
            "training.dataset_path": data.parent,
        }
    elif installed.startswith("0.4.") and not why_no_recipe:
        script, adapt = folder / "job-0.4.py", adapt_0_4
        options = {"tokenizer": folder, "data": data, "output-dir": outputs}
    else:
        why = why_no_recipe if installed.startswith("0.4.") else "it is for 0.2.2 and 0.4"
        sys.exit(f"torchtitan {installed} cannot run this export: {why}.")
    sys.argv[:] = [str(script), *(f"--{name}={value}" for name, value in options.items())]
    adapt()  # only now, since 0.2.2 reads the arguments when it is imported
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
