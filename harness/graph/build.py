"""Build a spec's graph, however the model is described."""

from dataclasses import replace
from math import gcd

from harness.graph.arguments import torch_dtype
from harness.graph.builder import assemble
from harness.graph.capture.cuts import graph_for
from harness.graph.capture.model import Captured, capture
from harness.graph.categories import check_custom_ops, check_uses, registry_of
from harness.graph.family import UNCUT, Cuts, expand_family
from harness.graph.graph import DATA, Graph, batch_of
from harness.graph.hf_config import Template, read_config
from harness.graph.importer import import_model
from harness.graph.mtp import with_mtp_layers
from harness.graph.recipes import apply_recipes
from harness.ops.registry import Registry
from harness.spec.load import SpecLike, as_spec
from harness.spec.schema import ModelSpec, Spec, TrainSpec


def build_graph(spec: SpecLike) -> Graph:
    """The graph of the spec's model."""
    return padded_graph(as_spec(spec), UNCUT)


def padded_graph(spec: Spec, cuts: Cuts, captured: Captured | None = None) -> Graph:
    """The graph, with sizes padded where the cuts do not divide them.

    `captured` is that of an earlier graph of this spec, which spares importing a module again.
    """
    if (model := spec.model) is None:
        raise spec.error((), "the spec has only sweeps.", "Add a [model], or use `harness run`.")
    registry, quantised = registry_of(spec), None
    if model.family:
        graph = _of_family(spec, model, Template(model.family, {}), cuts, registry)
    elif model.hf_config:
        source, quantised = read_config(spec, model)
        if isinstance(source, Template):
            graph = _of_family(spec, model, source, cuts, registry)
        else:
            graph = _of_config(spec, source, cuts)
    elif model.module or model.exported:
        captured = captured or _imported(spec, model, registry)
        graph = graph_for(spec, captured, captured.graph.batch, cuts)
    else:
        graph = _written(spec, model, registry)
    if not graph.placed and {"dp", "tp", "pp"} & set(spec.mesh.axes or ()):
        warning = "mesh.axes gives only the number of devices here. To fix a degree, use [plan]."
        graph = replace(graph, warnings=(*graph.warnings, warning))
    check_uses(spec, (node.instance for node in graph.nodes))
    if model.mtp_layers:
        graph = with_mtp_layers(spec, graph, model.mtp_layers)
    return apply_recipes(spec, graph, cuts.tp, quantised)


def _of_family(
    spec: Spec, model: ModelSpec, template: Template, cuts: Cuts, registry: Registry
) -> Graph:
    name, sizes = template
    if "dropout" in model.sizes:  # it overrides every dropout rate of a config
        sizes = {size: value for size, value in sizes.items() if not size.endswith("dropout")}
    family = expand_family(spec, name, sizes | model.sizes, cuts)
    graph, problems = assemble(family.graph, registry, torch_dtype(spec.train.dtype))
    if problems:
        raise spec.error(("model",), problems[0].cause, "Check the model's sizes.")
    graph = replace(
        graph,
        **{size: family.sizes[size] for size in family.sizes.keys() & ("kv_heads", "experts")},
        batch=family.sizes["batch"],
        seq=family.sizes.get("seq", 1),
        tp_divides=family.tp_divides,
        has_layouts=bool(family.tp_divides),
        family=name,
        sizes=family.sizes,
        layer_order=tuple(family.sizes.get("layer_order", ())),
        assumed=family.assumed,
        warnings=family.warnings,
    )
    _check_experts(spec, graph)
    return graph


def _of_config(spec: Spec, captured: Captured, cuts: Cuts) -> Graph:
    train = spec.train
    graph = graph_for(spec, captured, train.global_batch or spec.mesh.devices, cuts)
    _check_experts(spec, graph)
    defaults = {"seq": graph.seq, "global_batch": graph.batch}
    assumed = {f"train.{key}": value for key, value in defaults.items() if not getattr(train, key)}
    return replace(graph, assumed={**assumed, **graph.assumed}, has_layouts=True)


def _imported(spec: Spec, model: ModelSpec, registry: Registry) -> Captured:
    flat = import_model(spec, model, registry)
    check_custom_ops(spec, (node.instance for node in flat.nodes))
    captured = capture(replace(flat, seq=spec.train.seq or 1), _checked_batch(spec, flat))
    _check_experts(spec, captured.graph)
    data = [tensor.type for tensor in flat.inputs if tensor.usage == "data"]
    lengths = {
        size for tensor in data if not tensor.dtype.is_floating_point for size in tensor.shape[1:]
    }
    if lengths and (seq := spec.train.seq) not in (
        None,
        captured.graph.carried_seq,
        sum(lengths),
        *lengths,
    ):
        warning = (
            f"train.seq = {seq:,} sets only the rates in tokens; the inputs have {max(lengths):,}."
        )
        captured = replace(
            captured, graph=replace(captured.graph, warnings=(*captured.graph.warnings, warning))
        )
    ranks = 1 if spec.plan.per_op else gcd(spec.mesh.devices, captured.graph.batch)
    if (node := captured.mixing) and ranks > 1 and (share := captured.unsharded_share(ranks)) > 0.5:
        raise spec.error(
            ("model", "module" if model.module else "exported"),
            f"{node.name} ({node.op}) mixes the samples of the batch, so every device would run "
            f"{share:.0%} of the model on all of them.",
            "Write it so that the batch stays a dimension of its own, or give the op a rule under "
            "[categories]. If it must see the whole batch, set per_op = true under [plan].",
        )
    return captured


def _written(spec: Spec, model: ModelSpec, registry: Registry) -> Graph:
    graph, problems = assemble(model, registry, torch_dtype(spec.train.dtype))
    if problems:
        raise spec.source.error(
            problem._replace(key=("model", *problem.key)) for problem in problems
        )
    graph = replace(graph, batch=_checked_batch(spec, graph), seq=spec.train.seq or 1)
    _check_experts(spec, graph)
    if any(tensor.shard for tensor in graph.inputs) or any(block.shard for block in graph.blocks):
        return replace(graph, placed=True)
    inputs = tuple(
        replace(tensor, shard={DATA: 0})
        if tensor.usage == "data" and tensor.type.shape[:1] == (graph.batch,)
        else tensor
        for tensor in graph.inputs
    )
    return replace(graph, inputs=inputs)


def _checked_batch(spec: Spec, graph: Graph) -> int:
    """The batch of a graph whose inputs the user gave. Refuses the keys that would change those."""
    if spec.train.global_batch not in (None, batch := batch_of(graph.inputs)):
        raise spec.error(
            ("train", "global_batch"),
            f"the graph's inputs hold a batch of {batch}.",
            "Remove it, or give the inputs the global batch as their first dimension.",
        )
    if spec.train.doc_len:
        cause = "it applies only to a model given by its family, preset or hf_config."
        raise spec.error(("train", "doc_len"), cause, "Remove it.")
    categories = (node.instance.call.op.category for node in graph.nodes)
    if spec.train.attention == "unfused" and "attention" in categories:
        cause = '"unfused" applies only to a model given by its family, preset or hf_config.'
        raise spec.error(("train", "attention"), cause, "Remove it, or write attention as its ops.")
    return batch


def _check_experts(spec: Spec, graph: Graph) -> None:
    plain = TrainSpec()
    for key in ("expert_imbalance", "routing", "dispatcher", "ep_overlap"):
        if getattr(spec.train, key) not in (getattr(plain, key), "balanced") and not graph.experts:
            cause = "it applies only to the experts of a family, or of a model from transformers."
            raise spec.error(("train", key), cause, "Remove it.")
