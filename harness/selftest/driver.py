"""Run each stage in a process of its own, under a time limit, and save each result as it comes."""

import json
import queue
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness import __version__
from harness.errors import InputError, first_line, suggest
from harness.measure.child import ENDED, Child, Parent, pickled, settle_on
from harness.measure.machine import require_usable, this_machine
from harness.report.files import write_file
from harness.selftest.stages import STAGES, Setup, Skipped

Record = dict[str, Any]
_SAVE_EVERY_S = 1.0


def selftest(
    path: Path, budget_s: float, names: Sequence[str], progress: Callable[[str], None]
) -> Record:
    """Run the named stages, or all with no `names`, and return the record written to `path`."""
    for name in set(names) - STAGES.keys():
        raise InputError(f"--stage: no stage {name!r}.\n  {suggest(name, STAGES)}")
    if not (machine := this_machine()).gpu:
        raise InputError(
            "there is no GPU here to check harness on.\n"
            "  To rehearse without one: harness dry-run -- harness selftest"
        )
    require_usable(machine)
    record: Record = {"harness": __version__, "date": datetime.now(UTC).isoformat("T", "seconds")}
    record |= {"machine": asdict(machine), "stages": {}}

    def save() -> None:
        write_file(path, json.dumps(record, indent=1) + "\n")

    waiting = [name for name in STAGES if name in names or not names]
    deadline = time.monotonic() + budget_s
    with tempfile.TemporaryDirectory(prefix="harness-") as folder:
        for index, name in enumerate(waiting):
            share = STAGES[name].shares / sum(STAGES[later].shares for later in waiting[index:])
            limit_s = max(deadline - time.monotonic(), 0) * share
            progress(f"{name}: at most {limit_s:.0f} s")
            stage = record["stages"][name] = {"status": "interrupted", "limit_s": limit_s}
            try:
                _run_stage(name, Setup(machine, Path(folder, "costs.sqlite"), limit_s), stage, save)
            finally:
                save()
    return record


def failed_stages(record: Record) -> list[str]:
    return [name for name, stage in record["stages"].items() if stage["status"] == "failed"]


def _run_stage(name: str, setup: Setup, stage: Record, save: Callable[[], None]) -> None:
    stage |= {"note": "", "seconds": 0.0, "results": []}
    save()  # which fails before any time is spent, if it is going to
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
    began = saved = time.monotonic()
    child = Child(__name__, replies.put, {"KINETO_LOG_LEVEL": "6"})  # the profiler logs each use
    try:
        child.send(pickled((name, setup)))
        while isinstance(reply := _next(replies, began + setup.seconds), dict):
            stage["results"].append(reply)
            if replies.empty() or time.monotonic() - saved > _SAVE_EVERY_S:
                saved = time.monotonic()
                save()
        status, note = ("failed", f"its process {child.fate()}") if reply is ENDED else reply
    finally:
        child.close()
        stage["seconds"] = time.monotonic() - began
    verdicts = {result["passed"] for result in stage["results"]}
    if False in verdicts or (status == "timed out" and not verdicts):
        status = "failed"
    elif status == "passed" and (setup.machine.dry or True not in verdicts):
        status = "ran"
    stage |= {"status": status, "note": note}


def _next(replies: queue.SimpleQueue[Any], deadline: float) -> Any:
    try:
        return replies.get(timeout=max(deadline - time.monotonic(), 0))
    except queue.Empty:
        return "timed out", "it reached its time limit; run it alone with --stage"


def _serve() -> None:
    """Run one stage in the child: reply with each result, and then with a status and a note."""
    parent = Parent()
    name, setup = parent.request()
    try:
        settle_on(setup.machine)
        for result in STAGES[name].results(setup):
            parent.reply(result)
        parent.reply(("passed", ""))
    except Skipped as cause:
        parent.reply(("skipped", str(cause)))
    except Exception as error:
        parent.reply(("failed", first_line(error)))


if __name__ == "__main__":
    _serve()
