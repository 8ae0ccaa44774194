"""`harness costs compare`, the regression gate. It imports torch only to measure again."""

import json
from typing import Annotated

import typer

from harness.cli.costs import Collective
from harness.cli.options import Costs, Json


def compare_costs(
    base: Annotated[
        str,
        typer.Argument(
            metavar="BASE", help="A tag, a file, a device, or a selector: torch=2.13,impl=eager."
        ),
    ],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Named in the same ways as BASE.")],
    threshold: Annotated[
        str, typer.Option(metavar="PERCENT", help="The slowdown that fails, beyond noise.")
    ] = "5%",
    everything: Annotated[bool, typer.Option("--all", help="List every op.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="The device of files that name none.")
    ] = None,
    collective: Collective = None,
    as_json: Json = False,
    costs: Costs = None,
) -> None:
    """Compare op by op. Exit 1 if an op is slower, missing or newly failing."""
    from harness.costs.compare import compare, parse_threshold
    from harness.costs.importing import Given
    from harness.costs.selection import select
    from harness.costs.table import CostTable
    from harness.report.compare_view import comparison_data, comparison_text

    share, table = parse_threshold(threshold), CostTable(costs)
    given = Given(device, collective=collective)
    comparison = compare(select(table, base, given), select(table, new, given), share)
    if as_json:
        print(json.dumps(comparison_data(comparison), indent=2))
    else:
        print(comparison_text(comparison, everything))
    raise typer.Exit(0 if comparison.passed else 1)
