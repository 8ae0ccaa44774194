"""Print, as JSON, what torchtitan 0.2.2's own code gives: its defaults, flavors and stages."""

import json
from dataclasses import asdict

import torch
from torchtitan.config import JobConfig
from torchtitan.distributed.pipeline_parallel import generate_llm_fqn_per_model_part
from torchtitan.protocols.train_spec import get_train_spec


def flavors():
    for name in ("llama3", "qwen3", "deepseek_v3"):
        spec = get_train_spec(name)
        for flavor, arguments in spec.model_args.items():
            printed = asdict(arguments)
            arguments.update_from_config(JobConfig())
            with torch.device("meta"):
                weights = sum(weight.numel() for weight in spec.model_cls(arguments).parameters())
            yield name, flavor, printed, weights


def stages():
    for layers, count, *ends in [(32, 4, 1, 1), (61, 8, 1, 2), (6, 8, 1, 1), (27, 2, 0, 3)]:
        parts = generate_llm_fqn_per_model_part(count, layers, *ends)
        yield [layers, count, *ends], [sum("layers." in name for name in part) for part in parts]


facts = {"defaults": JobConfig().to_dict(), "flavors": list(flavors()), "stages": list(stages())}
print("\n" + json.dumps(facts))
