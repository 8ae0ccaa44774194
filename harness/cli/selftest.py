"""`harness selftest`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import Json, Out
from harness.errors import HarnessError

app = typer.Typer()


@app.command()
def selftest(
    as_json: Json = False,
    out: Out = Path("reports"),
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For all the stages.")] = 600,
    stages: Annotated[
        list[str] | None,
        typer.Option("--stage", metavar="NAME", help="Run only this one; may be repeated."),
    ] = None,
) -> None:
    """Check harness itself on this machine's GPU, into selftest.json."""
    from harness.report.selftest_view import selftest_summary
    from harness.selftest import driver
    from harness.spec.fields import checked_budget

    path = out / "selftest.json"
    record = driver.selftest(
        path, checked_budget(budget), stages or (), lambda text: print(text, file=sys.stderr)
    )
    print(
        json.dumps(record, indent=2) if as_json else f"{selftest_summary(record)}\nResults: {path}"
    )
    if failed := driver.failed_stages(record):
        raise HarnessError(f"these stages failed: {', '.join(failed)}")
