"""The commands that take a spec."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import harness
from harness.cli.options import (
    AskedOut,
    Budget,
    Costs,
    Device,
    Devices,
    Json,
    NoProfile,
    NoReport,
    Out,
    Set,
    SpecFile,
    Top,
    TrustCode,
)
from harness.errors import HarnessError, InputError

if TYPE_CHECKING:
    from harness.report.result import Result
    from harness.spec.schema import Spec

app = typer.Typer()

Export = Annotated[
    str | None,
    typer.Option(
        metavar="FRAMEWORK",
        help="Write the config: megatron, torchtitan, deepspeed or transformers.",
    ),
]
Why = Annotated[
    list[str] | None,
    typer.Option(metavar="SETTINGS", help='Say why a layout loses, as in "tp=8,pp=2".'),
]
Explain = Annotated[
    bool,
    typer.Option("--explain", help="Print alternatives, time against memory, and better batches."),
]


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
    devices: Devices = None,
    top: Top = 5,
    no_profile: NoProfile = False,
    export: Export = None,
    why: Why = None,
    explain: Explain = False,
    trust_code: TrustCode = False,
) -> None:
    """Validate, measure on this machine, plan and report."""
    from harness.report.progress import show_progress

    spec = _load(file, overrides, trust_code, budget)
    with show_progress() as progress:
        result = harness.run(
            spec,
            costs=costs,
            device=device,
            devices=_devices(devices),
            top=top,
            profile=not no_profile,
            progress=progress,
            export=export,
            why=why or (),
        )
    _finish(result, as_json, out, not no_report, explain)


@app.command()
def validate(
    file: SpecFile,
    as_json: Json = False,
    as_mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid chart.")] = False,
    resolved: Annotated[bool, typer.Option("--resolved", help="Print the spec in full.")] = False,
    costs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check this table too.")
    ] = None,
    out: AskedOut = None,
    no_report: NoReport = False,
    budget: Budget = None,
    overrides: Set = None,
    device: Device = None,
    trust_code: TrustCode = False,
) -> None:
    """Print the op graph, without measuring."""
    spec = _load(file, overrides, trust_code, budget)
    from harness.api.planning import validate
    from harness.costs.table import CostTable
    from harness.report.files import report_path, write_file
    from harness.report.graph_view import graph_data, graph_table, mermaid
    from harness.spec.meshes import each_mesh
    from harness.spec.resolved import resolved_data, resolved_toml

    if as_mermaid and (resolved or not spec.model):
        raise InputError("--mermaid draws a model's graph, not a spec or sweeps.\n  Leave it out.")
    if costs:
        CostTable(costs).sets()
    checked = [(mesh_spec.mesh, *validate(mesh_spec, device)) for mesh_spec in each_mesh(spec)]
    _, sharded, points, target = checked[0]
    if resolved:
        defaults = [
            dict(placed.graph.assumed if placed else {})
            | {"mesh.inter_node_gbps": mesh.network_gbps(mesh_device.nic_gbps)}
            for mesh, placed, _, mesh_device in checked
        ]
        text = resolved_toml(data := resolved_data(spec, *defaults))
    else:
        data = graph_data(sharded, points, target.gpu)
        if sharded and as_mermaid:
            data["mermaid"] = mermaid(sharded)
        text = data.get("mermaid") or graph_table(spec.name, data)
    print(json.dumps(data, indent=2) if as_json else text)
    if out and not no_report:
        path = report_path(spec, out)
        write_file(path.with_name(f"{path.stem}-validated.txt"), text + "\n")


@app.command()
def calibrate(
    file: Annotated[
        Path | None, typer.Argument(metavar="[SPEC]", help="Without one, survey the device.")
    ] = None,
    as_json: Json = False,
    costs: Costs = None,
    out: AskedOut = None,
    no_report: NoReport = False,
    budget: Budget = None,
    overrides: Set = None,
    device: Device = None,
    devices: Devices = None,
    no_profile: NoProfile = False,
    tag: Annotated[str, typer.Option(metavar="NAME", help="Name the set.")] = "",
    like: Annotated[
        str | None, typer.Option(metavar="TAG", help="Measure that set's ops afresh.")
    ] = None,
    every_layout: Annotated[
        bool, typer.Option("--all", help="Go on to the ops of every layout that fits.")
    ] = False,
    collectives: Annotated[
        bool, typer.Option("--collectives", help="Measure collectives, under torchrun.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Measure ops on this machine, into the cost table."""
    from harness.api.calibrations import calibrate_collectives, calibrate_like
    from harness.api.measuring import SURVEY
    from harness.costs.table import CostTable
    from harness.report.progress import show_progress

    planning = {"--all": every_layout, "--device": device}
    if collectives:
        _refuse_options(planning | {"--like": like, "--devices": devices}, "--collectives")
    if like:
        _refuse_options(planning, "--like")
    if file is None:
        _refuse_options(planning, "a calibration without a spec")
    spec = _load(file or SURVEY, overrides, trust_code, budget)
    with show_progress() as progress:
        if collectives:
            result = calibrate_collectives(spec, CostTable(costs), tag, progress)
        elif like:
            table, has_spec = CostTable(costs), file is not None
            result = calibrate_like(spec, table, like, tag, _devices(devices), progress, has_spec)
        else:
            result = harness.calibrate(
                spec,
                costs=costs,
                device=device,
                devices=_devices(devices),
                tag=tag,
                every_layout=every_layout,
                profile=not no_profile,
                progress=progress,
            )
    if result:
        _finish(result, as_json, out, not no_report)


