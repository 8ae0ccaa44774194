"""Read the JSON that torch's profiler writes, and join each kernel to the op that launched it.

Events are decoded one at a time, and only their fields that are used: a trace has millions.
"""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import chain, repeat
from operator import attrgetter
from sys import intern
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from harness.errors import InputError
from harness.tabular.files import Refusal, without_gc
from harness.tabular.saved import SavedFile
from harness.traces import collectives
from harness.traces.trace import Collective, Input, Kernel, Op, Trace

_NOTHING = Raw(b"[]")
# Each category, with its name before torch 1.13.
_OPS = frozenset({"cpu_op", "user_annotation", "Operator"})
_LAUNCHES = frozenset({"cuda_runtime", "cuda_driver", "Runtime"})
_COPIES = frozenset({"gpu_memcpy", "gpu_memset", "Memcpy", "Memset"})
_ON_DEVICE = _COPIES | {"kernel", "Kernel"}
_READ = _OPS | _LAUNCHES | _ON_DEVICE
_EXPORT_AGAIN = "Copy it again, whole, or export it again with torch.profiler."

Thread = tuple[int | str, int | str]


class _Arguments(Struct, gc=False):
    correlation: int | None = None
    dims: Raw = field(name="Input Dims", default=_NOTHING)
    types: Raw = field(name="Input type", default=_NOTHING)
    strides: Raw = field(name="Input Strides", default=_NOTHING)
    values: Raw = field(name="Concrete Inputs", default=_NOTHING)
    collective: str = field(name="Collective name", default="")
    elements_in: int = field(name="In msg nelems", default=0)
    elements_out: int = field(name="Out msg nelems", default=0)
    dtype: str = ""
    ranks: int | None = field(name="Group size", default=None)
    members: Any = field(name="Process Group Ranks", default="")


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Raw = Raw(b"{}")


class _Device(Struct):
    name: str | None = None


class _Job(Struct):
    rank: int | None = None
    world_size: int | None = None


class _File(Struct, rename="camel"):
    trace_events: list[Raw]
    device_properties: list[_Device] = []
    distributed_info: _Job | None = None


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode
_decode_arguments = msgspec.json.Decoder(_Arguments, strict=False).decode


def is_trace(file: SavedFile) -> bool:
    """Whether it begins as a trace does, be the rest whole or not."""
    head = file.data[: 2**22].decode(file.encoding, errors="replace")
    return head.lstrip().startswith("{") and bool(
        re.search('"(traceEvents|deviceProperties)"', head)
    )


def read_trace(file: SavedFile) -> Trace:
    data = file.data if file.encoding == "utf-8" else file.text.encode()
    try:
        with without_gc():
            whole = msgspec.json.decode(data, type=_File, strict=False)
            ops, kernels = _joined(whole.trace_events)
    except (ValueError, TypeError, RecursionError) as error:
        raise _unreadable(file, data, error) from None
    if not (ops or kernels):
        cause = "it holds no ops and no kernels, so it is no trace of torch's profiler"
        raise Refusal(cause, "Give what `export_chrome_trace` wrote.").at(file.path)
    job = whole.distributed_info or _Job()
    device = next((device.name for device in whole.device_properties), None)
    return Trace(file.path, device, job.rank, job.world_size, _steps(ops), ops, kernels)


def _unreadable(file: SavedFile, data: bytes, error: Exception) -> InputError:
    if "truncated" in str(error):
        return Refusal("the trace is cut short", _EXPORT_AGAIN).at(file.path, data.count(b"\n") + 1)
    place = re.search(r" \(byte (\d+)\)", str(error))
    cause = f"it is no whole trace of torch's profiler: {str(error)[: place and place.start()]}"
    line = place and data.count(b"\n", 0, int(place[1])) + 1
    return Refusal(cause, _EXPORT_AGAIN).at(file.path, line)


