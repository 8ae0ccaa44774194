"""`harness dry-run`."""

import json
from typing import Annotated

import typer

from harness.cli.options import Costs, Json, completing
from harness.errors import HarnessError, InputError, NoFitError

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def dry_run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A training command, unchanged.")
    ],
    device: Annotated[
        str, typer.Option(metavar="NAME", help="The card.", autocompletion=completing("devices"))
    ] = "h100",
    ranks: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The job's size. Default: the launcher's, or one."),
    ] = None,
    rank: Annotated[int, typer.Option(min=0, metavar="R", help="The rank that runs.")] = 0,
    steps: Annotated[
        int, typer.Option(min=0, metavar="N", help="Stop after so many optimizer steps; 0: never.")
    ] = 3,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="Stop a command that takes longer.")
    ] = 900,
    as_json: Json = False,
    costs: Costs = None,
) -> None:
    """Run a training command on a GPU that runs nothing, to learn if it fits, and its step time."""
    from harness.api.dry_running import estimated_dry_run
    from harness.report.dry_view import dry_run_data, dry_run_summary, error_of

    if not time_limit > 0:
        raise InputError(f"--time-limit {time_limit:g} is not positive.\n  Give it in seconds.")
    result, step = estimated_dry_run(command, device, ranks, rank, steps, time_limit, costs)
    print(
        json.dumps(dry_run_data(result, step), indent=2)
        if as_json
        else dry_run_summary(result, step)
    )
    if error := error_of(result):
        raise (NoFitError if result.usage.out_of_memory else HarnessError)(error)
