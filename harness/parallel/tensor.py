"""Tensor parallelism for a module whose code knows nothing of it.

Its weights become DTensors. From a column-parallel projection to a row-parallel one the activations
are DTensors too, so the code sees their whole shapes. Everywhere else they are plain tensors.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.graph.capture.weights import Relaid
from harness.graph.graph import TENSOR, Graph
from harness.graph.multi_head import attend
from harness.verify.exchanges import PickTargets

log = logging.getLogger("harness")
_QUERIES = {"__get__", "__set__", "size", "dim", "numel", "stride", "is_contiguous", "__len__"}
_SPLITS = {"chunk", "split", "split_with_sizes"}


class TensorParallel(TorchFunctionMode):
    """Shards a model's weights, and runs the torch calls that meet a DTensor."""

    def __init__(self, model: nn.Module, graph: Graph, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh, self.splits_heads = mesh, "heads" in graph.tp_divides
        ops = (node.instance.call.op for node in graph.captured.graph.nodes)
        self.elementwise = {op.name for op in ops if op.rule == "broadcast"}  # for custom ops
        self._active: list[bool] = []
        dims, distributed = _sharded_dims(graph), dict[Tensor, nn.Parameter]()
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            if weight not in distributed:
                placement = Shard(dims[name]) if name in dims else Replicate()
                data = distribute_tensor(weight.data, mesh, [placement])
                distributed[weight] = nn.Parameter(data, weight.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, distributed[weight])
        for module in model.modules():
            if type(module) is nn.MultiheadAttention:
                module.forward = attend.__get__(module)  # type: ignore[method-assign]
        if graph.sizes.get("is_packed"):
            log.warning(
                "warning: a packed projection, such as one for Q, K and V, keeps its stored order "
                "here, so its result is gathered before it is split. The plan does not count that."
            )
        seed = torch.randint(2**62, (1,)).to(mesh.device_type)
        dist.broadcast(seed, group=mesh.get_group(), group_src=0)
        own = int(seed) + dist.get_process_group_ranks(mesh.get_group())[0]
        self._rng_state = torch.Generator(mesh.device_type).manual_seed(own).get_state()

    @contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        """Dropout on a replicated tensor must draw the same on every rank, however it is seeded."""
        generator: Any = torch.cuda if self.mesh.device_type == "cuda" else torch
        users = generator.get_rng_state()
        generator.set_rng_state(self._rng_state)
        try:
            yield
        finally:
            self._rng_state = generator.get_rng_state()
            generator.set_rng_state(users)

    def wrap(self, unit: nn.Module, is_root: bool) -> None:
        """Run the unit's `forward` under this mode, also when recompute calls it alone."""
        forward = unit.forward

        def run(*args: Any, **kwargs: Any) -> Any:
            drawing = self._drawing_alike() if is_root else nullcontext()
            with drawing, nullcontext() if True in self._active else self:
                self._active.append(True)
                try:
                    result = forward(*args, **kwargs)
                finally:
                    self._active.pop()
            has_loss = any(isinstance(x, Tensor) and not x.ndim for x in tree_leaves(result))
            return tree_map_only(DTensor, _whole, result) if is_root and not has_loss else result

        unit.forward = run

    def pause_around(self, unit: nn.Module) -> None:
        """Leave FSDP's hooks on this unit alone, since they work on DTensors of their own."""

        def resume(*_: Any) -> None:
            self._active.pop()

        unit.register_forward_pre_hook(lambda *_: self._active.append(False), prepend=True)
        unit.register_forward_hook(resume, always_call=True)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not (self._active and self._active[-1]) or name in _QUERIES:
            return func(*args, **kwargs)
        attends = func is F.scaled_dot_product_attention and self.splits_heads and args
        if attends and args[0].ndim == 4 and args[0].shape[1] % self.mesh.size() == 0:
            return self._attention(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, DTensor)]
        if not tensors:
            return func(*args, **kwargs)
        # DTensor is wrong on a convolution that is sharded by its input's channels.
        overwrites = (name.endswith("_") and not name.endswith("__")) or name.startswith(
            ("__i", "__setitem")
        )
        stays_whole = name.startswith("conv") or (overwrites and not isinstance(args[0], DTensor))
        if not stays_whole and any(x.placements[0].is_shard() for x in tensors):
            try:
                return self._sharded(func, name, args, kwargs)
            except (NotImplementedError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError) or overwrites:
                    raise
        args, kwargs = tree_map_only(DTensor, _whole, (args, kwargs))
        return func(*args, **kwargs)

    def _sharded(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """Call the op on shards. Raises if DTensor has no rule that keeps them."""
        first: Any = args[0] if args else None
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        if func is F.linear:
            return self._linear(*args, **kwargs)
        is_alone = sum(isinstance(x, Tensor) for x in tree_leaves((args, kwargs))) == 1
        if is_alone and str(func).removesuffix(".default") in self.elementwise:
            local = func(first.to_local(), *args[1:], **kwargs)
            return DTensor.from_local(local, self.mesh, first.placements, run_check=False)
        if func is F.embedding:  # a padding row would be another one on each rank
            args, kwargs = args[:2], {}
        args, kwargs = tree_map_only(Tensor, self._distributed, (args, kwargs))
        result = func(*args, **kwargs)
        if name in _SPLITS and all(
            x.shape[first.placements[0].dim] % self.mesh.size() == 0 for x in result
        ):
            return tuple(x.redistribute(placements=first.placements) for x in result)
        return tree_map_only(
            DTensor, lambda x: x if x.placements[0].is_shard() else _whole(x), result
        )

    def _distributed(self, tensor: Tensor) -> DTensor:
        if isinstance(tensor, DTensor):
            return tensor
        return DTensor.from_local(tensor, self.mesh, [Replicate()], run_check=False)

    def _local(self, tensor: Tensor, dim: int | None) -> Tensor:
        """This rank's shard of `dim` or, without one, all of a tensor that every rank uses."""
        if dim is None:
            whole = self._distributed(tensor).redistribute(placements=[Replicate()])
            return whole.to_local(grad_placements=[Partial()])
        return (
            self._distributed(tensor).redistribute(placements=[Shard(dim % tensor.ndim)]).to_local()
        )

    def _joined(self, local: Tensor, dim: int, size: int) -> DTensor:
        shape = list(local.shape)
        shape[dim] = size
        order = sorted(range(local.ndim), key=lambda axis: -local.stride()[axis])
        stride = torch.empty_permuted(shape, order, device="meta").stride()
        placements = [Shard(dim % local.ndim)]
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=stride
        )

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        placement = weight.placements[0] if isinstance(weight, DTensor) else None
        if placement == Shard(0):
            local_bias = None if bias is None else self._local(bias, 0)
            columns = F.linear(self._local(input, None), self._local(weight, 0), local_bias)
            return self._joined(columns, -1, len(weight))
        if placement != Shard(1):
            raise NotImplementedError
        term = F.linear(self._local(input, -1), self._local(weight, 1))
        total = _whole(DTensor.from_local(term, self.mesh, [Partial()]))
        return total if bias is None else total + _whole(bias)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> DTensor:
        """Attention on this rank's heads. One key head, or a mask for all heads, stays whole."""
        heads = query.shape[1]

        def local(tensor: Tensor) -> Tensor:
            if tensor.ndim < 3 or tensor.shape[-3] == 1:
                return self._local(tensor, None)
            if tensor.shape[-3] % self.mesh.size():
                tensor = _whole(tensor).repeat_interleave(heads // tensor.shape[-3], -3)
            return self._local(tensor, -3)

        tensors = (None if x is None else local(x) for x in (query, key, value, attn_mask))
        return self._joined(F.scaled_dot_product_attention(*tensors, *args, **kwargs), 1, heads)  # type: ignore[arg-type]

    def _cross_entropy(self, logits: Any, target: Tensor, **settings: Any) -> Tensor:
        """The loss on this rank's classes. Ranks swap only two numbers for each row."""
        ignored, reduction = settings.pop("ignore_index", -100), settings.pop("reduction", "mean")
        is_plain = all(
            value is None or value == 0.0
            for value in settings.values()
            if not isinstance(value, Tensor)
        )
        if (
            not is_plain
            or settings.get("weight") is not None
            or logits.ndim != 2
            or target.ndim != 1
            or logits.placements != (Shard(1),)
        ):
            raise NotImplementedError
        local, target = logits.to_local(), _whole(target)
        index = target - self.mesh.get_local_rank() * -(-logits.shape[1] // self.mesh.size())
        own = index.clamp(0, local.shape[1] - 1)
        local, picked = PickTargets.apply(local, 1, own[:, None])
        picked = picked[:, 0].float()
        log_sum_exp = F.cross_entropy(local, own, reduction="none") + picked
        terms = torch.stack([log_sum_exp, picked * (index == own)])
        sums, picks = _whole(DTensor.from_local(terms[None], self.mesh, [Shard(0)])).unbind(1)
        losses = (sums.logsumexp(0) - picks.sum(0)).masked_fill(target == ignored, 0)
        if reduction != "none":
            losses = losses.sum() / ((target != ignored).sum() if reduction == "mean" else 1)
        return losses.to(logits.dtype)


def _whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.full_tensor() if not tensor.placements[0].is_replicate() else tensor.to_local()


def _sharded_dims(graph: Graph) -> dict[str, int]:
    """The dimension that tp splits of each of the module's parameters, by their own names."""
    dims: dict[str, int] = {}
    for weight in graph.captured.graph.parameters:
        if (dim := weight.shard.get(TENSOR)) is None:
            continue
        if isinstance(weight.formula, Relaid) and weight.formula.transposed:
            dim = 1 - dim
        block = weight.block
        names = (
            [path + weight.name.removeprefix(block.name) for path in block.paths]
            if block
            else [weight.name]
        )
        dims |= dict.fromkeys(names, dim)
    return dims
