"""Pair two lists of measurements op by op, and judge each pair."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from math import exp, hypot, log
from statistics import fmean
from typing import NamedTuple

from harness.costs.selection import origin
from harness.costs.table import Entry
from harness.errors import InputError
from harness.measure.record import DIFFERS, Measurement

FAULTS = ("failing", "slower", "missing")
VERDICTS = (*FAULTS, "noisy", "faster", "same", "fixed", "added", "unmeasured")

_DEVIATIONS = 2.0  # standard errors by which a change must clear the threshold
# Assumed errors of a median, as shares of it.
_FEW_SAMPLES = 0.05
_FLAG_ERRORS = {"noisy": 0.05, "throttled": 0.1}
_ORIGIN = ("device", "source", "fabric")

_Pair = tuple[Entry | None, Entry | None]


class Change(NamedTuple):
    verdict: str
    base: Entry | None
    new: Entry | None
    ratio: float | None = None  # new over base, if both were measured
    noise: float | None = None  # the share that is allowed beyond the threshold
    retakes: tuple[Measurement, ...] = ()  # of a suspect
    first: Measurement | None = None  # NEW's own row, if a retake cleared it and is now `new`
    not_retaken: str = ""  # why a suspect was not measured again

    def with_retake(self, row: Measurement, threshold: float) -> "Change":
        """A retake that passes takes the place of NEW's row, and so does a wrong result."""
        assert self.new
        judged = _judged(self.base, self.new._replace(row=row), threshold)
        retakes = (*self.retakes, row)
        is_unsure = judged.verdict == "noisy" and row.flags  # its error could hide a regression
        if not (judged.verdict in FAULTS or is_unsure) or row.note.startswith(DIFFERS):
            return judged._replace(retakes=retakes, first=self.new.row)
        return self._replace(retakes=retakes, not_retaken="")


@dataclass(frozen=True)
class Comparison:
    threshold: float
    changes: list[Change]  # the worst first

    @classmethod
    def of(cls, threshold: float, changes: Iterable[Change]) -> "Comparison":
        def order(change: Change) -> tuple[int, float]:
            return VERDICTS.index(change.verdict), -abs(log(change.ratio or 1))

        return cls(threshold, sorted(changes, key=order))

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(change.verdict for change in self.changes)
        return {verdict: counts[verdict] for verdict in VERDICTS}

    @property
    def passed(self) -> bool:
        return not any(change.verdict in FAULTS for change in self.changes)

    @property
    def mean_ratio(self) -> float | None:
        """The geometric mean of new time over base time, among the ops that both sides measured."""
        logs = [log(change.ratio) for change in self.changes if change.ratio]
        return exp(fmean(logs)) if logs else None


def compare(base: list[Entry], new: list[Entry], threshold: float) -> Comparison:
    if not any(entry.row.status == "measured" for entry in base):
        raise InputError("BASE has no measured row.\n  Calibrate it with a larger --budget.")
    return Comparison.of(threshold, (_judged(*pair, threshold) for pair in _pairs(base, new)))


def is_suspect(change: Change) -> bool:
    """Whether it fails the gate by a row that harness measured, and that a retake could clear.

    A wrong result is no suspect: a kernel that is wrong only now and then is wrong.
    """
    if change.verdict not in FAULTS or not change.new:
        return False
    software = change.new.software
    is_ours = "torch" in software and "source" not in software
    return is_ours and not change.new.row.note.startswith(DIFFERS)


def parse_threshold(text: str) -> float:
    number = text.strip().removesuffix("%")
    percent = number != text.strip()
    try:
        value = float(number)
    except ValueError:
        value = -1
    if not 0 <= value < (1e6 if percent else 1):
        raise InputError(f"--threshold is {text!r}.\n  Write a percentage, such as 5%.")
    return value / 100 if percent else value


