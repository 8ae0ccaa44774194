"""What nccl-tests prints, and the JSON that its -J writes. Times are the out-of-place ones."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from harness.costs.importing.documents import member
from harness.costs.importing.given import Given
from harness.costs.importing.op_tables import collective
from harness.costs.names import collective_name, device_name
from harness.costs.rows import collective_row
from harness.costs.table import Entry
from harness.measure.record import COLLECTIVES
from harness.spec.fields import MAX_DEVICES
from harness.tabular.figures import Figures, positive
from harness.tabular.files import MAX_ROWS, Refusal, too_many_rows, uncoloured

log = logging.getLogger(__name__)

_MARKER = re.compile(r"#\s{1,40}(size\s+count\s|nThread\s)")
# Open MPI and MPICH label each piece that is flushed, so a label can stand within a row. Any other
# prefix needs no rule, since the patterns below are searched for.
_MPI_LABEL = re.compile(r"\[[^\[\]\s]*\]<stdout>:|\[\d+\] ")
_HEADER = re.compile(r"(?<![^\s#])size\s+count\s.*")
_PROCESS = re.compile(r"#\s*nThread\s+(\d{1,6})\s+nGpus\s+(\d{1,6})")
_RANK = re.compile(
    r"#\s*Rank\s+(?P<rank>\d+)\s+(Group\s+(?P<group>\d+)\s+)?Pid\s+\d+\s+on\s+(?P<host>\S+)"
    r"\s+device\s+\d+\s+\[[^\]]*\](?P<gpu>.*)"
)
_STARTING = re.compile(r"#\s*Collective test starting:\s*(\S+)")
_VERSION = re.compile(r"nccl-library=(\d{4,6})|NCCL version (\d+\.\d+\.\d+)")
# A size too small to share among the ranks prints as 0, and is no row.
_ROW = re.compile(
    r"(?<![^\s:\]>|])(?!0\s)-?\d[^\s:]*\s+\d+\s+(u?int\d*|b?float\w*|half|double|fp?8\w*|char)\b.*"
)
_FIGURES = Figures(".")
_WHOLE_OUTPUT = "Import the whole output, or write the lost line in again."


class _Rank(NamedTuple):
    group: str
    host: str
    gpu: str


class _BusShare(NamedTuple):
    """A result's busbw over its algbw, which depends only on the collective and its ranks."""

    value: float
    error: float  # from the rounding of the two figures

    @classmethod
    def of(cls, algbw: float, busbw: float, last_digit: float = 0.01) -> "_BusShare | None":
        return cls(busbw / algbw, 3 * last_digit / algbw) if 1 <= algbw < 1e9 and busbw else None

    def suits(self, kind: str, ranks: int) -> bool:
        passes = 2 if kind == "all_reduce" else 1
        expected = 1 if kind == "send_recv" else passes * (ranks - 1) / ranks
        return abs(self.value - expected) <= self.error


@dataclass
class _Test:
    """One run of one program, such as all_reduce_perf."""

    given: Given
    program: str = ""
    version: str = ""
    ranks: dict[int, _Rank] = field(default_factory=dict)
    ranks_per_process: int = 1
    header: list[str] = field(default_factory=list)
    may_lack_a_rank: bool | None = None  # None until a result has been read

    @cached_property
    def hosts(self) -> list[int]:
        """The ranks on each host. A split test runs several groups side by side, all alike."""
        if not (count := len(self.ranks)):
            raise Refusal("the test's ranks are not listed", "Import the whole output.")
        if max(self.ranks) >= count or count % self.ranks_per_process:
            lost = min(set(range(count + 1)) - self.ranks.keys())
            raise Refusal(f"the test's Rank lines lack rank {lost}", _WHOLE_OUTPUT)
        group = self.ranks[0].group
        return [*Counter(rank.host for rank in self.ranks.values() if rank.group == group).values()]

    def entry(self, size: int, time_us: float, share: _BusShare | None) -> Entry:
        """One result of the test as an entry."""
        if not (program := self.program or self.given.collective):
            remedy = f"Give --collective, with one of {', '.join(COLLECTIVES)}."
            raise Refusal("this test does not name its collective", remedy)
        kind, ranks, per_node = collective(program), sum(self.hosts), max(self.hosts)
        share = share if kind in COLLECTIVES else None
        if share and not share.suits(kind, ranks):
            cause = f"its bandwidths are not those of {kind} on {ranks} ranks"
            raise Refusal(cause, "Check --collective, and that no Rank line is lost.")
        if self.may_lack_a_rank is not False:
            one_more_suits = not share or share.suits(kind, ranks + 1)
            self.may_lack_a_rank = self.hosts[-1] < per_node and one_more_suits
        if not (device := device_name(self.ranks[0].gpu.strip() or self.given.device or "")):
            raise Refusal("the test does not name its GPU", "Give --device.")
        software = {"source": "nccl-tests"} | ({"nccl": self.version} if self.version else {})
        return Entry(device, software, collective_row(kind, ranks, per_node, size, time_us=time_us))


