"""Give exported configs to a trainer's own classes, and print what it makes of them, as JSON.

A process of its own, since importing a trainer changes torch. Its input is the trainer's name and
a JSON list of cases, each with `devices`, `text`, and Megatron-LM's `argv` and `env`.
"""

import json
import os
import sys
import typing
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import typing_extensions


def megatron(case):
    typing.override = typing_extensions.override  # Megatron-LM is written for Python 3.12
    from megatron.core.transformer.pipeline_parallel_layer_layout import LayerType
    from megatron.training import arguments

    env = case["env"] | {"WORLD_SIZE": str(case["devices"])}
    with (
        patch.dict(os.environ, env),
        patch.object(sys, "argv", ["", *case["argv"]]),
        patch.object(arguments, "get_device_arch_version", lambda: 9),
        patch("torch.cuda.get_device_capability", lambda: (9, 0)),
    ):
        args = arguments.validate_args(arguments.parse_args())
    args.moe_grouped_gemm = args.apply_rope_fusion = False  # which need Transformer Engine
    config = arguments.core_transformer_config_from_args(args)
    pp, vpp = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size or 1
    layers = [args.num_layers // (pp * vpp)] * (pp * vpp)
    if split := config.pipeline_model_parallel_layout:
        chunks = (split.layout[rank][chunk] for chunk in range(vpp) for rank in range(pp))
        layers = [chunk.count(LayerType.decoder) for chunk in chunks]
    zero = int(args.use_distributed_optimizer)
    if args.use_megatron_fsdp:
        zero = {"optim_grads": 2, "optim_grads_params": 3}[args.data_parallel_sharding_strategy]
    data_ranks = args.data_parallel_size * args.context_parallel_size
    return {
        "dp": args.data_parallel_size,
        "tp": config.tensor_model_parallel_size,
        "cp": config.context_parallel_size,
        "ep": config.expert_model_parallel_size,
        "sp": config.sequence_parallel,
        "pp": pp,
        "vpp": vpp,
        "stage_layers": layers,
        "zero": zero,
        "zero_group": data_ranks // args.num_distributed_optimizer_instances,
        "recompute": config.recompute_granularity or "none",
        "micro_batch": args.micro_batch_size,
    }


def torchtitan(case):
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims

    Path("job.toml").write_text(case["text"])
    config = ConfigManager().parse_args(["--job.config_file", "job.toml"])
    own, keys = config.parallelism, ("context", "tensor", "pipeline", "expert", "expert_tensor")
    dims = ParallelDims(
        own.data_parallel_replicate_degree,
        own.data_parallel_shard_degree,
        *(getattr(own, f"{key}_parallel_degree") for key in keys),
        case["devices"],
    )
    batch = config.training.local_batch_size
    return {
        "dp": dims.dp_replicate * dims.dp_shard,
        **{axis: getattr(dims, axis) for axis in ("tp", "cp", "pp", "ep")},
        "zero": dims.fsdp_enabled * (3 if own.fsdp_reshard_after_forward == "always" else 2),
        "recompute": config.activation_checkpoint.mode,
        "micro_batch": own.pipeline_parallel_microbatch_size if dims.pp_enabled else batch,
    }


def deepspeed(case):
    from deepspeed.runtime import config as module
    from deepspeed.runtime.tensor_parallel.config import get_tensor_parallel_config

    data = json.loads(case["text"])
    tp = get_tensor_parallel_config(data).autotp_size or 1
    pp = data.get("pipeline", {}).get("stages", 1)
    mpu = SimpleNamespace(get_data_parallel_world_size=lambda: case["devices"] // (tp * pp))
    with patch.object(module.dist, "get_rank", lambda: 0):
        config = module.DeepSpeedConfig(data, mpu)  # which checks that the batch adds up
    return {
        "dp": config.world_size,
        "tp": tp,
        "pp": pp,
        "ep": config.expert_parallel_config.autoep_size,
        "zero": int(config.zero_optimization_stage),
        "micro_batch": config.train_micro_batch_size_per_gpu,
    }


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        found = [globals()[sys.argv[1]](case) for case in json.load(sys.stdin)]
    print("\n" + json.dumps(found))
