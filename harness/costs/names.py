"""Canonical names of devices and collectives, which files and options spell in many ways."""

import re
from functools import lru_cache

from harness.costs.device import device_of, shipped
from harness.measure.record import COLLECTIVES, Machine
from harness.spec.devices import plain_name
from harness.spec.keys import squeezed

# nccl-tests also times these. They can be listed and compared, though no plan asks for them.
_OTHER_COLLECTIVES = ("broadcast", "reduce", "gather", "scatter", "hypercube")


@lru_cache(maxsize=1024)
def device_name(text: str) -> str:
    """The shipped name for an alias or a driver's name, else the name it would be filed under."""
    for device in shipped().values():
        if squeezed(text) in map(squeezed, (device.name, *device.aliases, *device.driver_names)):
            return device.name
    return device_of(Machine(text, "cuda", 0, {})).name


@lru_cache(maxsize=1024)
def stored_names(text: str) -> frozenset[str]:
    """The names under which a table may hold a device's rows.

    A release that did not ship the device filed them under its driver's name.
    """
    device = shipped().get(name := device_name(text))
    return frozenset((text, name, *map(plain_name, device.driver_names if device else ())))


@lru_cache(maxsize=1024)
def collective_name(text: str) -> str | None:
    """A collective's canonical name, such as `all_to_all` for `AllToAll` or `alltoall_perf`."""
    word = re.sub(r"perf(mpi)?$", "", squeezed(text))
    return next(
        (name for name in (*COLLECTIVES, *_OTHER_COLLECTIVES) if squeezed(name) == word), None
    )
