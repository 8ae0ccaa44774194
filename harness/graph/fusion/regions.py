"""Find the largest runs of fusable ops that one generated kernel can compute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.graph.fusion.composition import compose, fusable
from harness.graph.fusion.facts import Facts
from harness.graph.fusion.fused_op import wire
from harness.graph.graph import Node

# Bounds the time to analyse and to compile a region, and what backward has to recompute.
MOST_OPS = 32
# Backward holds in registers what eager would have saved: eight elements of each to a thread, and
# as much again for shared subexpressions, of 255.
MOST_SAVED = 12


@dataclass(eq=False)
class _Group:
    """Connected nodes that may all run where the node at `place` does."""

    nodes: list[Node]
    place: int
    joinable: bool
    movable: bool = True  # until something outside reads one of its results


def fused_regions(nodes: Sequence[Node], facts: Facts) -> list[Node]:
    """The nodes in an order that they can run in, with each region as one."""
    return [node for group in _groups(nodes, facts) for node in _carve(group, facts)]


def _groups(nodes: Sequence[Node], facts: Facts) -> list[list[Node]]:
    """Group connected fusable nodes in one pass.

    A group reads only earlier ones, so none cycles.
    """
    position = {node: place for place, node in enumerate(nodes)}
    producers = {name: node for node in nodes for name in node.outputs}
    groups: dict[Node, _Group] = {}
    block, start = None, 0
    for place, node in enumerate(nodes):
        if node.block is not block:
            block, start = node.block, place
        joinable = not (node.replaces or node in facts.pinned) and fusable(facts.instance(node))
        sources = list(dict.fromkeys(groups[producers[n]] for n in node.inputs if n in producers))
        near = [g for g in sources if joinable and g.joinable and g.place >= start]
        group = _Group([node], place, joinable)
        for source in near:  # bring the node's sources down to it
            if source.movable and _fits(source.nodes + group.nodes):
                group.nodes += source.nodes
        latest = max(sources, key=lambda group: group.place, default=None)
        if len(group.nodes) == 1 and latest in near and _fits([*latest.nodes, node]):
            group = latest  # or else take it up to the last of them
            group.nodes.append(node)
        groups |= dict.fromkeys(group.nodes, group)
        for source in sources:
            source.movable = False
    ordered = sorted(dict.fromkeys(groups.values()), key=lambda group: group.place)
    return [sorted(group.nodes, key=position.__getitem__) for group in ordered]


def _fits(nodes: list[Node]) -> bool:
    """Whether the nodes are within one region's limits on ops and saved tensors."""
    saved = {
        (node.inputs + node.outputs)[index]
        for node in nodes
        for index in node.instance.saved_on_gpu.tensors
    }
    return len(nodes) <= MOST_OPS and len(saved) <= MOST_SAVED


def _carve(nodes: list[Node], facts: Facts) -> Iterator[Node]:
    """Take the largest region that begins with the first node, or else that node, and repeat."""
    while nodes:
        taken, fused = nodes[:1], nodes[0]
        end = len(nodes)
        while end > 1:
            members = _trimmed(_connected(nodes[:end]), facts)
            if nodes[0] not in members or sum(not n.instance.is_view for n in members) < 2:
                break
            if region := _fuse(members, facts):
                taken, fused = members, region
                break
            end = nodes.index(members[-1])
        rest = [node for node in nodes if node not in taken]
        # The views that trimming left in front of the region still have to run before it.
        needed, before = set(fused.inputs), []
        for node in reversed(rest):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                before.append(node)
        yield from (*reversed(before), fused)
        nodes = [node for node in rest if node not in before]


def _connected(nodes: list[Node]) -> list[Node]:
    """The nodes that are connected to the first through their results."""
    parts: dict[str, set[Node]] = {}
    for node in nodes:
        part = {node}.union(*(parts.get(name, ()) for name in node.inputs))
        parts |= {name: part for member in part for name in member.outputs}
    return [node for node in nodes if node in parts[nodes[0].outputs[0]]]


