"""The commands that take a spec."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import harness
from harness.cli.options import (
    Budget,
    Costs,
    Device,
    Json,
    NoProfile,
    NoReport,
    Out,
    Set,
    SpecFile,
    Top,
    TrustCode,
)
from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.report.result import Result
    from harness.spec.schema import Spec

app = typer.Typer()


@app.command()
def run(
    file: SpecFile,
    as_json: Json = False,
    costs: Costs = None,
    out: Out = Path("reports"),
    no_report: NoReport = False,
    budget: Budget = None,
    overrides: Set = None,
    device: Device = None,
    top: Top = 5,
    no_profile: NoProfile = False,
    trust_code: TrustCode = False,
) -> None:
    """Validate, measure on this machine, plan and report."""
    from harness.report.progress import show_progress

    spec = _load(file, overrides, trust_code, budget)
    with show_progress() as progress:
        result = harness.run(
            spec, costs=costs, device=device, top=top, profile=not no_profile, progress=progress
        )
    _finish(result, as_json, None if no_report else out)


@app.command()
def validate(
    file: SpecFile,
    as_json: Json = False,
    as_mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid chart.")] = False,
    resolved: Annotated[bool, typer.Option("--resolved", help="Print the spec in full.")] = False,
    overrides: Set = None,
    trust_code: TrustCode = False,
) -> None:
    """Print the op graph, without measuring."""
    spec = _load(file, overrides, trust_code)
    from harness.pipeline import validate
    from harness.report.graph_view import graph_data, graph_table, mermaid
    from harness.spec.resolved import resolved_data, resolved_toml

    sharded, points, device = validate(spec)
    if resolved:
        assumed = dict(sharded.graph.assumed) if sharded else {}
        assumed["mesh.inter_node_gbps"] = spec.mesh.network_gbps(device.nic_gbps)
        data = resolved_data(spec, assumed)
        print(json.dumps(data, indent=2) if as_json else resolved_toml(data))
    elif as_mermaid:
        if not sharded:
            raise spec.error((), "sweeps have no graph to draw.", "Leave out --mermaid.")
        print(mermaid(sharded))
    else:
        data = graph_data(sharded, points, device.gpu)
        print(json.dumps(data, indent=2) if as_json else graph_table(spec.name, data))


@app.command()
def calibrate(
    file: SpecFile,
    as_json: Json = False,
    costs: Costs = None,
    budget: Budget = None,
    overrides: Set = None,
    device: Device = None,
    trust_code: TrustCode = False,
) -> None:
    """Measure the spec's ops on this machine, into the cost table."""
    from harness.report.progress import show_progress

    spec = _load(file, overrides, trust_code, budget)
    with show_progress() as progress:
        result = harness.calibrate(spec, costs=costs, device=device, progress=progress)
    _finish(result, as_json, None)


@app.command()
def plan(
    file: SpecFile,
    as_json: Json = False,
    costs: Costs = None,
    out: Out = Path("reports"),
    no_report: NoReport = False,
    overrides: Set = None,
    device: Device = None,
    top: Top = 5,
    no_profile: NoProfile = False,
    trust_code: TrustCode = False,
) -> None:
    """Plan and report from what is known."""
    spec = _load(file, overrides, trust_code)
    result = harness.plan_layouts(spec, costs=costs, device=device, top=top, profile=not no_profile)
    _finish(result, as_json, None if no_report else out)


def _load(
    file: Path, overrides: list[str] | None, trust_code: bool, budget_s: float | None = None
) -> "Spec":
    spec = harness.load_spec(file, overrides or (), trust_code=trust_code)
    return spec if budget_s is None else spec.with_budget(budget_s)


def _finish(result: "Result", as_json: bool, out: Path | None) -> None:
    from harness.report.data import result_data
    from harness.report.summary import summary

    report = harness.write_report(result, out) if out else None
    print(json.dumps(result_data(result, report), indent=2) if as_json else summary(result, report))
    if result.failed_checks:
        raise HarnessError("a kernel failed its check:\n  " + "\n  ".join(result.failed_checks))
