"""The report's last section: its data, and how to make it again."""

import json
import platform
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import harness
from harness.report.data import plans_data, result_data, sweep_data
from harness.report.files import Attachments
from harness.report.result import Result
from harness.report.sheets import as_csv
from harness.report.text import fenced, markdown_table, versions

_MOST_LINES = 150


def reproduce(result: Result, files: Attachments) -> Iterator[str]:
    source, results = result.spec.source, result.meshes or (result,)
    yield "## How to reproduce it"
    yield fenced(shlex.join(_command(result)), "bash")
    lines = source.text.splitlines()
    if len(lines) <= _MOST_LINES and len(source.text) <= 100 * _MOST_LINES:
        yield fenced(source.text, "toml")
    else:
        yield f"The spec is too long to show: {files.link('a copy', 'spec.toml', source.text)}."
    software = {"harness": harness.__version__, "torch": version("torch")}
    rows = [("planned with", versions(software | {"Python": platform.python_version()}))]
    for each in results:
        if each.planned:
            known = "; ".join(versions(one.software) for one in each.planned.sets)
            times = f"measurements under {known}" if known else "no measurements in the table"
            rows.append(("planned for", f"{each.device}: {times}"))
        if each.measured:
            rows.append(("measured on", f"{each.measured.machine.name} ({each.measured.device})"))
    rows.append(("cost table", result.costs.name))
    yield markdown_table(("", "provenance"), dict.fromkeys(rows))
    yield f"The figures in full: {', '.join(_data(result, files))}."


def _command(result: Result) -> Iterator[str]:
    source, first = result.spec.source, (result.meshes or (result,))[0]
    measured = any(each.measured for each in (result, *result.meshes))
    verb = (
        "plan"
        if not measured
        else "run"
        if result.meshes or first.planned or first.points
        else "calibrate"
    )
    yield from ("harness", verb, _shown(source.path))
    for override in source.overrides.values():
        yield from ("--set", override)
    yield from result.options
    if source.trust_code:
        yield "--trust-code"


def _shown(path: Path) -> str:
    """A report is shared, so it does not name the folders above the working one."""
    inside = path.is_absolute() and path.is_relative_to(Path.cwd())
    text = (
        str(path.relative_to(Path.cwd()))
        if inside
        else path.name
        if path.is_absolute()
        else str(path)
    )
    return "./" * text.startswith("-") + text


def _data(result: Result, files: Attachments) -> Iterator[str]:
    results = result.meshes or (result,)
    data = json.dumps(result_data(result, files.report, files.report.parent), indent=1)
    yield files.link("JSON", "result.json", data + "\n")
    plans = [
        {"mesh": each.spec.mesh.name, "device": each.device, "place": place} | plan
        for each in results
        for place, plan in enumerate(plans_data(each), 1)
    ]
    if plans:
        yield files.link("the plans as CSV", "plans.csv", as_csv(plans))
    if swept := next(filter(None, map(sweep_data, results)), None):
        yield files.link("the sweeps as CSV", "sweeps.csv", as_csv(swept))