@app.command()
def plan(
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
    use: Annotated[str | None, typer.Option(metavar="TAG", help="Plan from that set.")] = None,
    export: Export = None,
    why: Why = None,
    explain: Explain = False,
    trust_code: TrustCode = False,
) -> None:
    """Plan and report from what is known."""
    spec = _load(file, overrides, trust_code, budget)
    result = harness.plan_layouts(
        spec,
        costs=costs,
        device=device,
        top=top,
        profile=not no_profile,
        use=use,
        export=export,
        why=why or (),
    )
    _finish(result, as_json, out, not no_report, explain)


def _load(
    file: Path, overrides: list[str] | None, trust_code: bool, budget_s: float | None = None
) -> "Spec":
    spec = harness.load_spec(file, overrides or (), trust_code=trust_code)
    return spec if budget_s is None else spec.with_budget(budget_s)


def _refuse_options(options: Mapping[str, object], mode: str) -> None:
    """Raise if any of these options was given, since none applies to this mode."""
    for flag, value in options.items():
        if value:
            raise InputError(f"{flag} does not apply to {mode}.\n  Leave it out.")


def _devices(asked: str | None) -> str | None:
    """The devices to measure on.

    Under torchrun, the first rank gives each of its node's devices a worker, and the other ranks
    exit.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return asked
    if os.environ.get("RANK") != "0":
        raise typer.Exit
    return asked or os.environ["LOCAL_WORLD_SIZE"]


def _finish(
    result: "Result", as_json: bool, out: Path | None, with_report: bool, explain: bool = False
) -> None:
    """Write the result's files and print it. Raises if a kernel failed its check."""
    from harness.api.reporting import explained
    from harness.report.data import result_data
    from harness.report.files import write_exports
    from harness.report.summary import summary

    if out and not with_report:
        write_exports(result, out)
    if explain or (out and with_report):
        result = explained(result)
    report = harness.write_report(result, out) if out and with_report else None
    if as_json:
        print(json.dumps(result_data(result, report, out), indent=2))
    else:
        # A config is in its file too. On a screen it would only push the answer out of sight.
        print(summary(result, report, out, explain, with_config=not sys.stdout.isatty()))
    if result.failed_checks:
        raise HarnessError("a kernel failed its check:\n  " + "\n  ".join(result.failed_checks))
