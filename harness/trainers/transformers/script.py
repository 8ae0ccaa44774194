"""Train with transformers' Trainer, as planned.

    torchrun ... THIS_FILE [--model CHECKPOINT] [--data FILE]

Without --model the weights are random, and without --data so are the tokens. To use a script of
your own, pass JOB["arguments"] to its TrainingArguments, or JOB["arguments"] | JOB["sft"] to TRL's
SFTConfig. Then load the model in JOB["dtype"], with JOB["quantization"] for its BitsAndBytesConfig
and JOB["lora"] for its LoraConfig.
"""
# mypy: ignore-errors

import argparse
import os
from typing import Any

# Torch reads this when it is imported. Without it, the logits leave holes in the memory.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import torch
import transformers
from transformers import masking_utils
from transformers.initialization import no_init_weights
from transformers.integrations import is_deepspeed_zero3_enabled

JOB: dict[str, Any] = {}
SEQ, QUANTIZATION = JOB["seq"], JOB["quantization"]
LOADING = {"dtype": getattr(torch, JOB["dtype"]), "attn_implementation": JOB["attention"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint's folder or hub id")
    parser.add_argument("--data", help='JSON lines, each with a "text"; needs --model')
    parser.add_argument("--out", default="trained", help="the folder for the result")
    parser.add_argument("--learning-rate", type=float, default=2e-4 if JOB["lora"] else 1e-5)
    parser.add_argument("--steps", type=int, default=JOB["steps"] or -1)
    options = parser.parse_args()
    if options.data and not options.model:
        parser.error("--data needs --model, for its tokenizer")

    # Before the model, which DeepSpeed's ZeRO-3 then shards as it is made.
    arguments = transformers.TrainingArguments(
        options.out,
        learning_rate=options.learning_rate,
        max_steps=options.steps,
        num_train_epochs=1,
        use_cpu=not torch.accelerator.is_available(),
        **JOB["arguments"],
    )
    model = loaded(options.model, arguments) if options.model else untrained(arguments)
    vocab = model.config.get_text_config().vocab_size
    model.config.get_text_config().use_cache = False
    # Each row is one sequence, so the host need not wait for the device to tell it that.
    masking_utils.find_packed_sequence_indices = lambda _: None
    if arguments.fsdp and arguments.use_liger_kernel:
        # Liger's loss reads the head's weight without calling the head, which would gather it.
        head = model.get_output_embeddings()
        model.get_decoder().register_forward_hook(lambda *_: head.unshard())
    trainer = transformers.Trainer(
        with_adapters(model) if JOB["lora"] else model,
        arguments,
        train_dataset=packed(options) if options.data else random_tokens(vocab),
        callbacks=[] if options.model or arguments.deepspeed else [RandomWeights()],
    )
    trainer.train()
    if options.model:
        trainer.save_model()


def loaded(checkpoint: str, arguments: Any) -> Any:
    # With the package `kernels`, it would fetch other kernels than the plan's from the Hub.
    settings = LOADING | {"use_kernels": False}
    if QUANTIZATION:
        settings["quantization_config"] = transformers.BitsAndBytesConfig(**QUANTIZATION)
    if not (arguments.fsdp or is_deepspeed_zero3_enabled()):
        settings["device_map"] = {"": arguments.device}
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **settings)


def with_adapters(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", **JOB["lora"])
    return peft.get_peft_model(model, config, autocast_adapter_dtype=JOB["fp32_adapters"])


def packed(options: Any) -> list[dict[str, Any]]:
    """The texts end to end, cut into sequences of the planned length."""
    import datasets

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    texts = datasets.load_dataset("json", data_files=options.data, split="train")["text"]
    tokens = torch.cat(
        [torch.tensor([*tokenizer.encode(t), tokenizer.eos_token_id]) for t in texts]
    )
    return samples(tokens[: len(tokens) // SEQ * SEQ].view(-1, SEQ))


def samples(rows: torch.Tensor) -> list[dict[str, Any]]:
    return [{"input_ids": row, "labels": row} for row in rows]


# What stands in for data and for a checkpoint.


def random_tokens(vocab: int) -> list[dict[str, Any]]:
    return samples(torch.randint(vocab, (JOB["global_batch"], SEQ))) * 10


def untrained(arguments: Any) -> Any:
    config = transformers.AutoConfig.for_model(**JOB["config"])
    if is_deepspeed_zero3_enabled():  # which shards and initialises the weights as they are made
        return transformers.AutoModelForCausalLM.from_config(config, **LOADING)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, **LOADING)
    model.tie_weights()
    if QUANTIZATION:
        quantize(model, arguments)
    if arguments.deepspeed:  # which copies its master from the weights before training begins
        randomize(model.to(arguments.device))
    return model


def quantize(model: Any, arguments: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    dtype = getattr(torch, QUANTIZATION["bnb_4bit_compute_dtype"])
    settings = {"quant_type": "nf4", "quant_storage": dtype}
    settings["compress_statistics"] = QUANTIZATION["bnb_4bit_use_double_quant"]
    for name, old in list(model.named_modules()):
        if type(old) is torch.nn.Linear and old is not model.get_output_embeddings():
            new = Linear4bit(*old.weight.shape[::-1], False, dtype, device="meta", **settings)
            values = torch.empty_like(old.weight, device=arguments.device).normal_(std=0.02)
            new.weight = Params4bit(values, False, module=new, **settings).to(arguments.device)
            if arguments.fsdp:  # which takes each rank's share from the host
                new.weight.data = torch.empty_like(new.weight.data, device="cpu")
            new.bias = old.bias
            model.set_submodule(name, new)
    model.is_loaded_in_4bit = True


@torch.no_grad()
def randomize(model: Any) -> None:
    for name, weight in model.named_parameters():
        is_packed = QUANTIZATION and weight.ndim == 2 and weight.shape[1] == 1
        if "lora_" not in name and not is_packed:
            weight.normal_(float("norm" in name and weight.ndim == 1), 0.02)


class RandomWeights(transformers.TrainerCallback):
    """Gives the weights their values once they are sharded, so that no host holds them all."""

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        randomize(model)


if __name__ == "__main__":
    main()
