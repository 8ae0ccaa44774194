"""`harness predict`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.options import AskedOut, Costs, Json, NoProfile, NoReport, TrustCode
from harness.errors import InputError

app = typer.Typer()
log = logging.getLogger("harness")
_MOST_ERRORS = 10


@app.command()
def predict(
    file: Annotated[Path, typer.Argument(metavar="RUNS.csv", help="A table of training runs.")],
    as_json: Json = False,
    fit: Annotated[
        bool, typer.Option("--fit", help="Learn a correction from these runs, for later plans.")
    ] = False,
    costs: Costs = None,
    out: AskedOut = None,
    no_report: NoReport = False,
    no_profile: NoProfile = False,
    trust_code: TrustCode = False,
) -> None:
    """Predict each run of a table, and score that against what was measured."""
    predicted = harness.predict_runs(
        file, costs=costs, fit=fit, profile=not no_profile, trust_code=trust_code
    )
    from harness.report.files import write_file
    from harness.report.runs_view import runs_data, runs_text

    data = runs_data(predicted)
    errors = [row["error"] for row in data["rows"] if "error" in row]
    text = json.dumps(data, indent=2) if as_json else runs_text(predicted)
    if text:
        print(text)
    if out and not no_report:
        write_file(out / f"{file.stem}-predicted.json", json.dumps(data, indent=2) + "\n")
    for error in errors[:_MOST_ERRORS]:
        log.warning("warning: %s", error)
    if len(errors) == len(data["rows"]):
        raise InputError(f"{file}: none of its rows could be estimated.\n  Correct them as above.")
    if errors:
        log.warning(
            "warning: %d of %d rows could not be estimated.", len(errors), len(data["rows"])
        )
