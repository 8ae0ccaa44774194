"""The script for several nodes, run by a shell with stand-ins for Slurm's commands and torchrun."""

import ast
import os
import subprocess
from pathlib import Path

import pytest

from support import command, small_llama, write_spec

HOSTILE = "a coding:rot13\ntouch hit; $(touch hit) `touch hit` '\"\\"
STEM = "-it's $(touch hit)"
COMMANDS = {
    "scontrol": 'printf "first\\nsecond\\n"',
    "srun": 'shift; SLURM_NODEID=1 exec "$@"',
    "torchrun": 'printf "%s\\n" "$@"',
}


def files_of(trainer, nodes):
    devices = {HOSTILE: {"tflops": 100.0, "memory_gib": 80.0, "memory_gb_per_s": 1000.0}}
    mesh = {"device": HOSTILE, "nodes": nodes, "devices_per_node": 2}
    train, plan = {"dtype": "bf16", "kernels": "eager"}, {"tp": 1, "pp": 1, "cp": 1, "zero": 3}
    tables = small_llama({"name": HOSTILE}, train, mesh=mesh, devices=devices, plan=plan)
    path = write_spec(f"./{STEM}.toml", **tables)
    done = command("plan", path, "--export", trainer, "--no-report", "--top", 1, "--json")
    return {Path(file["path"]): file["text"] for file in done.json["export"]["files"]}


@pytest.mark.parametrize(
    ("trainer", "word"),
    [
        ("megatron", "--global-batch-size"),
        ("torchtitan", f"./{STEM}.torchtitan-0.4.py"),
        ("deepspeed", f"./{STEM}.deepspeed.json"),
    ],
)
def test_each_node_joins_the_first_and_no_name_runs(trainer, word):
    files = files_of(trainer, nodes=2)
    assert all(path.read_text() == text for path, text in files.items())
    assert all(ast.parse(path.read_bytes()).body for path in files if path.suffix == ".py")
    [script] = (path.resolve() for path in files if path.suffix == ".slurm")
    assert "#SBATCH --nodes=2\n" in script.read_text()
    Path("bin").mkdir()
    for name, body in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    env = {"PATH": f"{Path.cwd() / 'bin'}:{os.defpath}"}
    done = subprocess.run(
        ["sh", script, "my arg"], env=env, cwd=script.parent, capture_output=True, text=True
    )
    words = done.stdout.splitlines()
    assert " ".join(words[:8]) == "--nnodes 2 --nproc-per-node 2 --node-rank 1 --master-addr first"
    assert {word, "my arg"} <= set(words)
    assert (done.stderr, list(Path().rglob("hit"))) == ("", [])


def test_one_node_needs_none():
    assert files_of("deepspeed", nodes=1) == {}
