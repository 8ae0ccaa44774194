"""A region's forward or backward as straight-line code: loads, expressions and stores."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from ._region import ApplyOp, ConstantOp, Declined, DrawOp, InputOp, Region, Shape, TensorMeta
from ._space import Index, IterationSpace, refined
from ._templates import substitute, words
from ._terms import Term, TermGraph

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
            most = max(most, sum(value in self.lines and value[0] != "c" for value in live))
            live.discard(name)
        return max(most, len(self.loads))  # the compiler issues the loads together

    def summed(self, store: Access) -> list[int]:
        """The axes over which a broadcast operand's gradient adds up."""
        axes = enumerate(zip(self.sizes, store.index.strides, strict=True))
        return [axis for axis, (size, stride) in axes if size > 1 and not stride]


def forward(region: Region) -> Program:
    return _build(region, _Writer.forward)


def backward(region: Region, strides: Sequence[Shape | None] | None = None) -> Program:
    """The region's backward program.

    `strides` are those of each output's gradient, or None if it has none. By default they are the
    output's own.
    """
    if strides is None:
        metas = map(region.meta, region.outputs)
        strides = [meta.packed().strides if meta.requires_grad else None for meta in metas]
    return _build(region, partial(_Writer.backward, strides=strides))


def register(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which registers hold a value of `dtype`."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def spelled(dtype: torch.dtype) -> str:
    """The dtype as Triton source writes it."""
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _build(region: Region, write: Callable[["_Writer"], Program]) -> Program:
    """Build a program, trying each output, last first, as the one that the space runs over."""
    if not any(region.meta(op_id).numel for op_id in region.outputs):
        return Program()
    refusals = []
    for root in sorted(set(region.outputs), reverse=True):

        def build(space: IterationSpace, root: int = root) -> Program:
            return write(_Writer(TermGraph(region, root, space)))

        try:
            if elements := region.meta(root).numel:
                return refined(elements, build)
        except Declined as refusal:
            refusals.append(refusal)
    raise refusals[0]


class _Writer:
    def __init__(self, terms: TermGraph) -> None:
        self.terms, self.region, self.space = terms, terms.region, terms.space
        self.program = Program(self.space.looped)
        self.inputs = {op_id: f"in{number}" for number, op_id in enumerate(self.region.inputs)}
        self.program.gaps = {
            name
            for op_id, name in self.inputs.items()
            if terms.reads[op_id] and not terms.covers(op_id)
        }
        self.names: dict[Term, str] = {}
        self.known: dict[str | Access | Random, str] = {}
        self.counts: dict[str, int] = defaultdict(int)
        for op_id, reads in enumerate(terms.reads):
            for index, sources in sorted(reads.items()):
                self.names[Term(op_id, index)] = self._value(op_id, index, sources)

    def forward(self) -> Program:
        for number, op_id in enumerate(self.region.outputs):
            for index in sorted(self.terms.reads[op_id]):
                access = self._access(f"out{number}", self.region.meta(op_id).packed(), index)
                self.program.stores.append((access, self.names[Term(op_id, index)]))
        return self._pruned()

    def backward(self, strides: Sequence[Shape | None]) -> Program:
        """Write reverse-mode autodiff over the terms. A gradient known to be zero has no parts."""
        parts: dict[Term, list[str]] = defaultdict(list)
        gradients: dict[str, tuple[int, dict[Index, str]]] = {}  # each one's op and values
        for number, (op_id, layout) in enumerate(zip(self.region.outputs, strides, strict=True)):
            for index in sorted(self.terms.reads[op_id]) if layout is not None else ():
                meta = self.region.meta(op_id)._replace(strides=layout or ())
                load = self._access(f"grad_out{number}", meta, index)
                parts[Term(op_id, index)].append(value := self._define("g", load))
                gradients.setdefault(load.tensor, (op_id, {}))[1][index] = value
        reached = {term.op_id for term in parts}
        for term in reversed(self.names):
            op = self.region.ops[term.op_id]
            if term.op_id not in reached or not op.meta.requires_grad:
                continue
            reached.update(op.operands)
            if isinstance(op, InputOp):
                _, values = gradients.setdefault(
                    f"grad_{self.inputs[term.op_id]}", (term.op_id, {})
                )
                values[term.index] = self._total(parts[term]) or self._constant(0, torch.float32)
            elif total := self._total(parts[term]):
                for source, part in self._derivatives(term, total):
                    parts[source].append(part)
        self._store_distinct(gradients)
        return self._pruned()

    def _store_distinct(self, gradients: dict[str, tuple[int, dict[Index, str]]]) -> None:
        """Store the inputs' gradients. One that equals an earlier one, as in a sum, is shared."""
        first: dict[tuple[object, ...], str] = {}
        for name, (op_id, values) in gradients.items():
            meta = self.region.meta(op_id)
            same = first.setdefault((meta.shape, meta.dtype, *sorted(values.items())), name)
            if name.startswith("grad_in") and same != name:
                self.program.shared[name] = same
            elif name.startswith("grad_in"):
                self.program.stores += [
                    (self._access(name, meta.packed(), index), self._narrowed(value, meta.dtype))
                    for index, value in sorted(values.items())
                ]

    def _narrowed(self, gradient: str, dtype: torch.dtype) -> str:
        """Cast a gradient to fp32 if need be: fp64 reaches a 16-bit float only by way of fp32."""
        wide = any(op.meta.dtype == torch.float64 for op in self.region.ops)
        narrow = wide and dtype.itemsize == 2
        return self._define("g", f"{gradient}.to(tl.float32)") if narrow else gradient

    def _value(self, op_id: int, index: Index, sources: list[Term]) -> str:
        op = self.region.ops[op_id]
        if isinstance(op, InputOp):
            return self._define("x", self._access(self.inputs[op_id], op.meta, index))
        if isinstance(op, DrawOp):
            return self._define("u", Random(self.region.draws.index(op_id), index))
        if isinstance(op, ConstantOp):
            return self._constant(op.value, register(op.meta.dtype))
        if not isinstance(op, ApplyOp):
            return self.names[sources[0]]
        template, dtype = op.template, op.meta.dtype
        value = substitute(template.forward, self._operands(op, sources))
        if dtype == torch.bool and template.table == "number":
            value = f"({value}) != 0"
        elif template.table == "integer":
            value = f"({value}).to({spelled(dtype)})"
        elif template.name == "copy" and register(dtype) != dtype != self._dtype(sources[0]):
            value = f"special.rounded({value}, {spelled(dtype)})"
        return self._define("v", value)

    def _derivatives(self, term: Term, gradient: str) -> list[tuple[Term, str]]:
        op, sources = self.region.ops[term.op_id], self.terms.reads[term.op_id][term.index]
        if not isinstance(op, ApplyOp):
            return [(source, gradient) for source in sources]
        names = self._operands(op, sources) | {"g": gradient, "y": self.names[term]}
        parts = []
        for operand, source in zip(op.template.operands, sources, strict=True):
            if self.region.meta(source.op_id).requires_grad:
                if (derivative := op.template.derivative(operand)) is None:
                    raise Declined(f"{op.template.name} has no derivative by {operand}")
                if derivative != "0":
                    parts.append((source, self._define("g", substitute(derivative, names))))
        return parts

    def _operands(self, op: ApplyOp, sources: list[Term]) -> dict[str, str]:
        """Each operand's name, once it has the type that the op computes in."""
        dtype = register(op.meta.dtype)
        if op.template.table == "comparison":
            floats = [given for given in map(self._dtype, sources) if given.is_floating_point]
            dtype = max(map(register, floats), key=lambda held: held.itemsize, default=torch.int64)
        elif op.template.table == "number" and dtype == torch.bool:
            dtype = torch.int32
        return {
            name: self._converted(source, torch.bool if name in _MASKS else dtype)
            for name, source in zip(op.template.operands, sources, strict=True)
        }

    def _converted(self, term: Term, dtype: torch.dtype) -> str:
        op, name, held = self.region.ops[term.op_id], self.names[term], register(self._dtype(term))
        if held == dtype:
            return name
        if isinstance(op, ConstantOp):
            return self._constant(op.value, dtype)
        if dtype == torch.bool:
            return self._define("v", f"{name} != 0")
        # Torch wraps a float that a narrow integer cannot hold; a direct conversion would clamp it.
        detour = ".to(tl.int32)" if held.is_floating_point and dtype.itemsize < 4 else ""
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
        return self.region.meta(term.op_id).dtype

    def _total(self, parts: list[str]) -> str:
        return self._define("g", " + ".join(parts)) if parts else ""

    def _access(self, tensor: str, meta: TensorMeta, index: Index) -> Access:
        return Access(tensor, meta.dtype, self.space.through(index, meta.shape, meta.strides))

    def _define(self, letter: str, line: str | Access | Random) -> str:
        """The variable that holds `line`, reusing an equal line's if there is one."""
        if isinstance(line, str) and line in self.program.lines:  # it is only another name
            return line
        if (name := self.known.get(line)) is None:
            name = self.known[line] = f"{letter}{self.counts[letter]}"
            self.counts[letter] += 1
            self.program.lines[name] = line
        return name

    def _pruned(self) -> Program:
        """The program without lines that no store needs, so backward loads and saves the least."""
        lines, needed = self.program.lines, {name for _, name in self.program.stores}
        for name, line in reversed(lines.items()):
            if name in needed and isinstance(line, str):
                needed.update(words(line))
        self.program.lines = {name: line for name, line in lines.items() if name in needed}
        return self.program
