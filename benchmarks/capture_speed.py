"""Time a first capture of a 100-layer model, and a plan from the cache, against `import torch`.

    python benchmarks/capture_speed.py [REPEATS]

Each figure is the least of several new processes. It exits with 1 if a first capture takes more
than 4 times as long as the import.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from plan_speed import run

SIZES = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES |= {"intermediate_size": 14336, "vocab_size": 32000, "num_hidden_layers": 100}
SPEC = '[model]\nhf_config = "config.json"\n[mesh]\ndevice = "h100"\nnodes = 8\n'
TARGET = 4


def least_s(repeats, *arguments, cache=None):
    """With no `cache`, each process starts with an empty one."""
    times = []
    for _ in range(repeats):
        with TemporaryDirectory() as empty:
            os.environ["HARNESS_GRAPHS_CACHE"] = cache or empty
            times.append(run(*arguments).seconds)
    return min(times)


def main(repeats):
    missed = False
    for model_type in ("llama", "granite", "gemma3_text", "gpt_oss"):  # the first has a template
        with TemporaryDirectory() as folder:
            experts = (
                {"intermediate_size": 1024, "num_local_experts": 16}
                if model_type == "gpt_oss"
                else {}
            )
            config = SIZES | experts | {"model_type": model_type}
            Path(folder, "config.json").write_text(json.dumps(config))
            Path(spec := f"{folder}/spec.toml").write_text(SPEC)
            validate = "-m", "harness", "validate", spec
            plan = "-m", "harness", "plan", spec, "--no-report", "--costs", f"{folder}/costs"
            torch_s = least_s(repeats, "-c", "import torch")
            first = least_s(repeats, *validate) / torch_s
            again, planned = (
                least_s(repeats, *words, cache=folder) / torch_s for words in (validate, plan)
            )
        missed |= first > TARGET
        print(
            f"{model_type:12} first validate {first:.1f}, cached {again:.1f}, cached plan "
            f"{planned:.1f} times import torch ({torch_s:.2f} s)"
        )
    return missed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 3))
