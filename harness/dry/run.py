"""Run a command on the dry GPU, and gather what its processes found."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.costs.device import Device
from harness.dry.environment import dry_environment
from harness.dry.guest.ranks import rank_variables
from harness.dry.record import DryRun, Usage
from harness.errors import InputError
from harness.processes import exiting_on_signals, fate
from harness.tabular.saved import SavedFile

_NODE_SIZE = 8  # where no launcher says
_POLL_S = 0.05
_QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6"}  # or it logs each start and stop
_SETTINGS = "HARNESS_DRY_RUN"  # which guest/findings.py reads


def dry_run(
    command: Sequence[str],
    device: Device,
    ranks: int | None = None,
    rank: int = 0,
    steps: int = 3,
    time_limit_s: float = 900.0,
) -> DryRun:
    """Run `command` to its end, or for `steps` optimizer steps. No process outlives this call."""
    if ranks and rank >= ranks:
        raise InputError(
            f"--rank {rank}: there are {ranks} ranks, and they count from 0.\n"
            f"  Give one below {ranks}, or raise --ranks."
        )
    environment = _QUIET_PROFILER | dry_environment(device)
    if ranks:
        environment |= rank_variables(rank, ranks, min(ranks, _NODE_SIZE))
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as folder:
        settings = {"folder": folder, "launcher": os.getpid(), "steps": steps}
        environment[_SETTINGS] = json.dumps(settings | {"rank": rank, "ranks": ranks})
        with _started(command, environment) as process:
            failure = _wait(process, Path(folder), time_limit_s)
        # A launcher, or a process that only looked at the card, is not the one that trained.
        usage = max(
            _usages(Path(folder)),
            key=lambda candidate: (
                candidate.finished,
                bool(candidate.out_of_memory),
                candidate.steps,
                candidate.reserved_bytes,
            ),
            default=Usage(rank=rank, ranks=ranks) if ranks else Usage(),
        )
        trace = SavedFile.read(Path(usage.trace)) if usage.trace else None
    return DryRun(device, usage, failure, ranks, rank, trace)


def _wait(process: subprocess.Popen[bytes], folder: Path, time_limit_s: float) -> str | None:
    """Wait for the command to end or finish its steps. Returns how it failed, or None."""
    deadline = time.monotonic() + time_limit_s
    while not any(folder.glob("*.finished")):
        with suppress(subprocess.TimeoutExpired):
            return fate(status) if (status := process.wait(_POLL_S)) else None
        if time.monotonic() > deadline:
            return f"had not ended after {time_limit_s:g} s; raise --time-limit if it needs longer"
    return None


def _usages(folder: Path) -> list[Usage]:
    return [Usage.model_validate_json(path.read_bytes()) for path in sorted(folder.glob("*.json"))]


@contextmanager
def _started(
    command: Sequence[str], environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command in its own session, so that Ctrl-C comes here and not to its processes."""
    try:
        process = subprocess.Popen(command, env=environment, stdout=2, start_new_session=True)
    except OSError as error:
        raise InputError(
            f"cannot start {command[0]!r}: {error.strerror}.\n"
            "  Write the command after --, as in: harness dry-run -- python train.py"
        ) from None
    try:
        with exiting_on_signals():
            yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        _kill_strays(environment[_SETTINGS])


def _kill_strays(settings: str) -> None:
    """Kill processes that left the command's process group, found by this run's settings."""
    while strays := [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(_SETTINGS) == settings
    ]:
        for stray in strays:
            with suppress(psutil.NoSuchProcess):
                stray.kill()
        time.sleep(_POLL_S)
