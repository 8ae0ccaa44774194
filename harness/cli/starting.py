"""The commands that help to write a spec. Only the list of ops needs torch."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from harness.cli.options import Json, completing

app = typer.Typer()


class Catalogue(StrEnum):
    ops = "ops"
    presets = "presets"
    devices = "devices"
    frameworks = "frameworks"
    architectures = "architectures"


@app.command()
def init(
    preset: Annotated[
        str,
        typer.Argument(help="See `harness list presets`.", autocompletion=completing("presets")),
    ] = "llama3_8b",
) -> None:
    """Print a commented spec to start from."""
    from harness.spec.starter import starter

    print(starter(preset), end="")


@app.command("list")
def list_names(
    kind: Annotated[Catalogue, typer.Argument(case_sensitive=False, show_default=False)],
    as_json: Json = False,
) -> None:
    """List the ops, presets, devices, frameworks and more."""
    from harness.report.catalogue import CATALOGUES, catalogue_text

    rows = CATALOGUES[kind]()
    print(json.dumps({kind: rows}, indent=2) if as_json else catalogue_text(kind, rows))


@app.command()
def schema(_: Annotated[bool, typer.Option("--json", hidden=True)] = True) -> None:
    """Print the spec's JSON Schema, for editors."""
    from harness.spec.described import json_schema

    print(json.dumps(json_schema(), indent=2))
