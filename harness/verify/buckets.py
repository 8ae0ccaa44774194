"""Weights and their gradients in flat buffers, sharded as each ZeRO stage shards them."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness.ops.call import TensorType
from harness.program.zero import WEIGHTS
from harness.shard.placement import Collective
from harness.verify.channels import AsyncGroup, Wait

_ALIGNMENT = 16  # elements, so that kernels can use their widest loads


class ZeroGroups(NamedTuple):
    """A bucket's ZeRO stage, and the process groups that shard and replicate it."""

    zero: int  # 0 if there is no `shard_group`
    shard_group: AsyncGroup | None  # the ranks that one set of shards spans
    replica_group: AsyncGroup | None  # the ranks that hold the same shard


class Bucket:
    """Weights in one flat buffer, with their gradients.

    `draw` gives a weight's initial value by its index. Without a `gradient_dtype`, the weights are
    not trained.
    """

    def __init__(
        self,
        types: Sequence[TensorType],
        draw: Callable[[int], Tensor],
        gradient_dtype: torch.dtype | None,
        zero_groups: ZeroGroups,
        device: str,
        log: list[Collective],
    ) -> None:
        self.types, self.log, self.trained = types, log, gradient_dtype is not None
        self.zero, self.shard_group, self.replica_group = zero_groups
        self.offsets, end = [], 0
        for weight_type in types:
            self.offsets.append(end)
            end += _round_up(weight_type.extent, _ALIGNMENT)
        ranks, rank = (
            (self.shard_group.size, self.shard_group.index) if self.shard_group else (1, 0)
        )
        length = _round_up(end, _ALIGNMENT * ranks) // ranks
        self.span = slice(rank * length, (rank + 1) * length)
        self.flat = torch.zeros(ranks * length, dtype=types[0].dtype, device=device)
        for index in range(len(types)):
            self.view(self.flat, index).copy_(draw(index))
        # `data` has a version of its own, so gathering again does not alarm autograd.
        self.leaves = [self.view(self.flat, index).data for index in range(len(types))]
        self.shard = self.flat[self.span].clone() if self.zero == 3 else self.flat[self.span]
        self._wait_for_gather: Wait | None = None
        self.release()

        self.written: set[int] = set()
        self.incoming: Tensor | None = None
        self._early: list[tuple[int, Tensor]] = []
        self._first_reduction = True
        if self.trained:
            self._gradients = torch.zeros_like(
                self.shard if self.zero > 1 else self.flat, dtype=gradient_dtype
            )
            self.gradient = self._gradients if self.zero > 1 else self._gradients[self.span]
            self.incoming = None if self.zero > 1 else self._gradients
            self._gradient_views = [
                self.view(self._gradients, index) for index in range(len(types)) if self.zero < 2
            ]
            # Weakly: the garbage collector cannot see a cycle that runs through autograd's hooks.
            for index, leaf in enumerate(self.leaves):
                hook = partial(Bucket._take_gradient, weakref.proxy(self), index)
                leaf.requires_grad_().register_post_accumulate_grad_hook(hook)

    def view(self, flat: Tensor, index: int) -> Tensor:
        weight_type = self.types[index]
        return flat.as_strided(weight_type.shape, weight_type.layout, self.offsets[index])

    def shard_overlap(self, index: int) -> tuple[slice, slice]:
        """Where this rank's shard overlaps a weight: in the shard, and in the weight's memory."""
        first = self.offsets[index]
        start = max(first, self.span.start)
        stop = max(start, min(first + self.types[index].extent, self.span.stop))
        shard, weight = (
            slice(start - origin, stop - origin) for origin in (self.span.start, first)
        )
        return shard, weight

    def begin_step(self) -> None:
        """Under ZeRO-1 and 2, the shards that the last step updated are gathered."""
        self.written.clear()
        self._first_reduction = True
        if self.trained and self.zero in (1, 2):
            self._wait_for_gather = self._start(
                self.shard_group, "all_gather", self.flat, self.shard
            )

    def prefetch(self) -> None:
        if self.zero == 3 and not self._wait_for_gather:
            self.flat.untyped_storage().resize_(self.flat.nbytes)
            self._wait_for_gather = self._start(
                self.shard_group, "all_gather", self.flat, self.shard
            )

    def gather(self) -> None:
        self.prefetch()
        if self._wait_for_gather:
            self._wait_for_gather()

    def release(self) -> None:
        """Free the gathered weights under ZeRO-3.

        As under FSDP, the storage is resized, so what autograd saved is valid after the next
        gather.
        """
        if self.zero == 3:
            self.flat.untyped_storage().resize_(0)
            self._wait_for_gather = None

    def prepare_for_gradients(self) -> None:
        """Before a backward pass: make the buffer that its gradients are added to."""
        if self.zero > 1:
            self.incoming = self._gradients.new_empty(self.flat.shape)
            self.written.clear()
        while self._early:
            self._add(*self._early.pop())

    def _add(self, index: int, gradient: Tensor) -> None:
        if self.incoming is None:  # the buffer is made in the deferred weight-gradient pass
            self._early.append((index, gradient))
            return
        target = (
            self._gradient_views[index] if self._gradient_views else self.view(self.incoming, index)
        )
        if index in self.written:
            target.add_(gradient)
        else:
            target.copy_(gradient)
        self.written.add(index)

    def reduce(self, last: bool) -> Wait | None:
        """After a backward pass: start to reduce its gradients. `last` marks the step's last."""
        arrived = self.incoming
        if self.zero > 1:
            self.incoming = None
        assert arrived is not None
        if self.zero < 2 and not last:
            return None
        for index in set(range(len(self.types))) - self.written:
            self.view(arrived, index).zero_()
        if not self.shard_group:
            return self._start(self.replica_group, "all_reduce", arrived)
        part = self.gradient if self._first_reduction else torch.empty_like(self.gradient)
        wait_for_scatter = self._start(self.shard_group, "reduce_scatter", part, arrived)
        self._first_reduction = False

        def finish() -> None:
            wait_for_scatter()
            if part is not self.gradient:
                self.gradient.add_(part)
            if last:
                self._start(self.replica_group, "all_reduce", self.gradient)()

        return finish

    def all_reduce_gradient(self, group: AsyncGroup, axis: str, index: int) -> None:
        """Sum one weight's gradient over ranks that hold the same shard of it."""
        in_shard, in_weight = self.shard_overlap(index)
        part, extent = self.gradient[in_shard], self.types[index].extent
        whole = part if len(part) == extent else part.new_zeros(extent)
        whole[in_weight] = part
        self.log.append(Collective("all_reduce", axis, whole.nbytes))
        group.all_reduce(whole)
        part.copy_(whole[in_weight])

    def _take_gradient(self, index: int, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            self._add(index, gradient)

    def _start(self, group: AsyncGroup | None, kind: str, *tensors: Tensor) -> Wait:
        if group is None:
            return lambda: None
        # The log leaves out the padding, which no plan lists.
        elements = (
            sum(weight.numel for weight in self.types) * max(map(len, tensors)) / len(self.flat)
        )
        self.log.append(Collective(kind, WEIGHTS, round(elements * tensors[0].itemsize)))
        return group.start(kind, *tensors)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
