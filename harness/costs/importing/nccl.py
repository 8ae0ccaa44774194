"""What nccl-tests prints, and the JSON that its -J writes. Times are the out-of-place ones."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness.costs.importing.documents import member
from harness.costs.importing.given import Given
from harness.costs.importing.op_tables import collective
from harness.costs.names import collective_name, device_name
from harness.costs.rows import collective_row
from harness.costs.table import Entry
from harness.measure.record import COLLECTIVES
from harness.tabular.figures import Figures, positive
from harness.tabular.files import MAX_ROWS, Refusal, too_many_rows, uncoloured

_MARKER = re.compile(r"#\s{1,40}(size\s+count\s|nThread\s)")
_LAUNCHER = re.compile(r"^(\s*\d+:|\[\d+,\d+\]<stdout>:)")  # srun --label, mpirun --tag-output
_RANK = re.compile(
    r"#\s*Rank\s+(?P<rank>\d+)\s+(Group\s+(?P<group>\d+)\s+)?Pid\s+\d+\s+on\s+(?P<host>\S+)"
    r"\s+device\s+\d+\s+\[[^\]]*\](?P<gpu>.*)"
)
_STARTING = re.compile(r"#\s*Collective test starting:\s*(\S+)")
_VERSION = re.compile(r"nccl-library=(\d{4,6})|NCCL version (\d+\.\d+\.\d+)")
# A size too small to share among the ranks prints as 0, and is no row.
_ROW = re.compile(r"(?!#|0\s)\S+\s+\d+\s+(u?int|float|half|double|bfloat|f8|fp8|char)")
_FIGURES = Figures(".")


class _Rank(NamedTuple):
    group: str
    host: str
    gpu: str


@dataclass
class _Test:
    """One run of one program, such as all_reduce_perf."""

    given: Given
    program: str = ""
    version: str = ""
    ranks: dict[str, _Rank] = field(default_factory=dict)
    header: list[str] = field(default_factory=list)

    def entry(self, size: int, time_us: float, bus_share: float | None = None) -> Entry:
        """One result of the test as an entry. `bus_share` is its busbw over its algbw."""
        if not (program := self.program or self.given.collective):
            remedy = f"Give --collective, with one of {', '.join(COLLECTIVES)}."
            raise Refusal("this test does not name its collective", remedy)
        if not self.ranks:
            raise Refusal("the test's ranks are not listed", "Import the whole output.")
        # A split test runs several groups side by side, all alike.
        first = next(iter(self.ranks.values()))
        hosts = Counter(rank.host for rank in self.ranks.values() if rank.group == first.group)
        kind, ranks = collective(program), hosts.total()
        if bus_share and kind in COLLECTIVES and abs(bus_share - _bus_share(kind, ranks)) > 0.03:
            cause = f"its bandwidths are not those of {kind} on {ranks} ranks"
            raise Refusal(cause, "Check --collective, and that no Rank line is lost.")
        if not (device := device_name(first.gpu.strip() or self.given.device or "")):
            raise Refusal("the test does not name its GPU", "Give --device.")
        software = {"source": "nccl-tests"} | ({"nccl": self.version} if self.version else {})
        row = collective_row(kind, ranks, max(hosts.values()), size, time_us=time_us)
        return Entry(device, software, row)


def is_log(text: str) -> bool:
    return bool(_MARKER.search(text))


def read_log(path: Path, text: str, given: Given) -> list[Entry]:
    if text.count("\n") > MAX_ROWS:
        raise too_many_rows()
    test, version, entries = _Test(given), "", []
    for number, printed in enumerate(re.split(r"\r\n?|\n", uncoloured(text)), 1):
        line = _LAUNCHER.sub("", printed[:1000]).strip()
        rank, starting = _RANK.match(line), _STARTING.match(line)
        if starting or (rank and test.header):
            test = _Test(given, starting[1] if starting else "")
        if rank:
            test.ranks[rank["rank"]] = _Rank(rank["group"], rank["host"], rank["gpu"])
        elif stated := _VERSION.search(line):
            version = stated[2] or _version(int(stated[1]))
        elif (words := line.removeprefix("#").split())[:2] == ["size", "count"]:
            test.header = words
        elif _ROW.match(line):
            test.version = version
            try:
                entries.append(_log_entry(test, words))
            except Refusal as refusal:
                raise refusal.at(path, number) from None
    return entries


def read_json(document: dict[str, Any], given: Given) -> list[Entry]:
    words = [Path(str(word)).name for word in member(document, "args", list, [])]
    test = _Test(given, next((word for word in words[:1] if collective_name(word)), ""))
    if code := member(document, "nccl_version", int, 0):
        test.version = _version(code)
    for index, rank in enumerate(member(document, "config.devices", list)):
        group, host = member(rank, "group", int, 0), member(rank, "hostname", str)
        test.ranks[str(index)] = _Rank(str(group), host, member(rank, "device_info", str, ""))
    entries = []
    for index, result in enumerate(member(document, "results", list)):
        try:
            if size := member(result, "size", int):
                place = "out_of_place" if result.get("out_of_place") else "in_place"
                _check_no_wrong_values(member(result, f"{place}.nwrong", float, 0.0))
                time_us = positive("time", member(result, f"{place}.time", float))
                entries.append(test.entry(_FIGURES.size("size", str(size)), time_us))
        except Refusal as refusal:
            raise refusal.within(f"results[{index}]") from None
    return entries


def _log_entry(test: _Test, words: list[str]) -> Entry:
    if "time" not in test.header:
        remedy = "Import the whole log, of a run without --report_cputime."
        raise Refusal("no header above this row has a time column", remedy)
    if test.header[3:4] == ["redop"] and "".join(words[3:4])[:1] in "-0123456789":
        words.insert(3, "none")  # some versions leave it blank
    if len(words) < len(test.header) or "NCCL" in words:
        remedy = "Remove the row, or run the test again with NCCL_DEBUG_FILE set."
        raise Refusal("the row is cut short, or broken by other output", remedy)
    cells = dict(reversed(list(zip(test.header, words, strict=False))))  # the first of each name
    if cells.get("#wrong", "N/A") != "N/A":
        _check_no_wrong_values(float(_FIGURES.plain("#wrong", cells["#wrong"])))
    size, time_us = _FIGURES.size("size", cells["size"]), _FIGURES.time("time", cells["time"])
    algbw, busbw = (
        float(_FIGURES.plain(name, cells.get(name, "0"))) for name in ("algbw", "busbw")
    )
    if not 1 <= algbw < 1e9:  # GB/s, printed with two decimals
        return test.entry(size, time_us)
    if "e" in cells["time"]:  # 1.2e+07 has fewer digits than the bandwidth
        time_us = size / algbw / 1e3
    return test.entry(size, time_us, busbw / algbw)


def _check_no_wrong_values(wrong: float) -> None:
    if wrong > 0:
        raise Refusal("the collective gave wrong values", "Mend the cluster, and test again.")


def _bus_share(kind: str, ranks: int) -> float:
    return 1 if kind == "send_recv" else (2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks


def _version(code: int) -> str:
    """NCCL's version code as text: 22902 is 2.29.2. Before 2.9 the minor version had one digit."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"
