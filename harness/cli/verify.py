"""`harness verify`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import harness
from harness.cli.options import (
    Budget,
    Costs,
    Json,
    NoProfile,
    NoReport,
    Out,
    Set,
    SpecFile,
    TrustCode,
)
from harness.errors import HarnessError, InputError

if TYPE_CHECKING:
    from harness.verify.launching import Launched

app = typer.Typer()


@app.command()
def verify(
    file: SpecFile,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="How many ranks to start here. One runs a single device's share of a larger mesh. "
            "Default: the mesh's devices if this machine has as many, else one.",
        ),
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many plans to run.")] = 3,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many steps to time.")] = 5,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="Refuse a plan that would run for longer.")
    ] = 600,
    rows: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add the runs to this CSV. Default: beside the report."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run the layouts that lead on that device.")
    ] = None,
    dry: Annotated[
        bool,
        typer.Option("--dry", help="Launch their exports in the real trainer, on the dry GPU."),
    ] = False,
    as_json: Json = False,
    costs: Costs = None,
    out: Out = Path("reports"),
    no_report: NoReport = False,
    budget: Budget = None,
    overrides: Set = None,
    no_profile: NoProfile = False,
    trust_code: TrustCode = False,
) -> None:
    """Train the leading plans for a few steps, and compare them with their predictions."""
    spec = harness.load_spec(file, overrides or (), trust_code=trust_code)
    spec = spec if budget is None else spec.with_budget(budget)
    if dry:
        if ranks or rows:
            raise InputError(
                "--dry runs one rank and times nothing, so it takes neither --ranks nor --rows.\n"
                "  Leave them out."
            )
        from harness.api.launching import launch_plans

        _show_launches(launch_plans(spec, top, time_limit, costs, device, not no_profile), as_json)
        return
    from harness.report.files import beside, report_path, write_file
    from harness.report.progress import show_progress
    from harness.report.verify_view import (
        run_rows,
        verified_data,
        verified_report,
        verified_summary,
    )
    from harness.runs.writing import with_rows

    report = None if no_report else report_path(spec, out)
    rows = rows or (report and beside(report, "runs.csv"))
    if rows:
        with_rows(rows, ())  # refuse a file that is no runs table, before any time is spent
    with show_progress() as progress:
        result = harness.verify_plans(
            spec,
            ranks=ranks,
            top=top,
            steps=steps,
            time_limit_s=time_limit,
            costs=costs,
            device=device,
            profile=not no_profile,
            progress=progress,
        )
    if not result:  # under torchrun, the first rank speaks for all
        return
    if rows:
        write_file(rows, with_rows(rows, run_rows(result, rows.parent)))
    if report:
        given = {"ranks": ranks, "top": top, "steps": steps, "device": device}
        words = [f"--{name}={value}" for name, value in given.items() if value]
        words += [f"--set={override}" for override in overrides or ()]
        if trust_code:
            words.append("--trust-code")
        shown = file.name if file.is_absolute() else str(file)
        write_file(report, verified_report(result, ["harness", "verify", shown, *words]))
    if as_json:
        print(json.dumps(verified_data(result, report, rows), indent=2))
    else:
        files = (f"{name}: {path}" for name, path in (("Report", report), ("Runs", rows)) if path)
        print(verified_summary(result), *files, sep="\n")
    if result.stopped and len(result.failures) == 1:
        raise result.stopped
    if result.failures:
        raise HarnessError("a check failed:\n  " + "\n  ".join(result.failures))


def _show_launches(launching: Iterable["Launched"], as_json: bool) -> None:
    from harness.report.launched_view import launch_failures, launched_data, launched_summary

    launches = list(launching)
    if as_json:
        print(json.dumps(launched_data(launches), indent=2))
    else:
        print(*map(launched_summary, launches), sep="\n\n")
    if failures := launch_failures(launches):
        raise HarnessError("an export did not train:\n  " + "\n  ".join(failures))
