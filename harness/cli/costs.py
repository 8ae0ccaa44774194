"""`harness costs`. Nothing here may import torch."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.options import STYLE, Costs, Json, NoProfile

app = typer.Typer(help="The cost table.", **STYLE)
log = logging.getLogger(__name__)


def _option(help: str, metavar: str = "NAME") -> Any:
    return typer.Option(metavar=metavar, help=help)


def _argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


OnlyDevice = Annotated[str | None, _option("Only this device's sets.")]
OnlyTag = Annotated[str | None, _option("Only the sets with this tag.")]
Collective = Annotated[str | None, _option("The collective of an nccl-tests log that names none.")]


@app.command("list")
def list_costs(
    rows: Annotated[bool, typer.Option("--rows", help="List every measurement.")] = False,
    device: OnlyDevice = None,
    tag: OnlyTag = None,
    as_json: Json = False,
    costs: Costs = None,
) -> None:
    """List the sets of measurements, newest first."""
    from harness.costs.table import CostTable, tagged
    from harness.report.costs_view import rows_text, sets_data, sets_text

    table, of_device = CostTable(costs), f" of {device}" if device else ""
    sets = tagged(table.sets(device), tag, f"{table.path} has no set{of_device}")
    if as_json:
        _print_json(sets_data(table, sets))
    elif sets:
        print((rows_text if rows else sets_text)(table, sets))
    else:
        print(f"{table.path} holds no measurements{of_device}. `harness calibrate SPEC` adds some.")


@app.command("import")
def import_costs(
    files: Annotated[
        list[Path],
        _argument(
            "FILE...",
            "CSVs of ops, nccl-tests output, torch profiler traces, pytest-benchmark JSON, "
            "or tables.",
        ),
    ],
    tag: Annotated[str | None, _option("Give the sets this tag.")] = None,
    device: Annotated[str | None, _option("Name a file's device, or pick one of several.")] = None,
    fabric: Annotated[str | None, _option("The network that the collectives ran on.")] = None,
    collective: Collective = None,
    as_json: Json = False,
    costs: Costs = None,
) -> None:
    """Add the files' measurements: all of them, or none."""
    from harness.costs.importing import Given, read_files
    from harness.costs.importing.sanity_checks import question, too_fast, unlisted_devices
    from harness.costs.table import CostTable
    from harness.report.costs_view import import_data, import_text

    entries = read_files(files, Given(device, tag, fabric, collective))
    if fabric and all(entry.row.category != "collective" for entry in entries):
        log.warning("warning: --fabric is for collectives, and the files hold none.")
    merged = CostTable(costs).merge(entries)
    for doubt in () if device else unlisted_devices(entries):
        log.warning("warning: %s", doubt)
    if suspect := too_fast(entries):
        log.warning("warning: %s", question(suspect))
    if as_json:
        _print_json(import_data(merged) | {"too_fast": len(suspect)})
    else:
        print(import_text(merged))


@app.command("export")
def export_costs(
    file: Annotated[Path, _argument("FILE", "A CSV if it ends in .csv, else a table.")],
    device: OnlyDevice = None,
    tag: OnlyTag = None,
    as_json: Json = False,
    costs: Costs = None,
) -> None:
    """Write a snapshot that `costs import` reads whole."""
    from harness.costs.export import export
    from harness.costs.table import CostTable, set_key

    entries = export(CostTable(costs), file, device, tag)
    sets = len(set(map(set_key, entries)))
    if as_json:
        _print_json({"file": str(file), "sets": sets, "rows": len(entries)})
    else:
        print(f"Wrote {file}. Sets: {sets:,}. Rows: {len(entries):,}.")


@app.command("predict")
def predict_costs(
    file: Annotated[Path, _argument("FILE.csv", "Ops, as for import; time_us is optional.")],
    use: Annotated[str | None, _option("Use only the sets with this tag.", "TAG")] = None,
    device: Annotated[str | None, _option("The device of rows that name none.")] = None,
    fabric: Annotated[str | None, _option("The network of rows that name none.")] = None,
    no_profile: NoProfile = False,
    as_json: Json = False,
    costs: Costs = None,
) -> None:
    """Predict each row's time, and score that against the file's times."""
    from harness.costs.importing import Given, read_queries
    from harness.costs.names import device_name
    from harness.costs.predict import predict, score
    from harness.costs.table import CostTable
    from harness.report.costs_view import predictions_data, predictions_text

    queries = read_queries(file, Given(device, fabric=fabric))
    if device and all(query.device != device_name(device) for query in queries):
        log.warning("warning: --device is for rows that name none, and every row names one.")
    predictions = predict(CostTable(costs), queries, use, fabric, not no_profile)
    if errors := [prediction.error for prediction in predictions if prediction.error]:
        log.warning("warning: %d of the rows have no estimate: %s", len(errors), errors[0])
    if as_json:
        _print_json(predictions_data(predictions, score(predictions)))
    else:
        print(predictions_text(predictions, score(predictions)))


def _print_json(data: dict[str, Any]) -> None:
    print(json.dumps(data, indent=2))
