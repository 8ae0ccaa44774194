"""Compile kernels for GPUs that are not here.

    def llama():  # at the top level of any file
        x = torch.empty(4096, 11008, device="meta", dtype=torch.bfloat16)
        harness_kernels.swiglu(x, x)

    for code in compile_ahead(llama, targets=["sm_90"]):
        assert not code.spilled_bytes

The function runs in a process that does not interpret, on meta tensors, with every Triton launch
turned into a compilation. So the code is specialised as a real call's would be.
"""

import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}


@dataclass(frozen=True)
class Code:
    """One compiled specialisation of a kernel."""

    target: str
    kernel: str
    constants: dict[str, Any]  # the launch's keyword arguments
    numbers: dict[str, int]  # its other integer arguments
    grid: list[int]
    binary: str  # the cubin or hsaco, as a file in Triton's cache
    offset_types: list[str]  # of everything that is added to a pointer, such as "i64"
    multiply_types: list[str]  # of every integer product
    registers: int  # of a thread
    spilled_bytes: int
    shared_bytes: int
    load_bytes: list[int]  # the width of each instruction that reads global memory
    store_bytes: list[int]


class Request(NamedTuple):
    """The distinct launches of `function(*args)`; `args` travel as JSON."""

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    targets: Sequence[str] = tuple(TARGETS)
    every_choice: bool = True  # each configuration that the autotuner would try, not just the first


def compile_ahead(
    function: Callable[..., Any],
    *args: Any,
    targets: Iterable[str] = TARGETS,
    every_choice: bool = True,
) -> list[Code]:
    return compile_together({"": Request(function, args, tuple(targets), every_choice)})[""]


def compile_together(requests: Mapping[str, Request]) -> dict[str, list[Code]]:
    """The code of each request, from one process: starting one takes as long as 15 kernels do."""
    asked = {
        key: [inspect.getfile(function), function.__name__, *rest]
        for key, (function, *rest) in requests.items()
    }
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", __name__, json.dumps(asked)]
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1800)
    assert child.returncode == 0, child.stderr
    found = json.loads(child.stdout.splitlines()[-1])
    return {key: [Code(**fields) for fields in codes] for key, codes in found.items()}


def _binary(compiled: Any) -> str:
    files = map(str, compiled.metadata_group.values())
    return next(path for path in files if path.endswith((".cubin", ".hsaco")))


def _nvidia_facts(compiled: Any) -> dict[str, Any]:
    import triton

    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", _binary(compiled)]
    usage = subprocess.check_output(command, text=True)

    def widths(verb: str) -> list[int]:
        found = re.findall(rf"\b{verb}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", compiled.asm["ptx"])
        return [int(lanes or 1) * int(bits) // 8 for lanes, bits in found]

    return {
        "registers": int(re.findall(r"REG:(\d+)", usage)[0]),
        "spilled_bytes": int(re.findall(r"STACK:(\d+)", usage)[0]),
        "load_bytes": widths("ld"),
        "store_bytes": widths("st"),
    }


def _amd_facts(compiled: Any) -> dict[str, Any]:
    code = compiled.asm["amdgcn"]

    def widths(verb: str) -> list[int]:
        sizes = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4}
        found = re.findall(rf"\b(?:global|buffer)_{verb}_(\w+)", code)
        return [sizes.get(kind, 1 if "byte" in kind else 2) for kind in found]

    return {
        "registers": int(re.findall(r"\.vgpr_count:\s*(\d+)", code)[0]),
        "spilled_bytes": 4 * int(re.findall(r"vgpr_spill_count:\s*(\d+)", code)[0]),
        "load_bytes": widths("load"),
        "store_bytes": widths("store"),
    }


def _compile_for(name: str, call: Callable[[], Any]) -> list[Code]:
    import triton
    from triton.backends.compiler import GPUTarget

    target, run, found = GPUTarget(*TARGETS[name]), triton.JITFunction.run, {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: name,  # Triton keeps a compiler for each device
            get_current_stream=lambda device: 0,
        )
    )

    def compile_only(kernel: Any, *args: Any, grid: Any, warmup: bool, **constants: Any) -> Any:
        compiled = run(kernel, *args, grid=grid, warmup=True, **constants)
        if compiled.hash not in found:
            ir = compiled.asm["ttir"]
            named = dict(zip(kernel.arg_names, args, strict=False)) | constants
            found[compiled.hash] = Code(
                name,
                compiled.name,
                constants,
                {key: x for key, x in named.items() if type(x) is int and key not in constants},
                list(grid(named) if callable(grid) else grid),
                _binary(compiled),
                re.findall(r"tt\.addptr .*, (?:tensor<\S*x)?(i\d+)", ir),
                re.findall(r"arith\.muli .* : (?:tensor<\S*x)?(i\d+)", ir),
                shared_bytes=compiled.metadata.shared,
                **(_nvidia_facts if target.backend == "cuda" else _amd_facts)(compiled),
            )
        return compiled

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        call()
    return list(found.values())


def _answer(path: str, name: str, args: list[Any], targets: list[str], every_choice: bool) -> Any:
    from harness_kernels import _launch
    from kernel_tools.tunings import tuned_to

    function = runpy.run_path(path)[name]
    with (
        mock.patch.object(_launch, "require_device"),
        tuned_to(0) if every_choice else nullcontext(),
    ):
        found = [code for each in targets for code in _compile_for(each, lambda: function(*args))]
    return [asdict(code) for code in found]


if __name__ == "__main__":
    answers = {key: _answer(*request) for key, request in json.loads(sys.argv[1]).items()}
    print("\n" + json.dumps(answers, default=str))
