"""Tell a file's form from its content, read it, and apply the command line's options to it."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.costs import export
from harness.costs.device import shipped
from harness.costs.importing import benchmarks, documents, exports, nccl, op_tables
from harness.costs.importing.given import Given
from harness.costs.importing.repeats import merge_repeats
from harness.costs.names import collective_name, device_name
from harness.costs.table import Entry
from harness.errors import InputError, suggest
from harness.measure.record import COLLECTIVES
from harness.tabular.files import Refusal, decoded, read_bytes, without_gc
from harness.tabular.saved import SavedFile
from harness.tabular.sheet import Sheet
from harness.traces.kineto import is_trace

log = logging.getLogger(__name__)


def read_files(paths: Iterable[Path], given: Given) -> list[Entry]:
    """The entries of all the files, in their order, with the repeats of a key merged."""
    _check(given)
    entries = []
    with without_gc():
        for path in {os.path.realpath(path): path for path in paths}.values():
            with _refusals(path):
                entries += _with_options(_read(path, given), given)
        merged = merge_repeats(entries)
    if repeats := len(entries) - len(merged):  # which a misspelt column also causes
        log.info("%s of the rows repeat another's op, and are merged with it.", f"{repeats:,}")
    return merged


def read_queries(path: Path, given: Given) -> list[Entry]:
    """Every row of a CSV of ops, with or without its time."""
    _check(given)
    with without_gc(), _refusals(path):
        sheet = Sheet(path, decoded(read_bytes(path)), op_tables.COLUMNS)
        return _non_empty(op_tables.OpTable(sheet, given, timed=False).entries())


def _read(path: Path, given: Given) -> list[Entry]:
    if exports.is_table(path):
        return exports.read_table(path)
    file = _large_or_packed(path) or SavedFile(path, read_bytes(path))
    if is_trace(file):
        from harness.costs.importing import traces  # whose rules for ops import this package

        return traces.read_entries(file, given)
    if not (text := decoded(file.data)).strip():
        return []
    if re.match(r"\s*(\{|\[\s*[\]{])", text):
        document = documents.parse(path, text)
        for key, reader in (("benchmarks", benchmarks), ("results", nccl)):
            if isinstance(document, dict) and key in document:
                return reader.read_json(document, given)
        remedy = "To move a table, write it with `harness costs export`."
        raise Refusal(
            "this JSON is neither pytest-benchmark's nor nccl-tests', nor a profiler trace", remedy
        )
    if exports.is_export(sheet := Sheet(path, text, export.COLUMNS)):
        return exports.read_csv(sheet)
    if nccl.is_log(text):
        return nccl.read_log(path, text, given)
    return op_tables.OpTable(Sheet(path, text, op_tables.COLUMNS), given).entries()


def _large_or_packed(path: Path) -> SavedFile | None:
    """A trace, which may be gzipped, and larger than other files. None for any other file."""
    with suppress(OSError):
        if path.is_file():  # a look would use up a pipe
            with path.open("rb") as file:
                head = file.read(2**22)
            if head.startswith(b"\x1f\x8b") or is_trace(SavedFile(path, head)):
                whole = SavedFile.read(path)
                return whole if is_trace(whole) else None
    return None


def _with_options(entries: list[Entry], given: Given) -> list[Entry]:
    entries = _non_empty(entries)
    if given.device:
        entries = _of_device(entries, device_name(given.device))
    if given.tag:
        if len(tags := {entry.tag for entry in entries}) > 1:
            cause = f"--tag would mix its sets, which have the tags {sorted(tags)}"
            raise Refusal(cause, "Leave --tag out, or export one tag first.")
        entries = [entry._replace(tag=given.tag) for entry in entries]
    if given.fabric:
        entries = [
            entry._replace(software={**entry.software, "fabric": given.fabric})
            if entry.row.shape.kind in ("collective", "dispatch")
            else entry
            for entry in entries
        ]
    return entries


def _of_device(entries: list[Entry], device: str) -> list[Entry]:
    """Pick one of the file's devices, or rename its only one, unless it is surely another."""
    if picked := [entry for entry in entries if device_name(entry.device) == device]:
        return picked
    named = {entry.device for entry in entries}
    if len(named) > 1 or {device, *named} <= shipped().keys():
        cause = f"--device is {device}, and its times are of {', '.join(sorted(named)[:12])}"
        raise Refusal(cause, "Leave --device out, or name one of those.")
    return [entry._replace(device=device) for entry in entries]


def _non_empty(entries: list[Entry]) -> list[Entry]:
    if not entries:
        raise Refusal("it holds no rows", "Check that it is the right file, and whole.")
    return entries


def _check(given: Given) -> None:
    for name, value in given._asdict().items():
        if value is not None and not (device_name(value) if name == "device" else value.strip()):
            raise InputError(f"--{name} is {value!r}, which names nothing.\n  Give a name.")
    if given.collective and not collective_name(given.collective):
        remedy = suggest(given.collective, COLLECTIVES)
        raise InputError(f"--collective: no collective {given.collective!r}.\n  {remedy}")


@contextmanager
def _refusals(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refusal.at(path) from None
