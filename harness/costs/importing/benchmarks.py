"""pytest-benchmark's JSON: the whole rows that `pytest --harness` puts in it, or named cases."""

from typing import Any

from harness.costs.importing.documents import member, moment, versions
from harness.costs.importing.given import Given
from harness.costs.names import device_name
from harness.costs.rows import CASE, check, from_data
from harness.costs.table import Entry
from harness.measure.record import CostKey, Measurement, Shape
from harness.tabular.figures import positive
from harness.tabular.files import Refusal

_IQR_TO_DEVIATION = 1 / 1.349  # for a normal distribution


def read_json(document: dict[str, Any], given: Given) -> list[Entry]:
    taken, entries = moment("datetime", member(document, "datetime", str, "")), []
    for index, case in enumerate(member(document, "benchmarks", list)):
        try:
            extra = member(case, "extra_info", dict, {})
            from_harness = {"device", "software", "measurement"} <= extra.keys()
            entry = _harness_entry(extra) if from_harness else _named_case(document, case, given)
        except ValueError as error:
            raise Refusal(str(error)).within(f"benchmarks[{index}]") from None
        except Refusal as refusal:
            raise refusal.within(f"benchmarks[{index}]") from None
        entries.append(entry._replace(taken=taken, updated=taken))
    return entries


def _harness_entry(extra: dict[str, Any]) -> Entry:
    row = from_data(extra["measurement"])
    return Entry(member(extra, "device", str), versions(extra["software"]), row)


def _named_case(document: dict[str, Any], case: Any, given: Given) -> Entry:
    name = member(case, "fullname", str, "") or member(case, "name", str)
    median_s = positive("stats.median", member(case, "stats.median", float))
    row = Measurement(
        CostKey(name, "forward", "eager"),
        name,
        name,
        CASE,
        "",
        Shape(CASE, name, ()),
        0.0,
        0.0,
        "measured",
        time_us=median_s * 1e6,
        spread=member(case, "stats.iqr", float, 0.0) * _IQR_TO_DEVIATION / median_s,
        samples=member(case, "stats.rounds", int, 1),
    )
    check(row)
    processor = member(document, "machine_info.cpu.brand_raw", str, "")
    software = {"source": "pytest-benchmark"}
    if python := member(document, "machine_info.python_version", str, ""):
        software["python"] = python
    return Entry(device_name(given.device or f"cpu {processor}"), software, row)
