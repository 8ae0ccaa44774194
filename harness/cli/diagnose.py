"""`harness diagnose`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.options import Costs, Json, NoReport, Out, Set, TrustCode, completing
from harness.cli.output import require_writable

app = typer.Typer()
log = logging.getLogger("harness")


@app.command()
def diagnose(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="A run's launch script, config, logs or traces."),
    ],
    spec: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A spec with what the files don't say.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The run's GPU.", autocompletion=completing("devices")),
    ] = None,
    overrides: Set = None,
    write_spec: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the run as a spec.")
    ] = None,
    as_json: Json = False,
    costs: Costs = None,
    out: Out = Path("reports"),
    no_report: NoReport = False,
    trust_code: TrustCode = False,
) -> None:
    """Find why a run of your own is slow, and what should change."""
    from harness.errors import InputError
    from harness.report import diagnosis_view as view
    from harness.report.files import write_file

    if write_spec and write_spec.resolve() in [path.resolve() for path in (*files, spec) if path]:
        raise InputError(f"--write-spec {write_spec}: that is one of the inputs.\n  Name another.")
    if write_spec:
        require_writable(write_spec, "Name another file with --write-spec.", is_file=True)
    found = harness.diagnose_run(
        files,
        spec=spec,
        device=device,
        overrides=overrides or (),
        costs=costs,
        trust_code=trust_code,
    )
    print(
        json.dumps(view.diagnosis_data(found), indent=2) if as_json else view.diagnosis_text(found)
    )
    if write_spec:
        log.info("Wrote %s.", write_file(write_spec, view.spec_text(found)))
    if not no_report:
        log.info("Wrote %s.", view.write_diagnosis(found, out))