def _joined(events: list[Raw]) -> tuple[tuple[Op, ...], tuple[Kernel, ...]]:
    """A kernel is joined to its launch by `correlation`, as `External id` fails in old traces."""
    ops: dict[Thread, list[Op]] = defaultdict(list)
    launches: dict[Thread, list[tuple[float, int]]] = defaultdict(list)
    kernels: dict[int | None, list[Kernel]] = defaultdict(list)  # a CUDA graph launches many
    for event in map(_decode_event, events):
        if event.ph != "X" or event.cat not in _READ:
            continue
        if event.dur < 0:  # an op that had not ended when the profiler stopped
            continue
        arguments = _decode_arguments(event.args)
        if event.cat in _OPS:
            ops[event.pid, event.tid].append(_op(event, arguments))
        elif event.cat in _ON_DEVICE:
            kernels[arguments.correlation].append(_kernel(event, arguments))
        elif arguments.correlation is not None:
            launches[event.pid, event.tid].append((event.ts, arguments.correlation))
    for thread in ops.keys() | launches.keys():
        _nest(ops[thread], launches[thread], kernels)
    by_start = attrgetter("start_us")
    return (
        tuple(sorted((op for some in ops.values() for op in some), key=by_start)),
        tuple(sorted((kernel for some in kernels.values() for kernel in some), key=by_start)),
    )


def _op(event: _Event, given: _Arguments) -> Op:
    inputs = _inputs(
        bytes(given.dims), bytes(given.types), bytes(given.strides), bytes(given.values)
    )
    collective = _stated(given)
    if event.name.startswith(("nccl:", "gloo:")):
        collective = collective or collectives.annotated(event.name, inputs)
    is_annotation = event.cat == "user_annotation"
    return Op(intern(event.name), event.ts, event.ts + event.dur, is_annotation, inputs, collective)


def _kernel(event: _Event, given: _Arguments) -> Kernel:
    collective = _stated(given)
    if not collective and collectives.is_collective_kernel(event.name):
        collective = Collective(collectives.kind_of(event.name))
    return Kernel(intern(event.name), event.ts, event.dur, event.cat in _COPIES, collective)


def _stated(given: _Arguments) -> Collective | None:
    if given.collective in ("", "wait", "init"):
        return None
    elements = max(given.elements_in, given.elements_out)
    group = given.ranks, str(given.members)
    return collectives.stated(given.collective, elements, given.dtype, *group)


@lru_cache(maxsize=2**16)
def _inputs(*columns: bytes) -> tuple[Input, ...]:
    """A column that an older trace lacks is left at its default."""
    dims, types, strides, values = (_frozen(msgspec.json.decode(column)) for column in columns)
    rest = chain(types, repeat("")), chain(strides, repeat(())), chain(values, repeat(""))
    return tuple(map(Input, dims, *rest))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _nest(
    ops: list[Op], launches: list[tuple[float, int]], kernels: dict[int | None, list[Kernel]]
) -> None:
    """Give each of a thread's ops its parent, and the kernels that it is innermost around."""
    ops.sort(key=lambda op: (op.start_us, -op.end_us))
    launches.sort(reverse=True)
    innermost: Op | None = None
    for op in (*ops, None):
        while launches and (not op or launches[-1][0] < op.start_us):
            time_us, correlation = launches.pop()
            while innermost and innermost.end_us < time_us:
                innermost = innermost.parent
            for kernel in kernels.get(correlation, ()):
                _launch(kernel, time_us, innermost)
        if op:
            while innermost and innermost.end_us <= op.start_us:
                innermost = innermost.parent
            op.parent, innermost = innermost, op


def _launch(kernel: Kernel, time_us: float, innermost: Op | None) -> None:
    if kernel.launched_us is not None:  # the runtime's call and the driver's may both name it
        return
    kernel.launched_us = time_us
    around = list(innermost.and_parents()) if innermost else []
    if op := next((op for op in around if not op.is_annotation), None):
        op.kernels += (kernel,)
    if kernel.collective and kernel.collective.ranks is None:
        known = [op.collective for op in around if op.collective]
        kernel.collective = max(known, key=lambda one: bool(one.ranks), default=kernel.collective)


def _steps(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """A profiler that is stopped just after `step()` leaves a last mark with nothing in it."""
    steps = tuple(op for op in ops if op.name.startswith("ProfilerStep#"))
    return steps[:-1] if len(steps) > 1 and steps[-1] is ops[-1] else steps
