"""`harness costs compare`, the regression gate. It imports torch only to measure again."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.costs import Collective
from harness.cli.options import Costs, Json, TrustCode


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
    no_remeasure: Annotated[
        bool, typer.Option("--no-remeasure", help="Fail without measuring a suspect again.")
    ] = False,
    spec_file: Annotated[
        Path | None,
        typer.Option("--spec", metavar="SPEC", help="Has the code to measure your kernels again."),
    ] = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For measuring again.")] = 120,
    trust_code: TrustCode = False,
    as_json: Json = False,
    costs: Costs = None,
) -> None:
    """Compare op by op. Exit 1 if an op is slower, missing or newly failing.

    If NEW is this machine's set, such an op is first measured again.
    """
    from harness.costs.compare import compare, is_suspect, parse_threshold
    from harness.costs.importing import Given
    from harness.costs.selection import select
    from harness.costs.table import CostTable
    from harness.report.compare_view import comparison_data, comparison_text
    from harness.spec.fields import checked_budget

    share, table = parse_threshold(threshold), CostTable(costs)
    budget_s = checked_budget(budget)
    spec = harness.load_spec(spec_file, trust_code=trust_code) if spec_file else None
    given = Given(device, collective=collective)
    comparison = compare(select(table, base, given), select(table, new, given), share)
    # A file is a record, perhaps of another machine of the same kind.
    is_file = any(map(os.path.isfile, (new, new.rpartition(":")[0])))
    if not (no_remeasure or is_file) and any(map(is_suspect, comparison.changes)):
        from harness.api.gate import remeasured
        from harness.api.measuring import SURVEY

        budgeted = (spec or harness.load_spec(SURVEY)).with_budget(budget_s)
        comparison = remeasured(comparison, budgeted, own_spec=spec is not None)
    if as_json:
        print(json.dumps(comparison_data(comparison), indent=2))
    else:
        print(comparison_text(comparison, everything))
    raise typer.Exit(0 if comparison.passed else 1)
