"""A declarative benchmarking harness and parallel-layout planner for PyTorch.

The names in `__all__` are the public API; the packages below are free to change. The public names
load on first use, because importing torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.errors import HarnessError, InputError, NoFitError

if TYPE_CHECKING:
    from harness.api.diagnosing import diagnose_run
    from harness.api.measuring import calibrate, run
    from harness.api.planning import plan_layouts
    from harness.api.predicting import predict_runs
    from harness.api.reporting import write_report
    from harness.api.verifying import verify_plans
    from harness.graph.build import build_graph
    from harness.graph.graph import Graph
    from harness.layout.layout import Layout
    from harness.parallel.apply import parallelize
    from harness.report.result import Result
    from harness.simulate.plan import Plan
    from harness.spec.load import load_spec
    from harness.spec.schema import Spec

__version__ = "0.1.0"
__all__ = [
    "Graph",
    "HarnessError",
    "InputError",
    "Layout",
    "NoFitError",
    "Plan",
    "Result",
    "Spec",
    "build_graph",
    "calibrate",
    "diagnose_run",
    "load_spec",
    "parallelize",
    "plan_layouts",
    "predict_runs",
    "run",
    "verify_plans",
    "write_report",
]

_MODULE_OF = {
    "Spec": "spec.schema",
    "Graph": "graph.graph",
    "Layout": "layout.layout",
    "Plan": "simulate.plan",
    "Result": "report.result",
    "load_spec": "spec.load",
    "build_graph": "graph.build",
    "calibrate": "api.measuring",
    "diagnose_run": "api.diagnosing",
    "parallelize": "parallel.apply",
    "plan_layouts": "api.planning",
    "predict_runs": "api.predicting",
    "run": "api.measuring",
    "verify_plans": "api.verifying",
    "write_report": "api.reporting",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of its results

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'harness' has no attribute {name!r}")
        return getattr(import_module(f"harness.{_MODULE_OF[name]}"), name)
