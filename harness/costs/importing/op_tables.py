"""The CSV forms: matmuls, attention, pointwise ops, collectives, expert blocks and dispatch."""

import logging
from functools import lru_cache
from itertools import chain
from typing import Any

from harness.costs.importing.expert_rows import BLOCK_SIZES, read_block, read_dispatch
from harness.costs.importing.given import Given
from harness.costs.importing.op_rows import attention_row, gemm_row, pointwise_row
from harness.costs.names import collective_name, device_name
from harness.costs.rows import BOTH, ITEM_BYTES, LATENT_WIDTHS, collective_row
from harness.costs.table import Entry
from harness.errors import suggest
from harness.measure.record import COLLECTIVES, Measurement
from harness.spec.fields import MAX_DEVICES, dtype_name
from harness.spec.keys import squeezed
from harness.tabular.figures import truth
from harness.tabular.files import Refusal, word
from harness.tabular.sheet import Cells, Sheet

log = logging.getLogger(__name__)

# The columns that each form needs, beside a device and a time.
_FORMS = {
    "gemm": ("dtype", "m", "n", "k"),
    "attention": ("dtype", "batch", "heads", "seq", "head_dim", "causal"),
    "pointwise": ("dtype", "op", "rows", "cols"),
    "collective": ("collective", "ranks", "ranks_per_node", "bytes"),
    "expert block": ("dtype", *BLOCK_SIZES),
    "dispatch": ("impl", "phase", "nodes", "tokens", "hidden", "top_k"),
}
# An attention file with none of these columns is of latent attention, whose heads are known.
_OF_HEADS = {"head_dim", "causal", "kv_heads"}
_TIMES = {"time_us": 1.0, "time_ms": 1e3, "time_s": 1e6}
_OPTIONAL = {
    "gemm": ("batch", "pass", "impl", "cast"),
    "attention": ("kv_heads", "pass", "impl"),
    "pointwise": ("pass", "impl"),
    "collective": (),
    "expert block": ("routing", "pass", "impl"),
    "dispatch": ("ranks", "dtype", "sms", "experts", "notify_us"),
}
_ORIGIN = ("source", "device", "fabric")
COLUMNS = {*_TIMES, *_ORIGIN, *chain(*_FORMS.values(), *_OPTIONAL.values())}
_WORDS = {"source", "device", "fabric", "impl", "pass", "dtype", "op", "collective", "causal"}
_WORDS |= {"cast", "routing", "phase"}
_SIZES = sorted(COLUMNS - _WORDS - {*_TIMES, "notify_us"})

_PASSES = {"fwd": "forward", "bwd": "backward", "fwd+bwd": BOTH}
_PASSES |= {"forward": "forward", "backward": "backward", "forward+backward": BOTH, BOTH: BOTH}


