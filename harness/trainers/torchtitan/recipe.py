"""The Python recipe of torchtitan 0.4: `script_0_4.py`, filled in with a job."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.spec.fields import Size
from harness.trainers.config_keys import Config, Key, key_error, only_at, same_as, written
from harness.trainers.launch import Launch, filled_script
from harness.trainers.torchtitan import keys, model, parallelism


def lacks(launch: Launch) -> Iterator[str]:
    """What 0.2.2 runs, and 0.4 or its recipe does not."""
    if launch.train.matmul_dtype:
        is_mx = launch.train.fp8_recipe == "mxfp8"
        yield "the recipe has no MXFP8 converter" if is_mx else "its only FP8 is MXFP8"
    if parallelism.uses_deepep(launch):
        yield "the recipe has no DeepEP"
    if launch.graph.experts and launch.expert_tp > 1:
        yield "it cannot split an expert by tp"


def write(launch: Launch, header: Sequence[str]) -> str:
    job = {"model": model.described(launch)} | written(KEYS, launch)
    return filled_script(Path(__file__).with_name("script_0_4.py"), job, header)


def _always_written(key: Key) -> Key:
    """The script looks some keys up, so none is left to its default."""
    return replace(key, write=lambda launch: key.write(launch) or key.default)


def _tokens_key(name: str, spec_key: str) -> Key:
    """0.4 counts a batch in tokens."""

    def sequences(config: Config) -> int | None:
        tokens, seq = config[name], config.spec("train.seq")
        if tokens and seq and tokens % seq:
            raise key_error(config.file, name, f"{tokens} is no multiple of the context, {seq}")
        return tokens and seq and tokens // seq

    def tokens(launch: Launch) -> int:
        return int(launch.value(spec_key) * launch.graph.seq)

    return Key(name, Size, None, tokens, {spec_key: sequences})


KEYS = (
    same_as("training.max_context_length", "train.seq", Size),
    _tokens_key("training.num_tokens_per_microbatch_per_dp_rank", "plan.micro_batch"),
    _tokens_key("training.num_tokens_per_train_step", "train.global_batch"),
    *map(_always_written, keys.TRAINING),
    only_at(keys.REDUCE_DTYPE, "float32"),
    # The plan has no memory for their pool.
    Key(
        "training.disable_cuda_graphs",
        bool,
        False,
        lambda launch: True,
        is_modelled=lambda config: config["training.disable_cuda_graphs"],
    ),
    *parallelism.DEGREES,
    only_at("parallelism.enable_sequence_parallel", True),
    Key(
        "parallelism.num_pp_microbatches",
        Size,
        1,
        lambda launch: launch.layout.micro_batches(launch.graph) if launch.layout.pp > 1 else None,
    ),
    *parallelism.stage_keys("parallelism.pipeline_parallel_module_fqns_per_model_part", "lm_head"),
    same_as("recompute", "plan.recompute", str, spelled={mode: mode for mode in keys.RECOMPUTE}),
    Key(
        "forces_balance",
        bool,
        False,
        lambda launch: launch.train.routing == "balanced",
        {"train.routing": lambda config: "balanced" if config["forces_balance"] else None},
    ),
    Key(
        "async_tp",
        bool,
        False,
        parallelism.async_tp,
        {"train.overlap": lambda config: "all" if config["async_tp"] else "dp"},
    ),
    # It compiles small regions unless told not to, which no spec can ask of 0.2.2.
    Key(
        "compile_regions",
        bool,
        True,
        lambda launch: launch.train.kernels != "eager" or launch.train.compiled,
        {"train.kernels": lambda config: None if config["compile_regions"] else "eager"},
    ),
)
