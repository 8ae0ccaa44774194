from harness.graph.graph import Graph
from harness.ops.registry import Registry
from harness.spec.schema import ModelSpec, Spec


def import_model(spec: Spec, model: ModelSpec, registry: Registry) -> Graph:
    raise NotImplementedError
