"""`harness costs`. Nothing here may import torch."""

import json

import typer

from harness.cli.options import STYLE, Costs, Json

app = typer.Typer(help="The cost table.", **STYLE)


@app.command("list")
def list_costs(as_json: Json = False, costs: Costs = None) -> None:
    """List the measurements, set by set."""
    from harness.costs.table import CostTable
    from harness.report.costs_view import costs_data, costs_table

    data = costs_data(table := CostTable(costs))
    print(json.dumps(data, indent=2) if as_json else costs_table(table.path, data))
