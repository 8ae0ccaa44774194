"""Datasheets. Each file in `devices/` is one device, with the fields of `Device`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from harness.costs.generations import generation_of
from harness.errors import InputError, suggest
from harness.measure.record import Chip, Machine
from harness.spec.devices import datasheets, plain_name
from harness.spec.schema import Spec

LOCAL = "local"
_USUAL_CHIP = Chip("8.6", 64, 1500, 800)  # where only a card's name is known


@dataclass(frozen=True)
class Device:
    name: str
    tflops: float  # dense, in 16 bits
    fp32_tflops: float  # without TF32, as torch runs by default
    memory_mib: float  # as torch reports it, which is less than the card is sold as
    memory_gb_per_s: float
    link_gb_per_s: float  # to the node's other devices, one way
    nic_gbps: float = 100.0  # a usual cluster's network for each device, when the spec names none
    nvlink_domain: int | None = None  # the devices that its links join, if that is not a host
    host_size: int = 8  # the devices in a usual host, for imported rows that count only hosts
    link_latency_us: float = 1.0  # for each hop of a ring
    processors: int | None = None  # streaming multiprocessors or compute units
    fp8_tflops: float | None = None  # dense; None if it has no FP8
    bf16: bool = True  # without it, `tflops` is the rate in fp16
    # Its tensor cores are held to half their rate or less, so they never wait for data or power.
    capped: bool = False
    best_tflops: float | None = None  # of any matmul seen on it, where no profile says more
    unpaired_gb_per_s: float | None = None  # among more than two, if the link joins only pairs
    host_gb_per_s: float = 25.0  # to the host, one way, as achieved: PCIe 4.0 x16 by default
    architecture: str = ""
    capability: str = ""  # CUDA's compute capability, such as "9.0"
    aliases: tuple[str, ...] = ()
    driver_names: tuple[str, ...] = ()  # matched whole: a GB200 is not a B200
    gpu: bool = True
    like: str = ""  # the shipped device whose profile it has, if not its own
    nominal: bool = False  # it has no datasheet, so its rates are rough until it is measured

    @property
    def is_on_pcie(self) -> bool:
        return self.gpu and self.link_gb_per_s <= 64  # PCIe 5.0 x16

    @property
    def memory_bytes(self) -> float:
        return self.memory_mib * 2**20


@cache
def shipped() -> dict[str, Device]:
    devices = {}
    for name, fields in datasheets().items():
        lists = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        devices[name] = Device(name, **{**fields, **lists})
    return devices


def is_local(name: str) -> bool:
    return plain_name(name) == LOCAL


def shipped_device(name: str) -> Device:
    """The shipped device that --device names, for commands with no spec to declare others."""
    if not (device := _by_any_name(shipped().values()).get(plain_name(name))):
        raise InputError(f"--device: no device {name!r}.\n  {suggest(name, shipped())}")
    return device


def named_device(spec: Spec, name: str, typed: bool = False) -> Device:
    """The shipped or declared device of this name. `typed` says that it came from --device."""
    declared = {key: _declared(spec, key) for key in spec.devices}
    known = _by_any_name([*shipped().values(), *declared.values()])
    if plain_name(name) not in known:
        remedy = suggest(name, [*shipped(), *declared, LOCAL])
        remedy += " Or declare it under [devices.NAME]."
        if typed:
            raise InputError(f"--device: no device {name!r}.\n  {remedy}")
        raise spec.error(("mesh", "device"), f"no device {name!r}.", remedy)
    device = known[plain_name(name)]
    if device.unpaired_gb_per_s and min(spec.mesh.devices, spec.mesh.node_size) > 2:
        return replace(device, link_gb_per_s=device.unpaired_gb_per_s)
    return device


def _declared(spec: Spec, name: str) -> Device:
    """The device that the spec declares under `[devices.NAME]`."""
    written = spec.devices[name]
    given = written.model_dump(
        exclude={"like"}, exclude_none=True, exclude_unset=bool(written.like)
    )
    if "memory_gib" in given:
        given["memory_mib"] = given.pop("memory_gib") * 1024
    if not written.like:
        return Device(name, fp32_tflops=given["tflops"], **given)
    if not (base := _by_any_name(shipped().values()).get(plain_name(written.like))):
        cause, remedy = f"no shipped device {written.like!r}.", suggest(written.like, shipped())
        raise spec.error(("devices", name, "like"), cause, remedy)
    speedup = given.get("tflops", base.tflops) / base.tflops  # its other rates keep their ratios
    rates = {"fp32_tflops": speedup * base.fp32_tflops}
    if base.fp8_tflops:
        rates["fp8_tflops"] = speedup * base.fp8_tflops
    if "link_gb_per_s" in given:
        given["unpaired_gb_per_s"] = None
    like = base.like or base.name
    return replace(base, name=name, like=like, aliases=(), driver_names=(), **rates | given)


def device_of(machine: Machine) -> Device:
    """A machine's device. A MIG slice, or a capped or shared card, gets a name of its own."""
    device = _by_name(machine, machine.memory_bytes / 2**20)
    if not machine.conditions:
        return device
    name = "-".join((device.name, *machine.conditions))
    if "mig" in name:
        return replace(_unlisted(machine), name=name)
    return replace(device, name=name, like=device.like or device.name)


def _by_name(machine: Machine, memory_mib: float) -> Device:
    for device in shipped().values():
        if machine.name in device.driver_names:
            return replace(device, memory_mib=memory_mib)
    if machine.gpu:
        return _unlisted(machine)
    name = plain_name(f"cpu {machine.name}")
    return Device(name, 0.1, 0.1, memory_mib, 20, 4, link_latency_us=50, gpu=False, nominal=True)


def _unlisted(machine: Machine) -> Device:
    """A GPU with no datasheet: rates from its multiprocessors and clock, and a PCIe 4 link."""
    chip = machine.chip or _USUAL_CHIP
    generation = generation_of(chip.capability, machine.name)
    cycles = chip.processors * chip.clock_mhz / 1e6  # per picosecond, over all multiprocessors
    return Device(
        plain_name(machine.name),
        tflops=cycles * generation.tensor_flops,
        fp32_tflops=cycles * generation.fp32_flops,
        memory_mib=machine.memory_bytes / 2**20,
        memory_gb_per_s=chip.memory_gb_per_s,
        link_gb_per_s=32,
        processors=chip.processors,
        fp8_tflops=2 * cycles * generation.tensor_flops if machine.fp8 else None,
        architecture=generation.architecture,
        capped="geforce" in machine.name.lower(),
        nominal=True,
    )


def _by_any_name(devices: Iterable[Device]) -> dict[str, Device]:
    return {
        plain_name(word): device
        for device in devices
        for word in (device.name, *device.aliases, *device.driver_names)
    }
