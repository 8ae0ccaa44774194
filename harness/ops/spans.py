"""Which keys a query sees: those before it, those of its document, those within a window."""

from math import ceil, sqrt
from typing import Any, NamedTuple

from torch import Tensor

from harness.ops.call import Call


class Span(NamedTuple):
    """An attention mask: causal or not, within packed documents, within a sliding window."""

    is_causal: bool = False
    doc_len: int | None = None  # documents of this length are packed from the first token on
    window: int | None = None  # the query's own token and the `window - 1` before it; causal

    @classmethod
    def of(cls, call: Call) -> "Span":
        return cls(bool(call.get("is_causal")), call.get("doc_len"), call.get("window"))

    @property
    def is_local(self) -> bool:
        return bool(self.doc_len or self.window)

    def mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The boolean mask for these query and key positions: true where a query sees a key."""
        behind = queries[:, None] - keys
        seen = behind >= 0 if self.is_causal else behind == behind
        if self.doc_len:
            seen &= queries[:, None] // self.doc_len == keys // self.doc_len
        return seen & (behind < self.window) if self.window else seen

    def reach(self, queries: range, seq: int) -> range:
        """The keys that any of these queries sees."""
        doc_len = self.doc_len or seq
        first = max(queries.start // doc_len * doc_len, queries.start - (self.window or seq) + 1)
        last = queries.stop if self.is_causal else ceil(queries.stop / doc_len) * doc_len
        return range(first, min(last, seq))

    def scores(self, seq: int) -> float:
        """The unmasked scores of one head. The diagonal counts half: plain causal has seq² / 2."""

        def within(length: int) -> float:
            reach = min(self.window or length, length)
            return length * reach - reach**2 / 2 if self.is_causal else length**2

        documents, rest = divmod(seq, self.doc_len or max(seq, 1))
        return documents * within(self.doc_len or seq) + within(rest)

    def as_sequences(self, seq: int) -> tuple[int, int]:
        """The count and length of plain sequences that have as many queries and scores."""
        squares = self.scores(seq) * (1 + self.is_causal)
        count = max(round(seq**2 / max(squares, 1)), 1)
        return count, round(sqrt(squares / count))

    def in_ring(self, seq: int, ranks: int) -> tuple[int, dict[str, Any]]:
        """A rank's equal share of ring attention, as the fewest calls on one shard.

        Returns the number of calls and their arguments.
        """
        if not self.is_local:
            return ranks, {}
        shard, share = seq // ranks, self.scores(seq) / ranks
        most = Span(self.is_causal).scores(shard)
        runs = ceil(share / most)
        doc_len = max(round(shard * share / (runs * most)), 1)
        if not self.is_causal or not (self.window or shard % doc_len):
            return runs, {"doc_len": doc_len, "window": None}
        window = shard - sqrt(max(shard**2 - 2 * share / runs, 0))
        return runs, {"doc_len": None, "window": max(round(window), 1)}
