"""Read a log of Megatron-LM or Megatron-DeepSpeed: its arguments, its iterations, or both."""

import re
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from harness.costs.device import shipped
from harness.costs.names import device_name
from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.trainers.megatron.arguments import Arguments, Given, from_attributes
from harness.trainers.megatron.flags import FLAGS
from harness.trainers.megatron.stated import stated, tables_of
from harness.trainers.reading import Observed, Reading

_KIND = "a Megatron log"
_START, _END, _TIME = "- arguments -", "- end of arguments -", "elapsed time per iteration"
_WIDTH = 48  # of an argument's name with its dots
_NUMBER = r"\d{1,12}(?:\.\d+)?"
# Another rank's text may follow a value on its line, with no space between.
_ARGUMENT = re.compile(
    r"(?<!\w)(\w+) \.+ (True|False|None|-?[\d.]+(?:e[-+]?\d+)?"
    r"|\[[^]]*\](?!:)|\([^)]*\)(?=\s|$)|[^\s[]*)"
)
_ITERATION = re.compile(
    rf"iteration +(\d{{1,12}})/ *\d+ \|.*?{_TIME} \(ms\): ({_NUMBER})[/ ]"
    r"(?=(.{0,2000}))"
)
_BATCH = re.compile(r"global batch size: +(\d{1,12}) \|")
_SKIPPED = re.compile(r"skipped iterations: +(\d+)")
_MEMORY = re.compile(
    rf"(?:\[Rank (\d+)\] )?\(after \d+ iterations\) memory \(MB\).*?max allocated: ({_NUMBER}) \|"
)


class _Dump(NamedTuple):
    offset: int
    given: dict[str, Given]


def read_log(file: SavedFile) -> Reading | None:
    dumps = _dumps(file)
    readings = [_stated(file, dump) for dump in dumps]
    # A file that several runs were appended to is read from the last change of arguments.
    changed = [n for n in range(1, len(dumps)) if readings[n].tables != readings[n - 1].tables]
    start = dumps[changed[-1]].offset if changed else 0
    times, batch = _iterations(file, start)
    peaks = {found[1]: float(found[2]) for found in file.matches("memory (MB)", _MEMORY, start)}
    if not (dumps or times or peaks or batch):
        return None
    reading = readings[-1] if readings else Reading(_KIND, {"train": {"framework": "megatron"}})
    notes = ["The log holds runs with different arguments. The last is read."] if changed else []
    if batch and batch != (given := reading.tables["train"].get("global_batch", batch)):
        notes.append(f"The last iterations have a global batch of {batch}, not {given}.")
    if batch and not times:
        notes.append("The log has no iteration after the first, which includes the warm-up.")
    observed = Observed(
        step_s=median(times) / 1000 if times else None,
        peak_gib=max(peaks.values()) / 1024 if peaks else None,
        peak_kind="allocated" if peaks else None,
        params=_params(file, start, reading.tables.get("plan", {})),
    )
    tables = tables_of({"train.global_batch": batch} | _mesh(file, reading.devices))
    tables = reading.tables | {name: reading.tables.get(name, {}) | tables[name] for name in tables}
    return replace(reading, tables=tables, observed=observed, notes=(*notes, *reading.notes))


def logged_device(file: SavedFile) -> str | None:
    """The GPU, if the job ran `nvidia-smi -L` and found only one kind that harness has."""
    listed = file.matches(" (UUID: GPU-", re.compile(r"GPU \d+: (.+?) \(UUID"))
    names = {device_name(found[1]) for found in listed}
    return names.pop() if len(names) == 1 and names <= shipped().keys() else None


