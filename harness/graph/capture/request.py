"""Capture a config's model once. Later plans read it from the cache, without transformers."""

import hashlib
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import cloudpickle
import platformdirs
import torch

from harness.errors import OpError
from harness.graph.capture.model import Captured, capture

_BATCH = 11  # a graph is traced at this batch, which few other sizes equal, and resized from it


@dataclass(frozen=True, eq=False)
class Request:
    """All that a captured graph depends on."""

    values: dict[str, Any]  # of the config
    sizes: dict[str, Any]  # of the spec, which override those
    dtype: torch.dtype
    seq: int | None
    doc_len: int | None = None
    fused_attention: bool = True
    code_from: str = ""  # the folder or hub id of the model's own code, if that is trusted

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


def cache_folder() -> Path:
    return Path(
        os.environ.get("HARNESS_GRAPHS_CACHE") or platformdirs.user_cache_path("harness") / "graphs"
    )


@lru_cache(maxsize=8)
def captured_config(request: Request) -> Captured:
    """Raises `OpError` with the cause if the model cannot be captured."""
    key = repr((request, version("transformers"), torch.__version__, _source_stamp()))
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pickle"
    with suppress(Exception):  # absent, or cut short
        return pickle.loads(path.read_bytes())
    from harness.graph.capture.hf_model import traced

    captured = capture(traced(request, _BATCH), _BATCH)
    if node := captured.mixing:
        raise OpError(
            f"{node.name} ({node.op}) needs the whole batch, so no layout's estimate would hold.",
            "Bring the model with `module`, and write that op so that it keeps the samples apart.",
        )
    if not request.code_from:  # which can change while the config does not
        with suppress(OSError):  # a cache is not worth an error
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile(dir=path.parent, delete=False) as file:
                cloudpickle.dump(captured, file)
            os.replace(file.name, path)
    return captured


@cache
def _source_stamp() -> list[tuple[int, int]]:
    """Changes whenever the code that makes a graph does."""
    package = Path(__file__).parents[2]
    files = sorted(
        path for part in ("graph", "ops") for path in (package / part).rglob("*.[pt][yo]*")
    )
    stats = (path.stat() for path in files if path.suffix in (".py", ".toml"))
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]


def plain_config(values: dict[str, Any]) -> dict[str, Any]:
    """The config without the keys that choose kernels, which transformers may download."""
    return {
        key: plain_config(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not key.startswith("_")
        and not key.endswith("implementation")
        and key != "quantization_config"
    }
