"""Give exported configs to a trainer's own classes, and print what it makes of them, as JSON.

A process of its own, since importing a trainer changes torch. Its input is the trainer's name and
a JSON list of cases, each with `devices` and `text`.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path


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
    """On the dry GPU, with what `deepspeed.initialize` gives its config: a pipeline's grid."""
    import torch.distributed as dist
    from deepspeed import DeepSpeedConfig, init_distributed
    from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
    from deepspeed.runtime.tensor_parallel.config import get_tensor_parallel_config
    from torch.testing._internal.distributed.fake_pg import FakeStore

    data = json.loads(case["text"])
    tp = get_tensor_parallel_config(data).autotp_size or 1
    pp = data.get("pipeline", {}).get("stages", 1)
    if not dist.is_initialized():
        dist.init_process_group("fake", rank=0, world_size=case["devices"], store=FakeStore())
        init_distributed()
    topology = PipeModelDataParallelTopology(pp, tp, case["devices"] // (tp * pp))
    grid = PipelineParallelGrid(topology) if pp > 1 else None
    config = DeepSpeedConfig(data, grid)  # which checks that the batch adds up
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