def _dumps(file: SavedFile) -> list[_Dump]:
    """Each table of arguments. The tables of ranks that print at once count as one."""
    starts, ends = [at for at, _ in file.spans(_START)], [at for _, at in file.spans(_END)]
    spans: list[tuple[int, int]] = []
    first, depth = 0, 0
    for offset, step in sorted([(at, 1) for at in starts] + [(at, -1) for at in ends]):
        first = offset if step > 0 and not depth else first
        if step < 0 and depth:
            spans = [span for span in spans if span[0] != first] + [(first, offset)]
        depth = max(depth + step, 0)
    if not spans and _has_arguments(file):
        cause = f"the log {'ends' if starts else 'begins'} within Megatron's arguments"
        remedy = "Give the whole log, or the launch script."
        raise Refusal(cause, remedy).at(file.path, file.line_at(starts[0]) if starts else None)
    dumps, line, before = [], 0, 0
    for first, end in spans:
        line, before = line + file.line_at(first, before) - 1, first
        attributes = [
            (name, Given(value, line + number))
            for number, text in file.part(first, end).log_lines()
            for name, value in _ARGUMENT.findall(text)
        ]
        given = from_attributes(attributes)
        if "--no-accumulate-allreduce-grads-in-fp32" in given:  # which --bf16 would have set
            given["--grad-reduce-in-bf16"] = Given()
        if {"--num-layers", "--encoder-num-layers", "--hidden-size"} & given.keys():
            dumps.append(_Dump(first, given))
    return dumps


def _has_arguments(file: SavedFile) -> bool:
    """Other programs' tables have dots too, but in other widths."""
    rows = file.matches(" .....", re.compile(r"  (\w+) (\.+) "))
    return any(len(row[1] + row[2]) == _WIDTH for row in rows)


def _stated(file: SavedFile, dump: _Dump) -> Reading:
    given, vocab = dump.given, re.compile(r"dummy tokens \(new size: (\d+)\)")
    if padded := next(file.matches("padded vocab (size", vocab, dump.offset), None):
        given = {"--padded-vocab-size": Given(padded[1])} | given
    ranks = given.get("--world-size", Given()).text
    devices = int(ranks) if re.fullmatch(r"[1-9]\d{0,8}", ranks) else None
    return stated(_KIND, Arguments(file.path, given, FLAGS, devices), {}, is_typed=False)


def _iterations(file: SavedFile, start: int) -> tuple[list[float], int | None]:
    """The times at the last global batch, in ms, without the first or any that skipped a step."""
    logged: dict[int, tuple[float, int | None]] = {}
    for found in file.matches(_TIME, _ITERATION, start):
        batch, skipped = _BATCH.search(found[3]), _SKIPPED.search(found[3])
        time = 0.0 if skipped and skipped[1] != "0" else float(found[2])
        logged.setdefault(int(found[1]), (time, int(batch[1]) if batch else None))
    steps = [logged[iteration] for iteration in sorted(logged)]
    last = next((batch for _, batch in reversed(steps) if batch), None)
    return [time for time, batch in steps[1:] if time and batch in (last, None)], last


def _params(file: SavedFile, start: int, plan: dict[str, Any]) -> int | None:
    """Only where one rank has them all, since shards repeat some."""
    if not plan or plan.get("zero", 0) > 1 or any(plan.get(n, 1) > 1 for n in ("tp", "pp", "ep")):
        return None
    counted = re.compile(r"parallel rank \(0(?:, 0)+\): (\d{1,18})")
    found = next(file.matches("number of parameters on", counted, start), None)
    return int(found[1]) if found else None


def _mesh(file: SavedFile, devices: int | None) -> dict[str, Any]:
    """DeepSpeed's launcher logs the nodes."""
    launched = re.compile(r"nnodes=(\d{1,9}), num_local_procs=(\d{1,9})")
    found = next(file.matches("num_local_procs=", launched), None)
    mesh: dict[str, Any] = {"mesh.device": logged_device(file)}
    if found and devices in (None, int(found[1]) * int(found[2])):
        mesh |= {"mesh.nodes": int(found[1]), "mesh.devices_per_node": int(found[2])}
    return mesh
