"""Weights that lie in one flat buffer, with their gradients, as each ZeRO stage keeps them."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness.ops.call import TensorType
from harness.program.zero import WEIGHTS
from harness.shard.placement import Collective
from harness.verify.channels import Group, Wait

_ALIGNMENT = 16  # elements, so that kernels can use their widest loads


class Sharing(NamedTuple):
    zero: int  # 0 if there are no `shards`
    shards: Group | None  # the ranks that one set of shards spans
    copies: Group | None  # those that hold the same shard


class Bucket:
    """Without a `gradient_dtype` its weights are not trained."""

    def __init__(
        self,
        kinds: Sequence[TensorType],
        draw: Callable[[int], Tensor],
        gradient_dtype: torch.dtype | None,
        sharing: Sharing,
        device: str,
        log: list[Collective],
    ) -> None:
        self.kinds, self.log, self.trained = kinds, log, gradient_dtype is not None
        self.zero, self.shards, self.copies = sharing
        self.offsets, end = [], 0
        for each in kinds:
            self.offsets.append(end)
            end += _rounded(each.extent, _ALIGNMENT)
        parts, part = (self.shards.size, self.shards.index) if self.shards else (1, 0)
        length = _rounded(end, _ALIGNMENT * parts) // parts
        self.span = slice(part * length, (part + 1) * length)
        self.whole = torch.zeros(parts * length, dtype=kinds[0].dtype, device=device)
        for index in range(len(kinds)):
            self.view(self.whole, index).copy_(draw(index))
        # `data` has a version of its own, so gathering again does not alarm autograd.
        self.leaves = [self.view(self.whole, index).data for index in range(len(kinds))]
        self.own = self.whole[self.span].clone() if self.zero == 3 else self.whole[self.span]
        self._gathered: Wait | None = None
        self.release()

        self.written: set[int] = set()
        self.arriving: Tensor | None = None
        self._early: list[tuple[int, Tensor]] = []
        self._first = True
        if self.trained:
            self._held = torch.zeros_like(
                self.own if self.zero > 1 else self.whole, dtype=gradient_dtype
            )
            self.gradient = self._held if self.zero > 1 else self._held[self.span]
            self.arriving = None if self.zero > 1 else self._held
            self._places = [self.view(self._held, at) for at in range(len(kinds)) if self.zero < 2]
            # Weakly: the garbage collector cannot see a cycle that runs through autograd's hooks.
            for index, leaf in enumerate(self.leaves):
                take = partial(Bucket._take, weakref.proxy(self), index)
                leaf.requires_grad_().register_post_accumulate_grad_hook(take)

    def view(self, flat: Tensor, index: int) -> Tensor:
        kind = self.kinds[index]
        return flat.as_strided(kind.shape, kind.layout, self.offsets[index])

    def own_part(self, index: int) -> tuple[slice, slice]:
        """Where this rank's shard overlaps a weight: in the shard, and in the weight's memory."""
        first = self.offsets[index]
        start = max(first, self.span.start)
        stop = max(start, min(first + self.kinds[index].extent, self.span.stop))
        shard, weight = (slice(start - at, stop - at) for at in (self.span.start, first))
        return shard, weight

    def begin_step(self) -> None:
        """Under ZeRO-1 and 2, the shards that the last step updated are gathered."""
        self.written.clear()
        self._first = True
        if self.trained and self.zero in (1, 2):
            self._gathered = self._start(self.shards, "all_gather", self.whole, self.own)

    def prefetch(self) -> None:
        if self.zero == 3 and not self._gathered:
            self.whole.untyped_storage().resize_(self.whole.nbytes)
            self._gathered = self._start(self.shards, "all_gather", self.whole, self.own)

    def gather(self) -> None:
        self.prefetch()
        if self._gathered:
            self._gathered()

    def release(self) -> None:
        """What autograd has saved keeps its place in the storage, as under FSDP."""
        if self.zero == 3:
            self.whole.untyped_storage().resize_(0)
            self._gathered = None

    def expect(self) -> None:
        """Before gradients arrive."""
        if self.zero > 1:
            self.arriving = self._held.new_empty(self.whole.shape)
            self.written.clear()
        while self._early:
            self._add(*self._early.pop())

    def _add(self, index: int, gradient: Tensor) -> None:
        if self.arriving is None:  # it belongs to a pass that the schedule has put off
            self._early.append((index, gradient))
            return
        place = self._places[index] if self._places else self.view(self.arriving, index)
        place.add_(gradient) if index in self.written else place.copy_(gradient)
        self.written.add(index)

    def reduce(self, last: bool) -> Wait | None:
        """After they have arrived. `last` says that the step brings no more."""
        arrived, self.arriving = self.arriving, None if self.zero > 1 else self.arriving
        assert arrived is not None
        if self.zero < 2 and not last:
            return None
        for index in set(range(len(self.kinds))) - self.written:
            self.view(arrived, index).zero_()
        if not self.shards:
            return self._start(self.copies, "all_reduce", arrived)
        part = self.gradient if self._first else torch.empty_like(self.gradient)
        scattered, self._first = self._start(self.shards, "reduce_scatter", part, arrived), False

        def finish() -> None:
            scattered()
            if part is not self.gradient:
                self.gradient.add_(part)
            if last:
                self._start(self.copies, "all_reduce", self.gradient)()

        return finish

    def sum_over(self, group: Group, axis: str, index: int) -> None:
        """One weight's gradient, between ranks that hold the same shard of it."""
        own, within = self.own_part(index)
        part, extent = self.gradient[own], self.kinds[index].extent
        whole = part if len(part) == extent else part.new_zeros(extent)
        whole[within] = part
        self.log.append(Collective("all_reduce", axis, whole.nbytes))
        group.all_reduce(whole)
        part.copy_(whole[within])

    def _take(self, index: int, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            self._add(index, gradient)

    def _start(self, group: Group | None, kind: str, *tensors: Tensor) -> Wait:
        if group is None:
            return lambda: None
        # Without the padding, which no plan lists.
        elements = sum(each.numel for each in self.kinds) * max(map(len, tensors)) / len(self.whole)
        self.log.append(Collective(kind, WEIGHTS, round(elements * tensors[0].itemsize)))
        return group.start(kind, *tensors)


def _rounded(count: int, step: int) -> int:
    return -(-count // step) * step
