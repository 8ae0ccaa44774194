"""Specs, graphs and commands in a line each."""

import json
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import tomli_w
import torch

import harness
from harness.cli import main
from harness.dry import dry_environment
from harness.measure.pool import Pool
from harness.measure.runner import Runner

ROOT = Path(__file__).parents[1]
LLAMA_7B = ROOT / "specs" / "llama2_7b.toml"
SMALL = {"family": "llama", "layers": 4, "hidden": 64, "heads": 4, "ffn": 128, "vocab": 256}


def write_spec(name="spec.toml", **tables):
    Path(name).write_text(tomli_w.dumps(tables), encoding="utf-8")
    return name


def spec_of(**tables):
    return harness.load_spec(write_spec(**tables), trust_code=True)


def small_llama(model=None, train=None, **tables):
    """The tables of a Llama that runs in milliseconds."""
    train = {"seq": 32, "global_batch": 8, "dtype": "fp32"} | (train or {})
    return {"model": SMALL | (model or {}), "train": train, **tables}


def tensor(*shape, dtype="fp32", **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def op(name, function, *inputs, **args):
    return {"name": name, "op": function, "inputs": list(inputs), "args": args}


# Three ops that fuse into one region.
CHAIN = {
    "inputs": {"x": tensor(8, 64), "b": tensor(64)},
    "ops": [
        op("y", "torch.add", "x", "b"),
        op("t", "torch.tanh", "y"),
        op("z", "torch.mul", "t", "x"),
    ],
}


def graph_of(inputs, *ops, **tables):
    return harness.build_graph(spec_of(model={"inputs": inputs, "ops": list(ops)}, **tables))


def instance_of(function, *inputs, **args):
    """One op. A tensor among its inputs or args is written as `tensor(...)`."""
    model = one_op(function, *inputs, **args)
    return graph_of(model["inputs"], *model["ops"]).nodes[-1].instance


def one_op(function, *inputs, **args):
    tensors = {}

    def named(value):
        if isinstance(value, list):
            return [named(each) for each in value]
        if not isinstance(value, dict):
            return value
        tensors[name := f"t{len(tensors)}"] = dict(value)
        return name

    inputs, args = named(list(inputs)), {key: named(value) for key, value in args.items()}
    return {"inputs": tensors, "ops": [op("out", function, *inputs, **args)]}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def command(*words):
    """`harness WORDS`, in this process."""
    out, err, status = StringIO(), StringIO(), 0
    argv = ["harness", *map(str, words)]
    with patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, out.getvalue(), err.getvalue())


def on_dry_gpu(*words, device="h100", gpus=1, **variables):
    """`python WORDS` in a process of its own, on the dry GPU."""
    environment = dry_environment(device, gpus) | variables
    words = [sys.executable, *map(str, words)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=1200)
    return Outcome(done.returncode, done.stdout, done.stderr)


needs_dry_gpu = pytest.mark.skipif(
    not (sys.platform == "linux" and torch.version.cuda),
    reason="the dry GPU needs Linux and a CUDA build of torch",
)


def validated(inputs, *ops, **tables):
    """The ops of `validate --json`, by name."""
    path = write_spec(model={"inputs": inputs, "ops": list(ops)}, **tables)
    return {each["name"]: each for each in command("validate", path, "--json").json["ops"]}


class InProcess:
    """Stands in for a worker, where a test would only wait for the real one to start."""

    def __init__(self, machine, runner=None):
        self.runner = runner or Runner.on(machine)

    def run(self, task, job, timeout_s):
        return task(self.runner)

    start = close = staticmethod(lambda: None)


def in_process_pool(runner, clock=time.monotonic):
    pool = Pool([runner.machine], clock)
    pool.workers = [InProcess(runner.machine, runner)]
    return pool
