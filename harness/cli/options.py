"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

STYLE: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}


def completing(catalogue: str) -> Callable[[str], list[str]]:
    """Shell completion of the names that `harness list` gives."""

    def names(incomplete: str) -> list[str]:
        from harness.report.catalogue import CATALOGUES

        return [
            row["name"] for row in CATALOGUES[catalogue]() if row["name"].startswith(incomplete)
        ]

    return names


def _spec_keys(incomplete: str) -> list[str]:
    from harness.runs.columns import KEYS

    keys = (f"{'.'.join(map(str, key))}=" for key in KEYS)
    return [key for key in keys if key.startswith(incomplete)]


SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML spec.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Costs = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The cost table. Default: $HARNESS_COSTS, else your data folder."
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report.")]
AskedOut = Annotated[Path | None, typer.Option(metavar="DIR", help="Also write the result there.")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Write no report.")]
Budget = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Replaces calibrate.budget_s.")
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Replace a key, as in plan.tp=2.",
        autocompletion=_spec_keys,
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Plan for this device; 'local' is this machine's.",
        autocompletion=completing("devices"),
    ),
]
Devices = Annotated[
    str | None,
    typer.Option(metavar="N", help="Measure on several devices: a count, 'all', or as in 0,2."),
]
Top = Annotated[int, typer.Option(min=1, metavar="N", help="How many layouts to list.")]
NoProfile = Annotated[
    bool, typer.Option("--no-profile", help="Take the datasheet's rates at face value.")
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Let the spec run the code it names.")
]
