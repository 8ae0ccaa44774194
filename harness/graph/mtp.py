"""Multi-token prediction, as DeepSeek-V3 trains it.

Each extra layer takes the state before it and the embedding of one token further on, joins them
through a projection, runs a layer like the model's last, and has a loss through the model's head.
"""

from collections.abc import Iterable
from dataclasses import replace

from harness.graph.arguments import Ref
from harness.graph.capture.editing import Editor
from harness.graph.graph import Graph, Input, Node
from harness.ops.call import TensorType
from harness.spec.schema import Spec


def with_mtp_layers(spec: Spec, graph: Graph, count: int) -> Graph:
    """The graph with `count` such layers after its loss. They lie in no block."""
    nodes, last = graph.nodes, graph.layers[-1] if graph.layers else None
    inside = [place for place, node in enumerate(nodes) if node.block]
    front, tail = (nodes[: inside[0]], nodes[inside[-1] + 1 :]) if inside else ((), ())
    embeds = any(node.instance.call.op.rule == "embedding" for node in front)
    if not (
        last and embeds and tail and tail[-1].instance.call.op.rule == "class_loss"
    ) or graph.obstacle("pp"):
        cause = "it needs a language model: embeddings, one stack of layers, a head and a loss."
        raise spec.error(("model", "mtp_layers"), cause, "Remove it.")
    editor, state = Editor(graph), graph.blocks[-1].name
    editor.nodes += nodes
    for depth in range(count):
        copy = _Copier(editor, f"mtp.{depth}")
        embedded = copy(front, {})[graph.blocks[0].input]
        joined = _joined(editor, replace(tail[0], name=f"mtp.{depth}.", shard={}), embedded, state)
        layer = [node for node in nodes if node.block is last]
        state = copy(layer, {last.carry: joined.name}, last.name)[last.output]
        copy(tail, {graph.blocks[-1].name: state}, own_vectors=True)
    return replace(editor.finish(), sizes={**graph.sizes, "mtp_layers": count})


def _joined(editor: Editor, beside: Node, embedded: str, state: str) -> Ref:
    *_, hidden = editor.types[state].shape
    dtype, normed = editor.types[embedded].dtype, []

    def weight(module: str, *shape: int) -> Ref:
        weight_type = TensorType(shape, dtype, None, True)
        return editor.declare(Input(f"{beside.name}{module}.weight", weight_type, "parameter"))

    for module, name in (("enorm", embedded), ("hnorm", state)):
        source = editor.ref(name)
        if source.type.dtype != dtype:
            [source] = editor.add(beside, "Tensor.to", source, dtype)
        normed += editor.add(
            beside, "F.rms_norm", source, (hidden,), weight(module, hidden), eps=1e-6
        )
    [both] = editor.add(beside, "torch.cat", tuple(normed), -1)
    [joined] = editor.add(beside, "F.linear", both, weight("eh_proj", hidden, 2 * hidden))
    if editor.types[state].dtype != dtype:
        [joined] = editor.add(beside, "Tensor.to", joined, editor.types[state].dtype)
    return joined


class _Copier:
    """Copies nodes under a prefix. The copies have their own tokens, labels and layer's weights."""

    def __init__(self, editor: Editor, prefix: str) -> None:
        self.editor, self.prefix = editor, prefix

    def __call__(
        self,
        nodes: Iterable[Node],
        names: dict[str, str],
        block: str = "",
        own_vectors: bool = False,
    ) -> dict[str, str]:
        """Returns each tensor's new name. With `own_vectors`, a norm's weight is copied too."""

        def new(name: str) -> str:
            return (
                f"{self.prefix}.layer{name.removeprefix(block)}"
                if block
                else f"{self.prefix}.{name}"
            )

        for node in nodes:
            for tensor in filter(None, map(self.editor.inputs.get, node.inputs)):
                is_tokens = tensor.usage == "data" and tensor.type.shape == (
                    self.editor.graph.batch,
                    self.editor.graph.layer_seq,
                )
                is_norm = own_vectors and node.instance.call.op.category == "layernorm"
                if tensor.block or is_norm or (is_tokens and not block and not tensor.formula):
                    own = replace(tensor, name=new(tensor.name), block=None)
                    names[tensor.name] = self.editor.declare(own).name
            names |= {name: new(name) for name in node.outputs}
            inputs, outputs = (
                tuple(names.get(n, n) for n in old) for old in (node.inputs, node.outputs)
            )
            self.editor.types.update(zip(outputs, node.instance.outputs, strict=True))
            self.editor.keep(
                replace(node, name=new(node.name), inputs=inputs, outputs=outputs, block=None)
            )
        return names
