"""Apply a plan's data parallelism, ZeRO, tensor parallelism and recompute to a module."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.weak import WeakTensorKeyDictionary

from harness.errors import InputError
from harness.graph.arguments import torch_dtype
from harness.graph.graph import Graph
from harness.layout.applying import why_not_applied
from harness.layout.layout import Layout
from harness.parallel.ops import use_planned_ops
from harness.parallel.tensor import TensorParallel
from harness.simulate.plan import Plan

Model = TypeVar("Model", bound=nn.Module)
log = logging.getLogger("harness")
_COSTLY = (  # the ops whose results selective recompute saves
    "mm addmm bmm baddbmm convolution _grouped_mm _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_flash_attention_for_cpu"
)


def parallelize(model: Model, plan: Plan, *, compile: bool | None = None) -> Model:
    """Shard `model` in place as `plan` says, and return it. Every rank calls this.

    The trained weights become fp32 shards that are cast to the plan's dtype for each use, so make
    the optimizer afterwards. `compile` says whether torch.compile fuses the layers' kernels. By
    default it does on a GPU, if the plan counts on fused kernels. Under tp it never does.
    """
    if not isinstance(plan, Plan):
        cause = f"parallelize takes a plan, and was given a {type(plan).__name__}."
        raise InputError(f"{cause}\n  Pass one of a result's, such as result.plans[0].")
    if any(isinstance(weight, DTensor) for weight in model.parameters()):
        raise InputError(
            "parallelize: this model is sharded already.\n  Call it once, on a new one."
        )
    graph, layout = plan.program.graph, plan.layout
    layers = _layers(model, graph)
    units: list[nn.Module] = [*layers, model]
    if lacked := list(why_not_applied(graph, layout)):
        raise InputError(
            f"parallelize cannot apply {' or '.join(lacked)}: {layout}.\n  It has dp, ZeRO, hybrid "
            "sharding, tp and recompute. Choose another of the plans, or pin the rest under [plan]."
        )
    if layout.zero == 1 and layout.dp > 1:
        log.warning("warning: FSDP2 has no ZeRO-1, so this is ZeRO-2, which reduces more often.")
    mesh, train = _mesh(layout), plan.program.optimizer.train
    dtype, whole = torch_dtype(train.dtype), list(model.parameters())
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype)
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):  # its kernel wants one dtype
            norm._buffers |= {
                k: v.to(dtype)
                for k, v in norm._buffers.items()
                if v is not None and v.is_floating_point()
            }

    fuses = bool(plan.program.impls) and mesh.device_type == "cuda"
    use_planned_ops(
        model, fused_loss=fuses and layout.tp == 1 and "cross_entropy" in plan.program.impls
    )
    tensor = TensorParallel(model, graph, mesh["tp"]) if layout.tp > 1 else None
    if tensor:
        for unit in units:
            tensor.wrap(unit, is_root=unit is model)
    for layer in layers[: layout.recompute_layers] if layout.recompute != "none" else ():
        _checkpoint(layer, layout.recompute == "selective")
    if not tensor and (fuses if compile is None else compile):
        for layer in layers:
            layer.forward = torch.compile(layer.forward)
    elif fuses:
        log.warning(
            "warning: the plan counts on fused kernels, and these layers run eagerly, in more time "
            'and memory. To plan for that, set train.kernels = "eager".'
        )

    precision = MixedPrecisionPolicy(dtype, torch_dtype(train.grad_dtype or train.dtype))
    data = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
    _refuse_old_optimizers(whole)
    uses = Counter(id(w) for _, w in model.named_parameters(remove_duplicate=False))
    for unit in units:
        if unit is not model and any(uses[id(weight)] > 1 for weight in unit.parameters()):
            continue  # the root holds the layers that share a weight
        # Under ZeRO-0 a shard is the whole weight, and only its 16-bit copy is freed.
        keeps = layout.zero in (1, 2) and layout.dp > 1
        fully_shard(unit, mesh=data, mp_policy=precision, reshard_after_forward=not keeps)
        if tensor:
            tensor.pause_around(unit)
    _copy_to_replicas(model, mesh)
    return model


def _layers(model: nn.Module, graph: Graph) -> list[nn.Module]:
    """The modules of the graph's layers, in order. Raises if the plan is another model's."""
    if not graph.captured:
        raise InputError(
            "parallelize needs a plan that was made from the model's own code.\n"
            "  Give the spec's [model] as `module`."
        )
    count = sum(weight.numel() for weight in model.parameters())
    paths = [block.paths[repeat] for at in graph.blocks for block, repeat in graph.in_place_of[at]]
    modules, planned = (
        dict(model.named_modules(remove_duplicate=False)),
        graph.captured.graph.params,
    )
    if missing := [path for path in paths if path not in modules]:
        cause = f"has no {missing[0]}"
    elif count != planned:
        cause = f"has {count:,} parameters, and the plan's has {planned:,}"
    else:
        return list(dict.fromkeys(modules[path] for path in paths))
    raise InputError(
        f"parallelize: this model {cause}.\n  Pass the module that the spec's factory makes. "
        "Adapters belong in that factory."
    )


def _mesh(layout: Layout) -> DeviceMesh:
    """The ranks as [replicate, shard, tp]. Starts the process group, from torchrun's variables."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if dist.get_backend() == "gloo":
        device = "cpu"
    if (ranks := dist.get_world_size()) != layout.dp * layout.tp:
        raise InputError(
            f"the plan is for {layout.dp * layout.tp} ranks, and this job has {ranks}.\n"
            "  Launch as many as the spec's [mesh] has, or plan again."
        )
    shard = (layout.zero_group or layout.dp) if layout.zero else 1
    sizes, strides = (layout.dp // shard, shard, layout.tp), layout.stride("dp")
    grid = torch.arange(ranks).as_strided(sizes, (strides * shard, strides, layout.stride("tp")))
    return DeviceMesh(device, grid, mesh_dim_names=("replicate", "shard", "tp"))


def _checkpoint(layer: nn.Module, selective: bool) -> None:
    """Changes only `forward`, so the weights keep their names."""
    settings: dict[str, Any] = {"use_reentrant": False}
    if selective:
        saved = [getattr(torch.ops.aten, name).default for name in _COSTLY.split()]
        settings["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: checkpoint(
        partial(forward, **kwargs), *args, **settings
    )


def _refuse_old_optimizers(replaced: Iterable[torch.Tensor]) -> None:
    """An optimizer that holds the weights from before sharding would train nothing, silently."""
    old = WeakTensorKeyDictionary(dict.fromkeys(replaced))

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if old and any(w in old for group in optimizer.param_groups for w in group["params"]):
            raise InputError(
                "this optimizer holds weights that parallelize has replaced.\n  Make it afterwards."
            )

    register_optimizer_step_pre_hook(check)


def _copy_to_replicas(model: nn.Module, mesh: DeviceMesh) -> None:
    """Give every replica the first one's weights, as DDP does."""
    if mesh["replicate"].size() > 1:
        for shard in _local_shards(model):
            dist.broadcast(shard, group=mesh.get_group("replicate"), group_src=0)


def _local_shards(model: nn.Module) -> Iterator[torch.Tensor]:
    for weight in model.parameters():
        if isinstance(weight, DTensor) and not weight.is_meta:
            yield weight.to_local().detach()
