"""The command line. Each command imports what it needs, so that `--help` does not load torch."""

import logging
import sys
from typing import Annotated

import typer

import harness
from harness.cli import commands, costs, kernels
from harness.cli.options import STYLE
from harness.errors import HarnessError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, **STYLE)
app.add_typer(commands.app)
app.add_typer(costs.app, name="costs")
app.add_typer(kernels.app, name="kernels")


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
