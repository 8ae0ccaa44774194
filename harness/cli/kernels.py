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
    from harness.spec.schema import Spec

app = typer.Typer(help="The Triton kernels.", **STYLE)
OptionalSpec = Annotated[
    Path | None, typer.Argument(metavar="[SPEC]", help="Take this spec's fused regions instead.")
]


@app.command()
def check(
    file: OptionalSpec = None,
    as_json: Json = False,
    overrides: Set = None,
    trust_code: TrustCode = False,
) -> None:
    """Check the kernels against torch: on the GPU, or else in Triton's interpreter."""
    from harness.api.kernels import check_kernels
    from harness.report.kernels_view import checks_data, checks_table

    checks, where = check_kernels(_load(file, overrides, trust_code))
    print(
        json.dumps(checks_data(checks, where), indent=2) if as_json else checks_table(checks, where)
    )
    if failed := [outcome.kernel for outcome in checks if not outcome.passed]:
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
    from harness.report.files import write_file
    from harness.report.kernels_view import bench_data, bench_markdown
    from harness.spec.fields import checked_budget

    spec = _load(file, overrides, trust_code)
    result = bench_kernels(spec, checked_budget(budget), lambda text: print(text, file=sys.stderr))
    texts = {".json": json.dumps(bench_data(result), indent=2), ".md": bench_markdown(result)}
    print(texts[".json" if as_json else ".md"])
    for suffix, text in () if no_report else texts.items():
        name = f"{file.stem}-kernels" if file else "kernels"
        path = write_file(out / (name + suffix), text + "\n")
        print(f"Wrote {path}", file=sys.stderr)
    if failed := {row.case for row in result.rows if row.failed and row.implementation == "triton"}:
        raise HarnessError(f"these kernels failed: {', '.join(sorted(failed))}")


def _load(file: Path | None, overrides: list[str] | None, trust_code: bool) -> "Spec | None":
    if overrides and not file:
        raise InputError("--set changes a spec, and there is none.\n  Name one, or leave it out.")
    return harness.load_spec(file, overrides or (), trust_code=trust_code) if file else None
