"""A region's forward or backward as straight-line code: loads, expressions and stores."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from ._region import Apply, Constant, Declined, Draw, Input, Kind, Region, Shape
from ._space import Index, Space, refined
from ._templates import substitute, words
from ._terms import Term, Terms

_MASKS = ("condition", "mask")


@dataclass(frozen=True)
class Access:
    tensor: str  # in0, out0, grad_out0, grad_in0, ...
    dtype: torch.dtype
    index: Index  # in memory


@dataclass(frozen=True)
class Random:
    stream: int
    index: Index


@dataclass
class Program:
    sizes: Shape = ()  # of the axes; empty when there is nothing to do
    lines: dict[str, str | Access | Random] = field(default_factory=dict)  # by what each defines
    stores: list[tuple[Access, str]] = field(default_factory=list)  # summed where a stride is 0
    gaps: set[str] = field(default_factory=set)  # the inputs of which only a part is read
    shared: dict[str, str] = field(default_factory=dict)  # gradients that are another tensor

    @property
    def loads(self) -> list[Access]:
        return [line for line in self.lines.values() if isinstance(line, Access)]

    @property
    def draws(self) -> bool:
        return any(isinstance(line, Random) for line in self.lines.values())

    @property
    def most_live(self) -> int:
        """The most values, constants aside, that are held at once."""
        live, most = {name for _, name in self.stores}, 0
        for name, line in reversed(self.lines.items()):
            live.update(words(line) if isinstance(line, str) else ())
            most = max(most, sum(each in self.lines and each[0] != "c" for each in live))
            live.discard(name)
        return max(most, len(self.loads))  # the compiler issues the loads together

    def summed(self, store: Access) -> list[int]:
        """The axes over which a broadcast operand's gradient adds up."""
        steps = enumerate(zip(self.sizes, store.index.strides, strict=True))
        return [axis for axis, (size, stride) in steps if size > 1 and not stride]


def forward(region: Region) -> Program:
    return _build(region, _Writer.forward)


def backward(region: Region, strides: Sequence[Shape | None] | None = None) -> Program:
    """`strides` are those of each output's gradient, None if it has none; by default, its own."""
    if strides is None:
        kinds = map(region.kind, region.outputs)
        strides = [kind.packed().strides if kind.requires_grad else None for kind in kinds]
    return _build(region, partial(_Writer.backward, strides=strides))


