"""The report's last section: its data, and how to make it again."""

import json
import platform
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import harness
from harness.report.data import plan_rows, result_data, sweep_rows
from harness.report.files import Attachments
from harness.report.result import Result
from harness.report.sheets import as_csv
from harness.report.text import fenced, folded, markdown_table, versions

_MOST_LINES = 150


def reproduce(result: Result, files: Attachments) -> Iterator[str]:
    source, results = result.spec.source, result.meshes or (result,)
    yield "## How to reproduce it"
    if not source.is_file:
        yield (
            f"The spec was a dict. Save it as `{source.path}`, in the folder in which Python ran, "
            "and run this there:"
        )
    yield fenced(shlex.join(_command(result)), "bash")
    lines = source.text.splitlines()
    if len(lines) <= _MOST_LINES and len(source.text) <= 100 * _MOST_LINES:
        yield folded("The spec", fenced(source.text, "toml"))
    else:
        yield f"The spec is too long to show: {files.link('a copy', 'spec.toml', source.text)}."
    software = {"harness": harness.__version__, "torch": version("torch")}
    rows = [("planned with", versions(software | {"Python": platform.python_version()}))]
    for mesh in results:
        if mesh.planned:
            versions_used = "; ".join(versions(measured.software) for measured in mesh.planned.sets)
            times = (
                f"measurements under {versions_used}"
                if versions_used
                else "no measurements in the table"
            )
            rows.append(("planned for", f"{mesh.device}: {times}"))
        if mesh.measured:
            rows.append(("measured on", f"{mesh.measured.machine.name} ({mesh.measured.device})"))
    rows.append(("cost table", result.costs.name))
    yield markdown_table(("", "provenance"), dict.fromkeys(rows))
    yield f"The figures in full: {', '.join(_data_links(result, files))}."


def _command(result: Result) -> Iterator[str]:
    source, first = result.spec.source, (result.meshes or (result,))[0]
    measured = any(mesh.measured for mesh in (result, *result.meshes))
    if not measured:
        verb = "plan"
    elif result.meshes or first.planned or first.points:
        verb = "run"
    else:
        verb = "calibrate"
    yield from ("harness", verb, _shareable_path(source.path))
    for override in source.overrides.values():
        yield from ("--set", override)
    yield from result.options
    if source.trust_code:
        yield "--trust-code"


def _shareable_path(path: Path) -> str:
    """The spec's path without the folders above the working one, since reports get shared."""
    if not path.is_absolute():
        text = str(path)
    elif path.is_relative_to(Path.cwd()):
        text = str(path.relative_to(Path.cwd()))
    else:
        text = path.name
    return f"./{text}" if text.startswith("-") else text


def _data_links(result: Result, files: Attachments) -> Iterator[str]:
    """Attach the JSON and the CSVs, and yield a link to each."""
    data = json.dumps(result_data(result, files.report, files.report.parent), indent=1)
    yield files.link("JSON", "result.json", data + "\n")
    if plans := plan_rows(result):
        yield files.link("the plans as CSV", "plans.csv", as_csv(plans))
    if swept := sweep_rows(result):
        yield files.link("the sweeps as CSV", "sweeps.csv", as_csv(swept))
