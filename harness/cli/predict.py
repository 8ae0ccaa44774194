"""`harness predict`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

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
    from harness.api.predicting import predict_on_disk
    from harness.report.files import write_file
    from harness.report.runs_view import runs_json, runs_text
    from harness.runs.table import Run

    predicted = predict_on_disk(file, costs, fit, not no_profile, trust_code)
    if as_json:
        for part in runs_json(predicted):
            print(part, end="")
    elif text := runs_text(predicted):
        print(text)
    if out and not no_report:
        write_file(out / f"{file.stem}-predicted.json", runs_json(predicted))
    rows = errors = 0
    for row in predicted.rows:
        rows += 1
        if isinstance(row, Run) and (errors := errors + 1) <= _MOST_ERRORS:
            log.warning("warning: %s", row.error)
    if errors == rows:
        raise InputError(f"{file}: none of its rows could be estimated.\n  Correct them as above.")
    if errors:
        log.warning("warning: %d of %d rows could not be estimated.", errors, rows)