class OpTable:
    """A CSV of ops in one of the forms. Unless `timed`, its rows may lack a time."""

    def __init__(self, sheet: Sheet, given: Given, timed: bool = True) -> None:
        self.sheet, self.given, self.timed = sheet, given, timed
        self.time = next((name for name in _TIMES if name in sheet.columns), None)
        try:
            self.form = self._form()
        except Refusal as refusal:
            raise refusal.at(sheet.path, sheet.line) from None
        self.figures = sheet.figures(_SIZES, [*_TIMES, "notify_us"])
        self._words = _WORDS & sheet.columns.keys()
        self._software: dict[tuple[str, str], dict[str, str]] = {}

    def entries(self) -> list[Entry]:
        entries = self.sheet.read(self._entry)
        form = "attention" if self.form == "latent" else self.form
        self.sheet.warn_of_ignored(
            {self.time or "time_us", *_ORIGIN, *_FORMS[form], *_OPTIONAL[form]}
        )
        return entries

    def _form(self) -> str:
        columns = self.sheet.columns
        lacking = {
            form: [column for column in need if column not in columns]
            for form, need in _FORMS.items()
        }
        if set(lacking["attention"]) < _OF_HEADS and _OF_HEADS.isdisjoint(columns):
            lacking["attention"] = []
        form = min(lacking, key=lambda name: len(lacking[name]) / len(_FORMS[name]))
        if len(whole := [name for name in lacking if not lacking[name]]) > 1:
            if self.sheet.drop_synonyms():  # as where a model's sizes stand beside its matmuls'
                return self._form()
            cause = f"it has the columns of both {' and '.join(whole)} rows"
            raise Refusal(cause, "Keep each form in a file of its own.")
        if len(lacking[form]) >= len(_FORMS[form]) - 1:
            forms = "; ".join(f"{', '.join(need)} ({name})" for name, need in _FORMS.items())
            remedy = f"A CSV needs a header with device, time_us and one of: {forms}."
            raise Refusal("no measurements of a known form were found", remedy)
        missing = lacking[form]
        if self.timed and not self.time:
            missing.append("time_us")
        if missing:
            cause = f"the header lacks {', '.join(missing)}, which {form} rows need"
            raise Refusal(cause, "Add the column, or correct its name.")
        if "device" not in columns and not self.given.device:
            raise Refusal("the header lacks device", "Add the column, or give --device.")
        if form == "attention" and "head_dim" not in columns:
            log.info("%s has no head_dim, so it is read as latent attention.", self.sheet.path)
            return "latent"
        return form

    def _entry(self, cells: Cells) -> Entry:
        for name in self._words:
            cells[name] = word(cells[name])
        fields: dict[str, Any] = {}
        if self.time and (self.timed or cells[self.time].strip()):
            time_us = self.figures.time(self.time, cells[self.time]) * _TIMES[self.time]
            fields = {"status": "measured", "time_us": time_us}
        if not (device := device_name(cells.get("device") or self.given.device or "")):
            raise Refusal("device is empty", "Fill it in, or give --device.")
        row = self._row(cells, device, fields)
        origin = cells.get("source", ""), cells.get("fabric", "")
        if origin not in self._software:
            software = {"source": origin[0] or "csv", "fabric": origin[1]}
            self._software[origin] = {name: text for name, text in software.items() if text}
        return Entry(device, self._software[origin], row)

    def _row(self, cells: Cells, device: str, fields: dict[str, Any]) -> Measurement:
        def sizes(*names: str) -> tuple[int, ...]:
            return tuple(self.figures.size(name, cells[name]) for name in names)

        if self.form == "collective":
            ranks, per_node, size = sizes("ranks", "ranks_per_node", "bytes")
            if ranks > MAX_DEVICES:
                raise Refusal(f"ranks is {ranks:,}, over the limit of {MAX_DEVICES:,}")
            return collective_row(collective(cells["collective"]), ranks, per_node, size, **fields)
        if self.form == "dispatch":
            sent = _dtype(cells["dtype"]) if cells.get("dtype") else None
            return read_dispatch(cells, self.figures, sent, device, **fields)
        dtype, direction = _dtype(cells["dtype"]), _direction(cells.get("pass", "fwd"))
        if self.form == "expert block":
            if direction != "forward":
                raise Refusal(f"pass is {cells['pass']!r}", "Give an expert block's forward time.")
            return read_block(cells, self.figures, dtype, **fields)
        impl = cells.get("impl", "").lower()
        if self.form == "gemm":
            cells.setdefault("batch", "1")
            cast = truth("cast", cells.get("cast") or "true")
            return gemm_row(
                sizes("batch", "m", "n", "k"), dtype, direction, impl or "eager", cast, **fields
            )
        if self.form == "pointwise":
            if not (op := cells["op"].lower()):
                raise Refusal("op is empty")
            return pointwise_row(
                op, sizes("rows", "cols"), dtype, direction, impl or "eager", **fields
            )
        if self.form == "latent":
            head_dim, value_dim = LATENT_WIDTHS
            shape = (*sizes("batch", "heads", "heads", "seq"), head_dim, 1)
            return attention_row(shape, dtype, direction, impl or "sdpa", value_dim, **fields)
        cells.setdefault("kv_heads", cells["heads"])
        causal = int(truth("causal", cells["causal"]))
        shape = sizes("batch", "heads", "kv_heads", "seq", "head_dim")
        return attention_row((*shape, causal), dtype, direction, impl or "sdpa", **fields)


def collective(text: str) -> str:
    if name := collective_name(text):
        return name
    raise Refusal(f"no collective {text[:40]!r}", suggest(text, COLLECTIVES))


@lru_cache(maxsize=64)
def _dtype(cell: str) -> str:
    name = dtype_name(cell).lower()
    if squeezed(name).removeprefix("torch").startswith(("fp8", "float8")):
        return "fp8_block" if "block" in name else "fp8"
    if name not in ITEM_BYTES:
        raise Refusal(f"no dtype {cell[:40]!r}", suggest(name, ITEM_BYTES))
    return name


def _direction(cell: str) -> str:
    if direction := _PASSES.get(cell.lower().replace(" ", "")):
        return direction
    raise Refusal(f"pass is {cell[:40]!r}", "Write fwd, bwd or fwd+bwd.")
