"""`harness kernels`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import harness
from harness.cli.options import STYLE, Json, NoReport, Out, Set, TrustCode
from harness.errors import HarnessError, InputError

if TYPE_CHECKING:
    from harness.search.planning import Planning

app = typer.Typer(help="The Triton kernels.", **STYLE)
OptionalSpec = Annotated[
    Path | None, typer.Argument(metavar="[SPEC]", help="Take this spec's fused regions instead.")
]


@app.command("list")
def list_kernels(
    file: OptionalSpec = None,
    as_json: Json = False,
    overrides: Set = None,
    trust_code: TrustCode = False,
) -> None:
    """List the fused regions that a sweep can name, with their arguments and their ops."""
    from harness.api.kernels import list_regions
    from harness.report.kernels_view import regions_data, regions_text

    data = regions_data(*list_regions(_load(file, overrides, trust_code)))
    print(json.dumps(data, indent=2) if as_json else regions_text(data))


@app.command()
def check(
    file: OptionalSpec = None,
    as_json: Json = False,
    overrides: Set = None,
    trust_code: TrustCode = False,
) -> None:
    """Check the kernels against torch: on the GPU, or else in Triton's interpreter."""
    from harness.api.kernels import check_kernels
    from harness.graph.fusion.names import shown_name
    from harness.report.kernels_view import checks_data, checks_table

    planning = _load(file, overrides, trust_code)
    (checks, where), graph = check_kernels(planning), planning.graph if planning else None
    data = checks_data(checks, where)
    print(json.dumps(data, indent=2) if as_json else checks_table(checks, where, graph))
    if failed := [shown_name(outcome.kernel, graph) for outcome in checks if not outcome.passed]:
        raise HarnessError(f"these kernels differ from torch: {', '.join(failed)}")


@app.command()
def bench(
    file: OptionalSpec = None,
    as_json: Json = False,
    out: Out = Path("reports"),
    no_report: NoReport = False,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="Compiling included.")] = 420,
    overrides: Set = None,
    trust_code: TrustCode = False,
) -> None:
    """Time the kernels on a GPU, beside eager, torch.compile and Liger-Kernel."""
    from harness.api.kernels import bench_kernels
    from harness.graph.fusion.names import without_hashes
    from harness.report.files import write_file
    from harness.report.kernels_view import bench_data, bench_markdown
    from harness.spec.fields import checked_budget

    budget_s, planning = checked_budget(budget), _load(file, overrides, trust_code)
    graph = planning.graph if planning else None
    result = bench_kernels(
        planning, budget_s, lambda text: print(without_hashes(text, graph), file=sys.stderr)
    )
    texts = {
        ".json": json.dumps(bench_data(result), indent=2),
        ".md": bench_markdown(result, graph),
    }
    print(texts[".json" if as_json else ".md"])
    for suffix, text in () if no_report else texts.items():
        name = f"{file.stem}-kernels" if file else "kernels"
        path = write_file(out / (name + suffix), text + "\n")
        print(f"Wrote {path}", file=sys.stderr)
    if failed := {row.case for row in result.rows if row.failed and row.implementation == "triton"}:
        raise HarnessError(
            without_hashes(f"these kernels failed: {', '.join(sorted(failed))}", graph)
        )


def _load(file: Path | None, overrides: list[str] | None, trust_code: bool) -> "Planning | None":
    from harness.api.planning import planning_of

    if overrides and not file:
        raise InputError("--set changes a spec, and there is none.\n  Name one, or leave it out.")
    if file is None:
        return None
    return planning_of(harness.load_spec(file, overrides or (), trust_code=trust_code))
