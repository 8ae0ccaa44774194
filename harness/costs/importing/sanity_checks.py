"""Doubts about imported rows: times beyond the datasheet, and devices that no plan would name."""

from collections.abc import Iterable, Iterator

from harness.costs.device import Device, shipped
from harness.costs.roofline import peak_rates
from harness.costs.table import Entry
from harness.measure.record import Measurement
from harness.spec.devices import shipped_names

_MARGIN = 1.15  # cards boost past the clock that the datasheet assumes
_CACHE_BYTES = 2**28  # the largest last-level cache, MI300X's
_CACHE_SPEED = 5  # over the memory's; generous for an L2
_SHOWN = 3


def too_fast(entries: Iterable[Entry]) -> list[tuple[Entry, float]]:
    """The rows that beat their datasheet, each with the least µs that it allows, worst first."""
    suspects = []
    for entry in entries:
        if entry.row.time_us and (device := shipped().get(entry.device)):
            least_us = _least_us(device, entry.row)
            if entry.row.time_us * _MARGIN < least_us:
                suspects.append((entry, least_us))
    return sorted(suspects, key=lambda pair: (pair[0].row.time_us or 0) / pair[1])


def question(suspects: list[tuple[Entry, float]]) -> str:
    """The warning about the rows that `too_fast` found."""
    lines = [
        f"  {entry.row.key.signature[:120]} on {entry.device}: {entry.row.time_us:.4g} µs, "
        f"and it needs at least {least_us:.4g}"
        for entry, least_us in suspects[:_SHOWN]
    ]
    return "\n".join(
        [
            f"{len(suspects):,} of the times are faster than the device's datasheet allows:",
            *lines,
            "  They are imported. Check that they are in µs, of this device, and synchronised.",
        ]
    )


def unlisted_devices(entries: Iterable[Entry]) -> Iterator[str]:
    """A warning for each device of another tool's file that has a shipped one's name in its own."""
    named = {entry.device for entry in entries if "source" in entry.software}
    for name in sorted(named - shipped().keys())[:_SHOWN]:
        if within := [word for word in shipped_names() if f"-{word}-" in f"-{name}-"]:
            meant = shipped_names()[max(within, key=len)]
            yield (
                f"the rows are filed under {name!r}, so a plan for {meant} does not use them.\n"
                f"  If it is that device, import them again with --device {meant}."
            )


def _least_us(device: Device, row: Measurement) -> float:
    if row.shape.kind == "collective":  # a rank sends or receives all but its own share
        ranks, _, size = row.shape.sizes
        fastest = max(device.link_gb_per_s, 2 * device.nic_gbps / 8)
        return size * (ranks - 1) / ranks / (fastest * 1e3)
    flops_per_us, bytes_per_us = peak_rates(device, row)
    if row.dtype == "fp32":  # it may have run in TF32
        flops_per_us = max(flops_per_us, device.tflops * 0.5e6)
    moved = max(row.bytes - _CACHE_BYTES, row.bytes / _CACHE_SPEED)
    return max(row.flops / flops_per_us, moved / bytes_per_us)
