"""What `harness selftest` prints. The figures are in its JSON."""

from typing import Any

from harness.report.text import plain_table, printable, versions

_MOST_FAILURES = 20


def selftest_summary(record: dict[str, Any]) -> str:
    machine, rows, failures = record["machine"], [], list[str]()
    for name, stage in record["stages"].items():
        verdicts = [check["passed"] for check in stage["results"]]
        counts = len(verdicts), verdicts.count(False)
        rows.append((name, stage["status"], f"{stage['seconds']:.0f} s", *counts, stage["note"]))
        failures += (
            f"Failed in {name}: {check['what']}"
            for check in stage["results"]
            if check["passed"] is False
        )
    device = f"A dry {machine['name']}" if machine["dry"] else machine["name"]
    title = f"{device}, under {versions(machine['software'])}"
    table = plain_table(("stage", "status", "took", "results", "failed", ""), rows)
    notes = failures[:_MOST_FAILURES]
    if machine["dry"]:
        notes.append("This was a rehearsal: the dry GPU gives no times and no values.")
    return "\n".join([printable(title), "", table, "", *map(printable, notes)])