def register(dtype: torch.dtype) -> torch.dtype:
    """What a value of this dtype is held in."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def spelled(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _build(region: Region, write: Callable[["_Writer"], Program]) -> Program:
    """Try each output as the one that the space runs over, from the last."""
    if not any(region.kind(at).numel for at in region.outputs):
        return Program()
    refusals = []
    for root in sorted(set(region.outputs), reverse=True):

        def build(space: Space, root: int = root) -> Program:
            return write(_Writer(Terms(region, root, space)))

        try:
            if elements := region.kind(root).numel:
                return refined(elements, build)
        except Declined as refusal:
            refusals.append(refusal)
    raise refusals[0]


class _Writer:
    def __init__(self, terms: Terms) -> None:
        self.terms, self.region, self.space = terms, terms.region, terms.space
        self.program = Program(self.space.looped)
        self.inputs = {at: f"in{number}" for number, at in enumerate(self.region.inputs)}
        self.program.gaps = {
            name for at, name in self.inputs.items() if terms.reads[at] and not terms.covers(at)
        }
        self.names: dict[Term, str] = {}
        self.known: dict[str | Access | Random, str] = {}
        self.counts: dict[str, int] = defaultdict(int)
        for at, reads in enumerate(terms.reads):
            for index, sources in sorted(reads.items()):
                self.names[Term(at, index)] = self._value(at, index, sources)

    def forward(self) -> Program:
        for number, at in enumerate(self.region.outputs):
            for index in sorted(self.terms.reads[at]):
                access = self._access(f"out{number}", self.region.kind(at).packed(), index)
                self.program.stores.append((access, self.names[Term(at, index)]))
        return self._pruned()

    def backward(self, strides: Sequence[Shape | None]) -> Program:
        """Reverse mode over the terms. A gradient that is known to be zero has no parts."""
        parts: dict[Term, list[str]] = defaultdict(list)
        gradients: dict[str, tuple[int, dict[Index, str]]] = {}  # each one's step and values
        for number, (at, layout) in enumerate(zip(self.region.outputs, strides, strict=True)):
            for index in sorted(self.terms.reads[at]) if layout is not None else ():
                kind = self.region.kind(at)._replace(strides=layout or ())
                load = self._access(f"grad_out{number}", kind, index)
                parts[Term(at, index)].append(value := self._define("g", load))
                gradients.setdefault(load.tensor, (at, {}))[1][index] = value
        reached = {term.at for term in parts}
        for term in reversed(self.names):
            step = self.region.steps[term.at]
            if term.at not in reached or not step.kind.requires_grad:
                continue
            reached.update(step.operands)
            if isinstance(step, Input):
                _, values = gradients.setdefault(f"grad_{self.inputs[term.at]}", (term.at, {}))
                values[term.index] = self._total(parts[term]) or self._constant(0, torch.float32)
            elif total := self._total(parts[term]):
                for source, part in self._derivatives(term, total):
                    parts[source].append(part)
        self._store_distinct(gradients)
        return self._pruned()

    def _store_distinct(self, gradients: dict[str, tuple[int, dict[Index, str]]]) -> None:
        """A gradient that equals an earlier one, as those of a sum do, is handed on unwritten."""
        first: dict[tuple[object, ...], str] = {}
        for name, (at, values) in gradients.items():
            kind = self.region.kind(at)
            same = first.setdefault((kind.shape, kind.dtype, *sorted(values.items())), name)
            if name.startswith("grad_in") and same != name:
                self.program.shared[name] = same
            elif name.startswith("grad_in"):
                self.program.stores += [
                    (self._access(name, kind.packed(), index), self._narrowed(value, kind.dtype))
                    for index, value in sorted(values.items())
                ]

    def _narrowed(self, gradient: str, dtype: torch.dtype) -> str:
        """fp64 reaches a 16-bit float only by way of fp32."""
        wide = any(step.kind.dtype == torch.float64 for step in self.region.steps)
        narrow = wide and dtype.itemsize == 2
        return self._define("g", f"{gradient}.to(tl.float32)") if narrow else gradient

    def _value(self, at: int, index: Index, sources: list[Term]) -> str:
        step = self.region.steps[at]
        if isinstance(step, Input):
            return self._define("x", self._access(self.inputs[at], step.kind, index))
        if isinstance(step, Draw):
            return self._define("u", Random(self.region.draws.index(at), index))
        if isinstance(step, Constant):
            return self._constant(step.value, register(step.kind.dtype))
        if not isinstance(step, Apply):
            return self.names[sources[0]]
        template, dtype = step.template, step.kind.dtype
        value = substitute(template.forward, self._operands(step, sources))
        if dtype == torch.bool and template.table == "number":
            value = f"({value}) != 0"
        elif template.table == "integer":
            value = f"({value}).to({spelled(dtype)})"
        elif template.name == "copy" and register(dtype) != dtype != self._dtype(sources[0]):
            value = f"special.rounded({value}, {spelled(dtype)})"
        return self._define("v", value)

    def _derivatives(self, term: Term, gradient: str) -> list[tuple[Term, str]]:
        step, sources = self.region.steps[term.at], self.terms.reads[term.at][term.index]
        if not isinstance(step, Apply):
            return [(source, gradient) for source in sources]
        names = self._operands(step, sources) | {"g": gradient, "y": self.names[term]}
        found = []
        for operand, source in zip(step.template.operands, sources, strict=True):
            if self.region.kind(source.at).requires_grad:
                if (derivative := step.template.derivative(operand)) is None:
                    raise Declined(f"{step.template.name} has no derivative by {operand}")
                if derivative != "0":
                    found.append((source, self._define("g", substitute(derivative, names))))
        return found

    def _operands(self, step: Apply, sources: list[Term]) -> dict[str, str]:
        """Each operand's name, once it has the type that the op computes in."""
        dtype = register(step.kind.dtype)
        if step.template.table == "comparison":
            floats = [each for each in map(self._dtype, sources) if each.is_floating_point]
            dtype = max(map(register, floats), key=lambda each: each.itemsize, default=torch.int64)
        elif step.template.table == "number" and dtype == torch.bool:
            dtype = torch.int32
        return {
            name: self._converted(source, torch.bool if name in _MASKS else dtype)
            for name, source in zip(step.template.operands, sources, strict=True)
        }

    def _converted(self, term: Term, dtype: torch.dtype) -> str:
        step, name, held = self.region.steps[term.at], self.names[term], register(self._dtype(term))
        if held == dtype:
            return name
        if isinstance(step, Constant):
            return self._constant(step.value, dtype)
        if dtype == torch.bool:
            return self._define("v", f"{name} != 0")
        # Torch wraps a float that a narrow integer cannot hold; a direct conversion would clamp it.
        detour = ".to(tl.int32)" * (held.is_floating_point and dtype.itemsize < 4)
        return self._define("v", f"{name}{detour}.to({spelled(dtype)})")

    def _constant(self, value: float, dtype: torch.dtype) -> str:
        if dtype.is_floating_point:
            if dtype == torch.float32 and abs(value) > torch.finfo(dtype).max:
                value = math.copysign(math.inf, value)
            text = repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
        elif dtype == torch.bool:
            text = str(int(bool(value)))
        elif torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
            text = str(int(value))
        else:
            raise Declined(f"{value} does not fit in {dtype}")
        return self._define("c", f"tl.full([1, 1], {text}, {spelled(dtype)})")

    def _dtype(self, term: Term) -> torch.dtype:
        return self.region.kind(term.at).dtype

    def _total(self, parts: list[str]) -> str:
        return self._define("g", " + ".join(parts)) if parts else ""

    def _access(self, tensor: str, kind: Kind, index: Index) -> Access:
        return Access(tensor, kind.dtype, self.space.through(index, kind.shape, kind.strides))

    def _define(self, letter: str, line: str | Access | Random) -> str:
        if isinstance(line, str) and line in self.program.lines:  # it is only another name
            return line
        if (name := self.known.get(line)) is None:
            name = self.known[line] = f"{letter}{self.counts[letter]}"
            self.counts[letter] += 1
            self.program.lines[name] = line
        return name

    def _pruned(self) -> Program:
        """Without what no store needs, so that backward loads and saves no more than it must."""
        lines, needed = self.program.lines, {name for _, name in self.program.stores}
        for name, line in reversed(lines.items()):
            if name in needed and isinstance(line, str):
                needed.update(words(line))
        self.program.lines = {name: line for name, line in lines.items() if name in needed}
        return self.program
