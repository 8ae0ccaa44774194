"""The rows that one side of a comparison names: a file, a tag, a device or a selector."""

import os
from collections.abc import Iterable
from pathlib import Path

from harness.costs.importing import Given, read_files
from harness.costs.names import device_name
from harness.costs.table import CostTable, Entry, MeasurementSet, set_key
from harness.errors import InputError, suggest


def select(table: CostTable, text: str, given: Given) -> list[Entry]:
    """The rows that `text` names: a file, a tag, a device or a selector.

    A selector is KEY=VALUE terms with commas between, after `FILE:` to look in a file.
    """
    if os.path.exists(text) and not os.path.isdir(text):
        if os.sep not in text and any(stored_set.tag == text for stored_set in table.sets()):
            raise InputError(f"{text!r} is both a file and a tag.\n  Write ./{text} or tag={text}.")
        return _newest(read_files([Path(text)], given))
    file, _, rest = text.rpartition(":")
    if "=" in rest and os.path.isfile(file):
        return _newest(_matching(read_files([Path(file)], given), _terms(rest), text))
    terms = _named(text, table.sets())
    return _newest(_matching(table.entries(terms.get("device"), terms.get("tag")), terms, text))


def origin(entry: Entry) -> tuple[str, str, str]:
    """The device, source and fabric, which tell apart sets that do not supersede each other."""
    return entry.device, entry.software.get("source", ""), entry.software.get("fabric", "")


def _named(text: str, sets: list[MeasurementSet]) -> dict[str, str]:
    tags, devices = (
        {stored_set.tag for stored_set in sets} - {""},
        {stored_set.device for stored_set in sets},
    )
    if text in tags:
        return {"tag": text}
    if "=" in text:
        return _terms(text)
    if text in devices or device_name(text) in devices:
        return {"device": text}
    near = suggest(text, [*sorted(tags), *sorted(devices)]) if sets else "The table is empty."
    raise InputError(
        f"no file, tag or device {text!r}.\n  {near} A selector looks like torch=2.13,impl=eager."
    )


def _terms(text: str) -> dict[str, str]:
    parts = [term.partition("=") for term in text.split(",")]
    terms = {key.strip(): value.strip() for key, equals, value in parts if equals}
    if len(terms) < len(parts):
        raise InputError(f"{text!r} is not a selector.\n  Write KEY=VALUE,… with each key once.")
    return terms


def _matching(entries: list[Entry], terms: dict[str, str], text: str) -> list[Entry]:
    if not entries:
        raise InputError(f"{text}: the table has no such rows.\n  See `harness costs list`.")
    for key, wanted in terms.items():
        facts = [_facts(entry) for entry in entries]
        if not (values := {fact[key] for fact in facts if key in fact}):
            keys = sorted({name for fact in facts for name in fact})
            raise InputError(f"{text}: no row has a {key!r}.\n  {suggest(key, keys)}")
        if not (matches := _matching_values(key, wanted, values)):
            known = ", ".join(map(repr, sorted(values)[:24]))
            raise InputError(f"{text}: no row has {key} {wanted!r}.\n  Those there have {known}.")
        entries = [
            entry for entry, fact in zip(entries, facts, strict=True) if fact.get(key) in matches
        ]
    return entries


def _facts(entry: Entry) -> dict[str, str]:
    row = entry.row
    of_row = {"impl": row.key.impl, "kind": row.shape.kind, "op": row.op, "dtype": row.dtype}
    return {**entry.software, **of_row, "device": entry.device, "tag": entry.tag}


def _matching_values(key: str, wanted: str, values: Iterable[str]) -> set[str]:
    if key == "device":
        return {value for value in values if device_name(value) == device_name(wanted)}
    if key in ("tag", "op", "source", "fabric"):
        return {value for value in values if value == wanted}
    # A version's first parts name it: 2.13 is 2.13.0+cu130, and 2.1 is not.
    starts = tuple(f"{wanted.lower()}{mark}" for mark in ".+")
    return {value for value in values if f"{value.lower()}.".startswith(starts)}


def _newest(entries: list[Entry]) -> list[Entry]:
    """The entries of the newest set, for each origin and kind.

    A tag that outlived an upgrade has two sets, and the older must not fill the newer's gaps.
    """
    newest: dict[object, tuple[str, object]] = {}
    for entry in entries:
        group, rank = (origin(entry), entry.row.shape.kind), (entry.updated, set_key(entry))
        newest[group] = max(newest.get(group, rank), rank)
    return [
        entry
        for entry in entries
        if newest[origin(entry), entry.row.shape.kind][1] == set_key(entry)
    ]
