"""The command line. Each command imports what it needs, so that `--help` does not load torch."""

import json
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import harness
from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.report.result import Result
    from harness.spec.schema import Spec

_STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, **_STYLE)
costs_app = typer.Typer(help="The cost table.", **_STYLE)
app.add_typer(costs_app, name="costs")

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Costs = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The cost table. Default: $HARNESS_COSTS, else your data folder."
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report.")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Write no report.")]
Budget = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Replaces calibrate.budget_s.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Replace a key, as in plan.tp=2."),
]
Device = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Plan for this device; 'local' is this machine's."),
]
Top = Annotated[int, typer.Option(min=1, metavar="N", help="How many layouts to list.")]
NoProfile = Annotated[
    bool, typer.Option("--no-profile", help="Take the datasheet's rates at face value.")
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Let the spec run the code it names.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"harness {harness.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print it.")
    ] = False,
) -> None:
    """Benchmark a model's ops, and plan its parallel layout."""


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


@costs_app.command("list")
def list_costs(as_json: Json = False, costs: Costs = None) -> None:
    """List the measurements, set by set."""
    from harness.costs.table import CostTable
    from harness.report.costs_view import costs_data, costs_table

    data = costs_data(table := CostTable(costs))
    print(json.dumps(data, indent=2) if as_json else costs_table(table.path, data))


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


def main() -> None:
    log = logging.getLogger("harness")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):  # a terminal's encoding may lack × and µ
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="harness")
    except HarnessError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
