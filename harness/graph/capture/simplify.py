"""Restate what model code writes in a roundabout way, as the ops that kernels and shards know."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from harness.graph.capture.editing import Editor, function_of
from harness.graph.graph import Graph, Node
from harness.graph.memory import Memory

_BLANKS = ("full", "empty_like", "zeros_like")


class _Run(NamedTuple):
    """A slice of one dimension."""

    start: int
    stop: int
    dim: int
    node: Node


def simplified(graph: Graph) -> Graph:
    for rewrite in (_without_idle_ops, _with_splits, _with_cats):
        graph = rewrite(graph)
    return graph


def _without_idle_ops(graph: Graph) -> Graph:
    """Drop the ops that give back their input, such as a slice of everything."""
    editor, memory = Editor(graph), Memory(graph.nodes)
    for node in graph.nodes:
        instance, function = node.instance, function_of(node)
        call, refs = instance.call, [editor.ref(name) for name in node.inputs]
        filled = [ref for ref in refs if ref.type.numel]
        read = [name for name in node.outputs if name in graph.readers or name in graph.results]
        if function == "dropout":
            idle = not call.get("p", 0.5) or not call.get("training", True)
        elif function in ("cat", "concat"):
            idle = len(filled) == 1 and not memory.is_overwritten(*node.inputs, *node.outputs)
        else:
            reorders = call.op.rule == "permute" or call.in_place
            idle = instance.is_view and not reorders and len(read) == len(filled) == 1
        old = graph.types[read[0]] if idle and read else None
        new = graph.types[filled[0].name] if old else None
        if (
            old
            and new
            and (
                old == new
                or ((old.shape, old.dtype) == (new.shape, new.dtype) and not instance.is_view)
            )
        ):
            editor.substitute(read, filled)
        else:
            editor.keep(node)
    return editor.finish()


def _run_of(node: Node) -> _Run | None:
    if function_of(node) != "getitem" or not isinstance(
        index := node.instance.call.get("index"), tuple
    ):
        return None
    *before, last = index
    if not isinstance(last, slice) or any(other != slice(None) for other in before):
        return None
    start, stop, step = last.indices(node.instance.call.operands[0].shape[len(before)])
    return _Run(start, stop, len(before), node) if step == 1 and start < stop else None


def _tilings(graph: Graph) -> Iterator[list[_Run]]:
    """The sets of slices that together take a dimension of one tensor apart, each in order."""
    runs = defaultdict(list)
    for run in filter(None, map(_run_of, graph.nodes)):
        runs[run.node.inputs[0], run.dim].append(run)
    for (source, dim), found in runs.items():
        found.sort(key=lambda run: run.start)
        covers = found[0].start == 0 and found[-1].stop == graph.types[source].shape[dim]
        if covers and found[1:] and all(a.stop == b.start for a, b in pairwise(found)):
            yield found


def _with_splits(graph: Graph) -> Graph:
    """Make one split of the slices that take a tensor apart, as `rotate_half` does."""
    editor, memory = Editor(graph), Memory(graph.nodes)
    tilings = {
        run.node: runs
        for runs in _tilings(graph)
        if not memory.is_overwritten(runs[0].node.inputs[0])
        if len({run.node.name.rpartition(".")[0] for run in runs}) == 1  # one module's
        for run in runs
    }
    done: set[Node] = set()
    for node in graph.nodes:
        if node not in tilings:
            editor.keep(node)
        elif node not in done:
            runs, source = tilings[node], editor.ref(node.inputs[0])
            sizes = tuple(run.stop - run.start for run in runs)
            how = ("torch.chunk", len(sizes)) if len(set(sizes)) == 1 else ("torch.split", sizes)
            pieces = editor.add(node, how[0], source, how[1], runs[0].dim)
            editor.substitute((run.node.outputs[0] for run in runs), pieces)
            done.update(run.node for run in runs)
    return editor.finish()


def _with_cats(graph: Graph) -> Graph:
    """Make one concatenation of a blank tensor that is filled slice by slice."""
    editor, memory = Editor(graph), Memory(graph.nodes)
    position = {node: place for place, node in enumerate(graph.nodes)}
    cats: dict[Node, tuple[str, list[str], int]] = {}
    dropped: set[Node] = set()
    for runs in _tilings(graph):
        blank, slices = runs[0].node.inputs[0], [run.node for run in runs]
        maker, writers = graph.producers.get(blank), memory.writers.get(blank, [])
        copies = {node.inputs[0]: node for node in writers if function_of(node) == "copy_"}
        if not (maker and function_of(maker) in _BLANKS and len(copies) == len(writers)):
            continue
        if copies.keys() != {node.outputs[0] for node in slices}:
            continue
        sources = [copies[node.outputs[0]].inputs[1] for node in slices]
        readers = [reader for reader, _ in graph.readers[blank] if reader not in slices]
        pairs = [
            (graph.types[a], node.instance.outputs[0])
            for a, node in zip(sources, slices, strict=True)
        ]
        if (
            all((source.shape, source.dtype) == (part.shape, part.dtype) for source, part in pairs)
            and all(position[reader] > position[writers[-1]] for reader in readers)
            and all(len(graph.readers[node.outputs[0]]) == 1 for node in slices)
            and not any(node.outputs[0] in graph.readers for node in writers)
            and not memory.is_overwritten(*sources)
        ):
            cats[writers[-1]] = blank, sources, runs[0].dim
            dropped.update(slices, writers)
    for node in graph.nodes:
        if node in cats:
            blank, sources, dim = cats[node]
            joined = editor.add(node, "torch.cat", tuple(map(editor.ref, sources)), dim)
            editor.substitute([blank], joined)
        elif node not in dropped:
            editor.keep(node)
    return editor.finish()
