"""Lists in a `[mesh]` table, which stand for every combination, and its prices by device."""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from math import prod
from typing import Any

from pydantic import ValidationError

from harness.errors import suggest
from harness.spec.devices import datasheets, plain_name, shipped_names
from harness.spec.explain import explain
from harness.spec.fields import whole
from harness.spec.schema import MeshOrigin, MeshSpec
from harness.spec.source import Key, Problem

LISTED_KEYS = ("device", "nodes", "devices_per_node")
PRICE = "usd_per_device_hour"


def needs_expanding(table: Any) -> bool:
    """Whether this `[mesh]` table has a list of values, or prices by device."""
    return isinstance(table, dict) and (
        bool(_lists(table)) or isinstance(table.get(PRICE), dict | list)
    )


def mesh_count(table: Any) -> int:
    return prod(map(len, _lists(table).values())) if needs_expanding(table) else 1


def combinations(
    table: Any, place: Key, declared: Collection[str]
) -> Iterator[tuple[Any, MeshOrigin]]:
    """A table of single values for each combination. `declared` names the spec's own devices."""
    if not needs_expanding(table):
        yield table, MeshOrigin(place)
        return
    lists, prices = _lists(table), table.get(PRICE)
    for indices in product(*lists.values()):
        items: dict[str, int | str] = dict(zip(lists, indices, strict=True))
        mesh = table | {key: table[key][index] for key, index in items.items()}
        if isinstance(prices, dict):
            del mesh[PRICE]
            device = _device(str(mesh.get("device", "local")), declared)
            for name, price in prices.items():
                if device and _device(name, declared) == device:
                    mesh[PRICE], items[PRICE] = price, name
        yield mesh, MeshOrigin(place, items)


def combination_name(mesh: MeshSpec, origin: MeshOrigin) -> str:
    """The table's name, the device if it is one of a list, and the size, as in `h100-2x8`."""
    nodes = mesh.nodes or -(-mesh.devices // mesh.node_size)
    device = mesh.device if "device" in origin.items else None
    return "-".join(filter(None, (mesh.name, device, f"{nodes}x{mesh.devices // nodes}")))


def list_problems(table: Any, place: Key, declared: Collection[str]) -> Iterator[Problem]:
    if not isinstance(table, dict):
        return
    for key, indices in _lists(table).items():
        if not indices:
            yield Problem((*place, key), "it is empty.", "Fill it in, or remove the key.")
    if isinstance(prices := table.get(PRICE), list):
        remedy = "Write one price, or a table by device, like { h100 = 2.5, a100 = 1.5 }."
        yield Problem((*place, PRICE), "prices cannot be a list.", remedy)
    priced: dict[str, str] = {}
    for name, price in prices.items() if isinstance(prices, dict) else ():
        try:  # even of a device that no mesh has
            MeshSpec.model_validate({PRICE: price})
        except ValidationError as error:
            yield explain(error, MeshSpec)[0]._replace(key=(*place, PRICE, name))
        if not (device := _device(name, declared)):
            remedy = f"{suggest(name, [*datasheets(), *declared])} The keys are devices' names."
            yield Problem((*place, PRICE, name), f"no device {name[:100]!r}.", remedy)
        elif priced.setdefault(device, name) != name:
            cause = f"{priced[device]!r} is the same device."
            yield Problem((*place, PRICE, name), cause, "Give it one price.")


def _lists(table: Mapping[str, Any]) -> dict[str, list[int]]:
    """For each key that holds a list, the index of the first of each distinct value."""
    lists = {}
    for key in LISTED_KEYS:
        if isinstance(values := table.get(key), list):
            first: dict[str, int] = {}
            for index, value in enumerate(values):
                first.setdefault(repr(whole(value)), index)
            lists[key] = list(first.values())
    return lists


def _device(name: str, declared: Collection[str]) -> str | None:
    """The device that a name stands for, so that a price for "H100" is one for "h100-sxm"."""
    plain = plain_name(name)
    if plain == "local" or plain in map(plain_name, declared):
        return f"own {plain}"
    return shipped_names().get(plain)
