from typing import Any

from harness.spec.schema import ModelSpec, Spec


def read_config(spec: Spec, model: ModelSpec) -> tuple[str, dict[str, Any]]:
    raise NotImplementedError
