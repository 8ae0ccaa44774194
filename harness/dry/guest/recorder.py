"""Record one steady step with torch's profiler, with the dry GPU's marks of its launches."""

import ctypes
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from .findings import SETTINGS, TORCH, Findings

_MOST_LAUNCHES, _MOST_BYTES = 150_000, 2**31  # of a trace, which has about 5 kB for each launch
_ON_LISTS = re.compile(r"aten::(cat$|_chunk_cat|_(amp_)?foreach_|_fused_(adam|sgd|adagrad))")
_FLASH, _CUDNN = 1, 3  # as `SDPBackend` numbers them
_OWN_PROFILER = (
    "the script's own profiler ran in every step after the first, and only one can run at a "
    "time. Turn it off, or raise --steps past its last"
)
_COMPILING = "torch.compile was still compiling in the last step. Raise --steps"
_TOO_LONG = "a step launches too many kernels to record. Accumulate fewer micro-batches"


class Recorder:
    """Records the second step, or the first after it that is not disturbed.

    A step is disturbed if it compiles, or if the script runs a profiler of its own, which has the
    right of way.
    """

    def __init__(self, findings: Findings, library: ctypes.CDLL) -> None:
        self.findings, self.library = findings, library
        self.launches = ctypes.c_long.in_dll(library, "dry_launches")
        self.saved: str | None = None  # the trace's path
        self.obstacle: str | None = None
        self.done = self.script_profiles = self.is_calling = False
        self.profile: Any = None
        self.patches = ExitStack()
        self.backward_depth = 0
        self.after_backward: Callable[[], None] | None = None
        for name in ("_prepare_profiler", "_enable_profiler", "_disable_profiler"):
            original = getattr(profiler, name)
            setattr(profiler, name, partial(self._giving_way, original, "disable" not in name))

    def after_step(self, steps: int) -> None:
        if self.backward_depth:  # on autograd's thread, whose profiler would end with its task
            self.after_backward = partial(self.after_step, steps)
            return
        if self.profile and self.thread == threading.get_ident():
            self._save()
        if not (self.done or self.profile or steps == SETTINGS["steps"]):
            self._start()

    @contextmanager
    def backward(self) -> Iterator[None]:
        if self.profile and self.launches.value > _MOST_LAUNCHES and self.stop():
            self.done, self.obstacle = True, _TOO_LONG
        self.backward_depth += 1
        try:
            if self.profile and self.backward_depth == 1:
                _mark("dry::backward")
            yield
        finally:
            self.backward_depth -= 1
        if self.after_backward and not self.backward_depth:
            after_step, self.after_backward = self.after_backward, None
            after_step()

    def start_over(self) -> None:
        self.stop()
        self.done, self.saved = False, None

    def stop(self) -> Any:
        """End the recording, and give it. Only the thread that began it can."""
        if not self.profile or self.thread != threading.get_ident():
            return None
        profile, self.profile = self.profile, None
        self._point("dry_open_range", None)
        self.patches.close()
        with self._calling():
            profile.__exit__(None, None, None)
        return profile

    def _start(self) -> None:
        if self.script_profiles:
            self.obstacle = _OWN_PROFILER
            return
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return
        self.thread, self.graphs, self.launches.value = threading.get_ident(), _compiled_graphs(), 0
        with self._calling():
            library = torch.library.Library("aten", "IMPL")
            self.patches.callback(library._destroy)
            _show_lists(library)
            _show_cudnn(library, self.findings)
            _show_triton_kernels(self.patches)
            self.profile = profiler.profile(record_shapes=True, use_kineto=True).__enter__()
        libtorch = ctypes.CDLL(os.path.join(TORCH, "lib", "libtorch_cpu.so"))
        self._point("dry_close_range", libtorch.aoti_record_function_end)
        self._point("dry_open_range", libtorch.aoti_record_function_start)

    def _save(self) -> None:
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            _mark("dry::uses tf32")
        profile = self.stop()
        if self.graphs != _compiled_graphs():  # whose autotuning launches kernels too
            self.obstacle = _COMPILING
            return
        path = os.path.join(SETTINGS["folder"], f"{os.getpid()}.trace")
        profile.kineto_results.save(path)
        fits = os.path.getsize(path) < _MOST_BYTES
        self.done, self.saved, self.obstacle = (
            (True, path, None) if fits else (True, None, _TOO_LONG)
        )

    def _point(self, name: str, function: Any) -> None:
        address = ctypes.cast(function, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self.library, name).value = address

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self.is_calling = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that kernels are replaced
                yield
        finally:
            self.is_calling = False

    def _giving_way(self, original: Any, starts: bool, *args: Any, **kwargs: Any) -> Any:
        if not self.is_calling:
            if starts and self.stop():
                self.obstacle = _OWN_PROFILER
            self.script_profiles = starts
        return original(*args, **kwargs)


def _mark(name: str) -> None:
    with _RecordFunctionFast(name):
        pass


def _compiled_graphs() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters.get("stats", {}).get("unique_graphs", 0) if utils else 0


def _show_lists(library: torch.library.Library) -> None:
    """Run each op on lists inside a range of its own name, with one flat tensor for each list.

    The profiler gives no list's dtype, nor the shapes in a list of over 30 tensors.
    """

    def flat(value: Any) -> Any:
        if not (isinstance(value, list) and value and isinstance(value[0], torch.Tensor)):
            return value if isinstance(value, torch.Tensor) else 0
        elements = sum(tensor.nbytes for tensor in value) // value[0].itemsize
        stride = 1 if all(tensor.is_contiguous() for tensor in value) else 2
        return torch.empty_strided([elements], [stride], dtype=value[0].dtype, device="meta")

    def run(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            inputs = [flat(value) for value in (*args, *kwargs.values())]
        with _RecordFunctionFast(name, inputs):
            return kernel.call_boxed(keys, *args, **kwargs)

    for overload in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        name = overload.partition(".")[0]
        if _ON_LISTS.match(name):
            shown = partial(run, name, torch.library.get_kernel(overload, "CUDA"))
            library.impl(overload, shown, "CUDA", with_keyset=True)


def _show_cudnn(library: torch.library.Library, findings: Findings) -> None:
    """Mark flash attention that runs where a real GPU would run cuDNN's."""
    name = "aten::_scaled_dot_product_flash_attention"
    kernel = torch.library.get_kernel(name, "CUDA")

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        order = torch._C._get_sdp_priority_order()
        # A script that has narrowed the kernels has the math back end off.
        by_default = order.index(_CUDNN) < order.index(_FLASH) and torch._C._get_math_sdp_enabled()
        if by_default if findings.cudnn_attention is None else findings.cudnn_attention:
            _mark("dry::uses cudnn")
        return kernel.call_boxed(keys, *args, **kwargs)

    library.impl(name, run, "CUDA", with_keyset=True)


def _show_triton_kernels(patches: ExitStack) -> None:
    """Give a hand-written Triton kernel a range with its tensors, as Inductor gives its own."""
    if not (jit := sys.modules.get("triton.runtime.jit")):
        return
    launch = jit.JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = {id(value): value for value in (*args, *kwargs.values())}.values()
        inputs = [value for value in tensors if isinstance(value, torch.Tensor)]
        with _RecordFunctionFast(f"triton::{kernel.fn.__name__}", inputs):
            return launch(kernel, *args, **kwargs)

    patches.enter_context(patch.object(jit.JITFunction, "run", run))
