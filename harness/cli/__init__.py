"""The command line. Each command imports what it needs, so that `--help` does not load torch."""

import gc
import logging
import sys
from typing import Annotated

import typer

import harness
from harness.cli import (
    commands,
    compare,
    costs,
    diagnose,
    dry,
    kernels,
    predict,
    selftest,
    starting,
    verify,
)
from harness.cli.options import STYLE
from harness.cli.output import checking_destinations, guarded_streams
from harness.errors import HarnessError
from harness.ops import dynamo

app = typer.Typer(pretty_exceptions_enable=False, **STYLE)
app.add_typer(starting.app)
app.add_typer(commands.app)
app.add_typer(verify.app)
app.add_typer(dry.app)
app.add_typer(diagnose.app)
app.add_typer(predict.app)
app.add_typer(selftest.app)
costs.app.command("compare")(compare.compare_costs)
app.add_typer(costs.app, name="costs")
app.add_typer(kernels.app, name="kernels")
for _group in app.registered_groups:
    for _command in _group.typer_instance.registered_commands if _group.typer_instance else ():
        _command.callback = _command.callback and checking_destinations(_command.callback)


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


@guarded_streams()
def main() -> None:
    # Loading torch and searching make millions of objects and hardly any cycles. At the usual
    # threshold, looking for those takes a fifth of a plan's time.
    gc.set_threshold(500_000)
    log = logging.getLogger("harness")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        with dynamo.stand_in_allowed():
            app(prog_name="harness")
    except HarnessError as error:
        print(f"error: {_in_full(error)}", file=sys.stderr)
        sys.exit(error.exit_status)
    finally:
        # Spares a second of collecting at exit. Triton would report what is left as leaks.
        if "triton" not in sys.modules:
            gc.freeze()


def _in_full(error: HarnessError) -> HarnessError:
    from harness.api.checking import with_the_rest
    from harness.spec.source import SpecError

    return with_the_rest(error) if isinstance(error, SpecError) else error
