"""Output that cannot be written gets a message, and a folder is checked before any work."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, command, small_llama, write_spec

GEMM = ROOT / "tests/costs/samples/gemm.csv"


def run(*words, stdout, stderr=subprocess.PIPE, unbuffered=""):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    words = [sys.executable, "-m", "harness", *map(str, words)]
    done = subprocess.run(words, stdout=stdout, stderr=stderr, text=True, env=environment)
    return done.returncode, done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("word", "unbuffered"), [("--version", ""), ("--help", "1")])
def test_a_full_disk_is_an_error_without_a_traceback(word, unbuffered):
    with open("/dev/full", "w") as full:
        status, err = run(word, stdout=full, unbuffered=unbuffered)
    assert (status, err.count("\n")) == (2, 2)
    assert err.startswith("error: cannot write to standard output: No space left")


def test_a_closed_pipe_leaves_the_commands_own_status():
    Path("slower.csv").write_text(GEMM.read_text().replace("61.25", "99"))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert run("--help", stdout=closed) == (0, "")
        assert run("costs", "compare", GEMM, "slower.csv", stdout=closed) == (1, "")
        assert run("costs", "import", "absent.csv", stdout=closed, stderr=closed) == (2, None)


@pytest.mark.parametrize(
    "words",
    [
        "run absent.toml",
        "run absent.toml --no-report --export megatron",
        "plan absent.toml",
        "calibrate absent.toml",
        "validate absent.toml",
        "verify absent.toml",
        "predict absent.csv",
        "kernels bench absent.toml",
        "selftest",
    ],
)
def test_an_unwritable_folder_is_refused_before_anything_is_read(words):
    Path("file").touch()
    Path("locked").mkdir(0o555)
    for out, cause in [("file/in", "file is not a folder"), ("locked/in", "locked is read-only")]:
        status, _, err = command(*words.split(), "--out", out)
        assert (status, err.splitlines()[0]) == (2, f"error: {out}: cannot write it: {cause}.")


@pytest.mark.parametrize("rows", ["file/runs.csv", "file", "."])
def test_so_is_a_runs_table(rows):
    Path("file").touch(0o444)
    status, _, err = command("verify", "absent.toml", "--rows", rows)
    assert (status, err.splitlines()[1]) == (2, "  Name another file with --rows.")
    assert os.listdir() == ["file"]


def test_a_folder_that_is_not_written_to_need_not_be_writable():
    Path("file").touch()
    assert not command(
        "validate", write_spec(**small_llama()), "--out", "file", "--no-report"
    ).status