def _trimmed(nodes: list[Node], facts: Facts) -> list[Node]:
    """The nodes without views at their edges that are free outside a kernel, but not inside."""
    members, computed = list(nodes), _computed(nodes, facts)
    for node in reversed(nodes):
        if not facts.instance(node).is_view:
            continue
        source, leaving = node.inputs[0], facts.leaving(members)
        if node not in computed.values():
            # It would turn an alias of an input into a copy, or read only a part of an input.
            views = (n for n in members if n.inputs[0] == source and facts.instance(n).is_view)
            read = (name for view in views for name in view.outputs if facts.readers[name])
            types = facts.graph.types
            partly = sum(types[name].numel for name in read) < types[source].numel
            leaves = partly or any(name in leaving for name in node.outputs)
            if leaves and not computed.keys() & node.inputs:  # type_as has a second input
                members.remove(node)
        elif not any(reader in members for name in node.outputs for reader in facts.readers[name]):
            # It stays if the kernel can write its one result in place of its source.
            outputs = facts.instance(node).outputs
            whole = outputs[0].extent == outputs[0].numel == facts.graph.types[source].numel
            if not (len(outputs) == 1 and whole and facts.only_for(source, node)):
                members.remove(node)
    return members


def _computed(nodes: list[Node], facts: Facts) -> dict[str, Node]:
    """The tensors whose memory a member writes, and the member that gives each."""
    producers: dict[str, Node] = {}
    for node in nodes:
        if not facts.instance(node).is_view or node.inputs[0] in producers:
            producers |= dict.fromkeys(node.outputs, node)
    return producers


def _fuse(members: list[Node], facts: Facts) -> Node | None:
    """The members as one generated node, or None if that is impossible or adds communication."""
    made = {name for node in members for name in node.outputs}
    inputs = tuple(dict.fromkeys(n for node in members for n in node.inputs if n not in made))
    outputs = tuple(facts.leaving(members))
    owners = {name: name for name in inputs}
    for node in members:
        for name, alias in zip(node.outputs, facts.instance(node).aliases, strict=True):
            owners[name] = name if alias is None else owners[node.inputs[alias]]
    if len({owners[name] for name in inputs + outputs}) < len(inputs + outputs):
        return None  # a kernel's results share no memory
    wired, numbers = wire([(facts.instance(n), n.inputs, n.outputs) for n in members], inputs)
    operands = tuple(facts.graph.types[name] for name in inputs)
    instance = compose(wired, operands, tuple(numbers[name] for name in outputs))
    if instance is None:
        return None
    names = tuple(node.name for node in members)
    op = instance.call.op.name
    fused = replace(
        members[-1], op=op, instance=instance, inputs=inputs, outputs=outputs, replaces=names
    )
    return None if _communicates_more(fused, members, facts) else fused


def _communicates_more(fused: Node, members: list[Node], facts: Facts) -> bool:
    """Whether the fused node, sharded, may need more collectives than its members, now or later."""
    moved, live = _moved(fused, facts)
    if len(moved) > len({name for node in members for name in _moved(node, facts)[0]}):
        return True
    return any(
        (label in live) != (dim in facts.split[name])
        for name, dims in zip(fused.outputs, fused.instance.labels.outputs, strict=True)
        for dim, label in enumerate(dims)
        if facts.graph.types[name].shape[dim] > 1
    )


def _moved(node: Node, facts: Facts) -> tuple[set[str], set[str | None]]:
    """The inputs that may need a collective, forward or backward, and the labels that are split."""
    labels, types = node.instance.labels, facts.graph.types
    split_labels = {
        name: {dims[dim] for dim in facts.split[name] if types[name].shape[dim] > 1}
        for index, (name, dims) in enumerate(zip(node.inputs, labels.operands, strict=True))
        if index not in labels.unread
    }
    live = {label for split in split_labels.values() for label in split} - {None}
    moved = (
        n
        for n, split in split_labels.items()
        if None in split or (types[n].requires_grad and live - split)
    )
    return set(moved), live
