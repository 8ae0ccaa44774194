"""Run functions in a fresh process, because Triton chooses on import whether to interpret."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

_REPLY = b"reply "  # begins a line of ours: a library may print too


def run_interpreted(
    tasks: Sequence[partial[Any]], timeout_s: float
) -> tuple[list[dict[str, Any]], str]:
    """Run tasks in the interpreter.

    Returns each result's fields, and why any results are missing.
    """
    # The child imports what this process would. Of the working directory it sees only the tasks'
    # own packages, if that is where they are, and after everything else.
    paths = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(".")]
    paths += dict.fromkeys(map(_home, [__name__, *(task.func.__module__ for task in tasks)]))
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(paths)},
            input=pickle.dumps(list(tasks)),
            capture_output=True,
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired as timeout:
        return _replies(timeout.stdout or b""), f"the interpreter did not finish in {timeout_s:g} s"
    except OSError as failure:
        return [], f"the interpreter did not start: {failure}"
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no message"
    reason = f"the interpreter exited with status {child.returncode}: {last_line}"
    return _replies(child.stdout), reason


def _home(module: str) -> str:
    """The folder that the module's top-level package is imported from."""
    package = sys.modules[module.partition(".")[0]]
    return str(Path(package.__path__[0]).absolute().parent)


def _replies(printed: bytes) -> list[dict[str, Any]]:
    whole_lines = printed.split(b"\n")[:-1]
    return [json.loads(line[len(_REPLY) :]) for line in whole_lines if line.startswith(_REPLY)]


if __name__ == "__main__":
    for task in pickle.load(sys.stdin.buffer):
        print(f"\n{_REPLY.decode()}{json.dumps(asdict(task()))}", flush=True)
    os._exit(0)  # tearing torch down would take longer than the tasks did
