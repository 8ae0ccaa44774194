"""Notes and device reads, by source line, that make a dry run differ from a real one."""

import json
import linecache
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

# From ../run.py. Empty in a process that is on the dry GPU, but not under `harness dry-run`.
SETTINGS: dict[str, Any] = json.loads(os.environ.get("HARNESS_DRY_RUN", "{}"))
TORCH = os.path.dirname(torch.__file__) + os.sep
GUEST = os.path.dirname(__file__) + os.sep
_LIBRARY_PATHS = TORCH, GUEST, os.path.dirname(os.__file__) + "/contextlib", "<frozen"


class Line(NamedTuple):
    file: str = ""  # empty in autograd's own thread, which has no Python stack
    line: int = 0
    function: str = ""

    @classmethod
    def innermost(cls, stack: Iterable["Line"]) -> "Line":
        """The first line outside torch in `stack`, which starts at its innermost call."""
        outside = (line for line in stack if not line.file.startswith(_LIBRARY_PATHS))
        return next(outside, cls())

    def data(self) -> dict[str, Any]:
        return self._asdict() | {"code": linecache.getline(self.file, self.line).strip()}


def current_stack() -> list[Line]:
    """The caller's Python stack, innermost call first."""
    frames = traceback.walk_stack(sys._getframe(1))
    return [Line(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]


@dataclass
class Findings:
    notes: dict[str, None] = field(default_factory=dict)
    reads: Counter[Line] = field(default_factory=Counter)
    # Whether the script last asked for cuDNN's attention, or ruled it out. None if it did neither.
    cudnn_attention: bool | None = None

    def note(self, text: str) -> None:
        self.notes[text] = None
