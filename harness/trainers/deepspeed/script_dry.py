"""Train a transformers model under an exported DeepSpeed config, on random tokens."""
# mypy: disable-error-code="import-not-found,import-untyped"

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch._dynamo  # which transformers loads late, and which cannot load inside zero.Init
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from transformers import AutoConfig, AutoModelForCausalLM

_MOST_STEPS = 8


def build_model(job: dict[str, Any], config: dict[str, Any]) -> Any:
    """Made on the device. Under ZeRO-3 it is sharded as it is made, unless tp splits it."""
    sharded = config["zero_optimization"]["stage"] == 3 and "tensor_parallel" not in config
    with (
        deepspeed.zero.Init(config_dict_or_path=config) if sharded else nullcontext(),
        nullcontext() if sharded else torch.device("cuda"),
    ):
        model: Any = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**job["model"]),
            dtype=getattr(torch, job["dtype"]),
            attn_implementation=job["attention"],
        )
    if job["recompute"]:
        reentrant = config["zero_optimization"]["stage"] == 3
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if job["lora"]:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(**job["lora"]))
    return model.train()


def main(config_path: str, job_path: str) -> None:
    config, job = (json.loads(Path(path).read_bytes()) for path in (config_path, job_path))
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed()
    if config.get("optimizer", {}).get("type") == "AdamW":
        # DeepSpeed's own Adam must be built with nvcc. torch's fused one holds the same state.
        config["optimizer"]["params"] |= {"torch_adam": True, "fused": True}
    model = build_model(job, config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    sgd = None if "optimizer" in config else lambda weights: torch.optim.SGD(weights)
    cp = config.get("sequence_parallel_size", 1)
    micro_batch = config["train_micro_batch_size_per_gpu"]
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, job["attention"], cp, micro_batch)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=trained, optimizer=sgd, config=config, mpu=mpu
    )
    del trained  # tp replaces weights, and this list would keep the whole ones alive
    torch.cuda.empty_cache()
    if job["compiled"]:
        engine.compile()
    # Ulysses' data loader reads lengths from the device, so each rank's share is made here.
    shape = micro_batch, job["seq"] // cp
    inputs = {"position_ids": torch.arange(shape[1]).expand(shape).cuda()} if mpu else {}
    for _ in range(_MOST_STEPS * engine.gradient_accumulation_steps()):
        tokens = torch.randint(job["model"]["vocab_size"], shape).to(engine.device)
        engine.backward(engine(input_ids=tokens, labels=tokens, **inputs).loss)
        engine.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
