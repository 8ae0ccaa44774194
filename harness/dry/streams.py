"""A step's work in the order of its streams, from the marks that the dry GPU left in its trace.

`cuda/streams.c` writes them. A launch names its stream, and a wait or a record its event too.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.traces.trace import Collective, Kernel, Op, Trace

_MARK = "dry::"
_QUEUE_DEPTH = 1024  # the launches by which the host can run ahead, as in cuda/streams.c
_STEPS = 3  # that are played, so that what one leaves running has reached the next


class Command(NamedTuple):
    """One call that orders the device's work."""

    action: str  # launch, record, wait or synchronize; or host, for an op that runs on the CPU
    stream: str  # to synchronize with: a stream, an event or "device"
    op: Op  # innermost around it
    shared: str = ""  # its event; or its communicator, which runs one collective at a time
    kernel: Kernel | None = None


@dataclass(frozen=True)
class RecordedStep:
    ops: tuple[Op, ...]  # each with the kernels that it launched, which have no times
    commands: tuple[Command, ...]
    backward_passes: int
    uses: frozenset[str]  # what a real GPU would run: "tf32" matmuls, "cudnn" attention


class Span(NamedTuple):
    command: Command
    start_us: float
    end_us: float


def recorded_step(trace: Trace) -> RecordedStep:
    marks = [(op, op.name.removeprefix(_MARK).split()) for op in trace.ops if _is_mark(op)]
    uses = frozenset(words[1] for _, words in marks if words[0] == "uses")
    names = {"kernel": "tf32 kernel" if "tf32" in uses else "kernel", "transfer": "Memcpy HtoD"}
    commands = []
    for mark, (action, *words) in marks:
        op = mark.parent or mark
        if action == "launch":
            stream, work, *sent = words
            collective = _collective(mark, work, int(sent[1]), int(sent[2])) if sent else None
            kernel = Kernel(names.get(work, work), mark.start_us, 0, work == "transfer", collective)
            op.kernels += (kernel,)
            commands.append(Command(action, stream, op, sent[0] if sent else "", kernel))
        elif action in ("record", "wait", "synchronize"):
            commands.append(Command(action, words[0], op, "".join(words[1:])))
    ops = tuple(op for op in trace.ops if op.kernels or not _is_mark(op))
    backward_passes = sum(words[0] == "backward" for _, words in marks)
    return RecordedStep(ops, tuple(commands), backward_passes, uses)


def _is_mark(op: Op) -> bool:
    return op.name.startswith(_MARK)


def _collective(mark: Op, kind: str, ranks: int, size: int) -> Collective:
    """NCCL knows no group's members. The op of torch's that called it does."""
    around = (op.collective for op in mark.and_parents() if op.collective)
    members = next((stated.members for stated in around if stated.members), ())
    return Collective(kind, size, ranks, members)


def play(
    commands: Sequence[Command], host_us: Sequence[float], device_us: Mapping[Kernel, float]
) -> tuple[float, list[Span]]:
    """The time of a step that repeats, and when each of its kernels runs.

    `host_us` is the host's time before each command. A kernel starts once it is launched, and its
    stream has run all that came before it and has seen the events that it waits for.
    """
    host, ends = 0.0, []
    ready: dict[str, float] = {}  # of each stream, event and communicator
    queue = deque([0.0] * _QUEUE_DEPTH, _QUEUE_DEPTH)
    for _ in range(_STEPS):
        spans = []
        for command, before_us in zip(commands, host_us, strict=True):
            action, stream, _, shared, kernel = command
            host += before_us
            if kernel:
                host = max(host, queue[0])
                start = max(host, ready.get(stream, 0), ready.get(shared, 0))
                ready[stream] = ready[shared or stream] = end = start + device_us[kernel]
                queue.append(end)
                spans.append(Span(command, start, end))
            elif action == "record":
                ready[shared] = ready.get(stream, 0)
            elif action == "wait":
                ready[stream] = max(ready.get(stream, 0), ready.get(shared, 0))
            elif action == "synchronize":
                waited = ready.values() if stream == "device" else [ready.get(stream, 0)]
                host = max([host, *waited])
        ends.append(max([host, *ready.values()]))
    return ends[-1] - ends[-2], spans
