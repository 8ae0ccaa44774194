"""A call with everything that is known about it, and how to resize it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from math import gcd
from typing import Any

from harness.ops.call import Call, TensorType
from harness.ops.labels import Dims, Labels


@dataclass(frozen=True)
class Saved:
    """What backward needs. Tensors are numbered through the operands, then the outputs."""

    tensors: tuple[int, ...] = ()
    # The op's own buffers: the tensor that each scales with, and its bytes per element of that.
    buffers: tuple[tuple[int, Fraction], ...] = ()


@dataclass(frozen=True, eq=False)
class Instance:
    """A call with its outputs, aliases, dimension labels and saved tensors."""

    call: Call
    outputs: tuple[TensorType, ...]
    aliases: tuple[int | None, ...]  # for each output, the operand whose memory it shares
    labels: Labels
    saved_on_cpu: Saved
    saved_on_gpu: Saved
    constant: Any = None  # the result, when it is not a tensor
    handed_on: frozenset[int] = frozenset()  # operands that reuse another tensor's gradient

    @property
    def tensors(self) -> tuple[TensorType, ...]:
        return self.call.operands + self.outputs

    @property
    def has_backward(self) -> bool:
        return any(output.requires_grad for output in self.outputs)

    @property
    def is_view(self) -> bool:
        """Whether the call touches no data: a view, or a cast to the dtype that its input has."""
        changes_data = self.call.in_place and self.call.op.category != "reshape"
        return (
            None not in self.aliases and not changes_data and self.call.op.category != "optimizer"
        )

    @property
    def new_bytes(self) -> int:
        pairs = zip(self.outputs, self.aliases, strict=True)
        return sum(output.nbytes for output, alias in pairs if alias is None)

    def is_linear_in(self, chosen: Sequence[bool]) -> bool:
        """Whether the op of a sum is the sum of the op on its terms, in these operands together."""
        call = self.call
        summed = [tensor for tensor, is_sum in zip(call.operands, chosen, strict=True) if is_sum]
        if not summed or not all(t.dtype.is_floating_point for t in (*summed, *self.outputs)):
            return False
        if call.op.category == "reshape" and summed[0].dtype != self.outputs[0].dtype:
            return False  # a view of the bits as another dtype
        is_one = len(summed) == 1
        is_first = is_one and chosen[0] and call.operand_names[0] == "input"
        linear = {
            # Each term would add a scalar once more.
            "all": all(chosen) and ("other" not in call.op.params or len(chosen) == 2),
            "one": is_one and "bias" not in call.operand_names,
            "first": is_first and not call.get("rounding_mode"),
        }
        return linear.get(call.op.linear, is_one and chosen.index(True) in call.op.linear_in)

    def saved(self, gpu: bool) -> Saved:
        return self.saved_on_gpu if gpu else self.saved_on_cpu

    def buffer_bytes(self, gpu: bool) -> int:
        return sum(int(self.tensors[like].numel * rate) for like, rate in self.saved(gpu).buffers)

    @cached_property
    def units(self) -> dict[str, int]:
        """For each label, the most equal parts that it can be split into."""
        labelled = zip(self.tensors, self.labels.operands + self.labels.outputs, strict=True)
        pairs = [pair for tensor, dims in labelled for pair in zip(dims, tensor.shape, strict=True)]
        for name, dims in self.labels.sizes.items():
            pairs += zip(dims, _as_tuple(self.call.get(name)), strict=True)
        units: dict[str, int] = {}
        for label, size in pairs:
            if label and size > 0:
                units[label] = gcd(units.get(label, 0), size)
        return units

    def resized(self, units: Mapping[str, int]) -> "Instance":
        """The instance with each label in `units` cut to that many units, without a meta run."""
        if all(self.units[label] == count for label, count in units.items()):
            return self
        return _resized(self, tuple(sorted(units.items())))

    def _resize(self, units: Mapping[str, int]) -> "Instance":
        def scale(sizes: tuple[int, ...], dims: Dims) -> tuple[int, ...]:
            return tuple(
                size // self.units[label] * units[label]
                if label and label in units and size > 0
                else size
                for size, label in zip(sizes, dims, strict=True)
            )

        def resize(tensors: tuple[TensorType, ...], labels: tuple[Dims, ...]) -> Any:
            pairs = zip(tensors, labels, strict=True)
            return tuple(tensor.resized(scale(tensor.shape, dims)) for tensor, dims in pairs)

        call = Call(self.call.op, *self.call.fill(resize(self.call.operands, self.labels.operands)))
        for name, dims in self.labels.sizes.items():
            value = call.get(name)
            sizes = scale(_as_tuple(value), dims)
            call = call.with_args(**{name: sizes if isinstance(value, tuple) else sizes[0]})
        return replace(self, call=call, outputs=resize(self.outputs, self.labels.outputs))


@lru_cache(maxsize=2**16)  # layouts share most of their shards
def _resized(instance: Instance, units: tuple[tuple[str, int], ...]) -> Instance:
    return instance._resize(dict(units))


def _as_tuple(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)