def is_log(text: str) -> bool:
    return bool(_MARKER.search(text))


def read_log(path: Path, text: str, given: Given) -> list[Entry]:
    if text.count("\n") > MAX_ROWS:
        raise too_many_rows()
    tests, version, per_process, entries = [test := _Test(given)], "", 1, []
    for number, printed in enumerate(re.split(r"\r\n?|\n", uncoloured(text)), 1):
        line = _MPI_LABEL.sub(" ", printed[:1000])
        rank, starting = _RANK.search(line), _STARTING.search(line)
        if starting or (rank and test.header):
            tests.append(test := _Test(given, starting[1] if starting else ""))
        if rank:
            test.ranks[int(rank["rank"])] = _Rank(rank["group"], rank["host"], rank["gpu"])
        elif process := _PROCESS.search(line):
            per_process = max(int(process[1]) * int(process[2]), 1)
        elif stated := _VERSION.search(line):
            version = stated[2] or _version(int(stated[1]))
        elif header := _HEADER.search(line):
            test.header = header[0].split()
        elif (row := _ROW.search(line)) and not line[: row.start()].rstrip().endswith("#"):
            test.version, test.ranks_per_process = version, per_process
            try:
                entries.append(_log_entry(test, row[0].split()))
            except Refusal as refusal:
                raise refusal.at(path, number) from None
    for ranks in sorted({sum(test.hosts) for test in tests if test.may_lack_a_rank}):
        log.warning(
            "warning: %s: a test is read as one of %d ranks, with fewer on its last host than on "
            "another. Its bandwidths cannot confirm that.\n  Check that no Rank line is lost.",
            *(path, ranks),
        )
    return entries


def read_json(document: dict[str, Any], given: Given) -> list[Entry]:
    words = [Path(str(word)).name for word in member(document, "args", list, [])]
    test = _Test(given, next((word for word in words[:1] if collective_name(word)), ""))
    if code := member(document, "nccl_version", int, 0):
        test.version = _version(code)
    test.ranks = dict(enumerate(_json_ranks(document)))
    entries = []
    for index, result in enumerate(member(document, "results", list)):
        try:
            if size := member(result, "size", int):
                place = "out_of_place" if result.get("out_of_place") else "in_place"
                wrong, algbw, busbw = (
                    member(result, f"{place}.{key}", float, 0.0)
                    for key in ("nwrong", "alg_bw", "bus_bw")
                )
                _check_no_wrong_values(wrong)
                time_us = positive("time", member(result, f"{place}.time", float))
                size = _FIGURES.size("size", str(size))
                entries.append(test.entry(size, time_us, _BusShare.of(algbw, busbw)))
        except Refusal as refusal:
            raise refusal.within(f"results[{index}]") from None
    return entries


def _json_ranks(document: dict[str, Any]) -> list[_Rank]:
    """`config.devices` has an entry for each process, which drives `nthreads` × `ngpus` GPUs."""
    processes = member(document, "config.devices", list)
    threads, gpus = (member(document, f"config.{key}", int, 1) for key in ("nthreads", "ngpus"))
    if min(threads, gpus) < 1 or len(processes) * threads * gpus > MAX_DEVICES:
        cause = f"config.nthreads and config.ngpus do not give 1 to {MAX_DEVICES:,} ranks"
        raise Refusal(cause, "Import the file as its tool wrote it.")
    ranks = []
    for process in processes:
        group, host = member(process, "group", int, 0), member(process, "hostname", str)
        ranks += [_Rank(str(group), host, member(process, "device_info", str, ""))] * threads * gpus
    return ranks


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
    figures = [_FIGURES.plain(name, cells.get(name, "0")) for name in ("algbw", "busbw")]
    algbw, busbw = map(float, figures)  # GB/s
    if "e" in cells["time"] and 1 <= algbw < 1e9:  # 1.2e+07 has fewer digits than the bandwidth
        time_us = size / algbw / 1e3
    decimals = min(len(figure.partition(".")[2]) for figure in figures)
    return test.entry(size, time_us, _BusShare.of(algbw, busbw, 10.0**-decimals))


def _check_no_wrong_values(wrong: float) -> None:
    if wrong > 0:
        raise Refusal("the collective gave wrong values", "Mend the cluster, and test again.")


def _version(code: int) -> str:
    """NCCL's version code as text: 22902 is 2.29.2. Before 2.9 the minor version had one digit."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"
