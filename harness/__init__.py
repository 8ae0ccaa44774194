"""A declarative benchmarking harness and parallel-layout planner for PyTorch.

The names in `__all__` are the public API; the packages below are free to change. They load on
first use, because importing torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.errors import HarnessError, InputError, NoFitError

if TYPE_CHECKING:
    from harness.graph.build import build_graph
    from harness.pipeline.measuring import calibrate, run
    from harness.pipeline.planning import plan_layouts
    from harness.pipeline.verifying import verify_plans
    from harness.report.markdown import write_report
    from harness.spec.load import load_spec

__version__ = "0.1.0"
__all__ = [
    "HarnessError",
    "InputError",
    "NoFitError",
    "build_graph",
    "calibrate",
    "load_spec",
    "plan_layouts",
    "run",
    "verify_plans",
    "write_report",
]

_HOMES = {
    "load_spec": "spec.load",
    "build_graph": "graph.build",
    "calibrate": "pipeline.measuring",
    "plan_layouts": "pipeline.planning",
    "run": "pipeline.measuring",
    "verify_plans": "pipeline.verifying",
    "write_report": "report.markdown",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(f"harness.{_HOMES[name]}"), name)