def _judged(base: Entry | None, new: Entry | None, threshold: float) -> Change:
    before, after = (entry.row.status if entry else None for entry in (base, new))
    if base and new and before == after == "measured":
        ratio = (new.row.time_us or 1e-3) / (base.row.time_us or 1e-3)
        noise = _DEVIATIONS * hypot(_error(base.row), _error(new.row))
        beyond = max(ratio, 1 / ratio) - 1 - threshold - 1e-9  # exactly the threshold passes
        direction = "slower" if ratio > 1 else "faster"
        verdict = "same" if beyond <= 0 else "noisy" if beyond <= noise else direction
        return Change(verdict, base, new, ratio, noise)
    if after == "failed" and before in ("measured", "fitted"):
        return Change("failing", base, new)
    if before == "failed" and after in ("measured", "fitted"):
        return Change("fixed", base, new)
    return Change({"measured": "missing", None: "added"}.get(before, "unmeasured"), base, new)


def _error(row: Measurement) -> float:
    """The relative error of a row's median. A time that comes with no samples counts as exact."""
    few = max(row.spread or 0.0, _FEW_SAMPLES if row.samples else 0.0)
    flagged = (_FLAG_ERRORS.get(flag, 0.0) for flag in row.flags.split())
    return hypot(few if row.error is None else row.error, *flagged)


def _pairs(base: list[Entry], new: list[Entry]) -> Iterator[_Pair]:
    # Where the sides share a device, a source or a fabric, like is paired with like.
    values = [list(map(set, zip(*map(origin, side), strict=True))) for side in (base, new)]
    shared = [bool(ours & theirs) for ours, theirs in zip(*values, strict=True)]
    op_of = _identity(base, new)
    ops: dict[Hashable, list[dict[str, Entry]]] = defaultdict(lambda: [{}, {}])
    for side_index, side in enumerate((base, new)):
        for entry in side:
            place = tuple(value for value, kept in zip(origin(entry), shared, strict=True) if kept)
            impls = ops[place, op_of(entry.row), entry.row.key.direction][side_index]
            if origin(other := impls.setdefault(_impl(entry), entry)) != origin(entry):
                raise _ambiguous(("BASE", "NEW")[side_index], other, entry)
            impls[_impl(entry)] = entry  # of two versions of a kernel, the later one
    impls_shared = bool(_impls(base) & _impls(new))
    for before, after in ops.values():
        yield from ((before.pop(impl), after.pop(impl)) for impl in sorted(before.keys() & after))
        ours, theirs = list(before.values()), list(after.values())
        # Another attention back end is still the same op. A kernel that is gone is missing.
        if ours and theirs and (ours[0].row.shape.kind == "attention" or not impls_shared):
            yield from product(ours, theirs)
        else:
            yield from [*((entry, None) for entry in ours), *((None, entry) for entry in theirs)]


def _identity(base: list[Entry], new: list[Entry]) -> Callable[[Measurement], Hashable]:
    """How to match ops: by signature, or else by sizes, which is all that a CSV gives."""
    if {entry.row.key.signature for entry in base} & {entry.row.key.signature for entry in new}:
        return lambda row: row.key.signature
    if len({"source" in entry.software for entry in (*base, *new)}) == 1:
        return lambda row: row.key.signature
    return lambda row: (
        row.dtype,
        row.shape._replace(name="") if row.shape.kind == "attention" else row.shape,
    )


def _impls(side: list[Entry]) -> set[str]:
    return set(map(_impl, side))


def _impl(entry: Entry) -> str:
    """The row's implementation, without a user's kernel's hash, so that its edits are compared."""
    return entry.row.key.impl_name


def _ambiguous(side: str, entry: Entry, other: Entry) -> InputError:
    differing = zip(_ORIGIN, origin(entry), origin(other), strict=True)
    name, first, second = next((key, a, b) for key, a, b in differing if a != b)
    return InputError(
        f"{side} has two times for {entry.row.call}, of {name} {first!r} and {second!r}.\n"
        f"  Choose with a selector, such as {name}={first}; for a file, FILE:{name}={first}."
    )
