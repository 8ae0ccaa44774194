"""What `validate` shows: each op as one device runs it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from harness.graph.graph import Node
from harness.graph.sweeps import Point
from harness.ops.call import short_dtype
from harness.ops.instance import Instance
from harness.ops.kinds import flops, workload
from harness.report.text import plain_table, printable, size
from harness.shard.placement import PARTIAL
from harness.shard.sharded import Compute, Instruction, Sharded


def graph_data(sharded: Sharded | None, points: Sequence[Point], gpu: bool) -> dict[str, Any]:
    ops = list(_placed_ops(sharded, gpu)) if sharded else []
    ops += [_op(point.node, point.node.instance, gpu) for point in points]
    graph = sharded and sharded.graph
    return {
        "params": graph.params if graph else 0,
        "trainable_params": graph.trainable_params if graph else 0,
        "flops": {
            "forward": graph.forward_flops if graph else 0,
            "step": graph.step_flops if graph else 0,
        },
        "ops": ops,
    }


def _op(node: Node, local: Instance, gpu: bool) -> dict[str, Any]:
    """An op's JSON, without its placement. `local` is the op at one device's shapes."""
    unsharded, op = node.instance, node.instance.call.op
    saved = sum(local.tensors[index].nbytes for index in local.saved(gpu).tensors)
    return {
        "name": node.short_name,
        "op": node.op,
        "category": op.declared or op.category,
        "block": node.block and node.block.name,
        "count": node.count,
        "flops": flops(unsharded),
        "bytes": int(workload(unsharded, backward=False).bytes),
        "params": 0,
        "shape": list(unsharded.outputs[0].shape) if unsharded.outputs else [],
        "dtype": short_dtype(unsharded.outputs[0].dtype) if unsharded.outputs else "int64",
        "local_shape": list(local.outputs[0].shape) if local.outputs else [],
        "new_bytes": local.new_bytes,
        "saved_bytes": saved + local.buffer_bytes(gpu),
        "shard": {},
        "partial": [],
        "same_seed": [],
        "collectives": [],
        "backward_collectives": [],
    }


def _placed_ops(sharded: Sharded, gpu: bool) -> Iterator[dict[str, Any]]:
    instructions: dict[Node, list[Instruction]] = defaultdict(list)
    for instruction in sharded.instructions:
        instructions[instruction.node].append(instruction)
    uncounted = {weight.name: weight.type.numel for weight in sharded.graph.parameters}
    for compute in sharded.computes:
        node = compute.node
        placement = sharded.placements[node.outputs[0]] if node.outputs else ()
        states = dict(zip(sharded.mesh.axes, placement, strict=False))
        yield _op(node, compute.instance, gpu) | {
            "params": sum(uncounted.pop(name, 0) for name in node.inputs),
            "shard": {axis: dim for axis, dim in states.items() if dim >= 0},
            "partial": [axis for axis, dim in states.items() if dim == PARTIAL],
            "same_seed": list(compute.same_seed),
            "collectives": [
                collective._asdict()
                for instruction in instructions[node]
                for collective in instruction.forward
            ],
            "backward_collectives": [
                collective._asdict()
                for instruction in instructions[node]
                for collective in instruction.backward
            ],
        }


def graph_table(name: str, data: dict[str, Any]) -> str:
    """The ops of `graph_data` as a table without its empty columns, and a line of totals."""

    def placement(op: dict[str, Any]) -> str:
        words = [f"Shard({dim}) on {axis}" for axis, dim in op["shard"].items()]
        words += [f"Partial on {axis}" for axis in op["partial"]]
        return ", ".join(words + [f"one-seed on {axis}" for axis in op["same_seed"]])

    columns = {
        "name": lambda op: f"{op['block']}.{op['name']}" if op["block"] else op["name"],
        "op": lambda op: op["op"],
        "count": lambda op: op["count"],
        "output": lambda op: f"{op['dtype']}{op['shape']}",
        "FLOPs": lambda op: f"{op['flops']:.3g}" if op["flops"] else "",
        "on a device": lambda op: op["local_shape"] if op["local_shape"] != op["shape"] else "",
        "placement": placement,
        "collectives": lambda op: ", ".join(
            f"{collective['kind']} on {collective['axis']} ({size(collective['bytes'])})"
            for collective in op["collectives"]
        ),
    }
    cells = {title: list(map(cell, data["ops"])) for title, cell in columns.items()}
    shown = {title: column for title, column in cells.items() if any(column)}
    return (
        f"{plain_table(list(shown), zip(*shown.values(), strict=True))}\n\n"
        f"{printable(name)}: {len(data['ops']):,} ops, {data['params']:,} parameters, "
        f"{data['flops']['forward']:.4g} FLOPs forward and {data['flops']['step']:.4g} a step."
    )


def mermaid(sharded: Sharded) -> str:
    """The sharded graph as a Mermaid flowchart, with a subgraph for each repeated block."""
    graph, lines = sharded.graph, ["flowchart TD"]
    producers: dict[str, str] = {}  # the chart's node that makes each tensor

    def label(*parts: object) -> str:
        """Mermaid takes any character by its number, so a name cannot become markup."""
        safe = (
            "".join(c if c.isalnum() or c in " ._,[]" else f"#{ord(c)};" for c in str(part))
            for part in parts
        )
        return '"' + "<br>".join(safe) + '"'

    for tensor in graph.inputs:
        if tensor.usage == "data":
            producers[tensor.name] = f"n{len(lines)}"
            lines.append(f"  n{len(lines)}([{label(tensor.name, tensor.type)}])")
    edges = []
    for segment in sharded.segments:
        if block := segment.block:
            lines.append(f"  subgraph n{len(lines)} [{label(f'{block.name} x {block.count}')}]")
            producers[block.carry] = producers.get(segment.input, "")
        for instruction in segment.instructions:
            if not (instruction.forward or isinstance(instruction, Compute)):
                producers[instruction.outputs[0]] = producers.get(instruction.inputs[0], "")
                continue
            node, collectives = (
                f"n{len(lines)}",
                [f"{c.kind} on {c.axis}" for c in instruction.forward],
            )
            if isinstance(instruction, Compute):
                text = label(
                    instruction.node.short_name,
                    instruction.node.op,
                    *instruction.instance.outputs[:1],
                    *collectives,
                )
                lines.append(f"  {node}[{text}]")
            else:
                lines.append(f"  {node}{{{{{label(*collectives)}}}}}")
            edges += [
                f"  {producers[name]} --> {node}"
                for name in instruction.inputs
                if producers.get(name)
            ]
            producers |= dict.fromkeys(instruction.outputs, node)
        if block:
            lines.append("  end")
            producers[block.name] = producers.get(segment.output, "")
    return "\n".join(lines + edges)
