"""Build a spec's graph, however the model is described."""

from dataclasses import replace

from harness.graph.arguments import torch_dtype
from harness.graph.builder import assemble
from harness.graph.categories import check_uses, registry_of
from harness.graph.family import UNCUT, Cuts, expand_family
from harness.graph.graph import DATA, Graph
from harness.graph.hf_config import read_config
from harness.graph.importer import import_model
from harness.graph.recipes import apply_recipes
from harness.spec.schema import Spec


def build_graph(spec: Spec) -> Graph:
    """The graph of the spec's model."""
    return padded_graph(spec, UNCUT)


def padded_graph(spec: Spec, cuts: Cuts) -> Graph:
    """The graph, with sizes padded where the cuts do not divide them."""
    if (model := spec.model) is None:
        raise spec.error((), "the spec has only sweeps.", "Add a [model], or use `harness run`.")
    registry, dtype = registry_of(spec), torch_dtype(spec.train.dtype)
    if model.family or model.hf_config:
        name, sizes = (model.family, {}) if model.family else read_config(spec, model)
        if "dropout" in model.sizes:  # it overrides every dropout rate of a config
            sizes = {size: value for size, value in sizes.items() if not size.endswith("dropout")}
        family = expand_family(spec, name, sizes | model.sizes, cuts)
        graph, problems = assemble(family.graph, registry, dtype)
        if problems:
            raise spec.error(("model",), problems[0].cause, "Check the model's sizes.")
        batch, seq = family.sizes["batch"], family.sizes.get("seq", 1)
        graph = replace(
            graph, batch=batch, seq=seq, tp_divides=family.tp_divides, sizes=family.sizes
        )
        counts = {
            size: family.sizes[size] for size in family.sizes.keys() & ("kv_heads", "experts")
        }
        graph = replace(
            graph,
            **counts,
            layer_order=tuple(family.sizes.get("layer_order", ())),
            assumed=family.assumed,
            warnings=family.warnings,
        )
    elif model.module or model.exported:
        graph = _with_batch(spec, import_model(spec, model, registry))
    else:
        graph, problems = assemble(model, registry, dtype)
        if problems:
            raise spec.source.error(
                problem._replace(key=("model", *problem.key)) for problem in problems
            )
        graph = _with_batch(spec, graph)
    if not graph.placed and {"dp", "tp", "pp"} & set(spec.mesh.axes or ()):
        warning = "mesh.axes gives only the number of devices here. To fix a degree, use [plan]."
        graph = replace(graph, warnings=(*graph.warnings, warning))
    check_uses(spec, (node.instance for node in graph.nodes))
    return apply_recipes(spec, graph, cuts.tp)


def _with_batch(spec: Spec, graph: Graph) -> Graph:
    """Set the graph's batch, which a plan may split.

    The batch is the leading dimension of the first data input of the highest rank.
    """
    data = [tensor.type for tensor in graph.inputs if tensor.usage == "data" and tensor.type.ndim]
    batch = max(data, key=lambda tensor: tensor.ndim).shape[0] if data else 1
    if spec.train.global_batch not in (None, batch):
        raise spec.error(
            ("train", "global_batch"),
            f"the graph's inputs hold a batch of {batch}.",
            "Remove it, or give the inputs the global batch as their first dimension.",
        )
    for key in spec.train.model_dump(
        include={"doc_len", "expert_imbalance"}, exclude_defaults=True
    ):
        cause = "it applies only to a model given by its family, preset or hf_config."
        raise spec.error(("train", key), cause, "Remove it.")
    categories = (node.instance.call.op.category for node in graph.nodes)
    if spec.train.attention == "unfused" and "attention" in categories:
        cause = '"unfused" applies only to a model given by its family, preset or hf_config.'
        raise spec.error(("train", "attention"), cause, "Remove it, or write attention as its ops.")
    graph = replace(graph, batch=batch, seq=spec.train.seq or 1)
    if any(tensor.shard for tensor in graph.inputs) or any(block.shard for block in graph.blocks):
        return replace(graph, placed=True)
    inputs = tuple(
        replace(tensor, shard={DATA: 0})
        if tensor.usage == "data" and tensor.type.shape[:1] == (batch,)
        else tensor
        for tensor in graph.inputs
    )
    return replace(graph, inputs=inputs)
